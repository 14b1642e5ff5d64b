"""A fit at known costs, made without sampling, so that an answer can be checked by hand.

    fit = known_fit()                              # Qwen3-8B on an H100, with an eagle3 drafter
    fit = known_fit(Server(batch_cap=16), Server(hardware="H200", costs={"c1_verify": 0.005}), doubt=0.05)

The law is the paper's straight one. With `doubt` and `noise` at 0 every draw is the same. Whatever is not
listed, such as another GPU, is drawn from the weak priors, as in a real fit.
"""

from dataclasses import dataclass, field

import numpy as np
import pandas as pd

from bayes_sd import __version__
from bayes_sd.catalogue import load_catalogue
from bayes_sd.law.latency import COSTS as COST_NAMES
from bayes_sd.law.latency import DRAFT_COSTS, TARGET_COSTS
from bayes_sd.law.rounds import geometric, rounds_for
from bayes_sd.model.hierarchy import NOISES
from bayes_sd.model.ideal import Ideal, work_of
from bayes_sd.model.measured_range import measured_range_of
from bayes_sd.model.priors import Priors, default_priors
from bayes_sd.model.setups import setups_of
from bayes_sd.model.spread_calibration import uncalibrated
from bayes_sd.model.thresholds import Rules
from bayes_sd.posterior import Posterior, Variable, Verdict
from bayes_sd.result import Fit
from bayes_sd.runs import validate_runs
from bayes_sd.screening.operating_points import screen

# Seconds; see `law.latency.Costs`. Speculation wins at low load with these, and loses at high load.
COSTS = {
    "c1_prefill": 0.02,
    "c2_prompt": 2e-5,
    "c1_verify": 0.008,
    "c1_expert": 0.01,  # only in a mixture of experts
    "c2_decode": 5e-5,
    "c2_context": 3e-8,
    "c1_round": 5e-4,
    "c1_draft": 6e-4,
    "c2_round": 1e-5,
    "c2_draft": 6e-5,
    "c1_context": 0.0,
    "c2_draft_context": 0.0,
}
PASSED = Verdict(rhat=1.0, ess_bulk=2000.0, ess_tail=2000.0, divergences=0, bfmi=1.0)
FAILED = Verdict(rhat=1.2, ess_bulk=30.0, ess_tail=30.0, divergences=5, bfmi=1.0)
_SHAPE = (4, 500)
_POSITIONS = 32
_NONE = 1e-12


@dataclass(frozen=True)
class Speculator:
    method: str = "eagle3"
    drafter: str = ""
    alpha: float = 0.7  # the fitted acceptance at every position, for cases that give none
    costs: dict = field(default_factory=dict)  # changes to the draft costs in COSTS
    ks: tuple = (1, 2, 4, 8)  # those that count as measured
    hit: float = 0.4  # the share of steps in which a look-up drafter proposes anything


@dataclass(frozen=True)
class Server:
    model: str = "Qwen/Qwen3-8B"
    hardware: str = "H100"
    gpus: int = 1
    costs: dict = field(default_factory=dict)  # changes to the six target costs in COSTS
    speculators: tuple = (Speculator(),)
    batch_cap: int = 256
    burst: float = _NONE  # see `Delays`
    baseline: bool = True  # whether it counts as measured without speculation
    concurrencies: tuple = (1, 4, 16, 64, 256)  # the measured batches; those above the cap are left out
    columns: dict = field(default_factory=dict)  # any other column of its runs


def known_fit(*servers, **options):
    """See `known_posterior`."""
    return Fit(known_posterior(*servers, **options))


