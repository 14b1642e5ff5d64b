"""From a fit's setup to the command that starts it."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, partial

import numpy as np

from bayes_sd.cases.hardware import require_figures
from bayes_sd.decisions.emitting import Fleet, own_engine
from bayes_sd.decisions.launch_warnings import launch_warnings
from bayes_sd.deploy import sglang_command, vllm_command
from bayes_sd.deploy.autoscaling import Scaling
from bayes_sd.deploy.launch import LaunchPlan, plan_launch, with_prefill
from bayes_sd.deploy.processes import Engine, shell_lines
from bayes_sd.deploy.vllm_command import Tier
from bayes_sd.model.findings import SET_ASIDE
from bayes_sd.model.headroom import SURE
from bayes_sd.model.setups import Setup
from bayes_sd.posterior import Posterior
from bayes_sd.prediction.curves import Curves
from bayes_sd.prediction.feasibility import Feasibility
from bayes_sd.servers import memory
from bayes_sd.servers.footprint import cache_shape
from bayes_sd.servers.refusals import Refusal, refusal_of_version
from bayes_sd.servers.versions import NEWEST, Version

# The context allows for outputs this many standard deviations above their mean, where memory does.
_LONG_OUTPUT = 4.0


class Launcher:
    def __init__(self, posterior: Posterior, stated: Version | None) -> None:
        self._posterior, self._stated, self._feasibility = posterior, stated, Feasibility(posterior)

    def version(self, setup: Setup) -> Version:
        """The one stated, or else the engine's, or else the newest known."""
        return self._stated or setup.server.version or NEWEST

    def refusal(self, setup: Setup) -> Refusal | None:
        """Why it is not offered. What was measured stays, unless the user names another release."""
        if setup.server.gpu is None:
            require_figures(self._posterior, setup.deployment.hardware)
        found = self._feasibility.refusal(setup) or self._feasibility.risk(setup)
        if found or (self._feasibility.served_tokens(setup) and not self._stated):
            return found
        return refusal_of_version(setup.server, self.version(setup))

    def arguments(self, setup: Setup, tiers: Sequence[Tier] = ()) -> str:
        return vllm_command.serve_arguments(self._launch(setup, tiers), tiers)

    def command(self, setup: Setup, tiers: Sequence[Tier] = (), *, brief: bool = False) -> str:
        """For the engine that the figures are for. A `brief` one has only the first node of each pool."""
        engine: Engine = partial(vllm_command.process, tiers=tiers)
        if own_engine(setup.server) == "sglang":
            engine = partial(sglang_command.process, batch_cap=self._batch_cap(setup))
        return shell_lines(self._launch(setup, tiers), engine, brief=brief)

    def fleet(self, setup: Setup, scaling: Scaling, tiers: Sequence[Tier] = ()) -> Fleet:
        return Fleet(self._launch(setup, tiers), self._batch_cap(setup), scaling, tuple(tiers))

    def warnings(self, setup: Setup) -> list[str]:
        launch = self._launch(setup)
        return launch_warnings(self._posterior, setup, launch, was_served=self._was_served(setup))

    def _batch_cap(self, setup: Setup) -> int:
        return max(int(np.median(Curves(self._posterior).curve(setup, new_run=False).cap)), 1)

    def _launch(self, setup: Setup, tiers: Sequence[Tier] = ()) -> LaunchPlan:
        # vLLM clips a tier to num_speculative_tokens without a word.
        setup = replace(setup, k=max(k for _, _, k in tiers)) if tiers else setup
        server, target = setup.server, setup.deployment
        if not server.max_num_seqs and (limit := self._inferred_max_num_seqs(setup)):
            server = replace(server, max_num_seqs=limit)
        # What the runs were served is a floor under any estimate of the cache.
        served = min(self._feasibility.served_tokens(setup), setup.request_tokens)
        floor = memory.admitted_bytes(cache_shape(server), served, setup.k, server.tokens_in_flight)
        spread = setup.output_tokens_sd if setup.output_tokens_sd > 0 else 0.0
        plan = partial(
            plan_launch,
            version=self.version(setup),
            mean_length=setup.mean_length,
            longest=setup.longest_request or setup.request_tokens + _LONG_OUTPUT * spread,
            was_served=self._was_served(setup),
        )
        floor = floor if served else 0.0
        launch = plan(server, share=target.memory_share, cache=max(self._feasibility.cache(setup), floor))
        if (prefill := server.prefill_worker) is None:
            return launch
        share, cache = self._feasibility.prefill_memory(prefill)
        return with_prefill(launch, plan(prefill, share=share, cache=max(cache, floor)))

    def _inferred_max_num_seqs(self, setup: Setup) -> int | None:
        """A `max_num_seqs` below the default that the runs did not state, but that their queues show."""
        label = setup.deployment.label
        if label not in self._queued or (draws := self._posterior.limit("max_num_seqs", label)) is None:
            return None
        is_lower = (draws < setup.server.defaults.max_num_seqs).mean() >= SURE
        return round(float(np.median(draws))) if is_lower else None

    def _was_served(self, setup: Setup) -> bool:
        return (setup.checkpoint, setup.deployment.precision) in self._checkpoints

    @cached_property
    def _queued(self) -> set[str]:
        """The deployments with a run at a cap that it did not state."""
        runs, screened = self._posterior.runs, self._posterior.screened
        if runs.empty:
            return set()
        rows = runs[screened.at_cap & (screened.status != SET_ASIDE) & runs.max_num_seqs.isna()]
        return {setup.deployment.label for setup in self._posterior.setups(rows)}

    @cached_property
    def _checkpoints(self) -> set[tuple[str, str]]:
        if (runs := self._posterior.runs).empty:
            return set()
        setups = self._posterior.setups(runs.drop_duplicates(["model", "precision"]))
        return {(setup.checkpoint, setup.deployment.precision) for setup in setups}
