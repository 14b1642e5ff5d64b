"""Whether a setup's server starts and takes its requests, by the catalogue and by what the runs showed."""

import numpy as np

from bayes_sd.model.batch_cap import cache_bytes
from bayes_sd.model.headroom import MOST_SHARE, SURE, default_share, least_cache
from bayes_sd.model.setups import Setup
from bayes_sd.posterior import Posterior
from bayes_sd.servers import footprint, memory, refusals
from bayes_sd.servers.refusals import Refusal
from bayes_sd.servers.spec import ServerSpec


class Feasibility:
    def __init__(self, posterior: Posterior) -> None:
        self._posterior = posterior
        self._kv_tokens: dict[tuple[str, float], float] = {}

    def refusal(self, setup: Setup) -> Refusal | None:
        """What rules it out. A run overrules the catalogue: it shows that such a server served so much."""
        server, served = setup.server, self.served_tokens(setup)
        found = None if self.served_tokens(setup, drafting=False) else refusals.refusal_of_model(server)
        if not served:
            found = found or refusals.refusal_of_drafter(server)
        if setup.request_tokens > min(served, server.max_model_len or served) or self._is_stretched(setup):
            found = found or refusals.refusal_of_length(server, setup.request_tokens)
        # Between this and `risk` lies the uncertainty about the reserve, where real servers do start.
        if found is None and not self._holds(setup, 1 - SURE):
            return _lack_of_memory(setup, setup.server, "does not")
        return found or self._lack_in_prefill(setup, 1 - SURE, "does not")

    def risk(self, setup: Setup) -> Refusal | None:
        """Why a server that is not refused may still fail to start."""
        if self._holds(setup, SURE):
            return self._lack_in_prefill(setup, SURE, "may not")
        return _lack_of_memory(setup, setup.server, "may not")

    def served_tokens(self, setup: Setup, *, drafting: bool = True) -> float:
        """The longest requests that the runs gave this server, or 0 if it was never measured."""
        if self._posterior.runs.empty:  # The reference's servers had settings that it does not know.
            return 0.0
        owner = setup.drafter if drafting and setup.drafter else setup.deployment
        ranges = self._posterior.measured_range["ranges"].get(owner.label)
        return ranges["input_tokens"][1] + ranges["output_tokens"][1] if ranges else 0.0

    def cache(self, setup: Setup, chance: float = SURE) -> float:
        """The bytes on each GPU that the cache has with this chance."""
        target = setup.deployment
        if (key := (target.label, chance)) not in self._kv_tokens:
            if (fitted := self._posterior.limit("kv_tokens", target.label)) is not None:
                tokens = np.quantile(fitted, 1 - chance)
            else:
                free = least_cache(target.server, target.memory_share, self._posterior.priors, chance)
                tokens = free / footprint.cache_shape(target.server).per_token
            self._kv_tokens[key] = float(tokens)
        return float(cache_bytes(setup, self._kv_tokens[key]))

    def prefill_memory(self, worker: ServerSpec, chance: float = SURE) -> tuple[float, float]:
        """A prefill worker's share of memory, and the bytes of cache that it leaves with this chance."""
        priors = self._posterior.priors
        share = worker.gpu_memory_utilization or default_share(worker, priors)
        return share, least_cache(worker, min(share, MOST_SHARE), priors, chance)

    def _lack_in_prefill(self, setup: Setup, chance: float, verb: str) -> Refusal | None:
        if (worker := setup.server.prefill_worker) is None or self._was_served(setup):
            return None
        shape, tokens = footprint.cache_shape(worker), worker.max_model_len or setup.request_tokens
        needed = memory.admitted_bytes(shape, tokens, worker.k, worker.tokens_in_flight)
        return (
            _lack_of_memory(setup, worker, verb) if needed > self.prefill_memory(worker, chance)[1] else None
        )

    def _is_stretched(self, setup: Setup) -> bool:
        """Whether max_model_len is past the model's context, and no run was served with it."""
        runs, length = self._posterior.runs, setup.max_model_len
        if not length > (setup.server.model_context or np.inf):
            return False
        return not (self.served_tokens(setup) and (runs.max_model_len == length).any())

    def _holds(self, setup: Setup, chance: float) -> bool:
        server, shape = setup.server, footprint.cache_shape(setup.server)
        tokens = server.max_model_len or setup.request_tokens
        if not setup.kv_cache_tokens > 0 and self._was_served(setup):
            return True
        cache = self.cache(setup, chance)
        if memory.admitted_bytes(shape, tokens, setup.k, server.tokens_in_flight) > cache * (1 + 1e-9):
            return False
        if not shape.state or self.served_tokens(setup) or np.isinf(cache):
            return True
        # A hybrid model needs a block for each request that it is allowed, or is expected, to run.
        held = memory.held_bytes(shape, setup.mean_length, setup.k, setup.output_tokens)
        expected = self.cache(setup, 0.5) / held
        allowed = server.max_num_seqs or min(expected, server.defaults.max_num_seqs)
        return footprint.state_blocks(server, cache) >= allowed

    def _was_served(self, setup: Setup) -> bool:
        """Whether runs had as long a request, and the settings that it gives for memory."""
        runs = self._posterior.runs
        if setup.request_tokens > self.served_tokens(setup):
            return False
        return all(
            np.isnan(value := getattr(setup, name)) or (runs[name] == value).any()
            for name in ("max_model_len", "gpu_memory_utilization")
        )


def _lack_of_memory(setup: Setup, server: ServerSpec, verb: str) -> Refusal:
    target = setup.deployment
    parts = [f"a request of {server.max_model_len or setup.request_tokens:,.0f} tokens"]
    if setup.drafter:
        parts.append("the drafter")
    if server.max_num_seqs and server.llm.state_bytes:
        parts.append(f"a state for each of {server.max_num_seqs} requests")
    model, place = f"{target.model} at {target.precision}", f"{server.gpus} x {target.hardware}"
    if server.data_parallel > 1:
        place += f" in {server.data_parallel} ranks"
    if server.is_prefill_worker:
        place += " for prefill"
    return Refusal("memory", f"{model} {verb} fit in the memory of {place} with {' and '.join(parts)}", place)
