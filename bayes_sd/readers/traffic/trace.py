"""One or more logs as the traffic of one fleet, and the case columns that it stands for."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from bayes_sd.errors import InputError
from bayes_sd.readers.times import DAY, HOUR, Times, check_span
from bayes_sd.readers.traffic import arrivals
from bayes_sd.readers.traffic.curve import Traffic
from bayes_sd.readers.traffic.requests import Log, Requests, read_requests
from bayes_sd.runs.lengths import spread_of
from bayes_sd.runs.load_profile import Profile, profile_of

type TraceSource = Log | Sequence[Log] | None

_LENGTHS = tuple(f"{side}_tokens{part}" for side in ("input", "output") for part in ("", "_sd", "_shape"))
# With fewer requests, a mean length may be a tenth off and the p99 is a guess.
_FEW = 200
# A surge or a stretch of longer requests is pointed out from so many times the usual.
_SURGING, _HEAVIER = 1.5, 1.25


@dataclass(frozen=True, eq=False)
class Trace:
    requests: Requests

    def lengths(self, given: Mapping[str, Any], among: np.ndarray | bool = True) -> dict[str, Any]:
        """The case columns that describe the requests. The user may give the hit rate, but not lengths."""
        if twice := [name for name in _LENGTHS if name in given]:
            raise InputError(f"the trace gives the lengths, so leave out --{twice[0].replace('_', '-')}")
        _, prompts, outputs, cached, *_ = self.requests
        whole = ~np.isnan(prompts)
        whole = some if (some := whole & among).any() else whole
        prompts, outputs = prompts[whole], outputs[whole]
        columns: dict[str, Any] = {"input_tokens": prompts.mean(), "output_tokens": outputs.mean()}
        columns |= spread_of("output_tokens", outputs)
        if cached is not None and "prefix_hit_rate" not in given:
            columns |= spread_of("input_tokens", prompts, cached[whole])
            columns["prefix_hit_rate"] = min(cached[whole].sum() / prompts.sum(), 0.999)
        else:
            columns |= spread_of("input_tokens", prompts)
            # The shape is that of the uncached part, and a rate does not say which prompts were cached.
            if np.any(pd.to_numeric(np.ravel(given.get("prefix_hit_rate", 0)), errors="coerce") != 0):
                columns.pop("input_tokens_shape", None)
        return {
            name: value if isinstance(value, str) else round(float(value), 3 if "rate" in name else 1)
            for name, value in columns.items()
        }

    @cached_property
    def curve(self) -> Traffic | None:
        times = self.requests.times
        return arrivals.rate_curve(times) if times and np.ptp(times.seconds) else None

    @cached_property
    def peak_rps(self) -> float | None:
        return self.curve and float(f"{self.curve.rps.max():.3g}")

    @cached_property
    def burstiness(self) -> float | None:
        times = self.requests.times
        return arrivals.burstiness(times.seconds) if times and self.curve else None

    def lengths_by_period(self, given: Mapping[str, Any], edges: np.ndarray) -> pd.DataFrame:
        """The mean lengths between each two `edges`, and the hit rate if it is the trace's own."""
        _, prompts, outputs, cached, times, _ = self.requests
        assert times is not None
        whole = ~np.isnan(prompts)
        bounds = np.searchsorted(times.seconds[whole], edges)

        def totals(tokens: np.ndarray) -> pd.Series:
            return pd.Series(np.diff(np.append(0, np.cumsum(tokens[whole]))[bounds]))

        found = {
            "input_tokens": totals(prompts) / np.diff(bounds),
            "output_tokens": totals(outputs) / np.diff(bounds),
        }
        if cached is not None and "prefix_hit_rate" not in given:
            found["prefix_hit_rate"] = totals(cached) / totals(prompts)
        return pd.DataFrame(found)

    @cached_property
    def request_tokens(self) -> np.ndarray:
        tokens = self.requests.prompts + self.requests.outputs
        return tokens[~np.isnan(tokens)]

    def profile(self, given: Mapping[str, Any], periods: np.ndarray, peak_rps: np.ndarray) -> Profile:
        """`periods` has the starts and the ends of stretches that cover the trace. None is empty."""
        _, prompts, outputs, cached, times, _ = self.requests
        assert times is not None
        uncached = prompts if cached is None or "prefix_hit_rate" in given else prompts - cached
        tokens = np.maximum([uncached, outputs, prompts], 1.0)
        if (unknown := np.isnan(tokens)).any():
            tokens = np.where(unknown, np.nanmean(tokens, axis=1, keepdims=True), tokens)
        # Spreading requests over a rounded clock's tick must not move one into the next period.
        ends = periods[1][np.searchsorted(periods[0], times.seconds, "right") - 1]
        seconds = np.minimum(arrivals.unrounded(times.seconds), np.nextafter(ends, -np.inf))

        def columns_of(some: np.ndarray) -> dict[str, Any]:
            return {"input_tokens_shape": "", "output_tokens_shape": ""} | self.lengths(given, some)

        return profile_of(seconds, tokens, periods, peak_rps, 1 / (self.burstiness or 1), columns_of)

    def whole_profile(self, given: Mapping[str, Any]) -> Profile:
        assert self.curve is not None
        return self.profile(given, self.curve.edges[[0, -1], None], np.array([self.peak_rps]))

    def unsteadiness(self, profile: Profile) -> list[str]:
        """The ways in which the trace is harder to serve than its peak rate at its mean lengths."""
        _, prompts, outputs, cached, *_ = self.requests
        found = []
        rates = profile.surge_rps
        if (surging := rates > _SURGING * profile.peak_rps[0]).any():
            share = max(profile.share[surging].sum(), 0.001)
            found.append(
                f"surges of up to {rates.max():.2g} requests/s, which {share:.1%} of its requests meet"
            )
        hits = np.array([mix.get("prefix_hit_rate", 0.0) for mix in profile.mixes])
        computed = prompts - cached if cached is not None and hits.any() else prompts
        for kind, side, overall, kept in (
            ("prompts", "input", computed, 1 - hits),
            ("outputs", "output", outputs, 1),
        ):
            longest = np.max(np.multiply([mix[f"{side}_tokens"] for mix in profile.mixes], kept))
            if (ratio := longest / max(np.nanmean(overall), 1.0)) > _HEAVIER:
                found.append(f"stretches whose {kind} are {ratio:.1f} times as long as overall")
        return found

    def notes(self, taken: Mapping[str, Any], *, gives_load: bool) -> list[str]:
        """Sentences that tell the user which values were `taken` from the trace."""
        source, prompts, outputs, *_, notes = self.requests
        count = int(np.isfinite(prompts).sum())
        parts = [
            f"{kind} of {taken[column]:,.0f} ± {taken[column + '_sd']:,.0f} tokens"
            for kind, column in (("prompts", "input_tokens"), ("outputs", "output_tokens"))
        ]
        parts.append(f"{np.nanmax(prompts + outputs):,.0f} in the longest request")
        if "prefix_hit_rate" in taken:
            parts.append(f"{taken['prefix_hit_rate']:.0%} prefix hits")
        if "burstiness" in taken:
            parts.append(f"burstiness {taken['burstiness']:g}")
        text = f"Taken from the {count:,} requests of {source}: {', '.join(parts)}."
        if gives_load and self.curve:
            edges, rps = self.curve.edges, self.curve.rps
            text += f" They came at {len(prompts) / np.ptp(edges):.3g} a second over {_span(np.ptp(edges))}"
            if len(rps) > 1:
                text += f", and at {self.peak_rps:g} in the busiest {_span(np.diff(edges)[rps.argmax()])}"
            text += "."
        elif gives_load:
            text += " It has no times of arrival to give a rate."
        if count < _FEW:
            text += " So few give only rough figures, and the bands do not allow for that."
        if gives_load and self.curve and self.requests.times:
            ties = arrivals.ties_in_words(self.requests.times.seconds)
            notes = [*notes, f"{source}: {ties}."] if ties else notes
        return [text, *notes]


