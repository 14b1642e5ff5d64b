"""From a fit's setup to the command that starts it, with what the user has to know before running that."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, partial

import numpy as np

from bayes_sd.cases.hardware import require_figures
from bayes_sd.catalogue import model_basename
from bayes_sd.decisions.emitting import Fleet
from bayes_sd.deploy import vllm_command
from bayes_sd.deploy.autoscaling import Scaling
from bayes_sd.deploy.launch import (
    DRAFTER_PLACEHOLDER,
    LaunchPlan,
    placeholder_for,
    plan_launch,
    with_prefill,
)
from bayes_sd.deploy.processes import FIRST_NODE, THIS_NODE
from bayes_sd.deploy.vllm_command import Tier
from bayes_sd.model.findings import SET_ASIDE
from bayes_sd.model.headroom import SURE
from bayes_sd.model.setups import Setup
from bayes_sd.posterior import Posterior
from bayes_sd.prediction.caveats import drafter_warnings
from bayes_sd.prediction.feasibility import Feasibility
from bayes_sd.servers import memory
from bayes_sd.servers.footprint import cache_shape
from bayes_sd.servers.refusals import Refusal, refusal_of_version
from bayes_sd.servers.spec import bits_of
from bayes_sd.servers.versions import AUTO_LENGTH_FROM, NEWEST, NODES_FROM, Version

FOR_VLLM_ONLY = "but the arguments are vLLM's"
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

    def command(self, setup: Setup, tiers: Sequence[Tier] = ()) -> str:
        return vllm_command.serve_command(self._launch(setup, tiers), tiers)

    def brief_command(self, setup: Setup) -> str:
        """Only the first node's line for each pool, and how to get the rest."""
        return vllm_command.serve_command(self._launch(setup), brief=True)

    def fleet(self, setup: Setup, cap: np.ndarray, scaling: Scaling, tiers: Sequence[Tier] = ()) -> Fleet:
        """`cap` has the draws of its batch cap."""
        return Fleet(self._launch(setup, tiers), max(int(np.median(cap)), 1), scaling, tuple(tiers))

    def warnings(self, setup: Setup) -> list[str]:
        launch, target = self._launch(setup), setup.deployment
        server, messages = launch.server, []
        if target.engine and not target.engine.startswith("vllm"):
            advice = " Give --emit sglang for its own." if target.engine.startswith("sglang") else ""
            messages.append(f"The figures are for {target.engine}, {FOR_VLLM_ONLY}.{advice}")
        messages += self._about_the_checkpoint(setup, launch)
        messages += drafter_warnings(self._posterior, setup)
        if server.speculation and server.speculation.lacks_checkpoint:
            messages.append(f"Replace {DRAFTER_PLACEHOLDER} in the command, or name it with --drafter.")
        if refusal := refusal_of_version(server, launch.version):
            messages.append(f"{refusal.reason}. Give --vllm-version to keep to what your version can.")
        if server.max_model_len and not setup.max_model_len > 0:
            messages.append(
                f"The command limits requests to {server.max_model_len:,} tokens, since the model's whole "
                f"context of {server.model_context:,} might not fit in memory."
            )
        if launch.fits_length and launch.version < AUTO_LENGTH_FROM:
            messages.append("The model's whole context may not fit in memory: give --max-model-len.")
        if setup.request_tokens > (server.model_context or np.inf):
            messages.append(
                f"Your runs went past the model's context of {server.model_context:,} tokens. Add the "
                "options that stretched it to the command."
            )
        if own := [f"{name}={value}" for name, value in target.variant if name in self._posterior.by]:
            messages.append(f"The figures are for {', '.join(own)}, which the command does not set.")
        if server.lacks_bf16 and server.precision == "bf16":
            messages.append(f"The {server.hardware} has no bf16, so the command serves the weights as fp16.")
        if launch.drafts_across_stages and not self._feasibility.served_tokens(setup):
            messages.append(
                "vLLM runs this drafter across pipeline stages for only some models. Try it first."
            )
        if launch.trusts_remote_code:
            messages.append(
                f"{server.checkpoint} needs --trust-remote-code, which lets the engine run Python code from "
                "that checkpoint with its own rights. Pin a --revision that you have read."
            )
        return messages + _about_the_nodes(launch)

    def _about_the_checkpoint(self, setup: Setup, launch: LaunchPlan) -> list[str]:
        server, is_measured = launch.server, self._was_served(setup)
        name, precision, messages = server.checkpoint, server.precision, []
        if launch.needs_checkpoint:
            messages.append(
                f"The figures are for {precision}, which {name} is not. Replace {placeholder_for(precision)} "
                "in the command, or name such a checkpoint with --model."
            )
        elif not launch.quantises and bits_of(precision) < 16 <= bits_of(server.own_precision):
            messages.append(f"The figures are for {precision}: {name} must be such a checkpoint.")
        if is_measured:
            return messages
        if name == model_basename(name) and not launch.needs_checkpoint:
            messages.append(f"Unless {name} is a folder, put its full Hugging Face name in the command.")
        if not server.llm.heads:
            messages.append(
                f"The architecture of {name} is not known, so its heads and its context were not checked. "
                "Give its config.json with --model-config."
            )
        return messages

    def _launch(self, setup: Setup, tiers: Sequence[Tier] = ()) -> LaunchPlan:
        # vLLM clips a tier to num_speculative_tokens without a word.
        setup = replace(setup, k=max(k for _, _, k in tiers)) if tiers else setup
        server, target = setup.server, setup.deployment
        if not server.max_num_seqs and (limit := self._shown_limit(setup)):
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

    def _shown_limit(self, setup: Setup) -> int | None:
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


def _about_the_nodes(launch: LaunchPlan) -> list[str]:
    server, messages = launch.server, []
    if any(worker.server.nodes > 1 for _, _, worker in launch.pools):
        messages.append(
            f"A worker spans several nodes. Run each line on its node, with {FIRST_NODE} replaced by the "
            "address of that worker's first."
        )
    if server.nodes > server.data_parallel and launch.version < NODES_FROM:
        messages.append(
            "This vLLM may lack --nnodes. If so, start a Ray cluster and run the first line without it."
        )
    if server.pools:
        messages.append(
            "The pools need a router, which sends each request to a prefill and then a decode worker. "
            f"Replace {THIS_NODE} in each line. Workers that share a node need their own GPUs and ports."
        )
    return messages
