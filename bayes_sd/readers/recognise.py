"""Choosing a reader by what a file holds. A new format is a module, and a line in one of these lists."""

import re
from codecs import BOM_UTF8
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pandas as pd

from bayes_sd.errors import InputError
from bayes_sd.files import MAX_TEXT_BYTES, has_nuls, read_start, read_text, size_of
from bayes_sd.readers.documents import is_json, is_yaml, parse_json, parse_large_json, parse_yaml, whole
from bayes_sd.readers.logs import server_notes, transcripts
from bayes_sd.readers.manifest.mapping import FieldMapping, FieldsMissing, map_columns, map_documents
from bayes_sd.readers.manifest.proposal import UnknownFormat, propose_mapping
from bayes_sd.readers.metrics import dump, series
from bayes_sd.readers.records import SUMMARY, Contents, Record, ToolRun, Unrelated, read_each, run_places
from bayes_sd.readers.tools import (
    aiperf,
    evalscope,
    guidellm,
    guidellm_csv,
    inference_perf,
    inferencex,
    llama_benchy,
    llm_d,
    llmperf,
    sglang,
    trtllm,
    vllm,
)
from bayes_sd.runs.cells import tidy
from bayes_sd.runs.columns import RESULT_COLUMNS
from bayes_sd.runs.header import Row
from bayes_sd.runs.numbers import plain_spellings
from bayes_sd.runs.reading import (
    BINARY_TABLE_STARTS,
    read_cells,
    read_table,
    table_from_rows,
    text_rows,
)

type Read = Contents | pd.DataFrame
type ReadRecords = Callable[[list[Record], Path], Read]

# How far below a title a tool's CSV header is looked for.
_TITLE_ROWS = 10
_UNKNOWN = "not a run table, nor a result in a known format; a manifest can map its fields to our columns"


def _one_report(read: Callable[[Record, Path], Contents]) -> ReadRecords:
    def read_only_one(records: list[Record], path: Path) -> Contents:
        if len(records) > 1:
            raise InputError(f"{path}: {len(records)} reports joined in one file; keep each in its own")
        return read(records[0], path)

    return read_only_one


def _read_flat_results(records: list[Record], path: Path) -> Contents:
    """vLLM and SGLang both append to a file, and may share one."""

    def read(record: Record) -> ToolRun:
        if not isinstance(record.data, dict):
            raise record.error("not a benchmark result")
        return sglang.read_result(record) if sglang.is_result(record.data) else vllm.read_result(record)

    vllm.check_is_no_warm_up(path)
    contents = read_each(records, read)
    vllm.name_sweep(contents, path)
    return contents


def _read_prometheus(answers: list[Record], path: Path) -> Contents:
    found = [each for answer in answers for each in series.series_in(answer.data, answer.place)]
    if not found:
        raise InputError(f"{path}: an answer of Prometheus, with no vLLM metric in it")
    return Contents(series=found)


def _is_run_table(data: dict[str, Any]) -> bool:
    return "model" in data and not data.keys().isdisjoint(RESULT_COLUMNS)


def _read_run_table(records: list[Record], path: Path) -> pd.DataFrame:
    if not all(isinstance(record.data, dict) for record in records):
        raise InputError(f"{path}: {_UNKNOWN}")
    return pd.DataFrame([record.data for record in records], pd.RangeIndex(1, len(records) + 1), dtype=object)


# The first whose test passes, on a file's first object or on its header, reads the file.
_JSON_FORMATS: tuple[tuple[Callable[[dict[str, Any]], bool], ReadRecords], ...] = (
    (series.is_answer, _read_prometheus),
    (vllm.is_no_serving_result, vllm.refuse),
    (sglang.is_result, _read_flat_results),
    (vllm.is_result, _read_flat_results),
    (aiperf.is_request, aiperf.read_requests),
    (llmperf.is_result, llmperf.read_results),
    (llm_d.is_report, llm_d.read_reports),
    (_is_run_table, _read_run_table),
    (llama_benchy.is_report, _one_report(llama_benchy.read_report)),
    (guidellm.is_report, _one_report(guidellm.read_report)),
    (aiperf.is_summary, _one_report(aiperf.read_summary)),
    (inference_perf.is_report, _one_report(inference_perf.read_report)),
    (inferencex.is_aggregate, inferencex.read_aggregates),
    (evalscope.is_result, evalscope.read_results),
    (server_notes.is_notes, _one_report(server_notes.read_notes)),
)
_CSV_FORMATS: tuple[tuple[Callable[[list[str]], object], Callable[[list[Row], Path], Contents]], ...] = (
    (guidellm_csv.header_rows, guidellm_csv.read_csv),
    (aiperf.is_csv, aiperf.read_csv),
    (vllm.is_summary_csv, vllm.read_summary_csv),
    (llama_benchy.is_csv, llama_benchy.read_csv),
)


