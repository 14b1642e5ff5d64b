"""A curve under load: the operating point, the queue, and every metric, draw by draw."""

import math
from functools import cache, cached_property
from typing import NamedTuple

import numpy as np

from bayes_sd.law import pools, tails
from bayes_sd.law.first_token import Crowding, burst_factor, crowding, first_token, prefilling
from bayes_sd.law.latency import Array
from bayes_sd.law.load import in_flight_at
from bayes_sd.law.queueing import queue
from bayes_sd.law.tails import PERCENTILES, Part, Z
from bayes_sd.model.setups import Setup
from bayes_sd.model.spread import SOURCES, TIMINGS, State, corrections_for, parts_of
from bayes_sd.posterior import Posterior
from bayes_sd.prediction.curves import BATCHES, Curve, Curves
from bayes_sd.prediction.draws import DEFAULT_COUNT

TIME_METRICS = tuple(
    timing + suffix for timing in TIMINGS for suffix in ("", *(f"_p{p}" for p in PERCENTILES))
)
# Each percentile is kept in order with its neighbour toward p95.
_BOUNDS = {50: (np.minimum, 90), 90: (np.minimum, 95), 99: (np.maximum, 95)}
_TINY = 1e-12
_BISECTIONS, _LEAST_BUNCHING = 14, 0.1


class Load(NamedTuple):
    """One or more loads of one kind: offered rates, or the concurrencies of a closed loop."""

    amounts: np.ndarray  # loads, or loads × draws where each draw has its own
    closed: bool = False
    gaps: float = 1.0  # see `law.load.variability`
    client_cap: float = math.inf  # of an open loop
    requests: Array = math.inf  # that the percentiles are taken over: loads × 1, for benchmarks


class Predictor(Curves):
    def __init__(self, posterior: Posterior, count: int = DEFAULT_COUNT, *, ties: bool = True) -> None:
        super().__init__(posterior, count, ties=ties)
        self.coefficients, self.noise = cache(self._coefficients), cache(self.draws.noise)

    def outcome(self, setup: Setup, load: Load, *, new_run: bool = True) -> "Outcome":
        return Outcome(self, self.curve(setup, new_run=new_run), load)

    def _coefficients(self, metric: str, deployment: str) -> np.ndarray:
        """Sources × draws. The upper percentiles of a metric share their uncertainty."""
        fitted, (timing, _, percentile) = self.posterior.spread[metric], metric.partition("_p")
        key, sources = f"{timing}_{percentile == '50'}", SOURCES[timing]

        def normals(owner: str) -> np.ndarray:
            return np.array([self.draws.normal(f"{key}.{source}[{owner}]") for source in sources])

        known = fitted["deployments"].get(deployment)
        mean, covariance = known or fitted["shared"]
        values = np.array(mean)[:, None] + np.linalg.cholesky(covariance) @ normals(
            deployment if known else ""
        )
        return values if known else values + np.sqrt(fitted["variation"])[:, None] * normals(deployment)


def capacity(curve: Curve, client_cap: float = math.inf) -> np.ndarray:
    """The highest sustainable requests/s, for each draw. With separate pools it is the lesser one's."""
    ranks, most = curve.setup.deployment.prefill_ranks, _decoding_capacity(curve, client_cap)
    return np.minimum(most, ranks / curve.pool_service) if ranks else most


def _decoding_capacity(curve: Curve, client_cap: float) -> np.ndarray:
    cap = np.minimum(curve.cap, client_cap)
    queues = curve.cap < client_cap
    at_cap = cap / (curve.at(cap)[0] * np.where(queues, curve.saturation, 1.0) - queues * curve.unheld)
    # Throughput may peak before the cap, and then that peak can be sustained.
    below = np.where(
        BATCHES[:, None] <= np.where(queues, curve.rules.roomy * cap, cap),
        BATCHES[:, None] / curve.latency,
        0.0,
    )
    return np.maximum(at_cap, below.max(axis=0)) * curve.fits


