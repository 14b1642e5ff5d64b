import gzip
import os
import re

import openpyxl
import pandas as pd
import pytest

from bayes_sd.errors import BayesSDWarning, InputError
from bayes_sd.runs import read_table, reading, to_csv_text, validate_runs, write_table

pytestmark = pytest.mark.filterwarnings("error")

CLEAN = """\
model,hardware,method,k,acceptance_by_position,workload,input_tokens,output_tokens,concurrency,latency_s,ttft_s
Qwen3-8B,H100,none,0,,café,1024,128,1,1.234,0.0355
Qwen3-8B,H100,eagle,2,0.75 0.5,café,2048,128,8,2.5,0.103272
"""
GERMAN = CLEAN.replace(",", ";").replace(".", ",")
HEADER, FIRST, SECOND = CLEAN.splitlines()


def read(tmp_path, content):
    path = tmp_path / "runs.csv"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return validate_runs(read_table(path)).drop(columns="source")


SAVED = {
    "tabs": CLEAN.replace(",", "\t"),
    "semicolons and decimal commas": GERMAN,
    "thousands, German": GERMAN.replace("1024", "1.024").replace("2048", "2.048"),
    "thousands, English": CLEAN.replace("1024", '"1,024"').replace("2048", '"2,048"'),
    "thousands, French": GERMAN.replace("1024", "1\u202f024").replace("2048", "2 048,0"),
    "thousands, Swiss": CLEAN.replace("1024", "1’024").replace("2048", "2'048.00"),
    "exponents": GERMAN.replace("0,0355", "3,55E-02"),
    "quoted decimal commas": re.sub(r"(?<=,)(\d)\.(\d+)(?=,|\n)", r'"\1,\2"', CLEAN),
    "byte-order mark and CRLF": CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
    "UTF-16": CLEAN.encode("utf-16"),
    "Windows-1252": CLEAN.encode("cp1252"),
    "accents as macOS stores them": CLEAN.replace("é", "e\N{COMBINING ACUTE ACCENT}", 1),
    "case and spaces": CLEAN.replace(HEADER, HEADER.upper().replace("_", " ")).replace(",", " , "),
    "title and empty rows": f"Runs of May, on one H100\n\n{HEADER}\n,,,,\n{FIRST}\n\n{SECOND}\n,,\n",
    "sep line": "sep=;\n" + GERMAN,
    "two files joined": f"{HEADER}\n{FIRST}\n{HEADER}\n{SECOND}",
    "empty columns": CLEAN.replace("\n", ",,\n"),
    "milliseconds": CLEAN.replace("ttft_s", "TTFT (ms)")
    .replace("0.0355", "35.5")
    .replace("0.103272", "103.272"),
    "units in cells": CLEAN.replace("0.0355", "35.5 ms").replace("0.103272", "0.103272 s"),
    "a row of units": CLEAN.replace(FIRST, ",,,-,-,,tokens,tokens,,[s],s\n" + FIRST),
    "units in their own row": CLEAN.replace("_s", "")
    .replace(FIRST, ",,,,,,,,,s,ms\n" + FIRST)
    .replace("0.0355", "35.5")
    .replace("0.103272", "103.272"),
    "gzip": gzip.compress(CLEAN.encode("utf-16")),
    "n/a for blank": CLEAN.replace(",0,,", ",0,N/A,"),
}


@pytest.mark.parametrize("name", SAVED)
def test_a_table_as_people_save_it_gives_the_same_runs(tmp_path, name):
    clean = read(tmp_path, CLEAN)
    assert clean["latency_s"].tolist() == [1.234, 2.5]
    pd.testing.assert_frame_equal(read(tmp_path, SAVED[name]), clean, check_exact=True)


@pytest.mark.parametrize("line", ["Measured on a shared host", "Average,H100,eagle,1,,x,1536,128,4,1.9,0.07"])
def test_a_note_or_a_total_is_left_out_with_a_warning(tmp_path, line):
    with pytest.warns(BayesSDWarning, match="row 4: left out"):
        assert len(read(tmp_path, CLEAN + line)) == 2


