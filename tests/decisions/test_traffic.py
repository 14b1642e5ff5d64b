import datetime

import pandas as pd
import pytest

from bayes_sd import InputError
from bayes_sd.readers.traffic.curve import read_traffic

# Each is 1.5, 20 and 1,200 requests/s, for an hour each.
SAME_CURVE = {
    "clean": "time,rps\n2026-03-02 23:00,1.5\n2026-03-03 00:00,20\n2026-03-03 01:00,1200",
    "grafana": 'sep=,\r\n"Time","sum(rate(x_total[5m]))"\r\n1772409600000,1.50 req/s\r\n'
    "1772413200000,20 req/s\r\n1772416800000,1.20K req/s",
    "german": "Last am Montag\n\nZeit;Anfragen (req/s)\n"
    "02.03.2026 23:00;1,5\n03.03.2026 00:00;20\n03.03.2026 01:00;1.200,0",
    "american": "Date,QPS\n3/2/26 11:00 PM,1.5\n3/3/26 12:00 AM,20\n3/3/26 1:00 AM,1200",
    "clock over midnight": "time\trate\n23:00\t1.5\n0:00\t20\n1:00\t1200",
    "newest first": "timestamp,rps\n1772416800,1200\n1772413200,20\n1772409600,1.5",
    "date beside time": "date,time,rps\n2026-03-02,23:00,1.5\n2026-03-03,00:00,20\n2026-03-03,01:00,1200",
    "day beside hour": "day,hour,rps\n1,23,1.5\n2,0,20\n2,1,1200",
    "per minute": "hour,requests/min\n0,90\n1,1200\n2,72000",
    "units in cells": "minute,load\n0,90 req/m\n60,20/s\n120,1200 rps",
    "clocks change": "time,rps\n2026-10-25T02:00+02:00,1.5\n"
    "2026-10-25T02:00+01:00,20\n2026-10-25T03:00+01:00,1200",
    "spreadsheet days": "time,rps\n46083.0,1.5\n46083.0416667,20\n46083.0833333,1200",
    "per day": "hour,Requests per day\n0,129600\n1,1728000\n2,103680000",
    "a row of units": "time,load\nh,req/min\n0,90\n1,1200\n2,72000",
    "beside tokens": "hour,tokens_per_second,requests_per_second\n0,9,1.5\n1,9,20\n2,9,1200",
    "grafana, unformatted": '"Time","sum(increase(vllm:request_success_total[10m]))"\n'
    "1772409600000,900\n1772413200000,12000\n1772416800000,720000",
    "grafana, per minute": '"Time","chat"\n2026-03-02 23:00:00,90 req/m\n2026-03-03 00:00:00,1.20K req/m\n'
    "2026-03-03 01:00:00,72K req/m",
    "other columns": "note,time,rps,errors\na,09:00,1.5,0\nb,10:00,20,1\nc,11:00,1200,0\nTotal,,1221.5,1",
}


def read(tmp_path, text, column=None):
    (tmp_path / "traffic.csv").write_text(text)
    return read_traffic(tmp_path / "traffic.csv", column)


@pytest.mark.filterwarnings("ignore::bayes_sd.BayesSDWarning")
@pytest.mark.parametrize("form", SAME_CURVE)
def test_forms_of_one_curve(tmp_path, form):
    curve = read(tmp_path, SAME_CURVE[form])
    assert (curve.edges - curve.edges[0]).tolist() == [0, 3600, 7200, 10800]
    assert curve.rps == pytest.approx([1.5, 20, 1200])
    assert not curve.warnings


@pytest.mark.parametrize(
    "times", [pd.date_range("2026-03-02", periods=2, freq="h"), map(datetime.time, (8, 9))]
)
def test_a_workbook(tmp_path, times):
    pd.DataFrame({"Time": list(times), "Requests/s": [1, 2]}).to_excel(tmp_path / "traffic.xlsx", index=False)
    curve = read_traffic(tmp_path / "traffic.xlsx")
    assert (curve.edges[-1] - curve.edges[0], curve.rps.tolist()) == (7200, [1, 2])


def test_several_series_are_chosen_or_added(tmp_path):
    text = "Time,Pod A,Pod B\n00:00,1,10\n01:00,2,"
    with pytest.raises(InputError, match=r"say which column.*pod_a, pod_b"):
        read(tmp_path, text)
    assert read(tmp_path, text, "Pod A=rps").rps.tolist() == [1, 2]
    assert read(tmp_path, text, "all=req/s").rps.tolist() == [11, 2]


