"""Making a run describe one replica: all the ranks of a mixture, but one engine of a dense model."""

import math
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

import numpy as np

from bayes_sd.catalogue import Catalogue
from bayes_sd.readers.manifest.settings import MODEL_CONFIG
from bayes_sd.readers.model_config import read_model_config
from bayes_sd.readers.records import COPIES, IF_MIXTURE, ToolRun, known
from bayes_sd.runs.columns import ENGINES
from bayes_sd.runs.parallelism import LOAD_COLUMNS, load_of_one
from bayes_sd.runs.sizes import size_in_name


def is_mixture(values: Mapping[str, Any], catalogue: Catalogue) -> bool:
    run, model = ToolRun("", dict(values)), str(values.get("model", ""))
    total, active = size_in_name(model) or (0, 0)
    return (
        run.number("experts") > 1
        or run.number("expert_parallel") > 0
        or run.number("active_params_b") < run.number("params_b")
        or (bool(llm.experts) if (llm := catalogue.llm(model)) else active < total)
    )


def mixture_test(given: Mapping[str, Any], catalogue: Catalogue) -> Callable[[str], bool]:
    """`is_mixture` for the name that a server's metrics give its model. The user's settings go first."""
    sizes = read_model_config(given[MODEL_CONFIG]) if given.get(MODEL_CONFIG) else {}
    return cache(lambda name: is_mixture({"model": name} | sizes | known(given), catalogue))


def join_ranks(run: ToolRun, catalogue: Catalogue, given: Mapping[str, Any]) -> None:
    """A mixture's ranks share its experts. A tool counts them all, so the load stays as it is."""
    layout = {
        name.removeprefix(IF_MIXTURE): run.values.pop(name)
        for name in list(run.values)
        if name.startswith(IF_MIXTURE)
    }
    ranks, gpus = run.number(ENGINES), run.number("gpus")
    has_ranks = layout or ranks > 1 or COPIES in run.values
    if not has_ranks or not is_mixture(run.values | known(given), catalogue):
        return
    if "data_parallel" not in run.values:
        if ranks > 1 and not layout:
            # The user counts the replica's GPUs, and a server's other reports those of one rank.
            is_whole = math.isnan(gpus) or (given.get("gpus") is not None and gpus % ranks == 0)
            layout = {"data_parallel": ranks, "gpus": None if is_whole else gpus * ranks}
        run.add({"data_parallel": 1} | layout)
    run.drop(ENGINES)


def divide_among_engines(run: ToolRun) -> None:
    """A run describes one engine, with its own batch and KV cache, but a tool counts the whole server."""
    engines = math.prod(count for name in (ENGINES, COPIES) if 1 < (count := run.number(name)) < math.inf)
    run.drop(COPIES)
    if engines == 1:
        return
    if "decode_workers" in run.values:
        run.add({"decode_workers": run.number("decode_workers") * engines})
        run.drop(ENGINES)
        return
    load = {name: np.array(run.number(name)) for name in LOAD_COLUMNS}
    with np.errstate(all="ignore"):
        shares = load_of_one(load, np.array(engines), np.array(run.values.get("arrivals") == "closed"))
    run.add({name: float(share) for name, share in shares.items() if 0 < load[name] < math.inf})
    run.add({ENGINES: engines})
    run.flags.append((ENGINES, f"the load and achieved_rps are now those of one of the {engines:g} engines"))
