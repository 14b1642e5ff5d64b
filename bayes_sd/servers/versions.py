"""What each release of vLLM can do, and its defaults. From the source of releases 0.11 to 0.36."""

import re
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import numpy as np

from bayes_sd.catalogue import GPU, LLM
from bayes_sd.errors import InputError

type Version = tuple[int, int]

NEWEST: Version = (0, 36)
SCHEDULES_FROM: Version = (0, 24)
# Until then a schedule costs the older model runner its full CUDA graphs.
SCHEDULES_SLOW_UNTIL: Version = (0, 33)
AUTO_LENGTH_FROM: Version = (0, 14)
# From here the logged cache size of a windowed or hybrid model is concurrency × max_model_len.
LOGS_CONCURRENCY_FROM: Version = (0, 21)
# `--quantization fp8` converts 16-bit weights on loading until here; later releases call it fp8_per_tensor.
ONLINE_FP8_UNTIL: Version = (0, 28)
# Before this, the 16-bit weights have to fit while they are converted.
ONLINE_FP8_STREAMS_FROM: Version = (0, 14)
# From here an FP8 checkpoint's experts may be split into parts that are no whole tiles.
SPLIT_TILES_FROM: Version = (0, 32)
# From here the published builds use CUDA 13, which has dropped the V100.
CUDA_13_FROM: Version = (0, 20)
# Before this, a block drafter takes k − 1 tokens of the budget for each of max_num_seqs, running or not.
BLOCKS_UNRESERVED_FROM: Version = (0, 28)
# `--nnodes`, and `--shutdown-timeout`, which lets requests finish, are known to be there from here.
NODES_FROM: Version = (0, 18)
DRAINS_FROM: Version = (0, 18)
# From here the memory of CUDA graphs is known to come out of the cache, so wider ones cannot run out of it.
GRAPHS_PROFILED_FROM: Version = (0, 24)
# From here a hybrid caches prefixes by default, and so may hold one more state for a request.
HYBRID_PREFIXES_FROM: Version = (0, 26)
# From here it keeps that state from the moment that decoding crosses into a new block.
KEEPS_RESUME_STATE_FROM: Version = (0, 35)
BLACKWELL_FP8_CACHE_FROM: Version = (0, 32)
_LARGEST_BUDGET_FROM: Version = (0, 28)
_SMALL_GB10_FROM: Version = (0, 33)
# The most tokens of a CUDA graph. Data-centre Blackwell has had wider ones since these releases.
_GRAPH_TOKENS, _GPT_OSS_GRAPH_TOKENS = 512, 1024
_BLACKWELL_GRAPH_TOKENS = (((0, 35), 8192), ((0, 28), 1024))
LEAST_MEMORY_SHARE = 0.9
# The share of a cache that cannot grow into what is free, as one that NIXL transfers cannot.
FIXED_CACHE_SHARE = 0.92
_MEMORY_SHARES = (((0, 34), 1.0), ((0, 20), FIXED_CACHE_SHARE), ((0, 0), LEAST_MEMORY_SHARE))

_ALWAYS, _EVER = (0, 0), (999, 0)
# The first and last release of each stretch with a method.
_METHODS = {
    **{method: [(_ALWAYS, _EVER)] for method in ("eagle", "eagle3", "mtp", "ngram")},
    "draft_model": [(_ALWAYS, (0, 10)), ((0, 15), _EVER)],
    "suffix": [((0, 12), _EVER)],
    "ngram_gpu": [((0, 18), _EVER)],
    "dflash": [((0, 20), _EVER)],
    "dspark": [((0, 25), _EVER)],
    "dfly": [((0, 35), _EVER)],
    "single_forward": [((0, 36), _EVER)],
    "double_forward": [((0, 36), _EVER)],
    "medusa": [(_ALWAYS, (0, 32))],
    "mlp_speculator": [(_ALWAYS, (0, 32))],
    "pard": [((0, 16), (0, 33))],
    "p_eagle": [((0, 16), (0, 33))],
}
# About when some releases came out, in years. Others are placed between them.
_RELEASED: dict[str, dict[tuple[int, ...], float]] = {
    "vllm": {
        (0, 6): 2024.7,
        (0, 10): 2025.56,
        (0, 12): 2025.92,
        (0, 19): 2026.26,
        (0, 35): 2026.95,
        NEWEST: 2026.99,
    },
    "sglang": {(0, 4): 2024.93, (0, 5, 1): 2025.64, (0, 5, 6): 2025.92, (0, 5, 10): 2026.27},
    "trtllm": {(0, 17): 2025.1, (1, 0): 2025.6, (1, 1): 2025.85, (1, 2): 2026.05},
}
_LARGE_GPU, _LARGEST_GPU = 70 * 2**30, 160 * 2**30


