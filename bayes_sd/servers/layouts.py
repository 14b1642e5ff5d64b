"""The ways to lay one worker out over GPUs of one type."""

from collections.abc import Sequence
from dataclasses import replace

from bayes_sd.catalogue.entries import GPUS_IN_A_NODE
from bayes_sd.servers import footprint, refusals
from bayes_sd.servers.spec import ServerSpec
from bayes_sd.servers.versions import NEWEST, Version


def legal_layouts(
    server: ServerSpec, version: Version | None = None, counts: Sequence[int] = ()
) -> list[ServerSpec]:
    """`server` in each layout that vLLM takes and whose weights fit, with the fewest GPUs first.

    Unless `counts` are given, a worker has a power of two of GPUs, within one NVLink domain, or one host if
    they are on PCIe. A mixture is tried with expert parallelism, and with it at each data-parallel size.
    Tensor parallelism stays within eight GPUs, since every layer waits for it twice. Whether a request fits
    too is for `Feasibility` to say.
    """
    gpu, version = server.gpu, version or server.version or NEWEST
    most = max(gpu.nvlink_domain, gpu.node_gpus) if gpu else GPUS_IN_A_NODE
    sizes = [2**power for power in range(most.bit_length())]
    is_mixture, found = footprint.expert_share(server.llm) > 0, []
    for gpus in counts or sizes:
        shapes = [(1, False)]
        if is_mixture and gpus > 1:
            shapes += [(ranks, True) for ranks in range(1, gpus + 1) if not gpus % ranks]
        found += [
            replace(server, gpus=gpus, pipeline_parallel=1, data_parallel=ranks, expert_parallel=whole)
            for ranks, whole in shapes
            if gpus // ranks <= GPUS_IN_A_NODE
        ]
    return [each for each in found if _starts(each, version)]


def _starts(server: ServerSpec, version: Version) -> bool:
    if server.gpu and footprint.weight_bytes(server) >= server.gpu.usable_bytes:
        return False
    return not (
        refusals.refusal_of_model(server)
        or refusals.refusal_of_drafter(server)
        or refusals.refusal_of_version(server, version)
    )
