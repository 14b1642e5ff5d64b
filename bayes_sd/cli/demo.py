import shlex
import warnings
from pathlib import Path

import click

from bayes_sd.cli.fit import FAILED_CHECKS, seed_option
from bayes_sd.cli.output import print_decision, print_prose
from bayes_sd.cli.summary import print_summary
from bayes_sd.errors import BayesSDWarning

_MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
# The ends of the measured range.
_CONCURRENCIES = {"low": 1, "high": 16}
_QUESTION = {"rps": 0.1, "slo": "latency_p95<30s"}


@click.command("demo")
@click.option("-o", "--output", default="demo", show_default=True, metavar="DIR", help="Where to write.")
@seed_option
def command(output: str, seed: int) -> None:
    """Fit the embedded runs, a CPU example, and write the fit, a plot and a report."""
    from bayes_sd.api import fit
    from bayes_sd.files import DATA_DIR, check_writable

    saved, plot, report = (Path(output, name) for name in ("fit.nc", "bands.png", "report.html"))
    for path in (saved, plot, report):
        check_writable(path)
    print_prose(
        "This is a CPU example: real vLLM runs of SmolLM2 on one CPU core. It shows how speculation's gain "
        "shrinks with load. Its timings say nothing about a GPU."
    )
    fitted = fit(DATA_DIR / "cpu-runs" / "runs.csv", seed=seed)
    fitted.save(saved)
    click.echo()
    print_summary(fitted)
    for level, concurrency in _CONCURRENCIES.items():
        click.echo(f"\nRecommendation for {_MODEL} at {level} load")
        print_decision(fitted.recommend(model=_MODEL, concurrency=concurrency))
    fitted.plot("bands", plot, model=_MODEL)
    with warnings.catch_warnings(action="ignore", category=BayesSDWarning):  # The page shows them.
        fitted.report(report, title="CPU example: SmolLM2 1.7B on one core", model=_MODEL, **_QUESTION)
    click.echo(f"\nSaved {saved}, {plot} and {report}. Ask your own question:\n")
    question = [part for name, value in _QUESTION.items() for part in (f"--{name}", str(value))]
    click.echo("    " + shlex.join(["bayes-sd", "recommend", str(saved), "--model", _MODEL, *question]))
    if not fitted.verdict.passed:
        raise SystemExit(FAILED_CHECKS)
