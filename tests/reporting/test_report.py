import base64
import io
import json
import shlex
from dataclasses import replace
from datetime import date

import numpy as np
import pandas as pd
import pytest
from bs4 import BeautifulSoup
from click.testing import CliRunner

import bayes_sd
from bayes_sd.cli import main
from bayes_sd.model.findings import ODD_TTFT, finding
from bayes_sd.prediction.outcome import Predictor
from bayes_sd.reporting.evidence import Evidence
from bayes_sd.result import Fit
from tests.known import Server, known_fit, known_posterior

pytestmark = pytest.mark.filterwarnings("ignore::bayes_sd.BayesSDWarning", "error::RuntimeWarning")


def written(fit, folder, **options):
    answer = fit.report(folder / "report.html", **options)
    body = (folder / "report.html").read_text().partition("</main>")[0]
    return answer, BeautifulSoup(body, "html.parser")


def headings(page):
    return [heading.text for heading in page.select("h3")]


def tiles(page):
    return {tile.dt.text: tile.strong.text for tile in page.select(".tiles > div")}


def test_the_decision_comes_first_and_the_figures_are_the_plots_tables(two_gpus, tmp_path):
    question = {"rps": 4, "slo": "latency_p95<3s", "price": "H100=€2,H200=€3"}
    answer, page = written(two_gpus, tmp_path, **question)
    assert page.select_one(".decision").text == answer.decision == two_gpus.recommend(**question).decision
    assert page.code.text == answer.command
    assert [each.name for each in page.select("dl, figure, ul, table")][:2] == ["dl", "figure"]
    assert "4 requests/s" in page.p.text and "p95 latency under 3 s" in page.p.text
    assert list(tiles(page).values())[:3] == [f"1 × {answer.best.hardware}", f"k = {answer.best.k}", "€2"]
    assert "stops paying above" in page.select_one("#speculation p").text
    assert headings(page) == [
        *("p95 latency against load", "Throughput against speed", "Cost against load"),
        *("Chance against replicas", "Speedup against load", "Best k by load and acceptance"),
        *("Mean latency against load", "Where a request's time goes", "The fit over the measured runs"),
    ]
    shown = downloaded(page.select_one("#runs a[download]"))
    plotted = two_gpus.plot_table(hardware=answer.best.hardware)
    np.testing.assert_allclose(shown[["median", "measured"]], plotted[["median", "measured"]], rtol=1e-5)


@pytest.mark.parametrize(
    ("price", "winner"), [("H100=2,H200=9", "H100-SXM"), ("H100=2,H200=2.1", "H200-SXM")]
)
def test_the_hardware_section_gives_each_gpu_the_fleet_that_recommend_gives_it(
    two_gpus, price, winner, tmp_path
):
    question = {"rps": 100, "slo": "tpot<7ms", "price": price, "replicas": "auto", "k": 2, "draws": 200}
    answer, page = written(two_gpus, tmp_path, **question)
    assert answer.best.hardware == winner
    assert page.select_one("#hardware p").text.startswith(f"For this question {winner} is the cheapest")
    rows = [[cell.text for cell in row.select("td")] for row in page.select("#hardware tbody tr")]
    assert len(rows) == 2
    for name, fleet, cost, *_ in rows:
        alone = two_gpus.recommend(hardware=name, **question).best
        assert fleet.startswith(f"{alone.replicas} replicas of 1 x {name}")
        assert float(cost.split()[0].removeprefix("$")) == pytest.approx(alone.cost, abs=0.5)


def test_a_batch_job_is_told_by_the_cost_of_its_tokens(two_gpus, tmp_path):
    answer, page = written(two_gpus, tmp_path, concurrency=2000, k=2, price="H100=2,H200=2.1", draws=200)
    assert answer.best.ranked_by == "cost_per_million_tokens" and "cheapest tokens" in page.p.text
    said = page.select_one("#hardware p").text
    assert said.startswith(f"For this question {answer.best.hardware} has the cheapest tokens")
    assert float(said.partition("$")[2].split()[0]) == pytest.approx(
        answer.best.cost_per_million_tokens, rel=0.05
    )


