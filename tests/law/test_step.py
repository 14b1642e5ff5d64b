"""The physics of a step, against figures worked out by hand from data sheets, and against common sense."""

import numpy as np
import pandas as pd
import pytest

from bayes_sd.catalogue import load_catalogue
from bayes_sd.law.latency import COSTS
from bayes_sd.model.ideal import Ideal
from bayes_sd.model.priors import default_priors
from bayes_sd.model.setups import setups_of
from bayes_sd.runs import validate_cases

H100_BYTES, H100_FLOPS = 3.35e12, 989e12
DEEPSEEK = {"model": "DeepSeek-V3", "hardware": "H200", "gpus": 8}


def seconds(batch=1, **changes):
    """The limit and the usual time of each cost, for each batch."""
    case = {"model": "Llama-3.1-8B", "hardware": "H100", "k": 0, "input_tokens": 1000, "output_tokens": 200}
    (setup,) = setups_of(validate_cases(pd.DataFrame([case | changes])), load_catalogue(), default_priors())
    limit, excess = Ideal(default_priors()).at(
        [setup], np.array(batch, float).reshape(-1), setup.rough_rounds
    )
    return pd.DataFrame(limit, columns=COSTS), pd.DataFrame(limit + excess, columns=COSTS)


def round_time(batch=1, **changes):
    return seconds(batch, **changes)[1][list(COSTS[2:])].sum(axis=1).to_numpy()


def test_the_limit_of_a_round_is_the_longer_of_the_read_and_the_arithmetic():
    batches = np.array([1, 64, 2000])
    limit = seconds(batches)[0][["c1_verify", "c2_decode"]].sum(axis=1)
    assert limit.tolist() == pytest.approx(
        np.maximum(16.06e9 / H100_BYTES, 16.06e9 * batches / H100_FLOPS), 0.01
    )


def test_the_limit_of_a_long_prefill_is_its_arithmetic():
    limit = seconds(input_tokens=8000)[0]
    matrices = 16.06e9 * 8000 / H100_FLOPS
    assert matrices < (limit.c1_prefill + limit.c2_prompt).item() < 1.1 * matrices


def test_a_mixture_must_read_its_active_weights():
    limit = seconds(model="Mixtral-8x7B", hardware="GB10")[0]
    assert (limit.c1_verify + limit.c1_expert).item() == pytest.approx(2 * 12.9e9 / 273e9, rel=0.02)


def test_drafted_tokens_are_nearly_free_below_the_knee_and_not_above():
    batches = np.array([1, 256])
    each = seconds(batches, method="ngram", k=1)[1].c2_draft / batches
    assert each[0] < 0.6 * each[1] and each[1] > 16.06e9 / H100_FLOPS


def test_steps_past_the_cuda_graphs_wait_for_the_host():
    """128 requests at k = 3 are 512 tokens. A small model is quicker than its kernels can be launched."""
    small = {"model": "Qwen3-0.6B", "method": "ngram", "k": 3, "input_tokens": 50, "output_tokens": 50}
    before, after = seconds([90, 180], **small)[1].c1_verify
    assert after > 1.3 * before
    assert seconds([90, 180], **small | {"k": 1})[1].c1_verify[1] < 1.05 * before


def test_a_look_up_verifies_all_k_drafts_from_vllm_0_35():
    old, new = (
        seconds(64, method="ngram", k=4, engine=engine)[1].c2_draft.item() for engine in ("vllm 0.34.0", "")
    )
    assert new > 1.9 * old


def test_verifying_pays_most_for_the_context_where_attention_is_not_split():
    a100, l40s, h100, amd = (
        seconds(hardware=gpu, method="eagle3", k=2)[1].c1_context.item()
        for gpu in ("A100-80GB", "L40S", "H100", "MI300X")
    )
    assert min(a100, l40s) > 3 * max(h100, amd)


def test_more_gpus_help_a_prefill_less_over_pcie():
    def gain(hardware):
        one, four = (
            seconds(hardware=hardware, gpus=gpus, input_tokens=4000)[1].c2_prompt.item() for gpus in (1, 4)
        )
        return one / four

    assert gain("A100-80GB-SXM") > 1.6 * gain("A100-80GB-PCIe")


def test_sparse_attention_reads_little_of_a_long_context():
    dense, sparse = (
        seconds(8, **DEEPSEEK | {"model": model, "input_tokens": 120_000})[1].c2_context.item()
        for model in ("DeepSeek-V3", "DeepSeek-V3.2")
    )
    assert sparse < dense / 4


def test_sparse_attention_makes_drafts_dearer_on_a_short_context():
    def for_drafts(model):
        server = {"model": model, "hardware": "H200", "gpus": 8, "input_tokens": 500}
        return round_time(128, **server, method="mtp", k=3, alpha=0.7) - round_time(128, **server)

    assert for_drafts("DeepSeek-V3.2") > 1.2 * for_drafts("DeepSeek-V3")


def test_data_parallel_attention_loses_alone_and_wins_under_load():
    """Every rank reads all the dense weights, but only its own requests' latent cache."""
    long = DEEPSEEK | {"input_tokens": 8000}
    tensor, data = (
        round_time([1, 512], **long | more) for more in ({}, {"data_parallel": 8, "expert_parallel": True})
    )
    assert data[0] > tensor[0] and data[1] < 0.7 * tensor[1]


@pytest.mark.parametrize("seed", range(20))
def test_any_server_slows_with_load_and_stays_over_its_limit(seed):
    rng, catalogue = np.random.default_rng(seed), load_catalogue()
    case = {
        "model": rng.choice(
            ["Qwen3-1.7B", "Llama-3.3-70B", "gpt-oss-120b", "Qwen3.5-27B", "GLM-5", "Gemma-3-27B"]
        ),
        "hardware": rng.choice(
            [name for name in ("L4", "H100", "B200", "MI300X", "GB10") if catalogue.gpu(name)]
        ),
        "gpus": rng.choice([1, 2, 8]),
        "method": rng.choice(["eagle3", "ngram", "dflash", "draft_model"]),
        "k": rng.integers(1, 9),
        "input_tokens": 10 ** rng.uniform(1, 4.5),
    }
    limit, usual = seconds(2 ** np.arange(12), **case)
    assert (limit >= 0).all(axis=None) and (usual >= limit).all(axis=None)
    assert (np.diff(usual[list(COSTS[2:])].sum(axis=1)) > 0).all()
