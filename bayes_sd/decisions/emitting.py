"""An answer's servers, written for the tool that is to start them."""

import re
from dataclasses import dataclass
from functools import partial
from urllib.parse import urlsplit

from bayes_sd.deploy import kubernetes, sglang_command, vllm_command
from bayes_sd.deploy.autoscaling import TOLERANCE, USUAL_PROMETHEUS, Scaling
from bayes_sd.deploy.launch import LaunchPlan
from bayes_sd.deploy.processes import Engine, shell_lines
from bayes_sd.deploy.vllm_command import Tier
from bayes_sd.errors import InputError, warn
from bayes_sd.servers.refusals import refusal_of_sglang
from bayes_sd.servers.spec import ServerSpec

TARGETS = ("vllm", "sglang", "kubernetes")


@dataclass(frozen=True)
class Fleet:
    launch: LaunchPlan
    batch_cap: int
    scaling: Scaling
    tiers: tuple[Tier, ...] = ()


def own_engine(server: ServerSpec) -> str:
    """The one that the figures are for, if its command can be written, and otherwise vLLM."""
    is_written = not server.pools and not refusal_of_sglang(server)
    return "sglang" if server.family == "sglang" and is_written else "vllm"


def sglang_warnings(server: ServerSpec) -> list[str]:
    if not server.gpu_memory_utilization:
        return []
    return [
        f"The figures count on {server.gpu_memory_utilization:g} of each GPU's memory. SGLang's "
        "--mem-fraction-static leaves activations out, so it is not set: check the logged cache size."
    ]


def emit(
    fleet: Fleet | None, target: str, decision: str, prometheus: str | None, namespace: str | None
) -> str:
    if target not in TARGETS:
        raise InputError(f"cannot emit {target!r}; choose from {', '.join(TARGETS)}")
    if fleet is None:
        raise InputError(f"there is nothing to emit. {decision}")
    if target == "kubernetes":
        return _manifests(fleet, decision, prometheus, namespace)
    return shell_lines(fleet.launch, _engine(fleet, target))


def _manifests(fleet: Fleet, decision: str, prometheus: str | None, namespace: str | None) -> str:
    server = fleet.launch.server
    if namespace is not None and not re.fullmatch("[a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?", namespace):
        raise InputError(
            f"--namespace must be up to 63 lower-case letters, digits and dashes, not {namespace!r}"
        )
    address = USUAL_PROMETHEUS if prometheus is None else _checked(prometheus)
    engine = _engine(fleet, "sglang" if server.family == "sglang" else "vllm")
    text = kubernetes.manifests(
        fleet.launch,
        engine,
        fleet.scaling,
        about=decision,
        prometheus=address,
        namespace=namespace or "default",
    )
    if server.gpu is None:
        warn(f"{server.hardware} is not in the catalogue, so the pods ask for NVIDIA GPUs.")
    warn(f"The pods take any free GPUs. If your nodes differ, add a nodeSelector for {server.hardware}.")
    if namespace is None:
        warn("The fleet goes in the namespace default. For another, give --namespace.")
    if prometheus is None:
        warn(f"KEDA is to ask Prometheus at {address}. If yours is elsewhere, give --prometheus.")
    warn("If your Prometheus picks PodMonitors by a label, as Helm's chart does by release, add that label.")
    if fleet.scaling.most * TOLERANCE >= 1:
        warn(f"Kubernetes ignores changes within {TOLERANCE:.0%}, so the fleet may be that much larger.")
    if server.pools:
        warn(kubernetes.NO_ROUTER)
    return text


def _engine(fleet: Fleet, name: str) -> Engine:
    server = fleet.launch.server
    if name == "vllm":
        if own_engine(server) != name:
            warn(f"The figures are for {server.engine}, not vLLM. For its own, give --engine vllm.")
        return partial(vllm_command.process, tiers=fleet.tiers)
    if fleet.tiers:
        raise InputError("a k for each batch size is written only for vLLM; leave --schedule out")
    if server.pools:
        raise InputError("separate prefill and decode pools are written only for vLLM; give --emit vllm")
    if refusal := refusal_of_sglang(server):
        raise InputError(
            f"{refusal.reason}. Ask again with --engine sglang, or another --drafter or --method"
        )
    if server.family != "sglang":
        warn(f"The figures are for {server.engine or 'vLLM'}, not SGLang. For its own, give --engine sglang.")
    warn(*sglang_warnings(server))
    return partial(sglang_command.process, batch_cap=fleet.batch_cap)


def _checked(address: str) -> str:
    try:
        parts = urlsplit(address)
    except ValueError:
        parts = None
    if parts is None or parts.scheme not in ("http", "https") or not parts.hostname:
        raise InputError(f"--prometheus must be an address such as {USUAL_PROMETHEUS}")
    if parts.username or parts.password:
        raise InputError("--prometheus must hold no password; KEDA takes one from a TriggerAuthentication")
    return address.rstrip("/")