def known_posterior(
    *servers,
    doubt=0.0,
    noise=0.0,
    input_tokens=512,
    output_tokens=256,
    output_tokens_sd=0.0,
    verdict=PASSED,
    seed=0,
):
    """`doubt` is the sd of each log cost, independently; `noise` the scale of log latency between runs."""
    servers, rng = servers or (Server(),), np.random.default_rng(seed)
    catalogue, priors = load_catalogue(), _priors()
    lengths = {
        "input_tokens": input_tokens,
        "output_tokens": output_tokens,
        "output_tokens_sd": output_tokens_sd,
    }
    owners, rows = zip(*(item for server in servers for item in _rows(server, lengths)), strict=True)
    table = pd.DataFrame(rows)
    setups = setups_of(validate_runs(table.assign(latency_s=1.0), catalogue=catalogue), catalogue, priors)
    table["latency_s"] = [
        _latency(setup, *owner, row["concurrency"])
        for setup, owner, row in zip(setups, owners, rows, strict=True)
    ]
    runs = validate_runs(table, catalogue=catalogue)
    screened = screen(runs, setups).assign(length_cv=output_tokens_sd / output_tokens, length_tail=0.5)
    screened = screened.assign(hidden_hits=0.0, impossible=False, prefilling=0.0)

    ideal, cells, logits, caps = Ideal(priors, "paper"), {}, {}, {}
    for setup, (server, speculator) in zip(setups, owners, strict=True):
        for cell, centre, sd in _slowdowns(ideal, priors, setup, server, speculator, doubt):
            if cell not in cells:
                cells[cell] = rng.normal(np.log(centre), sd, _SHAPE)
        caps[setup.deployment.label] = server.batch_cap
        if speculator and setup.acceptance_group not in logits:
            centres = _logit(np.array([speculator.hit, *[speculator.alpha] * _POSITIONS]))
            logits[setup.acceptance_group] = rng.normal(centres, doubt, (*_SHAPE, len(centres)))
    deployments, workloads = {"deployment": list(caps)}, {"workload": list(logits)}
    starts = list(dict.fromkeys(map(type(setups[0]).sweep_label, setups, runs.sweep)))
    noises = np.log(noise + _NONE) - np.log([priors.median(f"noise.{name}") for name in NOISES])
    variables = {
        "log_slowdown": _variable({"slowdown": list(map(str, cells))}, np.stack(list(cells.values()), -1)),
        "log_noise": _variable(deployments | {"noise_of": list(NOISES)}, noises),
        "start_error": _variable({"server_start": starts, "error_of": ["sweep", "sweep_c2"]}, 0.0),
        "kv_tokens": _variable(deployments, 1e10),
        "max_num_seqs": _variable(deployments, list(caps.values())),
    }
    if logits:
        positions = {"position": list(range(_POSITIONS + 1))}
        variables["acceptance_logit"] = _variable(workloads | positions, np.stack(list(logits.values()), -2))
        variables["log_acceptance_noise"] = _variable(workloads, np.log(_NONE))
    return Posterior(
        variables=variables,
        cells=list(cells),
        sample_stats={"diverging": np.zeros(_SHAPE, dtype=bool), "energy": rng.normal(size=_SHAPE)},
        verdict=verdict,
        runs=runs,
        screened=screened,
        spread=uncalibrated(priors),
        measured_range=measured_range_of(runs, setups, screened) | {"fill": 1.0},
        priors=priors,
        prior_name="weak",
        inherited={},
        law="paper",
        rules=Rules(beyond_batch_sd=0.0),
        catalogue=catalogue,
        seed=seed,
        notes=[],
        versions={"bayes_sd": __version__},
    )


def _priors():
    """Without doubt about the mechanisms, or with distance: other lengths and k follow the same law."""
    entries = default_priors().entries
    doubts = [name for name in entries if name.startswith(("extrapolation.", "percentiles.", "noise.sweep"))]
    return Priors(entries | {name: entries[name] | {"median": _NONE} for name in doubts})


def _rows(server, lengths):
    settings = [(None, 0)] * server.baseline + [(each, k) for each in server.speculators for k in each.ks]
    for speculator, k in settings:
        for concurrency in sorted({min(batch, server.batch_cap) for batch in server.concurrencies}):
            row = {"model": server.model, "hardware": server.hardware, "gpus": server.gpus, "k": k}
            row["method"] = speculator.method if speculator else "none"
            row |= {"drafter": speculator.drafter} if speculator else {}
            row |= lengths | {"arrivals": "closed", "concurrency": concurrency} | server.columns
            yield (server, speculator), row


def _costs(setup, server, speculator):
    drafting = speculator.costs if speculator else dict.fromkeys(DRAFT_COSTS, 0.0)
    return COSTS | server.costs | drafting


def _latency(setup, server, speculator, batch):
    survival = geometric(speculator.alpha if speculator else 0.0, setup.k)
    rounds = rounds_for(
        setup.decoded, survival * (speculator.hit if setup.looks_up else 1), fixed_length=False
    )
    costs, work = _costs(setup, server, speculator), work_of([setup], batch)[0]
    return sum(
        costs[name] * units * (batch if name.startswith("c2") else 1) * (rounds if place > 1 else 1)
        for place, (name, units) in enumerate(zip(COST_NAMES, work, strict=True))
    )


def _slowdowns(ideal, priors, setup, server, speculator, doubt):
    """Each cell, with the factor that gives the wanted value and the sd of its logarithm."""
    target, usual = setup.deployment, dict(zip(COST_NAMES, ideal.quoted(setup).excess, strict=True))
    for name, cost in _costs(setup, server, speculator).items():
        if usual[name]:
            owner = target if name in TARGET_COSTS else setup.drafter
            yield (owner.label, name), (cost + _NONE) / usual[name], doubt
    yield (target.label, "saturation"), 1.0, 0.0
    for name, value in (("wait", 1.0), ("burst", server.burst), ("queue", 1.0)):
        yield (target.label, name), value / priors.median(f"ttft.{name}"), 0.0


def _logit(share):
    return np.log((share + _NONE) / (1 - share + _NONE))


def _variable(coords, values):
    shape = (*_SHAPE, *map(len, coords.values()))
    return Variable(coords, np.broadcast_to(values, shape).astype(np.float32))