def read_trace(given: Log | Sequence[Log]) -> Trace:
    """Several logs are served together: by their dates if all have them, and otherwise from one start."""
    logs = [read_requests(log) for log in (given if isinstance(given, list | tuple) else [given])]
    if not logs:
        raise InputError("trace is an empty list")
    requests = logs[0] if len(logs) == 1 else _together(logs)
    if requests.times:
        check_span(requests.times.seconds, requests.source)
    return Trace(requests)


def _together(logs: list[Requests]) -> Requests:
    source, notes = " and ".join(log.source for log in logs), [note for log in logs for note in log.notes]
    clocks = [log.times for log in logs if log.times]
    prompts = np.concatenate([log.prompts for log in logs])
    outputs = np.concatenate([log.outputs for log in logs])
    cached = None
    if any(log.cached is not None for log in logs):
        cached = np.concatenate(
            [np.zeros(len(log.prompts)) if log.cached is None else log.cached for log in logs]
        )
        notes += [
            f"{log.source} tells no prefix hits, so it counts with none."
            for log in logs
            if log.cached is None
        ]
    if len(clocks) < len(logs):
        notes.append(f"{source}: not all have times, so they are mixed by their numbers of requests.")
        return Requests(source, prompts, outputs, cached, None, notes)
    origins = [clock.origin for clock in clocks if clock.origin is not None]
    if len(origins) == len(clocks):
        origin, shifts = origins[0], [each.timestamp() - origins[0].timestamp() for each in origins]
    else:
        origin, shifts = None, [-clock.seconds[0] for clock in clocks]
    seconds = np.concatenate([clock.seconds + shift for clock, shift in zip(clocks, shifts, strict=True)])
    order = np.argsort(seconds, kind="stable")
    cached = None if cached is None else cached[order]
    return Requests(source, prompts[order], outputs[order], cached, Times(seconds[order], origin), notes)


def _span(seconds: float) -> str:
    for unit, name in ((DAY, "days"), (HOUR, "hours"), (60, "minutes")):
        if seconds >= 2 * unit:
            return f"{seconds / unit:.3g} {name}"
    return f"{seconds:.3g} seconds"
