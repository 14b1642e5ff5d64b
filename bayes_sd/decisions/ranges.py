"""Numbers that may be given as a range or a list."""

import math
import re
from collections.abc import Iterable, Sequence
from itertools import islice
from typing import Any

from bayes_sd.cases.table import values_of
from bayes_sd.errors import InputError

_BETWEEN = re.compile(r"\s*(?:\.\.|:|–|\bto\b|(?<=\d)\s*-)\s*")


def bounds(value: Any, name: str, example: str) -> tuple[float, float]:
    """The ends of a range, from "8..12" or (8, 12). A single number is both."""
    if isinstance(value, Iterable) and not isinstance(value, str | tuple):
        items = list(islice(value, 2))
        value = items[0] if len(items) == 1 else value
    if isinstance(value, str):
        ends: Sequence[Any] = _BETWEEN.split(value.strip())
    else:
        ends = value if isinstance(value, tuple) else [value]
    try:
        numbers = [float(end) for end in ends]
    except (TypeError, ValueError):
        numbers = []
    if not 1 <= len(numbers) <= 2 or not all(map(math.isfinite, numbers)):
        raise InputError(f"{name} must be one number or a range such as {example}, not {str(value)[:60]!r}")
    return min(numbers), max(numbers)


def whole_numbers(value: Any, name: str, least: int, most: int) -> list[int]:
    """In order, from a number, a list, or text such as "1,2,4" or "1..8"."""
    found: set[int] = set()
    for item in values_of(value):
        for part in item.split(",") if isinstance(item, str) else [item]:
            low, high = bounds(part, name, "1..8")
            if low % 1 or high % 1 or low < least or high > most:
                raise InputError(f"{name} must be whole numbers from {least} to {most:,}, not {part}")
            found.update(range(int(low), int(high) + 1))
    if not found:
        raise InputError(f"{name} is an empty list")
    return sorted(found)
