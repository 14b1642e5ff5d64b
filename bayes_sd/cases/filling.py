"""What a case leaves out, taken from the runs that are most like it. Every command completes cases here."""

from collections.abc import Mapping
from functools import cache
from typing import Any

import numpy as np

from bayes_sd.cases.hardware import ask_if_mistyped
from bayes_sd.cases.similar_runs import SETTING_DEFAULTS, SimilarRuns, is_measured, measured_like
from bayes_sd.catalogue import model_basename
from bayes_sd.errors import Assumption, InputError
from bayes_sd.model.measured_range import SPEED_SETTINGS
from bayes_sd.posterior import Posterior
from bayes_sd.runs.columns import (
    ACCEPTANCE_COLUMNS,
    LAYOUT_COLUMNS,
    LOOKUP_COLUMNS,
    POOL_COLUMNS,
    canonical_value,
)
from bayes_sd.runs.precision import precision_in_name
from bayes_sd.servers.spec import checkpoint_for, format_of, is_short_for, own_precision
from bayes_sd.servers.versions import defaults_of, version_in

type Case = dict[str, Any]

LOAD_COLUMNS = ("arrivals", "rps", "concurrency", "burstiness")
STATED_ACCEPTANCE = ("alpha", "acceptance_length", "acceptance_by_position")
_SIZES = ("params_b", "active_params_b", "experts", "experts_per_token", "kv_bytes_per_token")
_DEPLOYMENT = ("model", "hardware", "gpus", "precision", "engine")
# What a case must share with a run to take over a setting of its server.
_SETTING_HOLDS_FOR = {
    "kv_cache_dtype": ("model",),
    "eager": ("model",),
    **dict.fromkeys(("pipeline_parallel", *LAYOUT_COLUMNS, *POOL_COLUMNS), ("model", "gpus")),
    "max_num_batched_tokens": ("model", "hardware"),
    "gpu_memory_utilization": ("model", "hardware"),
    "max_model_len": ("model", "hardware", "gpus", "precision"),
    "max_num_seqs": ("hardware",),
}
# For a fit without runs, which has nothing to take them from.
_ASSUMED = {"input_tokens": 1024.0, "output_tokens": 256.0}
_CHOICES_SHOWN = 20
# A choice that was measured this nearly as often as the commonest ties with it.
_TIE = 0.9


def option_for(posterior: Posterior, column: str) -> str:
    """How a value for the column is given on the command line."""
    return f"--where {column}=VALUE" if column in posterior.by else "--" + column.replace("_", "-")