@pytest.mark.parametrize(
    ("heading", "column", "rps"),
    [
        ("Number of requests", None, [2, 6, 1]),
        ("Sum", "Sum=count", [2, 6, 1]),
        ("Sum", "all=requests_per_hour", [1, 3, 0.5]),
        ("requests_total", "requests_total=counter", [4, 1, 1]),
    ],
)
def test_counts_become_rates(tmp_path, heading, column, rps):
    assert read(tmp_path, f"time,{heading}\n08:00,3600\n08:30,10800\n09:00,1800", column).rps.tolist() == rps


@pytest.mark.parametrize("mark", ".,")
@pytest.mark.parametrize("heading", ["Number of requests", "Requests per hour"])
def test_counts_are_whole_so_a_mark_in_them_parts_thousands(tmp_path, heading, mark):
    assert read(tmp_path, f"hour;{heading}\n0;900\n1;36{mark}000").rps.tolist() == [0.25, 10]


def test_public_hourly_counts(shared):
    assert read_traffic(shared / "cases/answers/counts.csv").rps.tolist() == [1, 2, 10]


def test_grafanas_download_for_excel(tmp_path):
    text = '"Time"\t"{pod=""a""}"\r\n2026-03-02 09:00:00\t2 req/s\r\n2026-03-02 09:05:00\t3 req/s'
    (tmp_path / "panel.csv").write_text(text, "utf-16")
    assert read_traffic(tmp_path / "panel.csv", '{pod="a"}').rps.tolist() == [2, 3]


def test_a_date_that_reads_two_ways_is_not_guessed(tmp_path):
    curve = read(tmp_path, "time,rps\n03/02/2026 09:00,1\n03/02/2026 10:00,2")
    assert curve.origin is None and curve.edges[0] == 9 * 3600 and "day or month first" in curve.warnings[0]


def test_a_gap_holds_the_last_rate_and_says_so(tmp_path):
    curve = read(tmp_path, "hour,rps\n0,1\n1,2\n2,\n3,4")
    assert (curve.edges / 3600).tolist() == [0, 1, 3, 4]
    assert "no rate" in curve.warnings[0] and "120 minutes after row 3" in curve.warnings[1]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("time,rps\n0,1\n5,2\n10,3", "hours, minutes or seconds"),
        ("hour,requests\n0,100\n1,200", "a count for each interval or a rate"),
        ("hour,Sum\n0,100\n1,200", "--column sum=UNIT"),
        ("hour,requests_total\n0,100\n1,200", "--column requests_total=UNIT"),
        ("hour,cost_per_hour\n0,100\n1,200", "--column cost_per_hour=UNIT"),
        ("hour,tokens_per_second\n0,100\n1,200", "does not count requests"),
        ("hour,sum(rate(vllm:generation_tokens_total[5m]))\n0,100\n1,200", "does not count requests"),
        ("hour,sum(rate(vllm:request_success_total[5m])) * 60\n0,100\n1,200", "=UNIT"),
        ("hour,request_count\n" + "".join(f"{n},{n}00\n" for n in range(8)), "may be a running total"),
        ("hour,request_count\n0,5\n1,2\n2,3\n2.1,4", "intervals of unclear length"),
        ("hour,rps\n0,1\n0,2\n1,3", "rows 2 and 3: one time has two rates"),
        ("hour,rps\n0,1\n1,-2", "row 3, column rps"),
        ("hour,load\n0,1 MB/s\n1,2 MB/s", "not a request rate"),
        ('hour,rps\n0,"1,200"\n1,"1,300"', "decimal mark or a thousands separator"),
        ("hour;rps\n0;900\n1;1.200", "decimal mark or a thousands separator"),
        ("time,rps\n2026-03-02 00:00,1\nlunch,2", "row 3, column time"),
        ("time,rps\n13/03/2026 00:00,1\n03/14/2026 00:00,2", "is not a time like the others"),
        ("time,rps\n2026-03-02,1\n2062-03-03,2", "past the limit"),
        ("hour,rps\n0,0\n1,0", "every rate is 0"),
        ("00:00,1\n01:00,2\n02:00,3", "no headings"),
        ("rps\n1\n2", "needs a time column"),
    ],
)
def test_what_is_unclear_is_refused_with_its_cause(tmp_path, text, cause):
    with pytest.raises(InputError, match=cause):
        read(tmp_path, text)
