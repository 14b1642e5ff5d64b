"""Prices per GPU-hour. They come from the user: none ship with the package."""

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from functools import cache

import numpy as np

from bayes_sd.cases.similar_runs import spelling
from bayes_sd.cases.table import values_of
from bayes_sd.catalogue import Catalogue
from bayes_sd.errors import InputError
from bayes_sd.model.setups import Deployment

Price = float | str | Mapping[str, float] | Iterable[str] | None


def hourly_prices(price: Price, targets: Sequence[Deployment], catalogue: Catalogue) -> np.ndarray:
    """Of one replica of each, from "H100=2.5,H200=3.2", a mapping, or one price for all. NaN without."""
    if price is None:
        return np.full(len(targets), math.nan)

    @cache
    def key(name: str) -> str:
        return spelling(catalogue, "hardware", name).strip()

    prices: dict[str, float] = {}
    for name, typed in _pairs(price):
        try:
            amount = float(str(typed).strip().strip("$€£"))
        except ValueError:
            amount = math.nan
        if not 0 < amount < math.inf:
            raise InputError(f"a price must be a number above 0, per GPU-hour, as in H100=2.5; not {typed!r}")
        if prices.setdefault(key(name), amount) != amount:
            raise InputError(f"{name or 'every GPU'} has two prices; write decimals with a point")
    missing = sorted(
        {target.hardware for target in targets if not {key(target.hardware), ""} & prices.keys()}
    )
    if missing:
        raise InputError(
            f"give a price per GPU-hour for {', '.join(missing)} too, as in --price {missing[0]}=2.5, "
            "or name the GPU types with --hardware"
        )
    each = [
        target.server.replica_gpus * (prices.get(key(target.hardware)) or prices[""]) for target in targets
    ]
    return np.array(each, dtype=float)


def _pairs(price: Price) -> list[tuple[str, object]]:
    if isinstance(price, Mapping):
        return [(str(name), amount) for name, amount in price.items()]
    # A comma before a digit is a decimal comma, to be refused rather than read as a second price.
    parts = [part for text in values_of(price) for part in re.split(r",(?!\d+(?:,|$))", str(text))]
    return [(name.strip(), amount) for name, _, amount in (part.rpartition("=") for part in parts)]
