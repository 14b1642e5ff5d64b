"""What released programs may rely on: names, arguments, flags and output fields.

`python -m tests.test_interface` writes `interface.json` again. What leaves it needs a step in CHANGELOG.md.
"""

import dataclasses
import inspect
import json
import tempfile
from pathlib import Path

import click
import pytest
from click.testing import CliRunner

import bayes_sd
from bayes_sd.cli import main
from bayes_sd.decisions.compare.comparison import Comparison
from bayes_sd.decisions.next.next_runs import NextRuns
from bayes_sd.decisions.plan.fleet_plan import Plan
from bayes_sd.decisions.recommend.recommendation import Recommendation
from bayes_sd.posterior import Verdict
from bayes_sd.validation.drift import Drift
from bayes_sd.validation.holdout import Validation

pytestmark = pytest.mark.filterwarnings("ignore::bayes_sd.BayesSDWarning")

PINNED = Path(__file__).parent / "interface.json"
FIT, RUNS = (str(PINNED.parent / "format_6" / name) for name in ("fit.nc", "runs.csv"))


def arguments_of(function):
    for place, parameter in enumerate(inspect.signature(function).parameters.values()):
        position = f" at {place}" * (parameter.kind is parameter.POSITIONAL_OR_KEYWORD)
        yield f"{parameter.replace(annotation=parameter.empty)}{position}"


def python_names():
    found = {"bayes_sd": bayes_sd.__all__}
    found |= {
        name: arguments_of(item)
        for name in bayes_sd.__all__
        if inspect.isfunction(item := getattr(bayes_sd, name))
    }
    for kind in (bayes_sd.Fit, Comparison, NextRuns, Plan, Recommendation, Verdict, Drift, Validation):
        members = [name for name in dir(kind) if not name.startswith("_")]
        fields = [field.name for field in dataclasses.fields(kind)] if dataclasses.is_dataclass(kind) else []
        found[kind.__name__] = members + [name for name in fields if not name.startswith("_")]
        found |= {
            f"{kind.__name__}.{name}": arguments_of(item)
            for name in members
            if inspect.isfunction(item := getattr(kind, name))
        }
    return found


def flags():
    context = click.Context(main)
    return {
        f"bayes-sd {name}": [
            flag for parameter in main.get_command(context, name).params for flag in parameter.opts
        ]
        for name in main.list_commands(context)
    }


def paths(value, path=""):
    yield path
    if isinstance(value, dict | list):
        for key, item in value.items() if isinstance(value, dict) else (("[]", item) for item in value):
            yield from paths(item, f"{path}.{key}")


def output_fields(folder):
    (folder / "traffic.csv").write_text("hour,rps\n0,0.05\n1,0.2\n")
    slo = ["--slo", "latency_p95<60s"]
    found = {}
    for name, *arguments in (
        ["summary", FIT],
        ["predict", FIT, "--k=4", "--rps=0.1"],
        ["recommend", FIT, "--rps=0.1", "--schedule", *slo],
        ["compare", FIT, "--hardware=H100,H200", "--k=4", "--rps=5"],
        ["plan", FIT, str(folder / "traffic.csv"), *slo],
        ["next", FIT, "--rps=0.3", "--hardware=EPYC-1core", "--tolerance=0"],
        ["validate", FIT, RUNS],
        ["data"],
    ):
        outcome = CliRunner().invoke(main, [name, *arguments, "--format", "json"])
        assert outcome.exit_code == 0, outcome.output
        found[f"bayes-sd {name} --format json"] = filter(None, paths(json.loads(outcome.stdout)))
    return found


def interface(folder):
    return {
        name: sorted(set(items)) for name, items in (python_names() | flags() | output_fields(folder)).items()
    }


def test_the_interface_is_the_pinned_one(tmp_path):
    assert interface(tmp_path) == json.loads(PINNED.read_text()), "see the top of this file"


def test_the_api_reference_has_every_public_name():
    page = (Path(__file__).parents[1] / "docs/reference.md").read_text()
    names = [*bayes_sd.__all__, *(name for name in dir(bayes_sd.Fit) if not name.startswith("_"))]
    assert [name for name in names if f"`{name}" not in page] == []


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        PINNED.write_text(json.dumps(interface(Path(scratch)), indent=1) + "\n")