def has_printed_results(path: Path) -> bool:
    """Whether a page of notes is worth reading."""
    try:
        return transcripts.has_results(text := read_text(path)) or trtllm.is_report(text)
    except InputError:
        return False


def read_file(path: Path, mapping: FieldMapping | None = None) -> Read:
    """What a tool or a server wrote, or a run table that has not been validated."""
    if mapping is None:
        return _read_known(path)
    try:
        return _read_mapped(path, mapping)
    except InputError as unmapped:
        # Among the files that a mapping covers there may be logs and tools' results.
        try:
            read = _read_known(path)
        except Unrelated:
            raise
        except InputError:
            raise unmapped from None
        if isinstance(read, pd.DataFrame) and not isinstance(unmapped, FieldsMissing):
            raise
        return read


def _read_mapped(path: Path, mapping: FieldMapping) -> pd.DataFrame:
    text = "" if read_start(path).startswith(BINARY_TABLE_STARTS) else read_text(path)
    if is_json(text) or is_yaml(text, path):
        documents = whole(parse_json(text, path)) if is_json(text) else [parse_yaml(text, path)]
        table = map_documents(documents, mapping, path)
    else:
        table = map_columns(read_cells(path, headings=mapping.fields.values()), mapping, path)
    table = tidy(table, str(path), every_column=True).dropna(how="all")
    # In a table with a source column, a blank k is asked for. In a typed one it would mean no speculation.
    return table if "source" in table else table.assign(source=[f"{path} row {row}" for row in table.index])


def _read_known(path: Path) -> Read:
    start = read_start(path)
    if start.startswith(BINARY_TABLE_STARTS):
        return read_table(path)
    is_large = size_of(path, MAX_TEXT_BYTES) > MAX_TEXT_BYTES
    if is_large and start.removeprefix(BOM_UTF8).lstrip().startswith(b"{"):
        return _read_json(parse_large_json(path), path)
    if (is_large or has_nuls(start)) and (log := transcripts.read_large_log(path)):
        return log
    text = read_text(path)
    if transcripts.has_results(text):
        return transcripts.read_transcript(text, path)
    if is_json(text):
        return _read_json(parse_json(text, path), path)
    if trtllm.is_report(text):
        return trtllm.read_reports(text, path)
    if inference_perf.is_config(text, path):
        raise Unrelated(f"{path}: inference-perf's configuration, which is read with its stage files")
    if is_yaml(text, path):
        return _read_json([parse_yaml(text, path)], path)
    if dump.is_metrics(text):
        return dump.read_metrics(text, path)
    if transcripts.is_log(text):
        return transcripts.read_transcript(text, path)
    if {".json", ".jsonl"} & set(map(str.lower, path.suffixes[-2:])):
        return _read_json(parse_json(text, path), path)
    if re.search(r"Namespace\(|Traffic request rate:|llama-benchy \(", text):
        raise InputError(f"{path}: a benchmark's output that ends before any result")
    return _read_delimited(text, path)


def _read_delimited(text: str, path: Path) -> Read:
    rows = text_rows(text, path)
    for position, (_, cells) in enumerate(rows[:_TITLE_ROWS]):
        for is_header, read in _CSV_FORMATS:
            if is_header(cells):
                contents = read(_with_plain_numbers(rows[position:]), path)
                if not contents.runs and not contents.refused:
                    raise InputError(f"{path}: there are no runs in it")
                return contents
    return table_from_rows(rows, path, unknown=_UNKNOWN)


def _with_plain_numbers(rows: list[Row]) -> list[Row]:
    """A spreadsheet saves a tool's CSV again with its own decimal mark and thousands separators."""
    plain = plain_spellings({cell for _, cells in rows for cell in cells})
    return [(number, [plain.get(cell, cell) for cell in cells]) for number, cells in rows]


def _read_json(documents: list[Any], path: Path) -> Read:
    items = [
        item
        for document in documents
        for item in (document if isinstance(document, list) else [document])
        if not isinstance(item, InputError)
    ]
    first = items[0] if items and isinstance(items[0], dict) else {}
    read = next((read for is_format, read in _JSON_FORMATS if is_format(first)), None)
    if read is None:
        whole(documents)
        raise UnknownFormat(f"{path}: {_UNKNOWN}", propose_mapping(documents[0]))
    try:
        contents = read(list(map(Record, items, run_places(path, len(items)))), path)
    except InputError:
        whole(documents)  # Damage is the likelier cause, since what parsed before it may be a fragment.
        raise
    if isinstance(contents, pd.DataFrame):
        whole(documents)
        return contents
    contents.refused += [str(document) for document in documents if isinstance(document, InputError)]
    if isinstance(documents[0], list):
        contents.rank = SUMMARY  # A sweep's summary.json lists the runs of the files beside it.
    return contents
