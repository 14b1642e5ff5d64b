"""From a row of the run table to the server that it describes."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from bayes_sd.catalogue import LLM, Catalogue
from bayes_sd.runs.columns import POOL_COLUMNS
from bayes_sd.servers.spec import Pools, ServerSpec, checkpoint_for, own_precision


def describe_server(row: Mapping[str, Any], catalogue: Catalogue) -> ServerSpec:
    """The model, the hardware, and the settings that change speed. The row is a validated one."""
    llm, gpu = sized_llm(row, catalogue), catalogue.gpu(row["hardware"])
    checkpoint, budget = checkpoint_for(row["model"], llm), row["max_num_batched_tokens"]
    server = ServerSpec(
        checkpoint=checkpoint,
        llm=llm,
        precision=row["precision"] or own_precision(checkpoint, llm),
        hardware=gpu.name if gpu else row["hardware"],
        gpu=gpu,
        engine=row["engine"].lower(),
        gpus=int(row["gpus"]),
        pipeline_parallel=_count(row["pipeline_parallel"]),
        fp8_cache=row["kv_cache_dtype"] == "fp8",
        eager=row["eager"] == 1,
        max_num_batched_tokens=int(budget) if budget > 0 else None,
        data_parallel=_count(row["data_parallel"]),
        # On one GPU the flag changes nothing.
        expert_parallel=row["expert_parallel"] == 1 and row["gpus"] > 1,
        pools=pools_of(row),
    )
    return replace(server, fp8_cache=True) if server.has_fp8_cache_anyway else server


def _count(cell: float) -> int:
    return int(cell) if cell > 1 else 1


def pools_of(case: Mapping[str, Any]) -> Pools | None:
    """Unless the case says otherwise, each pool has one worker, and both workers have the same GPUs."""
    row = {column: case.get(column, 0) for column in ("gpus", *POOL_COLUMNS)}
    if not any(row[column] > 0 for column in POOL_COLUMNS):
        return None
    gpus = int(row["prefill_gpus"] if row["prefill_gpus"] > 0 else row["gpus"])
    return Pools(
        prefill_workers=_count(row["prefill_workers"]),
        decode_workers=_count(row["decode_workers"]),
        prefill_gpus=gpus,
        prefill_data_parallel=_count(row["prefill_data_parallel"]),
        prefill_expert_parallel=row["prefill_expert_parallel"] == 1 and gpus > 1,
    )


def sized_llm(row: Mapping[str, Any], catalogue: Catalogue) -> LLM:
    """The catalogue's entry with the row's own sizes, or only those."""
    llm = catalogue.llm(row["model"]) or LLM(row["model"], 0.0, 0.0)
    is_mixture = row["experts_per_token"] < row["experts"]
    share = row["experts_per_token"] / row["experts"] if is_mixture else 1.0
    kv_bytes = row["kv_bytes_per_token"]
    return replace(
        llm,
        params_b=row["params_b"],
        active_params_b=row["active_params_b"] if row["active_params_b"] > 0 else row["params_b"] * share,
        experts=int(row["experts"]) if is_mixture else None,
        experts_per_token=int(row["experts_per_token"]) if is_mixture else None,
        kv_bytes_per_token=kv_bytes if kv_bytes > 0 else llm.kv_bytes_per_token,
    )


def non_default_settings(server: ServerSpec) -> tuple[tuple[str, str], ...]:
    """(column, value) of each setting that changes speed and is not what the server would take by itself."""
    found = []
    if server.fp8_cache and not server.has_fp8_cache_anyway:
        found.append(("kv_cache_dtype", "fp8"))
    if server.eager:
        found.append(("eager", "true"))
    if server.pipeline_parallel > 1:
        found.append(("pipeline_parallel", str(server.pipeline_parallel)))
    if server.max_num_batched_tokens not in (None, server.defaults.max_num_batched_tokens):
        found.append(("max_num_batched_tokens", str(server.max_num_batched_tokens)))
    if server.data_parallel > 1:
        found.append(("data_parallel", str(server.data_parallel)))
    if server.expert_parallel:
        found.append(("expert_parallel", "true"))
    if pools := server.pools:
        counts = ("prefill_workers", "decode_workers", "prefill_gpus")
        found += [(column, str(getattr(pools, column))) for column in counts]
        if pools.prefill_data_parallel > 1:
            found.append(("prefill_data_parallel", str(pools.prefill_data_parallel)))
        if pools.prefill_expert_parallel:
            found.append(("prefill_expert_parallel", "true"))
    return tuple(found)
