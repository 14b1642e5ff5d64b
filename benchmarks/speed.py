"""The times of docs/accuracy.md. Run it on an idle machine.

    python benchmarks/speed.py [--data FOLDER] [--seeds 5] [--only demo fits questions]

Commands are timed as whole processes, and Python's methods on a fit that is already open.
"""

import argparse
import math
import os
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path

import bayes_sd
from bayes_sd.cli.fit import FAILED_CHECKS
from bayes_sd.files import DATA_DIR

OUT = Path(__file__).parent / "out"
CPU_RUNS = DATA_DIR / "cpu-runs" / "runs.csv"
SMALL = {"model": "SmolLM2-1.7B-Instruct"}
LARGE = {"model": "Llama-3.3-70B", "precision": "fp8", "input_tokens": 2000, "output_tokens": 300}


def command(*arguments, **environment):
    """Its seconds, marked if a fit failed its checks."""
    start, line = time.perf_counter(), [sys.executable, "-m", "bayes_sd", *map(str, arguments)]
    done = subprocess.run(line, capture_output=True, text=True, env=os.environ | environment)
    if done.returncode not in (0, FAILED_CHECKS):
        raise SystemExit(done.stderr)
    return f"{time.perf_counter() - start:.1f}" + " (failed its checks)" * bool(done.returncode)


def row(*cells):
    print("| " + " | ".join(cells) + " |", flush=True)


def demo(_):
    with tempfile.TemporaryDirectory() as cache:
        row(
            "The first `demo`, which compiles the model",
            command("demo", "-o", OUT / "demo", BAYES_SD_CACHE=cache),
        )


def fits(options):
    runs = bayes_sd.load_dataset("qwen3-eagle", options.data)
    one_size = runs[(runs.params_b == 8.2) & runs.k.isin([1, 3, 5, 8]) & runs.alpha.isin([0.5, 0.7, 0.9])]
    tables = {
        # Labelled as another engine, so that the reference takes them for a new user's.
        "120 runs, from the reference": (one_size.assign(engine="another"), "reference"),
        "240 runs of 5 deployments, from the weak prior": (runs.sample(240, random_state=0), "weak"),
        "2,400 runs of 5 deployments, from the weak prior": (runs, "weak"),
        "`inferencemax`, from the weak prior": (bayes_sd.load_dataset("inferencemax", options.data), "weak"),
    }
    for name, (table, prior) in tables.items():
        table.to_csv(OUT / "runs.csv", index=False)
        arguments = ("fit", OUT / "runs.csv", "-o", OUT / "fit.nc", f"--prior={prior}")
        row(f"Fit {name}", ", ".join(command(*arguments, f"--seed={seed}") for seed in range(options.seeds)))


def asked(case, rate, slo, rivals):
    """The options of each verb."""
    traffic = OUT / f"week-{rate}.csv"
    hours = (f"{hour},{rate * (1 + 0.7 * math.sin(hour / 3.82)):.3g}\n" for hour in range(168))
    traffic.write_text("hour,rps\n" + "".join(hours))
    question, one = case | {"rps": rate, "slo": slo, "replicas": "auto"}, case | {"k": 0}
    return {
        "summary": ((), {}),
        "predict": ((), one | {"rps": rate / 10}),
        "recommend": ((), question),
        "plan": ((traffic,), case | {"slo": slo}),
        "compare": ((), one | {"rps": rate / 10} | rivals),
        "next": ((), question),
        "report": ((OUT / "report.html",), question),
    }


def both_ways(path, verb, arguments, options):
    flags = [
        f"--{name.replace('_', '-')}={','.join(value) if isinstance(value, list) else value}"
        for name, value in options.items()
    ]
    fit, start = bayes_sd.load(path), time.perf_counter()
    getattr(fit, verb)(*arguments, **options)
    method = f"{time.perf_counter() - start:.2f}"
    return command(verb, path, *["-o"] * (verb == "report"), *arguments, *flags), method


def questions(_):
    if not (small := OUT / "small.nc").is_file():
        command("fit", CPU_RUNS, "-o", small)
    gpus = {"hardware": ["H100", "H200", "B200"]}
    cases = {
        small: asked(SMALL, 0.3, "latency_p95<30s", gpus),
        "reference": asked(LARGE | gpus | {"gpus": 4}, 20, "tpot_p95<40ms", gpus),
    }
    for verb in cases[small]:
        row(
            f"`{verb}`",
            *(time for path, each in cases.items() for time in both_ways(path, verb, *each[verb])),
        )


if __name__ == "__main__":
    parts = {part.__name__: part for part in (demo, fits, questions)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--data", help="a folder that holds the public sets; without it they are fetched")
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    given = parser.parse_args()
    warnings.simplefilter("ignore", bayes_sd.BayesSDWarning)
    OUT.mkdir(exist_ok=True)
    for name in given.only:
        parts[name](given)
