"""Fits of every format open whole. The runs of the first four are fitted again."""

import json
import shutil
from pathlib import Path

import h5py
import numpy as np
import pandas as pd
import pytest

import bayes_sd
from bayes_sd import BayesSDWarning
from bayes_sd.catalogue import load_catalogue
from bayes_sd.storage import file, migration
from bayes_sd.storage.earlier_tables import with_fitted_precision, with_todays_entries

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::bayes_sd.BayesSDWarning")]

TESTS = Path(__file__).parent
FOLDERS = sorted(TESTS.glob("format_*"))
REFITTED = FOLDERS[:4]
EARLIER = pytest.mark.parametrize("folder", REFITTED, ids=lambda path: path.name)
EVERY = pytest.mark.parametrize("folder", FOLDERS, ids=lambda path: path.name)


@EVERY
def test_it_opens_whole(folder):
    fit, runs = bayes_sd.load(folder / "fit.nc"), bayes_sd.read_runs(folder / "runs.csv")
    assert len(runs) == 10 and runs.latency_s[0] == pytest.approx(
        pd.read_csv(folder / "runs.csv").latency_s[0]
    )
    pd.testing.assert_frame_equal(fit.runs[runs.columns].drop(columns="source"), runs.drop(columns="source"))
    assert fit.verdict.passed and fit.to_arviz(log_likelihood=True)["log_likelihood"]["runs"].shape[-1] == 10


@EVERY
def test_it_gives_the_answers_that_it_gave(folder):
    fit = bayes_sd.load(folder / "fit.nc")
    for metric, then in pd.read_csv(folder / "answers.csv").groupby("metric"):
        now = fit.predict(then[["hardware", "k", "rps"]], metric=metric).assign(
            then=then["median"].to_numpy()
        )
        if folder not in REFITTED:
            assert now["median"].tolist() == pytest.approx(now.then.tolist(), rel=0.03)
            continue
        # Another model gave those answers. The runs measure the latency on their own hardware, and little
        # else.
        now = now[now.hardware.isin(fit.runs.hardware)]
        assert ((now.lower < now.then) & (now.then < now.upper)).all(), metric
        assert metric != "latency" or now["median"].tolist() == pytest.approx(now.then.tolist(), rel=0.08)


@EARLIER
def test_a_refit_says_so_and_keeps_the_earlier_draws_through_another_save(folder, tmp_path):
    with pytest.warns(
        BayesSDWarning, match=f"saved in format {folder.name[-1]}, so its runs are fitted again"
    ):
        bayes_sd.load(folder / "fit.nc").save(tmp_path / "fit.nc")
    kept = bayes_sd.load(tmp_path / "fit.nc").to_arviz()["earlier_posterior"]
    with h5py.File(folder / "fit.nc") as stored:
        draws = {name: values[:] for name, values in stored["posterior"].items() if values.ndim > 2}
    assert len(draws) > 3 and all(np.array_equal(kept[name], draws[name], equal_nan=True) for name in draws)


def test_the_oldest_fit_gives_commands_that_start_on_new_models_and_gpus():
    fit, question = bayes_sd.load(FOLDERS[0] / "fit.nc"), {"rps": 0.01, "k": 0, "draws": 100}
    assert fit.recommend(**question).command == "vllm serve HuggingFaceTB/SmolLM2-1.7B-Instruct"
    assert "--max-model-len" in fit.recommend(model="Llama-3.1-8B", hardware="L4", **question).command
    assert "--max-num-seqs" in fit.recommend(model="Qwen3.6-27B", hardware="GH200", **question).command
    assert fit.recommend(input_tokens=9000, **question).limited_by == "context"


def test_a_column_of_the_users_keeps_its_meaning_when_its_name_gets_another(tmp_path):
    shutil.copy(FOLDERS[1] / "fit.nc", path := tmp_path / "fit.nc")
    own = {"name": "expert_parallel", "dtype": "str", "cells": ["a", "b"] * 5}
    with h5py.File(path, "r+") as stored:
        stored["bayes_sd"].attrs["runs"] = json.dumps([*file.record(stored, "runs"), own])
        stored["bayes_sd"].attrs["by"] = json.dumps(["expert_parallel"])
        earlier = migration._read(stored, 2)
    assert earlier.by == ["own_expert_parallel"] and earlier.runs.own_expert_parallel.tolist() == own["cells"]
    assert earlier.runs.expert_parallel.isna().all()


def test_the_users_entries_stay_and_what_was_measured_outside_the_catalogue_stays_there():
    gpu = {"memory_gb": 70, "bandwidth_gb_s": 3000, "tflops": {"bf16": 900}}
    saved = {"llm": {"mine": {"params_b": 3, "costed_by_length": True}}, "gpu": {"H100-SXM": gpu}}
    found = with_todays_entries(saved, pd.DataFrame({"model": ["mine"], "hardware": ["GB10"]}))
    assert found.llm("mine").params_b == 3 and found.gpu("H100-SXM").memory_gb == 70
    assert found.gpu("GB10") is None and found.gpu("B200") and found.drafters_for("Qwen/Qwen3-8B")


def test_a_blank_precision_of_format_1_keeps_the_label_that_it_had():
    runs = pd.DataFrame(
        {"model": ["deepseek-ai/DeepSeek-R1", "Qwen/Qwen3-8B-AWQ", "Qwen/Qwen3-8B"], "precision": ""}
    )
    assert with_fitted_precision(runs, load_catalogue()).precision.tolist() == ["bf16", "awq", ""]
