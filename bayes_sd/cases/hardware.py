"""Questions about a GPU that is neither catalogued nor measured. A guess could be a thousand times off."""

import json

from bayes_sd.cases.similar_runs import spelling
from bayes_sd.errors import InputError
from bayes_sd.posterior import Posterior


def ask_if_mistyped(posterior: Posterior, hardware: str) -> None:
    """For a name that is near to one or more in the catalogue."""
    if not _is_known(posterior, hardware) and (similar := posterior.catalogue.similar_gpus(hardware)):
        names = " or ".join(filter(None, (", ".join(similar[:-1]), similar[-1])))
        raise InputError(f"which GPU is {hardware!r}: {names}? If it is another, {_how_to_add(hardware)}")


def require_figures(posterior: Posterior, hardware: str) -> None:
    """A prediction can say how little it knows, but a decision would only buy for the worst case."""
    if not _is_known(posterior, hardware):
        raise InputError(
            f"hardware {hardware!r} is not in the catalogue or the fit, so nothing can be decided for it. "
            f"Fit some runs of it, or {_how_to_add(hardware)}"
        )


def _is_known(posterior: Posterior, hardware: str) -> bool:
    catalogue = posterior.catalogue
    measured = (each["hardware"] for each in posterior.measured_range["deployments"].values())
    key = spelling(catalogue, "hardware", hardware)
    return bool(catalogue.gpu(hardware)) or any(spelling(catalogue, "hardware", m) == key for m in measured)


def _how_to_add(hardware: str) -> str:
    return (
        "put its figures in a file, and name that with --catalogue:\n\n"
        f"    [gpu.{json.dumps(hardware, ensure_ascii=False)}]\n"
        "    memory_gb = ...\n"
        "    bandwidth_gb_s = ...\n"
        "    tflops = { bf16 = ... }  # dense, without sparsity"
    )