def test_with_no_load_it_answers_what_recommend_does(two_gpus, tmp_path):
    question = {"slo": "tpot<20ms", "k": 2, "price": "H100=£2,H200=£2.1", "draws": 200}
    answer, page = written(two_gpus, tmp_path, **question)
    assert answer.decision == two_gpus.recommend(**question).decision
    assert "cheapest tokens" in page.p.text and "requests/s" not in page.p.text
    assert f"for {tiles(page)['Cost']} per million" in answer.decision and "£" in tiles(page)["Cost"]
    assert "your load" not in page.text and "--rps" not in page.select_one("#question code").text


def test_the_pages_command_asks_the_same_question(two_gpus, tmp_path, monkeypatch):
    question = {"rps": (30, 40), "slo": {"tpot": 0.009, "ttft_p95": 1}, "price": {"H100": 2, "H200": 3}}
    question |= {
        "k": range(2, 4),
        "alpha": "0.6..0.7",
        "replicas": [2, 3, 8],
        "schedule": True,
        "draws": 200,
        "disaggregate": False,
    }
    answer, page = written(two_gpus, tmp_path, **question)
    monkeypatch.chdir(tmp_path)
    two_gpus.save("fit.nc")
    arguments = shlex.split(page.select_one("#question code").text)[1:]
    again = json.loads(CliRunner().invoke(main, [*arguments, "--format", "json"]).stdout)
    assert (again["decision"], len(again["candidates"])) == (answer.decision, len(answer.candidates))
    assert "taken to be US dollars" in page.select_one("#question").text


def test_the_runs_have_one_story_and_no_paths(tmp_path):
    posterior = known_posterior(Server("microsoft/phi-4", speculators=()), doubt=0.03, noise=0.02)
    posterior.runs["source"] = [
        f"/home/sender/bench/runs.csv row {row}" for row in range(len(posterior.runs))
    ]
    posterior.screened.loc[posterior.screened.index[1], ["status", "reason"]] = [
        "set aside",
        "it was cut off",
    ]
    odd = finding(ODD_TTFT, next(iter(posterior.measured_range["deployments"])), [2], {"ratio": 5})
    posterior = replace(posterior, findings=[odd], notes=["Skipped /home/sender/bench/old.json: it is empty"])
    answer, page = written(Fit(posterior), tmp_path, draws=200)
    story = " ".join(page.select_one("#runs").text.split())
    assert (
        "Of 5 runs, 3 were used, 1 was set aside and 1 was flagged." in story
        and "for 3 of the 3 that were used" in story
    )
    assert "The TTFT in the run with no speculation at concurrency 16 is far outside" in story
    assert "no speculation at concurrency 4 set aside it was cut off" in story and "Skipped old.json" in story
    assert "/home/" not in str(page) and page.text.count("far outside") == 1
    assert any("/home/sender" in warning for warning in answer.warnings)
    assert "Speedup against load" not in headings(page)


@pytest.mark.parametrize(
    "options",
    [
        {"rps": 5000},
        {"rps": 50, "slo": "latency<1ms", "replicas": "auto"},
        {"concurrency": "8..32", "alpha": (0.5, 0.7), "k": "2..3", "schedule": True},
        {"rps": 40, "replicas": "auto", "slo": ["ttft_p99<1s", "tpot<20ms"], "burstiness": 0.5},
        {"k": 3, "acceptance_length": 2.5, "gpus": "1,2", "hardware": ["H100", "L40S"]},
        {"acceptance_by_position": "0.8 0.5", "rps": 2, "concurrency": 16},
    ],
)
@pytest.mark.long
def test_it_takes_any_question_that_recommend_takes(options, tmp_path):
    answer, page = written(known_fit(doubt=0.03), tmp_path, draws=200, **options)
    assert page.select_one(".decision").text == answer.decision
    assert bool(page.select(".missed")) == (answer.best is None) == (options.get("rps") in (50, 5000))
    assert "Best k by load and acceptance" in headings(page)


def test_the_reference_fit_needs_no_options(tmp_path):
    answer, page = written(bayes_sd.load("reference"), tmp_path, draws=200)
    assert answer.command.startswith("vllm serve")
    assert "most measured: --model" in page.select_one(".warnings").text
    assert "none of your runs" in page.select_one("#runs").text


