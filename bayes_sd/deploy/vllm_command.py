"""`vllm serve` and its arguments, as each release of vLLM takes them."""

import json
import shlex
from collections.abc import Sequence
from typing import Any

from bayes_sd.deploy.launch import DRAFTER_PLACEHOLDER, LaunchPlan
from bayes_sd.deploy.processes import FIRST_NODE, THIS_NODE, Process, option_words
from bayes_sd.runs.columns import LOOKUP_COLUMNS
from bayes_sd.servers.spec import ServerSpec, Speculation
from bayes_sd.servers.versions import AUTO_LENGTH_FROM, ONLINE_FP8_UNTIL

type Tier = tuple[int, int, int]  # first batch size, last batch size, k

_PARALLEL_FORM_OF = {"pard": "draft_model", "p_eagle": "eagle3"}
# Each data-parallel rank takes the next port, so the pools' are far enough apart to share a host.
_PREFILL_CHANNEL, _DECODE_CHANNEL = 5600, 5700


def process(launch: LaunchPlan, node: int, tiers: Sequence[Tier] = ()) -> Process:
    server, environment = launch.server, {}
    if server.pools or server.is_prefill_worker:
        port = _PREFILL_CHANNEL if server.is_prefill_worker else _DECODE_CHANNEL
        environment = {"VLLM_NIXL_SIDE_CHANNEL_HOST": THIS_NODE, "VLLM_NIXL_SIDE_CHANNEL_PORT": str(port)}
    return Process(
        ["vllm", "serve", launch.model, *_arguments(launch, tiers), *_of_node(server, node)], environment
    )


def _of_node(server: ServerSpec, node: int) -> list[str]:
    """The first node takes the requests."""
    if (nodes := server.nodes) == 1:
        return []
    options: dict[str, Any]
    if server.data_parallel >= nodes:
        ranks = server.data_parallel // nodes
        options = {"--data-parallel-size-local": ranks, "--data-parallel-address": FIRST_NODE}
        options["--data-parallel-start-rank"] = node * ranks or None
    else:
        options = {"--nnodes": nodes, "--node-rank": node, "--master-addr": FIRST_NODE}
    return option_words(options | {"--headless": node > 0})


def serve_arguments(launch: LaunchPlan, tiers: Sequence[Tier] = ()) -> str:
    """What follows `vllm serve MODEL` on every node of a worker that decodes, quoted for a POSIX shell."""
    return shlex.join(_arguments(launch, tiers))


def _arguments(launch: LaunchPlan, tiers: Sequence[Tier]) -> list[str]:
    """The server's k is the largest in `tiers`."""
    server = launch.server
    online = "fp8" if launch.version <= ONLINE_FP8_UNTIL else "fp8_per_tensor"
    fitted = "auto" if launch.fits_length and launch.version >= AUTO_LENGTH_FROM else None
    options = {
        "--tensor-parallel-size": server.tensor_parallel if server.tensor_parallel > 1 else None,
        "--pipeline-parallel-size": server.pipeline_parallel if server.pipeline_parallel > 1 else None,
        "--data-parallel-size": server.data_parallel if server.data_parallel > 1 else None,
        "--enable-expert-parallel": server.expert_parallel,
        "--trust-remote-code": launch.trusts_remote_code,
        "--dtype": launch.dtype,
        "--quantization": online if launch.quantises else None,
        "--kv-cache-dtype": "fp8" if server.fp8_cache else None,
        "--gpu-memory-utilization": server.gpu_memory_utilization,
        "--max-model-len": server.max_model_len or fitted,
        "--max-num-seqs": server.max_num_seqs,
        "--max-num-batched-tokens": server.max_num_batched_tokens,
        "--enforce-eager": server.eager,
    }
    words = option_words(options)
    if server.pools or server.is_prefill_worker:
        role = "kv_producer" if server.is_prefill_worker else "kv_consumer"
        words += ["--kv-transfer-config", _compact({"kv_connector": "NixlConnector", "kv_role": role})]
    # vLLM refuses 0 for num_speculative_tokens.
    if server.speculation and server.k:
        words += ["--speculative-config", _speculative_config(server.speculation, tiers)]
    return words + option_words({"--max-cudagraph-capture-size": launch.graph_tokens})


def _speculative_config(drafter: Speculation, tiers: Sequence[Tier]) -> str:
    config: dict[str, Any] = {"method": _PARALLEL_FORM_OF.get(drafter.method, drafter.method)}
    if drafter.checkpoint or drafter.lacks_checkpoint:
        config["model"] = drafter.checkpoint or DRAFTER_PLACEHOLDER
    config["num_speculative_tokens"] = drafter.k
    if drafter.method.startswith("ngram"):
        config |= {name: size for name in LOOKUP_COLUMNS if (size := getattr(drafter, name))}
    if drafter.method in _PARALLEL_FORM_OF:
        config["parallel_drafting"] = True
    if len(tiers) > 1:
        config["num_speculative_tokens_per_batch_size"] = tiers
    return _compact(config)


def _compact(config: dict[str, Any]) -> str:
    return json.dumps(config, separators=(",", ":"))
