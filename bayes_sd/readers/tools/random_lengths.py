"""The spread of a benchmark's random lengths, from the arguments that it was run with."""

import math
from collections.abc import Mapping
from typing import Any

from bayes_sd.readers.records import Record
from bayes_sd.runs.lengths import Columns, uniform_spread

ARGUMENTS = ("random_input_len", "random_output_len", "random_range_ratio", "random_prefix_len")
_LENGTHS = {"input_tokens": "random_input_len", "output_tokens": "random_output_len"}
# Rounding and tokenising again move a mean by about this share, and a chat template adds about these tokens.
_SLACK_SHARE, _TEMPLATE_TOKENS = 0.01, 20
_STANDARD_ERRORS = 4
# One reading of the ratio is taken if it is this many times as likely as the other.
_CLEAR_ODDS = 20


def random_spread(record: Record, means: Mapping[str, Any], requests: float) -> Columns:
    """vLLM draws a length from 1 ± ratio times the one asked for, and SGLang and old vLLM from ratio to 1.

    The mean lengths tell which it was. A mean that fits neither, as when answers end early, gets no spread.
    """
    if record.get("dataset_name") not in (None, "random", "random-ids"):
        return {}
    asked = {name: _number(record, name) for name in ARGUMENTS}
    ratio, prefix = asked["random_range_ratio"], asked["random_prefix_len"] or 0
    if record.get("random_range_ratio") is None:
        ratio = 0
    if ratio is None or ratio > 1:
        return {}
    # Each is the middle and the half-width of the range, as shares of the length asked for.
    ranges = [((1 + ratio) / 2, (1 - ratio) / 2), *([(1.0, ratio)] if ratio < 1 else [])]
    readings: list[tuple[float, Columns]] = []
    for middle, half in ranges:
        log_likelihood = 0.0
        columns: Columns = {}
        for column, name in _LENGTHS.items():
            if not (length := asked[name]):
                continue
            added, template = (prefix, _TEMPLATE_TOKENS) if column == "input_tokens" else (0, 0)
            error = math.hypot(half * length / math.sqrt(3 * requests), _SLACK_SHARE * length, template)
            distance = min(abs(means[column] - middle * length - added) / error, _STANDARD_ERRORS)
            log_likelihood -= distance**2 / 2 + math.log(error)
            if distance < _STANDARD_ERRORS:
                columns |= uniform_spread(column, middle * length, half / middle)
        if "input_tokens_sd" in columns:
            readings.append((log_likelihood, columns))
    readings.sort(key=lambda reading: -reading[0])
    if not readings or (readings[1:] and readings[0][0] - readings[1][0] < math.log(_CLEAR_ODDS)):
        return {}
    columns = readings[0][1]
    if prefix:  # The shape is of the uncached part, and whether the server cached the prefix is not known.
        del columns["input_tokens_shape"]
    return columns


def _number(record: Record, name: str) -> float | None:
    """None for a shell variable, or for a ratio that is given for each length."""
    try:
        number = float(record.get(name))
    except (TypeError, ValueError, OverflowError):
        return None
    return number if 0 <= number < math.inf else None
