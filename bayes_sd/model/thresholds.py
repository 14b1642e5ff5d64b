"""The thresholds and weights that answers depend on, other than priors. A saved fit records its own.

Those of screening decided how its runs were used. The others are read again for every answer, so a later
release that changes one does not change what an earlier fit says.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class Rules:
    # Runs that are set aside.
    most_failed: float = 0.1  # share of the requests: failures are quick, and flatter the rest
    most_unfinished: float = 0.1  # share of the requests: the unfinished ones are the slow ones
    harmless_unfinished: float = 2  # requests: any timed run ends with a few in flight
    least_latencies: float = 3  # that a stopped run must have lasted, to have filled up
    at_ceiling: float = 0.97  # of a saturated closed loop's throughput: no steady state is reached
    ceiling_concurrency: float = 32  # a closed loop shows a ceiling from this many clients,
    ceiling_slowdown: float = 3  # if it is this many times as slow as the quickest run

    # Runs in which requests queued. "Waiting" is TTFT as a share of the latency.
    wait_margin: float = 0.05  # beyond the share of the time that prefills take
    least_waiting: float = 0.15  # less can be an opening burst
    queued_ttft_ratio: float = 3  # times the unqueued TTFT
    surely_waiting: float = 0.6  # so much is a queue even if no run shows the unqueued TTFT,
    surely_queued: float = 16  # with this many requests in it
    cap_margin: float = 1.05  # in flight over max_num_seqs: Little's law is this rough on a short run
    ttft_jump: float = 2  # in TTFT for each client, which prefills alone keep constant
    nearly_fullest: float = 0.85  # of the largest running batch
    hidden_queue: float = 0.7  # without TTFT: the law explains less than this share of the latency

    # Runs that the server did not keep up with.
    drain_latencies: float = 1.5  # that a run's end takes, during which nothing is offered
    least_shortfall: float = 0.1  # of the offered rate: Poisson arrivals fall short so by chance
    most_shortfall: float = 0.2  # that draining may explain
    overload_slowdown: float = 20  # without achieved_rps: times the quickest run's latency,
    overload_waiting: float = 0.5  # or so much waiting,
    overload_ttft_ratio: float = 10  # at this many times the unqueued TTFT

    # The batch of a closed loop, as the least share of its clients.
    least_closed_batch: float = 0.25
    # From simulated waves: uneven answers leave a thin tail, so the time average understates the batch.
    least_wave_batch: float = 0.65

    # The standard deviation that a log latency gains from how it had to be derived.
    saturated_sd: float = 0.04
    wave_sd: float = 0.35  # times how far a wave's requests are from ending together
    from_median_sd: float = 0.02
    from_median_parts_sd: float = 0.03  # of the medians of TTFT and TPOT
    from_throughput_sd: float = 0.05
    from_p95_sd: float = 0.03
    from_p99_sd: float = 0.05
    from_tpot_sd: float = 0.1
    decoding_sd: float = 0.01  # TPOT is a mean of ratios, and so not quite the decoding time over the tokens
    tpot_batch_sd: float = 0.03  # an open loop that gives only TPOT leaves its batch in doubt
    from_tpot_tail_sd: float = 0.2
    latency_over_decoding: float = 1.03  # a typical prefill's share, where only TPOT is known
    mean_over_tail_tpot: float = 0.9
    usual_length_cv: float = 0.15  # of a benchmark that does not give it
    server_jitter_cv: float = 0.08
    paused_spread: float = 2  # times the workload's usual: such a p99 is a pause, which hardly moves the mean

    # The same for a log TTFT.
    ttft_sd: float = 0.04
    closed_ttft_sd: float = 0.2  # an opening burst makes the mean depend on how long the run was
    ttft_from_median_sd: float = 0.15
    ttft_from_rest_sd: float = 0.2  # latency less decoding,
    least_rest: float = 0.03  # which below this share of the latency is mostly rounding

    # What the runs' lengths and token budget are taken to be; see `prefill_load`.
    calm_quantile: float = 0.35  # of a workload's runs: in the busier ones, load adds spread too
    uneven_latency_cv: float = 0.3  # more than load and rounds add, so it comes from the lengths
    budget_margin: float = 1.15  # in flight over what the budget sustains: a short run can pass it so far
    raised_budget: float = 2  # times what the runs needed, where the default is plainly not theirs

    # Lengths whose spread is not known; see `prediction.lengths`.
    most_real_cv: float = 1.25  # chat is near 1
    most_output_cv: float = 1.6  # answers that are code, or a mix of tasks, vary more
    # Of a percentile's log distance from the mean, where only the standard deviation is known. A log-normal
    # and a gamma of one spread differ by about this much.
    shape_sd: float = 0.12
    even_share: float = 0.1  # the chance that they are all alike
    same_workload_share: float = (
        0.55  # the chance that a measured workload keeps its spread at another length
    )

    # The spread between requests; see `spread`. Measured percentiles correct these weights.
    most_pressure: float = 0.9  # the elasticity of latency in the batch: swings have a pole at 1
    swings_felt: float = 0.6  # of the batch's variance: a request averages over the rest
    load_cv: float = 0.025  # of the offered load, over a request's time
    waiting_cv: float = 0.3  # of the part of TTFT that is spent waiting for a step
    prefill_met: float = 0.75  # of a prefill, by whoever meets one: 2/3 in turn, and more in a shared step
    busy_queue_cv: float = 0.7  # of the wait in a gated queue that is never empty
    uneven_tpot_cv: float = 0.1  # with chat's lengths, since a short answer's steps may all be slow ones
    burst_felt: float = 0.3  # of an opening burst's variance, by latency and TPOT
    pause_s: float = 0.003  # that a request of an idle server loses, on average, to the whole server's stops
    ttft_rest_cv: float = 0.08
    latency_rest_cv: float = 0.015

    # Acceptance beyond the measured prompts; see `prediction.curves`.
    trained_prompt: float = 2048  # tokens, where the catalogue does not give it
    untrained_lean: float = 0.3  # standard deviations toward a fall
    long_context_drafter: float = 0.3  # of that fall, for a drafter that was trained as its target was

    # Logits of acceptance around published figures; see `published`. benchmarks/drafters.py estimates them.
    published_chat: float = -0.26  # over a drafter's mean across the kinds of workload
    published_code: float = 0.38
    published_math: float = 0.37
    published_qa: float = -0.49
    published_sd: float = 0.53  # of other prompts of a known kind, measured by someone else
    published_kinds_sd: float = 0.54  # between the kinds, for the usual drafter
    published_kinds_weight: float = 3  # of that spread against a drafter's own, in kinds; a judgement
    published_shared: float = 0.66  # of a workload's variance, that all drafters share
    published_decay: float = 0.36  # for each e-fold of the position
    published_decay_sd: float = 0.36
    published_family_sd: float = 0.45  # that is added where the figures are those of the drafter's family

    # The hits that are kept go as this power of the share of the reused prefixes that fits; see `lost_hits`.
    # It is 1 if they are reused at random, and infinite if in turn, as conversations nearly are. A judgement.
    eviction: float = 3

    # A server near its cap; see `prediction.outcome`.
    shared_prefix: float = 0.5  # of the cached tokens, that running requests hold together, at the median
    preempted: float = 1.0  # requests for each one admitted to a full cache, times the output's share of it
    roomy: float = 0.7  # below this share of the cap, a full server's extra slowness has not begun
    saturation_onset: float = 4  # it is complete once clients exceed the cap by the inverse of this
    most_ttft_share: float = 0.97  # of the latency, while there is anything to decode
    least_slack: float = 0.1  # 1 − elasticity, in the batch's variance
    median_shift: float = 1.25  # √(π/2): standard deviations that a normal's median moves for each share
    wait_correlation: float = 0.25  # those who wait also run in the fullest batch
    closed_wait_cv: float = 0.15  # a closed loop's queue is nearly constant
    # Of the log rise in latency past the largest measured batch. Chosen on high loads of `llama-lengths`.
    beyond_batch_sd: float = 0.1


RULES = Rules()
