"""What the user has to know before running a command."""

import numpy as np

from bayes_sd.catalogue import model_basename
from bayes_sd.decisions.emitting import own_engine, sglang_warnings
from bayes_sd.deploy.launch import DRAFTER_PLACEHOLDER, LaunchPlan, placeholder_for
from bayes_sd.deploy.processes import FIRST_NODE, THIS_NODE
from bayes_sd.errors import Detail
from bayes_sd.model.setups import Setup
from bayes_sd.posterior import Posterior
from bayes_sd.prediction.caveats import drafter_warnings
from bayes_sd.prediction.feasibility import Feasibility
from bayes_sd.servers.refusals import refusal_of_version
from bayes_sd.servers.spec import bits_of
from bayes_sd.servers.versions import AUTO_LENGTH_FROM, NODES_FROM


def launch_warnings(posterior: Posterior, setup: Setup, launch: LaunchPlan, *, was_served: bool) -> list[str]:
    """`was_served` says that runs used this very checkpoint."""
    server, target, messages = launch.server, setup.deployment, []
    if own_engine(server) == "sglang":
        messages += sglang_warnings(server)
    elif server.family != "vllm":
        messages.append(f"The figures are for {target.engine}, but the arguments are vLLM's.")
    messages += _about_the_checkpoint(launch, was_served)
    messages += drafter_warnings(posterior, setup)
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
    if own := [f"{name}={value}" for name, value in target.variant if name in posterior.by]:
        messages.append(f"The figures are for {', '.join(own)}, which the command does not set.")
    if server.lacks_bf16 and server.precision == "bf16":
        messages.append(f"The {server.hardware} has no bf16, so the command serves the weights as fp16.")
    if launch.drafts_across_stages and not Feasibility(posterior).served_tokens(setup):
        messages.append("vLLM runs this drafter across pipeline stages for only some models. Try it first.")
    if launch.trusts_remote_code:
        messages.append(
            f"{server.checkpoint} needs --trust-remote-code, which lets the engine run Python code from "
            "that checkpoint with its own rights. Pin a --revision that you have read."
        )
    return messages + _about_the_nodes(launch)


def _about_the_checkpoint(launch: LaunchPlan, was_served: bool) -> list[str]:
    server = launch.server
    name, precision, messages = server.checkpoint, server.precision, []
    if launch.needs_checkpoint:
        messages.append(
            f"The figures are for {precision}, which {name} is not. Replace {placeholder_for(precision)} "
            "in the command, or name such a checkpoint with --model."
        )
    elif not launch.quantises and bits_of(precision) < 16 <= bits_of(server.own_precision):
        messages.append(f"The figures are for {precision}: {name} must be such a checkpoint.")
    if was_served:
        return messages
    if name == model_basename(name) and not launch.needs_checkpoint:
        messages.append(f"Unless {name} is a folder, put its full Hugging Face name in the command.")
    if not server.llm.heads:
        messages.append(
            f"The architecture of {name} is not known, so its heads and its context were not checked. "
            "Give its config.json with --model-config."
        )
    return messages


def _about_the_nodes(launch: LaunchPlan) -> list[str]:
    server, messages = launch.server, []
    if any(worker.server.nodes > 1 for _, _, worker in launch.pools):
        messages.append(
            f"A worker spans several nodes. Run a line on each, with the first's address for {FIRST_NODE}."
        )
    if server.nodes > server.data_parallel and launch.version < NODES_FROM:
        messages.append(
            "This vLLM may lack --nnodes. If so, start a Ray cluster and run the first line without it."
        )
    if server.pools:
        messages.append(f"The pools need a router in front, and each node's address for {THIS_NODE}.")
        messages.append(
            Detail(
                "The router sends each request to a prefill worker and then to a decode worker. "
                "Workers that share a node need their own GPUs and ports."
            )
        )
    return messages
