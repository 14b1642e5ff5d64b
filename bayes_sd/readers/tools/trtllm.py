"""The report that `trtllm-bench` prints. It sends every request at once, or keeps a number in flight."""

import re
from pathlib import Path

from bayes_sd.readers.logs.server_arguments import engine_name, server_arguments, unquantised_precision
from bayes_sd.readers.records import (
    PERCENTILES,
    Contents,
    Record,
    ToolRun,
    burst_or_load,
    known,
    new_run,
    read_each,
    run_places,
    time_columns,
)
from bayes_sd.runs.columns import snake_case

_HEADING = re.compile(r"= (?:PYTORCH BACKEND|ENGINE DETAILS)", re.IGNORECASE)
_FIELD = re.compile(r"^[ \t]*([A-Z\[][^:\n]{1,60}):[ \t]+(\S+)[ \t\r]*$", re.MULTILINE)
_COMMAND_CAP = re.compile(r"--concurrency[ =](\d{1,9})\b")
_MEANS = {
    "latency": "average_request_latency_ms",
    "ttft": "average_time_to_first_token_ttft_ms",
    "tpot": "average_time_per_output_token_tpot_ms",
}
# Signs that there was no cap: the slowest request took this share of the whole run or, where that is not
# printed, this share of the requests was in flight on average.
_WHOLE_RUN, _MOSTLY_IN_FLIGHT = 0.95, 0.75


def is_report(text: str) -> bool:
    return "= PERFORMANCE OVERVIEW" in text and _HEADING.search(text) is not None


def read_reports(text: str, path: Path) -> Contents:
    before, *reports = _HEADING.split(text.replace("\N{NO-BREAK SPACE}", " "))
    places = run_places(path, len(reports))
    return read_each(zip([before, *reports], reports, places, strict=False), lambda parts: _read(*parts))


def _read(above: str, text: str, place: str) -> ToolRun:
    fields = {snake_case(name): value for name, value in reversed(_FIELD.findall(text)) if value != "None"}
    report = Record(fields, place)
    sent, duration = report.required("number_of_requests"), report.required("total_latency_ms") / 1000
    run = new_run(report, sent, None)
    for metric, mean in _MEANS.items():
        keys = {"mean": mean} | {f"p{p}": f"{metric}_p{p}" for p in PERCENTILES}
        run.add(time_columns(metric, report, keys, 1000))
    quantised = report.text("quantization")
    version = report.text("tensorrt_llm_version") or ""
    run.add({"precision": None if quantised else unquantised_precision(report.text("dtype"))})
    run.add(server_arguments(fields))
    run.add(
        {
            "model": report.text("model"),
            "engine": engine_name("trtllm", version),
            "max_num_seqs": report.number("max_runtime_batch_size"),
            "max_num_batched_tokens": report.number("max_runtime_tokens"),
            "input_tokens": report.required("average_input_length_tokens"),
            "output_tokens": report.required("average_output_length_tokens"),
            "achieved_rps": report.number("request_throughput_req_sec"),
            "duration_s": duration,
            "acceptance_length": report.number("al_average"),
        }
    )
    if re.search("DECODING STATISTICS|decoding_type|DecodingConfig", above + text):
        run.defaults |= known({"k": next(iter(re.findall(r"max_draft_len\W+(\d+)", above)[-1:]), None)})
    else:
        run.defaults["k"] = 0
    in_flight, slowest = report.number("number_of_concurrent_requests") or 0, report.number("latency_maximum")
    was_one_wave = slowest / 1000 > _WHOLE_RUN * duration if slowest else in_flight > _MOSTLY_IN_FLIGHT * sent
    if caps := _COMMAND_CAP.findall(above):
        run.add(burst_or_load(run, float("inf"), float(caps[-1]), sent))
    elif was_one_wave:
        run.add(burst_or_load(run, float("inf"), None, sent))
    elif 0 < in_flight < sent:
        run.defaults |= {"arrivals": "closed", "concurrency": max(round(in_flight), 1)}
        run.flags.append(
            ("concurrency", "the cap is not printed; unless set, it is the mean number in flight")
        )
    return run