def test_a_model_that_fits_nowhere_still_gets_a_page(tmp_path):
    _, page = written(bayes_sd.load("reference"), tmp_path, model="Llama-3.3-70B", hardware="L4", gpus=1)
    assert "Nothing meets this" in page.p.text
    assert not headings(page)


def test_the_command_prints_the_decision_and_bad_input_keeps_the_old_page(tmp_path):
    fit, page = tmp_path / "fit.nc", tmp_path / "report.html"
    known_fit(Server(speculators=())).save(fit)
    result = CliRunner().invoke(main, ["report", str(fit), "-o", str(page), "--rps", "2"])
    assert "vllm serve Qwen/Qwen3-8B" in result.stdout
    assert "<code>bayes-sd recommend fit.nc --rps 2</code>" in page.read_text()
    before = page.read_bytes()
    for bad in (["--slo", "fast"], ["--rps", "-1"], ["--k", "x"], ["-o", str(tmp_path)], ["-o", str(fit)]):
        result = CliRunner().invoke(main, ["report", str(fit), "-o", str(page), *bad])
        assert result.exit_code == 2, result.output
    assert page.read_bytes() == before


def downloaded(link):
    return pd.read_csv(io.BytesIO(base64.b64decode(link["href"].partition(",")[2])))


def test_it_says_when_it_was_written_and_what_it_leaves_out(two_gpus, tmp_path, monkeypatch):
    monkeypatch.setattr("bayes_sd.reporting.page._ROWS_SAVED", 5)
    question = {"hardware": "H200", "rps": 4, "slo": "tpot<40ms", "price": "H100=2,H200=3", "draws": 200}
    answer, page = written(two_gpus, tmp_path, **question)
    assert "A GPU-hour costs: H200 $3." in page.select_one("#question").text
    assert abs((date.today() - date.fromisoformat(page.time.text)).days) <= 1
    assert page.select_one(".basis").text == answer.basis and "mean TPOT under 40 ms" in page.p.text
    link = page.select_one("#why a[download]")
    assert (link.text, len(downloaded(link))) == ("Download the first 5", 5)
    assert f"of {len(answer.candidates)} candidates" in link.parent.text


def test_it_counts_the_runs_inside_their_bands():
    posterior = known_posterior(doubt=0.03, noise=0.02)
    assert Evidence(posterior).coverage(Predictor(posterior), 0.9) == (25, 25, 25)
    posterior.runs.loc[posterior.runs.index[:3], "latency_s"] *= 2
    # A run that has only a TPOT is counted by that.
    posterior.runs.loc[posterior.runs.index[3], ["latency_s", "tpot_s"]] = [np.nan, 1.0]
    assert Evidence(posterior).coverage(Predictor(posterior), 0.9) == (21, 25, 25)


@pytest.mark.parametrize(("acceptance", "alpha"), [({}, 0.7), ({"alpha": 0.65}, 0.65)])
@pytest.mark.long
def test_the_map_marks_the_readers_load_and_acceptance(acceptance, alpha, tmp_path):
    _, page = written(known_fit(), tmp_path, rps=17, replicas=3, draws=100, **acceptance)
    layout = json.loads(page.select("#speculation script")[1].text)["layout"]
    (outline,) = layout["shapes"]
    assert layout["xaxis"]["ticktext"][round(outline["x0"] + 0.5)] == "17"
    assert layout["yaxis"]["ticktext"][round(outline["y0"] + 0.5)] == str(alpha)


def test_the_reference_is_not_said_to_lack_what_was_given(tmp_path):
    question = {"model": "Qwen/Qwen3-8B", "input_tokens": 700, "output_tokens": 200, "rps": 2, "k": 2}
    fit = bayes_sd.load("reference")
    _, page = written(fit, tmp_path, hardware=["H100", "H200"], gpus=1, draws=200, **question)
    assert page.select_one(".basis").text.startswith("None of your runs backs this")
    assert "was not given" not in page.text and "Never measured in this fit" not in page.text
    assert (tmp_path / "report.html").stat().st_size < 10e6