REFUSED = {
    "row 6, column latency_s: -2.5": f"Title\n\n{HEADER}\n{FIRST}\n\n{SECOND.replace('2.5', '-2.5')}",
    "row 3: 12 cells under 11 headings": CLEAN.replace("2.5", "2,5"),
    "row 3: 10 cells .* cut off": CLEAN[:-10],
    "row 2: a quote is never closed": CLEAN.replace("café", '"café', 1),
    "'latency_s' and 'Latency_ms' both give latency_s": CLEAN.replace("ttft_s", "Latency_ms"),
    "row 2: the unit 'ms' contradicts the heading 'ttft_s'": CLEAN.replace(FIRST, ",,,,,,,,,s,ms\n" + FIRST),
    "no runs": HEADER,
    "empty": " \n",
    "binary": b"\x89PNG\r\n\x1a\n\0\0",
    "damaged or cut off": gzip.compress(CLEAN.encode())[:-20],
    "damaged or cut-off .xlsx": b"PK\x03\x04 and no more",
    "damaged or cut-off Parquet": b"PAR1 and no more",
}


@pytest.mark.parametrize("cause", REFUSED)
def test_a_bad_table_names_the_file_and_the_cause(tmp_path, cause):
    with pytest.raises(InputError, match=f"runs.csv.*{cause}"):
        read(tmp_path, REFUSED[cause])


SERVER = "model;hardware;concurrency;output_tokens;"


def cells(tmp_path, headings, *rows):
    table = read(tmp_path, SERVER + "\nQwen3-8B;H100;1;128;".join([headings, *rows]))
    return table[["input_tokens", "latency_s"]].to_numpy().tolist()


@pytest.mark.parametrize("mark", ".,")
def test_a_prompt_of_about_one_token_or_a_million_shows_the_thousands_separator(tmp_path, mark):
    for prompt, tokens in (("1_024", 1024), ("1_024_000", 1_024_000)):
        row = f"{prompt};1_234".replace("_", mark)
        assert cells(tmp_path, "input_tokens;latency_ms", row) == [[tokens, 1.234]]


def test_three_decimals_are_decimals_unless_their_column_also_has_numbers_without(tmp_path):
    assert cells(tmp_path, "input_tokens;latency_s", "512;1.250", "64;2.000") == [[512, 1.25], [64, 2]]
    with pytest.raises(InputError, match=r"row 3, column latency_s: '2.500' could have a decimal mark"):
        cells(tmp_path, "input_tokens;latency_ms", "512;950", "64;2.500")


def test_a_column_with_both_decimal_marks_settles_nothing(tmp_path):
    with pytest.raises(InputError, match=r"row 4, column latency_s: '1.234' could have a decimal mark"):
        cells(tmp_path, "input_tokens;latency_ms", "512;950.5", "512;950,5", "64;1.234")


def test_counts_with_and_without_three_decimals_are_thousands(tmp_path):
    rows = ("512;900;1.234", "64;36.000;2.345")
    assert cells(tmp_path, "input_tokens;requests;latency_ms", *rows) == [[512, 1.234], [64, 2.345]]


@pytest.mark.parametrize("text", ["1,23,456", "12,34.5", "1.2.3", "1 2"])
def test_digits_in_wrong_groups_are_no_number(tmp_path, text):
    with pytest.raises(InputError, match="is not a number"):
        cells(tmp_path, "input_tokens;latency_s", f"{text};1.5")


@pytest.mark.parametrize(
    "text", ["alpha (%)\n80\n0.5", "alpha\n%\n80\n0.5", "alpha (%)\n80%\n0.5%", "alpha (%)\n0.8\n0.005"]
)
def test_percentages(tmp_path, text):
    (tmp_path / "a.csv").write_text(text)
    assert read_table(tmp_path / "a.csv")["alpha"].tolist() == [0.8, 0.005]


