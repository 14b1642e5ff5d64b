"""The ranges of the settings, which keep a typo from flooding a server."""

from numbers import Real

from bayes_sd.errors import InputError

# Setting -> lowest, highest. Those with an int as their lowest take whole numbers.
_LIMITS: dict[str, tuple[float, float]] = {
    "duration": (1.0, 3600),
    "loads": (0, 20),
    "max_concurrency": (1, 4096),
    "concurrency": (1, 4096),
    "rps": (0.001, 10_000),
    "input_tokens": (1, 10_000_000),
    "output_tokens": (1, 1_000_000),
    "range_ratio": (0.0, 0.99),
    "prefix_hit_rate": (0.0, 0.99),
    "windows": (1, 100_000),
}


def check_limit(name: str, value: float) -> None:
    lowest, highest = _LIMITS[name]
    whole = isinstance(lowest, int)
    if not (isinstance(value, Real) and lowest <= value <= highest) or (whole and value != int(value)):
        kind = "a whole number" if whole else "a number"
        raise InputError(
            f"--{name.replace('_', '-')} takes {kind} from {lowest:g} to {highest:,}, not {value}"
        )
