"""A model's size from its Hugging Face config.json."""

from pathlib import Path
from typing import Any

from bayes_sd.errors import InputError
from bayes_sd.readers.documents import parse_json
from bayes_sd.readers.records import Record
from bayes_sd.runs.text import read_text

SIZE_COLUMNS = ("params_b", "active_params_b", "experts", "experts_per_token", "kv_bytes_per_token")
# Their feed-forward blocks have two matrices; later models add a gate.
_UNGATED = (
    *("opt", "gpt2", "gptj", "gpt_neox", "gpt_bigcode"),
    *("bloom", "falcon", "phi", "starcoder2", "nemotron"),
)
# Their configs leave out tie_word_embeddings because it is true by default.
_TIED = ("gemma", "opt", "gpt2", "bloom", "cohere", "starcoder2", "gpt_bigcode", "falcon")
# Every nth layer attends to the whole context, where the config does not list layer_types.
_FULL_ATTENTION_EVERY = {"gemma2": 2, "gemma3_text": 6, "llama4_text": 4}


def read_model_config(path: Path) -> dict[str, float]:
    """Run table columns. Parameters are counted from the shapes of a decoder's matrices."""
    path = path / "config.json" if path.is_dir() else path
    document = parse_json(read_text(path), path)[0]
    config = Record(document, str(path))
    if isinstance(config.get("text_config"), dict):
        config = Record(document | config.get("text_config"), str(path))
    try:
        return _sizes(config)
    except (ZeroDivisionError, OverflowError) as error:
        raise InputError(f"{path}: its sizes are not those of a language model") from error


def _sizes(config: Record) -> dict[str, float]:
    kind = config.text("model_type") or ""
    width = config.required("hidden_size", "n_embd", "d_model")
    layers = config.required("num_hidden_layers", "n_layer", "num_layers")
    if config.get("hybrid_override_pattern", "mamba_d_state", "block_configs", "linear_attn_config"):
        raise config.error(f"the size of a {kind} model cannot be counted from its config; set params_b")
    attention, cached = _attention(config, width)
    full, linear = _layer_counts(config, kind, layers)
    tied = config.get("tie_word_embeddings")
    tied = kind.startswith(_TIED) if tied is None else tied
    shared = config.required("vocab_size") * width * (1 if tied else 2)
    shared += (layers - linear) * attention + (linear and linear * _linear_attention(config, width))

    matrices = 2 if kind in _UNGATED else 3
    inner = config.number("intermediate_size", "ffn_dim", "n_inner") or 4 * width
    # Compressed attention caches far less than its shapes suggest.
    values = {"kv_bytes_per_token": 2 * full * cached} if full and not config.get("compress_ratios") else {}
    experts = config.number("num_local_experts", "num_experts", "n_routed_experts")
    if not experts or experts == 1:
        return values | {"params_b": round((shared + layers * matrices * width * inner) / 1e9, 4)}

    chosen = config.required(
        "num_experts_per_tok", "experts_per_token", "num_experts_per_token", "top_k_experts"
    )
    expert_inner = config.number("moe_intermediate_size") or inner
    sparse = layers - (config.number("first_k_dense_replace") or 0)
    sparse //= config.number("decoder_sparse_step", "interleave_moe_layer_step") or 1
    always_on = config.number("shared_expert_intermediate_size") or expert_inner * (
        config.number("n_shared_experts") or (kind == "llama4_text")
    )
    shared += (layers - sparse) * matrices * width * (config.number("intermediate_size_mlp") or inner)
    shared += sparse * width * (matrices * always_on + experts)
    per_expert = sparse * matrices * width * expert_inner
    return values | {
        "params_b": round((shared + experts * per_expert) / 1e9, 4),
        "active_params_b": round((shared + chosen * per_expert) / 1e9, 4),
        "experts": experts,
        "experts_per_token": chosen,
    }


def _attention(config: Record, width: float) -> tuple[float, float]:
    """One layer's parameters, and the numbers that it caches for a token."""
    heads = config.required("num_attention_heads", "n_head")
    if latent := config.number("kv_lora_rank"):
        plain, rotary, value = map(config.required, ("qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim"))
        rank = config.number("q_lora_rank")
        query = rank * (width + heads * (plain + rotary)) if rank else width * heads * (plain + rotary)
        rest = width * (latent + rotary) + latent * heads * (plain + value) + heads * value * width
        return query + rest, latent + rotary
    size = config.number("head_dim") or width / heads
    kv_heads = config.number("num_key_value_heads") or (1 if config.get("multi_query") else heads)
    query_matrices = 3 if config.get("attn_output_gate") else 2
    return width * size * (query_matrices * heads + 2 * kv_heads), 2 * kv_heads * size


def _linear_attention(config: Record, width: float) -> float:
    keys = config.required("linear_num_key_heads") * config.required("linear_key_head_dim")
    values = config.required("linear_num_value_heads") * config.required("linear_value_head_dim")
    return width * (2 * keys + 3 * values)


def _layer_counts(config: Record, kind: str, layers: float) -> tuple[float, float]:
    """How many layers attend to the whole context, and how many use linear attention."""
    types: Any = config.get("layer_types")
    if isinstance(types, list):
        return types.count("full_attention") + types.count("attention"), types.count("linear_attention")
    if every := config.number("full_attention_interval"):
        return layers // every, layers - layers // every
    return layers // (config.number("sliding_window_pattern") or _FULL_ATTENTION_EVERY.get(kind, 1)), 0