@pytest.mark.parametrize("delimiter", ";\t|")
def test_the_delimiter_is_found_below_a_title_with_commas_even_if_no_heading_is_ours(tmp_path, delimiter):
    rows = "".join(f"{hour}{delimiter}{hour},5\n" for hour in range(4))
    (tmp_path / "a.csv").write_text(f"Monday, May 4, 2026\nZeit{delimiter}Last\n{rows}")
    assert read_table(tmp_path / "a.csv")["last"].tolist() == [0.5, 1.5, 2.5, 3.5]


def test_utf_8_is_never_taken_for_another_encoding(tmp_path):
    (tmp_path / "a.csv").write_bytes("model,workload\nQwen,€5\n".encode())
    assert read_table(tmp_path / "a.csv")["workload"].tolist() == ["€5"]


def test_too_many_rows_are_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(reading, "MAX_ROWS", 1)
    with pytest.raises(InputError, match="limit of 1 rows"):
        read(tmp_path, CLEAN)


def test_a_workbook_is_searched_for_the_sheet_with_the_runs(tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["Read me first"])
    sheet = book.create_sheet("data")
    for row in (
        ["Title"],
        [],
        [None, "Model", "latency_ms", "k"],
        [None, "a", 1.234, 2],
        [None, "b", "2,5", 3],
    ):
        sheet.append(row)
    book.save(tmp_path / "book.xlsx")
    assert read_table(tmp_path / "book.xlsx").to_dict("index") == {
        4: {"model": "a", "latency_s": 0.001234, "k": 2},
        5: {"model": "b", "latency_s": 0.0025, "k": 3},
    }


def test_a_table_with_other_columns_is_read_too(tmp_path):
    (tmp_path / "traffic.csv").write_text("Traffic on Monday\nHour of day;Load\n0;1,5\n1;12,25\n")
    assert read_table(tmp_path / "traffic.csv").to_dict("list") == {
        "hour_of_day": [0, 1],
        "load": [1.5, 12.25],
    }


@pytest.mark.parametrize("suffix", [".csv", ".tsv", ".xlsx", ".parquet"])
def test_what_is_written_reads_back_the_same(tmp_path, suffix):
    runs = validate_runs(read(tmp_path, CLEAN).assign(workload=["=1+1", '\'-é, "b"'], ticket=["007", "12"]))
    write_table(runs, tmp_path / f"out{suffix}")
    pd.testing.assert_frame_equal(
        validate_runs(read_table(tmp_path / f"out{suffix}")), runs, check_exact=True
    )


def test_text_does_not_become_a_formula(tmp_path):
    frame = pd.DataFrame({"note": ["=1+1", "@x"], "gain": [-1.5, 2.0]})
    assert to_csv_text(frame) == "note,gain\n'=1+1,-1.5\n'@x,2\n"
    write_table(frame, tmp_path / "out.xlsx")
    assert openpyxl.load_workbook(tmp_path / "out.xlsx").active["A2"].data_type == "s"


@pytest.mark.parametrize(("typed", "saved"), [("~/a.csv", "home/a.csv"), ("~old runs.csv", "~old runs.csv")])
def test_a_tilde_means_the_same_for_writing_and_reading(tmp_path, monkeypatch, typed, saved):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    write_table(pd.DataFrame({"k": [3]}), typed)
    assert (tmp_path / saved).read_text() == "k\n3\n"
    assert read_table(typed)["k"].tolist() == [3]


def test_writing_goes_through_a_link_and_leaves_a_pipe_alone(tmp_path):
    (tmp_path / "latest.csv").symlink_to("may.csv")
    write_table(pd.DataFrame({"k": [3]}), tmp_path / "latest.csv")
    assert (tmp_path / "may.csv").read_text() == "k\n3\n"
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(InputError, match="it is a pipe"):
        write_table(pd.DataFrame({"k": [3]}), tmp_path / "pipe")
    assert (tmp_path / "pipe").is_fifo()
