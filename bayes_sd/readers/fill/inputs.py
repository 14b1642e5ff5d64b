"""Giving each input the settings and the server reports that apply to it."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from typing import Any

import numpy as np
import pandas as pd

from bayes_sd.catalogue import Catalogue
from bayes_sd.readers.fill import blanks, replicas, speculation
from bayes_sd.readers.find import File
from bayes_sd.readers.logs.pools import pool_columns
from bayes_sd.readers.manifest.settings import MODEL_CONFIG, Settings
from bayes_sd.readers.model_config import read_model_config
from bayes_sd.readers.read import Input, Table
from bayes_sd.readers.records import COPIES, DRAFTED_K, IF_MIXTURE, ROLE, SCHEDULE, ServerReport, ToolRun
from bayes_sd.readers.repeats import merge_printed_copies
from bayes_sd.runs.columns import ACCEPTANCE_COLUMNS, COLUMNS, ENGINES, NUMBER_COLUMNS, SIZE_COLUMNS


def complete_inputs(
    inputs: list[Input], settings: Settings, catalogue: Catalogue, skipped: list[str], *, keep_reports: bool
) -> list[str]:
    """Give every run what its file does not say. Returns notes about settings that found no use."""
    if keep_reports:
        # With no run to attach them to, `import` shows what the reports hold.
        for contents in (item.contents for item in inputs):
            contents.runs, contents.servers = [ToolRun(str(r.path), r.values) for r in contents.servers], []
            for run in contents.runs:
                run.drop(DRAFTED_K, SCHEDULE)
    servers = [(item.file, report) for item in inputs if item.file for report in item.contents.servers]
    servers = _with_pools_joined(servers)
    unused = dict.fromkeys(report.path for _, report in servers)
    read_config = cache(read_model_config)

    def complete(run: ToolRun, given: dict[str, Any], reports: list[ServerReport], *, in_table: bool) -> None:
        served_as = (run.defaults | run.values).get("model")
        if run.server:  # What the run's own file says of its server goes before the settings.
            reports = []
            unused.pop(run.server.path, None)
            blanks.add_own_server(run, run.server, served_as, catalogue)
        blanks.apply_settings(run, given, catalogue, in_table=in_table)
        if ROLE in run.values:
            run.values = pool_columns([run.values]) | run.values
            run.drop(ROLE)
        # A table's row with this column already describes one engine. Validation joins a mixture's ranks.
        is_one_engine = in_table and ENGINES in run.values
        speculation.infer_no_speculation(run)
        for path in blanks.add_server_reports(run, served_as, reports, catalogue) if reports else ():
            unused.pop(path, None)
        blanks.check_given_k(run, served_as, reports, catalogue)
        blanks.add_model_size(run, given.get(MODEL_CONFIG), catalogue, read_config)
        if is_one_engine:
            run.drop(IF_MIXTURE)
        else:
            replicas.join_ranks(run, catalogue, {name: given[name] for name in run.filled_by_settings})
        if in_table:
            run.drop(DRAFTED_K, SCHEDULE, COPIES)

    for item in (item for item in inputs if item.count):
        given = settings.for_file(item.file.path if item.file else None)
        reports = _reports_near(item.file, servers)
        for run in item.contents.runs:
            complete(run, given, reports, in_table=False)
        if item.table:
            columns = {"model", "method", "k", *SIZE_COLUMNS, *given}
            if reports:
                columns.update(("gpus", "data_parallel", "expert_parallel", ENGINES))
                columns.update(ACCEPTANCE_COLUMNS, *(report.values for report in reports))
            _complete_table(
                item.table, columns, partial(complete, given=given, reports=reports, in_table=True)
            )
    _drop_needless_flags(inputs)
    notes = merge_printed_copies([item.contents for item in inputs], catalogue, skipped)
    for run in (run for item in inputs for run in item.contents.runs):
        replicas.divide_among_engines(run)
        speculation.follow_schedule(run)
        speculation.estimate_acceptance(run)
    skipped += [f"{path}: describes a server, and no run beside it has its model and k" for path in unused]
    return settings.notes() + notes


def _drop_needless_flags(inputs: list[Input]) -> None:
    """If `--set k=0` filled some runs, it needs no warning that other runs kept their own k."""
    runs = [run for item in inputs for run in item.contents.runs]
    filled = {column for run in runs for column in run.filled_by_settings}
    for run in runs:
        run.flags = [
            flag for flag in run.flags if not (flag[0] in filled and flag[1].startswith(blanks.KEPT_OWN))
        ]


def _complete_table(table: Table, columns: set[str], complete: Callable[[ToolRun], None]) -> None:
    """`complete` reads only these columns, so rows that agree in them are completed once."""
    read = table.frame[[name for name in table.frame if name in columns]].reset_index(drop=True)
    # The user's own cells may be lists, which cannot be grouped by.
    keys = [read[name] if name in COLUMNS else read[name].astype(str) for name in read]
    groups = read.groupby(keys or np.zeros(len(read)), dropna=False, sort=False).ngroup().to_numpy()
    firsts = read.iloc[np.unique(groups, return_index=True)[1]].astype(object)
    runs = [ToolRun(table.name, row) for row in firsts.where(firsts.notna(), None).to_dict("index").values()]
    for run in runs:
        complete(run)
    filled = pd.DataFrame([run.values for run in runs], dtype=object)
    for name, values in filled.items():
        values = values.infer_objects() if name in NUMBER_COLUMNS else values
        table.frame[name] = values.take(groups).set_axis(table.frame.index)
    table.flags_by_row = [runs[group].flags for group in groups.tolist()]


def _with_pools_joined(servers: list[tuple[File, ServerReport]]) -> list[tuple[File, ServerReport]]:
    """The prefill and decode servers whose logs share a folder are one replica."""
    joined, pools = [server for server in servers if ROLE not in server[1].values], defaultdict(list)
    for file, report in servers:
        if ROLE in report.values:
            pools[report.path.absolute().parent].append((file, report))
    for (file, first), *others in pools.values():
        workers = [first.values, *(report.values for _, report in others)]
        joined.append((file, replace(first, values=pool_columns(workers))))
    return joined


def _reports_near(file: File | None, servers: list[tuple[File, ServerReport]]) -> list[ServerReport]:
    """Those in the nearest folder at or above the file that has any; failing that, those the user named."""
    if file is not None and servers:
        for folder in file.path.absolute().parents:
            if near := [report for _, report in servers if report.path.absolute().parent == folder]:
                return near
    return [report for source, report in servers if source.named]