class Filler:
    """Takes each value on which the runs like a case agree. With `guessed`, see `complete_cases`."""

    def __init__(self, posterior: Posterior, guessed: Case | None = None) -> None:
        self.posterior, self.guessed, self.runs = posterior, guessed, SimilarRuns(posterior)
        self.has_runs = not posterior.runs.empty
        self.assumptions: dict[str, None] = {}
        self._drafters_for = cache(posterior.catalogue.drafters_for)

    def fill(self, case: Case) -> Case:
        self._note_unknown_names(case)
        runs, rows = self.runs, self._deployment(case)
        if case.get("k") == 0 or case.get("method") == "none":
            # In a list such as --k 0,2,4 the drafter belongs to the other cases.
            case["k"] = case.get("k", 0)
            if case["k"] == 0 and not self._is_idle(case):
                case["method"] = "none"
                for column in ("drafter", "drafter_params_b", *ACCEPTANCE_COLUMNS, *LOOKUP_COLUMNS):
                    case.pop(column, None)
        self._catalogued_method(case)
        if not self.has_runs:
            self._catalogued_drafter(case)
            for column in sorted(_ASSUMED.keys() - case.keys()):
                case[column] = _ASSUMED[column]
                said = f"{column} was not given, so it is taken to be {case[column]:g}"
                self.assumptions[Assumption(said)] = None
            return case
        servers = rows = self._variant(case, rows)
        if case.get("method") != "none":
            rows = self._speculation(case, rows)
        rows = runs.narrowed(rows, case, ("workload", "input_tokens", "output_tokens"))
        for column in ("workload", "input_tokens", "output_tokens"):
            self._take(case, rows, column, required=column != "workload" or self._needs_acceptance(case))
            rows = runs.narrowed(rows, case, [column])
        self._requests(case)
        if self._needs_acceptance(case) and not np.isnan(runs.columns["alpha"][rows]).any():
            self._take(case, rows, "alpha")
        self._limits(case, runs.narrowed(servers, case, ("method", "drafter")))
        return case

    def measured_choices(self, case: Mapping[str, Any], column: str) -> list[Any]:
        """The values of a column among the runs that are most like an unfinished case."""
        if not self.has_runs:
            return []
        runs, rows = self.runs, self.runs.everything
        if column == "precision":
            is_named = precision_in_name(str(case.get("model", "")))
            rows = rows[:0] if is_named else runs.exactly(rows, case, ["model"])
        known = (*_DEPLOYMENT, *SPEED_SETTINGS, *self.posterior.by, "method", "drafter", "k", "workload")
        return runs.choices(runs.narrowed(rows, case, (*known, "input_tokens", "output_tokens")), column)

    def _take(self, case: Case, rows: np.ndarray, column: str, *, required: bool = True) -> None:
        if column in case:
            return
        choices = self.runs.choices(rows, column)
        if len(choices) == 1:
            case[column] = choices[0]
        elif "" in choices:  # there is no other way to ask for the runs that left it out
            case[column] = ""
        elif choices and required and self.guessed is not None:
            case[column] = self.guessed[column] = self._most_measured(case, rows, column, choices)
        elif choices and required:
            shown = [f"{value:g}" if isinstance(value, float) else value for value in choices]
            shown[_CHOICES_SHOWN:] = ["…"] if shown[_CHOICES_SHOWN:] else []
            option = option_for(self.posterior, column)
            raise InputError(f"say which {column} you mean, with {option}. The fit has {', '.join(shown)}")

    def _most_measured(self, case: Case, rows: np.ndarray, column: str, choices: list[Any]) -> Any:
        """Runs with speculation count first. A tie goes to the middle choice."""
        if self.has_runs:
            rows = self.runs.narrowed(rows, case, ("method", "drafter", "workload"))
            rows = drafting if len(drafting := rows[self.runs.columns["k"][rows] > 0]) else rows
        counts = np.array([len(self.runs.matching(rows, column, value)) for value in choices])
        tied = np.flatnonzero(counts >= _TIE * counts.max())
        return choices[tied[len(tied) // 2]]

    def _is_idle(self, case: Case) -> bool:
        """Whether k = 0 with a method means that drafter loaded but idle: only if runs measured it so."""
        if not self.has_runs or case.get("method", "none") == "none":
            return False
        rows = self.runs.exactly(self.runs.everything, case, ("model", "hardware", "method", "k"))
        return len(rows) > 0

    def _note_unknown_names(self, case: Case) -> None:
        """They get an answer all the same, so a typo would otherwise pass unseen."""
        new = {
            column: case[column]
            for column in ("hardware", "method")
            if column in case and self.runs.key(column, case[column]) not in self.runs.keys.get(column, ())
        }
        if "hardware" in new and self.posterior.catalogue.gpu(new["hardware"]) is None:
            ask_if_mistyped(self.posterior, new["hardware"])
            place = f"hardware {new['hardware']} is not in the catalogue or the fit"
            self.assumptions[f"{place}, so it could be anything from a CPU core to a fast GPU"] = None
        method = new.get("method", "none")
        if method != "none" and f"method.{method}" not in self.posterior.priors.entries:
            self.assumptions[f"method {method} is not a known one, so it is taken to be like eagle"] = None

    def _catalogued_method(self, case: Case) -> None:
        if "method" in case or not (entry := self.posterior.catalogue.drafter(case.get("drafter", ""))):
            return
        if not self.has_runs or not len(self.runs.matching(self.runs.everything, "drafter", case["drafter"])):
            case["method"] = entry.method

    def _catalogued_drafter(self, case: Case) -> None:
        """The first of the case's method. A size without a name describes some other drafter."""
        if case.get("method") == "none" or not case.keys().isdisjoint(("drafter", "drafter_params_b")):
            return
        catalogue, method = self.posterior.catalogue, canonical_value("method", case.get("method", ""))
        listed = self._drafters_for(checkpoint_for(case["model"], catalogue.llm(case["model"])))
        if name := next((entry.checkpoint for entry in listed if entry.method == method), ""):
            case["drafter"] = name

    def _requests(self, case: Case) -> None:
        """The workload's prefix hits, and its outputs' spread if they are about as long as the runs'."""
        lengths = {side: case[f"{side}_tokens"] for side in ("input", "output")}
        if not all(isinstance(tokens, int | float) and 0 < tokens < np.inf for tokens in lengths.values()):
            return  # validation names the cell
        record = measured_like(self.posterior, case.get("workload", ""), "output", lengths)
        if record.get("hits"):
            case.setdefault("prefix_hit_rate", round(record["hits"], 3))
        if is_measured(record) and record["output_cv"] >= 0 and "output_tokens_shape" not in case:
            case.setdefault("output_tokens_sd", round(record["output_cv"] * lengths["output"], 1))

    def _needs_acceptance(self, case: Case) -> bool:
        return case["method"] != "none" and case.keys().isdisjoint(STATED_ACCEPTANCE)

    def _deployment(self, case: Case) -> np.ndarray:
        """Other people's runs say nothing of the user's precision, GPU count or engine."""
        runs, catalogue, typed = self.runs, self.posterior.catalogue, case.get("model")
        if typed and "precision" not in case and (named := self._named_precision(typed)):
            case["precision"] = named
        rows = runs.narrowed(runs.everything, case, (*_DEPLOYMENT, *SPEED_SETTINGS, *self.posterior.by))
        for column in _DEPLOYMENT:
            is_own = self.has_runs or "model" in (self.guessed or {})
            if column == "precision":
                self._precision(case, runs.exactly(rows, case, ["model"]) if is_own else rows[:0])
            elif is_own or column in ("model", "hardware"):
                # On a GPU that was never measured, which of several engines hardly says anything.
                measured = len(runs.exactly(rows, case, ("model", "hardware"))) > 0
                self._take(case, rows, column, required=column != "engine" or measured)
            rows = runs.narrowed(rows, case, [column])
        if not self.has_runs:
            return rows
        if len(same := runs.exactly(runs.everything, case, ["model"])):
            same = runs.narrowed(same, case, ["precision"])
            self._checkpoint(case, runs.narrowed(same, case, _DEPLOYMENT), typed)
            self._sizes(case, same)
        same = runs.exactly(rows, case, ["hardware"])
        if len(same) and catalogue.gpu(case["hardware"]) is None:
            case["hardware"] = runs.columns["hardware"][same[0]]
        return rows

    def _named_precision(self, model: str) -> str:
        """The one in a checkpoint's name, in the words of the runs that have it."""
        named, runs = precision_in_name(model), self.runs
        if not named or not self.has_runs:
            return named
        rows = runs.matching(runs.everything, "model", model)
        if len(stated := runs.choices(rows[runs.columns["model"][rows] == model], "precision")) == 1:
            return str(stated[0])
        return next((each for each in runs.choices(rows, "precision") if format_of(each) == named), named)

    def _precision(self, case: Case, rows: np.ndarray) -> None:
        """The one that this model was measured at, or else the checkpoint's own."""
        if "precision" in case:
            return
        runs = self.runs
        if self.has_runs and len(blank := rows[runs.columns["stated_precision"][rows] == 0]):
            rows = blank  # there is no other way to ask for the runs that left it out
        self._take(case, rows, "precision")
        llm = self.posterior.catalogue.llm(case["model"])
        case.setdefault("precision", own_precision(case["model"], llm))
        if self.guessed is not None and len(rows):
            # The other GPUs of a plot or a report must get the same.
            everywhere = runs.choices(runs.exactly(runs.everything, case, ["model"]), "precision")
            self.guessed |= {"precision": case["precision"]} if len(everywhere) > 1 else {}

    def _checkpoint(self, case: Case, rows: np.ndarray, typed: str | None) -> None:
        """A short name, or that of another precision, stands for the checkpoint that was measured."""
        names = sorted(set(self.runs.columns["model"][rows]))
        llm = self.posterior.catalogue.llm(case["model"])
        if typed in names:
            return
        # A model outside the catalogue is known by the fit's spelling of it.
        if typed and llm:
            is_whole = typed != model_basename(typed)
            if is_whole and format_of(own_precision(typed, llm)) == format_of(case["precision"]):
                return
            rows = self.runs.exactly(rows, case, ["precision"])
            names = [
                name for name in sorted(set(self.runs.columns["model"][rows])) if is_short_for(typed, name)
            ]
        if names:
            case["model"] = names[0]

    def _sizes(self, case: Case, rows: np.ndarray) -> None:
        """The measured ones, unless the case makes it a model of another size."""
        if len(rows := self.runs.exactly(rows, case, ["params_b"])):
            for column in _SIZES:
                self._take(case, rows, column, required=False)

    def _variant(self, case: Case, rows: np.ndarray) -> np.ndarray:
        """The settings that change speed: the measured ones, and among several the default."""
        runs, gpu = self.runs, self.posterior.catalogue.gpu(case["hardware"])
        budget = defaults_of(version_in(case.get("engine", "").lower()), gpu).max_num_batched_tokens
        defaults = SETTING_DEFAULTS | {"max_num_batched_tokens": budget}
        for column in SPEED_SETTINGS:
            same = runs.exactly(rows, case, _SETTING_HOLDS_FOR[column])
            values = runs.columns[column][same]
            is_default = (values == defaults.get(column)) | (values != values)
            if column not in case and is_default.any():
                rows = same[is_default]
                continue
            self._take(case, same, column)
            rows = runs.narrowed(rows, case, [column])
        for column in self.posterior.by:
            self._take(case, rows, column)
            if len(same := runs.exactly(runs.everything, case, [column])):
                case[column] = runs.columns[column][same[0]]
            rows = runs.narrowed(rows, case, [column])
        return rows

    def _limits(self, case: Case, rows: np.ndarray) -> None:
        """The settings that only size the batch, where all such runs state the same."""
        for column in ("gpu_memory_utilization", "max_model_len", "max_num_seqs"):
            same = self.runs.exactly(rows, case, _SETTING_HOLDS_FOR[column])
            if column in case or np.isnan(self.runs.columns[column][same]).any():
                continue
            self._take(case, same, column, required=False)
            lengths = [case[name] for name in _ASSUMED if isinstance(case[name], int | float)]
            # Longer requests than the runs' server took need another limit, which the command gets.
            if column == "max_model_len" and case.get(column, np.inf) < sum(lengths):
                del case[column]

    def _speculation(self, case: Case, rows: np.ndarray) -> np.ndarray:
        runs, idle = self.runs, case.get("k") == 0
        if not idle and case.keys() & {"k", "method", "drafter", "drafter_params_b", *ACCEPTANCE_COLUMNS}:
            # A drafter measured with this model elsewhere is a better guess than none.
            wider = runs.narrowed(runs.everything, case, ["model"])
            drafting = [some[runs.columns["k"][some] > 0] for some in (rows, wider, runs.everything)]
            rows = next((some for some in drafting if len(some)), rows)
            if "method" not in case and not len(drafting[-1]):
                raise InputError(
                    "the fit has no run with speculation, so say which method you mean, "
                    "such as --method eagle3"
                )
        rows = runs.narrowed(rows, case, ("method", "drafter", "drafter_params_b", "k"))
        self._take(case, rows, "k")
        self._take(case, rows, "method")
        if case["method"] != "none" and case["k"] == 0 and not idle:
            raise InputError(f"say how many tokens {case['method']} drafts, with --k")
        own = runs.exactly(runs.everything, case, ("model", "method"))
        own = runs.narrowed(own, case, (*_DEPLOYMENT, "drafter_params_b"))
        self._take(case, own, "drafter")
        for column in LOOKUP_COLUMNS:
            if not np.isnan(runs.columns[column][same := runs.narrowed(own, case, LOOKUP_COLUMNS)]).any():
                self._take(case, same, column)
        self._catalogued_drafter(case)
        if "drafter" in case and len(same := runs.matching(runs.everything, "drafter", case["drafter"])):
            case["drafter"] = runs.columns["drafter"][same[0]]
            same = same if case["drafter"] else np.intersect1d(same, own)
            self._take(case, same, "drafter_params_b", required=False)
        return runs.narrowed(rows, case, ("method", "drafter"))