class Outcome:
    """Every array is loads × draws. Past capacity, latency and TTFT are infinite."""

    batch: np.ndarray  # that a request runs in
    running: np.ndarray  # requests, averaged over time
    service: np.ndarray  # mean latency without the queue
    overloaded: np.ndarray

    def __init__(self, predictor: Predictor, curve: Curve, load: Load) -> None:
        self._predictor, self.curve, self.load = predictor, curve, load
        self._loaded = curve if load.closed else curve.with_backlog(load.gaps)
        self._ranks = curve.setup.deployment.prefill_ranks
        self._found: dict[str, np.ndarray] = {}
        self._parts: dict[str, list[Part]] = {}
        amounts = np.asarray(load.amounts, dtype=float).reshape(len(load.amounts), -1)
        (self._close_the_loop if load.closed else self._solve_open_loop)(amounts)

    @cached_property
    def capacity(self) -> np.ndarray:
        """One value for each draw."""
        return capacity(self.curve, self.load.client_cap)

    def _close_the_loop(self, concurrency: np.ndarray) -> None:
        curve = self.curve
        in_flight = np.maximum(concurrency * self._predictor.posterior.measured_range["fill"], 1.0)
        admitted = self._past_the_prefill_pool(in_flight) if self._ranks else in_flight
        self.batch = self.running = np.minimum(admitted, curve.cap)
        service = curve.at(self.batch)[0]
        self.service = service * curve.saturation ** np.minimum(
            curve.rules.saturation_onset * (admitted / self.batch - 1), 1
        )
        self._wait = (self.service - curve.unheld) * (in_flight / self.batch - 1)
        self._p_wait = np.sign(self._wait)
        self.overloaded = np.full(self.batch.shape, np.logical_not(curve.fits))

    def _past_the_prefill_pool(self, clients: np.ndarray) -> np.ndarray:
        """How many of a closed loop's clients are not queueing for a separate prefill pool. By bisection."""
        low, high = np.ones_like(clients * self.curve.cap), clients * np.ones_like(self.curve.cap)
        for _ in range(_BISECTIONS):
            batch = np.sqrt(low * high)
            rate = batch / self.curve.at(batch)[0]
            is_over = batch + rate * self._pool_wait(rate)[0] > clients
            low, high = np.where(is_over, low, batch), np.where(is_over, batch, high)
        return low

    def _pool_wait(self, rate: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The mean wait for a separate prefill pool, and the chance of any."""
        busy = np.minimum(rate * self.curve.pool_service / self._ranks, 1.0)
        return pools.wait_at_rate(busy, self.curve.pool_service, self._ranks), busy ** math.sqrt(self._ranks)

    def _solve_open_loop(self, rate: np.ndarray) -> None:
        """The least batch B with B = batch_seen(rate · latency(B)), exact on each straight piece."""
        curve, load, count = self._loaded, self.load, len(self.curve.cap)
        cap = np.minimum(curve.cap, load.client_cap)
        most = _decoding_capacity(self.curve, load.client_cap) if self._ranks else self.capacity
        in_flight = in_flight_at(BATCHES, load.gaps)
        sustained = np.maximum.accumulate(in_flight[1:-1, None] / curve.latency[1:-1], axis=0)
        piece = (sustained[:, None] < rate).sum(axis=0, dtype=np.int8).astype(np.intp)
        cells = piece * count + np.arange(count)
        low = curve.latency.take(cells)
        rise, start, width = curve.latency.take(cells + count) - low, BATCHES[piece], np.diff(BATCHES)[piece]
        room = np.maximum(np.diff(in_flight)[piece] - rate * rise, _TINY)
        along = np.clip((rate * low - in_flight[piece]) / room, 0, 1)
        self.overloaded = rate >= self.capacity
        free = start + along * width
        capped = self.overloaded | (free > cap)
        self.batch = np.where(capped, cap, free)
        service = np.where(capped, curve.at(cap)[0], low + along * rise)

        roomy = np.minimum(self.batch, curve.rules.roomy * cap)
        most = np.maximum(most, _TINY)
        to_cap = (
            cap / most - np.where(self.batch > roomy, curve.at(curve.rules.roomy * cap)[0], service)
        ) / (cap - roomy)
        work = curve.rounds_cv2 + curve.lengths.outputs.cv**2
        rates, caps, mosts, works = np.broadcast_arrays(rate, cap, most, work)
        self.service, self._wait, self._p_wait = queue(
            rates, self.batch, service, caps, mosts, to_cap, load.gaps, works
        )
        if self._ranks:
            wait, p_wait = self._pool_wait(rate)
            # Evenly spaced prompts of one length would never wait.
            self._wait += wait * np.maximum(load.gaps + curve.queued_cv**2, _LEAST_BUNCHING)
            self._p_wait = np.maximum(self._p_wait, p_wait)
        # The queue is an approximation that the runs do not test.
        sd = self._predictor.posterior.priors.median("percentiles.mechanism")
        self._wait *= np.tile(np.exp(sd * self._predictor.draws.normal("queue")), len(curve.labels))
        self.running = np.where(self.overloaded, cap, np.minimum(rate * self.service, cap))
        self._headroom = cap - self.running

    @cached_property
    def _prefill(self) -> np.ndarray:
        return self.curve.at(self.batch, self.curve.c2_prefill)[0]

    def _burst(self) -> np.ndarray:
        curve, requests = self.curve, self.load.requests
        usual = self._predictor.posterior.measured_range["opening"]
        opening = np.where(np.isinf(requests), usual, self.batch / requests)
        return curve.delays.burst * burst_factor(opening, self.batch, curve.chunks, curve.in_step)

    @cached_property
    def _state(self) -> State:
        """Without the noise of TTFT, which says nothing about the other timings."""
        curve, load = self._loaded, self.load
        delays = curve.delays._replace(burst=self._burst() if load.closed and not self._ranks else 0.0)
        gaps, per_step = 0.0 if load.closed else load.gaps, self.running / (curve.rounds + 1)
        first = first_token(
            np,
            latency=self.service,
            c1_prefill=curve.c1_prefill,
            c2_prefill=self._prefill,
            rounds=curve.rounds,
            chunks=curve.chunks,
            batch=self.batch,
            in_flight=self.running * (not self._ranks),
            delays=delays,
            crowd=crowding(gaps, per_step, curve.queued_cv)
            if gaps and not self._ranks
            else Crowding(0.0, 0.0, 0.0),
        )
        # Over a doubling each way, as the batch swings: a knot's offset would rule the slope at one point.
        fewer, more = np.maximum(self.batch / 2, 1.0), np.minimum(self.batch * 2, BATCHES[-1])
        slope = (curve.at(more)[0] - curve.at(fewer)[0]) / (more - fewer)
        elasticity = slope * self.batch / self.service
        free = 1.0 if load.closed else self._free_to_swing(elasticity)
        return State(
            *(self.service, first, self.batch, self.running, elasticity, gaps, free),
            *(curve.rounds_cv2, curve.lengths, delays.burst, float(not self._ranks)),
        )

    @cached_property
    def _means(self) -> dict[str, np.ndarray]:
        """Without the wait for a place in the batch. Decoding is never quicker than on an idle server."""
        curve, ttft = self.curve, self._state.first.mean
        idle = curve.latency[0] - curve.slowness * (curve.c1_prefill + curve.c2_prefill[0])
        idle = np.maximum(idle, curve.least_decoding)
        # Steps last longer by the share of the time that others' prefills take.
        if not (self.load.closed or self._ranks):
            idle = idle / (1 - prefilling(np, self.running, self._prefill, self.service))
        least = np.maximum(idle, self.service * (1 - curve.rules.most_ttft_share)) * bool(curve.setup.decoded)
        decoding = np.maximum(self.service - curve.slowness * ttft, least)
        # Uneven prompts queue for longer than the law's even sharing has it. A closed loop cannot lag so.
        latency = self.service if self.load.closed else decoding + curve.slowness * ttft
        together = self.load.closed & (self.batch > 1)
        ttft = ttft * np.where(together, curve.ttft_noise[True], curve.ttft_noise[False])
        ttft = np.maximum(ttft, curve.least_ttft)
        ttft = np.minimum(ttft, latency * (curve.rules.most_ttft_share if curve.setup.decoded else 1.0))
        return {"latency": latency, "ttft": ttft, "tpot": decoding / max(curve.setup.decoded, 1.0)}

    def _free_to_swing(self, elasticity: np.ndarray) -> np.ndarray:
        """The share of the batch's variance that the cap leaves in its upper tail."""
        upswing = (
            Z[95] ** 2
            * self.load.gaps
            * self.running
            / np.maximum(1 - elasticity, self.curve.rules.least_slack)
        )
        headroom = self._headroom**2
        return headroom / np.maximum(np.sqrt(headroom**2 + upswing**2), _TINY)

    def metric(self, name: str) -> np.ndarray:
        """One of `TIME_METRICS`. Overload makes TPOT infinite too, so that it fails any SLO."""
        if name not in self._found:
            timing, _, suffix = name.partition("_p")
            # The first token may be the last. A closed loop fixes that time, and in an open one it is a
            # queue's.
            same = "latency" if self.load.closed else "ttft"
            if not self.curve.setup.decoded and timing not in (same, "tpot"):
                return self.metric(name.replace(timing, same))
            percentile = int(suffix or 0)
            values = self._by_itself(timing, percentile)
            if percentile in _BOUNDS:
                bounded, neighbour = _BOUNDS[percentile]
                values = bounded(values, self.metric(f"{timing}_p{neighbour}"))
            if timing == "ttft" and percentile:
                decodes, latency = self.curve.setup.decoded, f"latency_p{percentile}"
                values = np.minimum(
                    values, self.metric(latency) if decodes else self._by_itself("latency", percentile)
                )
            self._found[name] = np.where(self.overloaded, np.inf, values)
        return self._found[name]

    def _by_itself(self, timing: str, percentile: int) -> np.ndarray:
        """The mean (percentile 0) or a percentile, before the other metrics bound it."""
        values = self._means[timing] * (self._ratio(timing, percentile) if percentile else 1.0)
        return (
            self._with_wait(values, timing, percentile) if timing != "tpot" and self._wait.any() else values
        )

    def _ratio(self, timing: str, percentile: int) -> np.ndarray:
        """A percentile over the mean, without the wait for a place in the batch."""
        predictor, curve, state, metric = self._predictor, self.curve, self._state, f"{timing}_p{percentile}"
        corrections = np.tile(predictor.coefficients(metric, curve.setup.deployment.label), len(curve.labels))
        if timing not in self._parts:
            self._parts[timing] = list(parts_of(timing, state, curve.rules).values())
        if curve.new_run:
            error = np.concatenate(
                [predictor.noise(f"{timing}_{percentile > 50}[{label}]") for label in curve.labels]
            )
            corrections += np.sqrt(predictor.posterior.spread[metric]["noise"])[:, None] * error
        parts, mean = self._parts[timing], state.mean(timing)
        by_part = corrections_for(timing, state, list(corrections))
        if percentile == 50:
            ratio = tails.median(mean, parts, by_part) / mean
        else:
            ratio = 1 + tails.upper_excess(parts, percentile, by_part, self.load.requests) / mean
        # By Markov's inequality, no p95 is over 20 times the mean.
        return np.asarray(np.minimum(ratio, 100 / (100 - percentile)))

    def _with_wait(self, service: np.ndarray, timing: str, percentile: int) -> np.ndarray:
        """The mean (percentile 0) or a percentile of service plus wait, from the service's own."""
        if not percentile:
            return service + self._wait
        mean, wait = self._means[timing], self._wait_quantile(percentile)
        if percentile == 50:
            # Each request that waits leaves the faster half, which moves the median by part of the spread.
            moved = (
                self.curve.rules.median_shift
                * np.minimum(tails.deviation(self._parts[timing]), mean)
                * self._p_wait
                / np.maximum(1 - self._p_wait, 0.5)
            )
            moved = moved * self._wait / (moved + self._wait + _TINY)
            return service + np.clip(self._wait, wait, wait + moved)
        # Tails add as variances do, with some correlation.
        own, queued = np.maximum(service - mean, 0), np.maximum(wait - self._wait, 0)
        return (
            service
            - own
            + self._wait
            + np.sqrt(own**2 + 2 * self.curve.rules.wait_correlation * own * queued + queued**2)
        )

    def _wait_quantile(self, percentile: int) -> np.ndarray:
        if self.load.closed:
            return self._wait * (1 + self.curve.rules.closed_wait_cv * Z[percentile])
        p_wait = np.maximum(self._p_wait, _TINY)
        exponential = self._wait / p_wait * np.log(p_wait / (1 - percentile / 100))
        return np.maximum(exponential, 0.0)