class Defaults(NamedTuple):
    gpu_memory_utilization: float | None  # None if the release is not known
    max_num_seqs: int
    max_num_batched_tokens: int


def defaults_of(version: Version | None, gpu: GPU | None) -> Defaults:
    share = next(share for first, share in _MEMORY_SHARES if version >= first) if version else None
    excepted = ("A100", "GB10") if (version or NEWEST) >= _SMALL_GB10_FROM else "A100"
    if gpu is None or gpu.usable_bytes < _LARGE_GPU or gpu.name.startswith(excepted):
        return Defaults(share, 256, 2048)
    largest = gpu.usable_bytes >= _LARGEST_GPU and (version or NEWEST) >= _LARGEST_BUDGET_FROM
    return Defaults(share, 1024, 16384 if largest else 8192)


def graph_tokens(version: Version, gpu: GPU | None, llm: LLM) -> int:
    usual = _GPT_OSS_GRAPH_TOKENS if llm.name.startswith("gpt-oss") else _GRAPH_TOKENS
    if not (gpu and gpu.is_data_centre_blackwell):
        return usual
    return next((most for first, most in _BLACKWELL_GRAPH_TOKENS if version >= first), usual)


def sglang_graph_requests(gpu: GPU | None, tensor_parallel: int) -> int:
    """SGLang 1.0.1 limits its decode graphs by requests, whatever each drafts."""
    gib, is_wide = gpu.usable_bytes / 2**30 if gpu else None, tensor_parallel >= 4
    if gib is None:
        return 160
    tiers = ((20, 8), (60, 160 if is_wide else 128), (160, 512 if is_wide else 256))
    return next((most for below, most in tiers if gib < below), 512)


def has_method(version: Version, method: str) -> bool:
    stretches = _METHODS.get("mtp" if method.endswith("_mtp") else method, [])
    return any(first <= version <= last for first, last in stretches)


def version_in(engine: str) -> Version | None:
    """None for another engine, and for a vLLM that is known only by its date."""
    found = re.match(r"vllm[\s=-]*v?(\d{1,3})\.(\d{1,3})", engine)
    return (int(found[1]), int(found[2])) if found else None


@cache
def likely_version(engine: str) -> Version:
    """The release that is named, or else the vLLM of the engine's time."""
    dates = _RELEASED["vllm"]
    minor = np.interp(lineage_of(engine)[1], list(dates.values()), [release[1] for release in dates])
    return version_in(engine) or (0, round(float(minor)))


def engine_family(engine: str) -> str:
    """An engine that is not named is taken to be vLLM."""
    return re.split(r"[^a-z]", engine.lower(), maxsplit=1)[0] or "vllm"


def release_of(engine: str) -> list[int]:
    """The numbers in any engine's version or date, to put its releases in order."""
    return [int(number) for number in re.findall(r"\d+", engine)]


def lineage_of(engine: str) -> tuple[str, float]:
    """An engine's family, and about when it came out, in years. A blank is the newest vLLM."""
    family, now = engine_family(engine), _RELEASED["vllm"][NEWEST]
    family = "trtllm" if family in ("tensorrt", "trt") else family
    if date := re.search(r"(?<![\d.])(20[2-9]\d)-?(0[1-9]|1[0-2])", engine):
        return family, min(int(date[1]) + (int(date[2]) - 0.5) / 12, now)
    version = re.search(r"(\d{1,3})\.(\d{1,3})(?:\.(\d{1,3}))?", engine)
    if not version or family not in _RELEASED:
        return family, now
    known, numbers = _RELEASED[family], list(map(int, version.groups("0")))
    return family, float(np.interp(_in_order(numbers), list(map(_in_order, known)), list(known.values())))


def _in_order(version: Sequence[int]) -> float:
    return sum(number * weight for number, weight in zip(version, (100, 1, 0.05), strict=False))


def parse_version(text: str | None) -> Version | None:
    if text is None:
        return None
    found = re.fullmatch(
        r"(?:vllm[\s=-]*)?v?(\d{1,3})\.(\d{1,3})(?:[.+a-z][\w.+-]*)?", str(text).strip().lower()
    )
    if not found or not isinstance(text, str):
        raise InputError(f"the vLLM version must be text such as '0.32.0', not {text!r}")
    return int(found[1]), int(found[2])
