import csv
import io
import json

import pandas as pd
import pytest
import yaml

from bayes_sd.errors import InputError
from bayes_sd.readers import recognise as formats


@pytest.fixture
def report(samples):
    return json.loads((samples / "guidellm.json").read_text())


def assert_same_runs(one, other):
    pd.testing.assert_frame_equal(one.drop(columns="source"), other.drop(columns="source"))


def as_csv(rows, delimiter=","):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter).writerows(rows)
    return text.getvalue()


def test_a_sweep(read, samples, report):
    runs = read(samples / "guidellm.json")
    assert runs["arrivals"].tolist() == ["closed", "closed", "constant", "constant"]
    assert runs["concurrency"].tolist() == [1, 8, 8, 8]
    assert runs["rps"].dropna().tolist() == pytest.approx([0.45, 0.8])
    assert runs["unfinished"].tolist() == [0, 8, 2, 3]
    assert runs["k"].isna().all()
    # Its own "time per output token" includes TTFT, and would not close this sum.
    assert (runs["ttft_s"] + 31 * runs["tpot_s"]).tolist() == pytest.approx(
        runs["latency_s"].tolist(), rel=0.002
    )


def test_csv_and_yaml_give_what_the_json_gives_and_count_once_beside_it(read, save, samples, report):
    files = [samples / "guidellm.csv", save("a.yaml", yaml.dump(report)), samples / "guidellm.json"]
    for file in files[:2]:
        assert_same_runs(read(file), read(files[2]))
    assert len(read(files)) == 4


@pytest.mark.parametrize("delimiter", ";\t")
def test_a_csv_saved_with_another_delimiter_is_not_split_at_the_commas_of_its_json(
    read, save, samples, delimiter
):
    rows = csv.reader((samples / "guidellm.csv").read_text().splitlines())
    assert_same_runs(read(save("a.csv", as_csv(rows, delimiter))), read(samples / "guidellm.csv"))


def test_a_large_report_is_read_without_its_requests(read, save, samples, report, monkeypatch):
    report["benchmarks"][0]["requests"]["successful"][0] |= {"score": float("nan"), "output": '{"x": NaN}'}
    report["benchmarks"][0]["metrics"]["request_latency"]["successful"]["max"] = float("inf")
    expected = read(samples / "guidellm.json")
    monkeypatch.setattr(formats, "MAX_TEXT_BYTES", 1000)
    monkeypatch.setattr(formats, "read_text", None)
    text = json.dumps(report, indent=4)
    assert_same_runs(read(save("a.json", text)), expected)
    with pytest.raises(InputError, match=r"a\.json: the JSON is cut off"):
        read(save("a.json", text[:-500]))


def test_cut_off_yaml_is_noticed_although_it_parses(read, save, report):
    text = yaml.dump(report)
    runs = read(save("a.yaml", text[: text.rindex("  requests:")]))
    assert len(runs) == 3
    assert "benchmark 4: not a whole" in runs.attrs["skipped"][0]


def test_tokens_per_chunk_stand_in_for_acceptance(read, save, report):
    report["benchmarks"][0]["metrics"]["iter_tokens_per_iteration"]["successful"]["mean"] = 2.5
    lengths = read(save("a.json", report), set={"k": 3})["acceptance_length"]
    assert lengths[0] == 2.5
    assert lengths[1:].isna().all()


def test_the_csv_of_0_3(read, save):
    cells = {"Type": "generative_benchmark", "Name": "poisson@2.35", "Duration": 30}
    cells |= {"Successful Requests": 60, "Errored Requests": 0, "Incomplete Requests": 2}
    means = {"Request latency": 1.5, "Time to first token ms": 40, "Time per output token ms": 14.6}
    means |= {"Inter token latency ms": 14.75, "Prompt token count": 256, "Output token count": 100}
    cells |= {f"Successful {name} mean": mean for name, mean in means.items()}
    cells["Successful Request latency [min, 0.1, 1, 5, 10, 25, 75, 90, 95, 99, max]"] = list(range(1, 12))
    cells["Args"] = json.dumps({"strategy": {"type_": "poisson", "rate": 2.3456}})
    cells["Worker"] = json.dumps({"backend_model": "Qwen3-8B"})
    run = read(save("a.csv", as_csv([cells, cells.values()]))).iloc[0]
    columns = ["model", "rps", "latency_s", "latency_p95_s", "latency_p99_s", "tpot_s", "unfinished"]
    assert run[columns].tolist() == ["Qwen3-8B", 2.3456, 1.5, 9, 10, 0.01475, 2]


def test_the_csv_of_0_5_takes_its_load_from_the_profile_and_refuses_shifted_rows(read, save, samples):
    rows = list(csv.reader((samples / "guidellm.csv").read_text().splitlines()))
    at = {name: rows[1].index(name) for name in ("Profile", "Strategy", "Metadata", "Incomplete")}
    done = [{"type_": "synchronous"}, {"type_": "throughput"}, {"type_": "constant", "rate": 0.4512}]
    for row in rows[3:]:
        row[at["Profile"]] = json.dumps({"completed_strategies": done})
        row[at["Strategy"]] = row[at["Strategy"]].partition("@")[0]
        row[at["Metadata"]] = json.dumps({"guidellm_version": "0.5.3"})
    rows[5][at["Incomplete"]] = "0"
    # Rows 5 and 7 have incomplete requests and the first has none, though all are equally wide.
    runs = read(save("a.csv", as_csv(rows)))
    assert runs["rps"].fillna(0).tolist() == [0, 0.4512]
    assert "a.csv row 5, 7: the cells do not line up" in runs.attrs["warnings"]
    assert "import the JSON" in runs.attrs["warnings"]
