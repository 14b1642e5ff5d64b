"""The passes of a fit in parts, given made-up drifts and verdicts."""

from bayes_sd.fitting.effort import ROUNDS
from bayes_sd.fitting.parts.schedule import Effort, Schedule

USUAL = Effort(1000, ROUNDS)


def work(effort):
    return effort.draws * sum(one.thinning for one in effort.rounds)


def test_a_few_parts_that_agree_are_sampled_once():
    schedule = Schedule([2] * 4, USUAL)
    assert list(schedule.wanted.values()) == [USUAL] * 4
    schedule.advance([0.4] * 4, set())
    assert not schedule.wanted


def test_only_parts_that_were_left_behind_are_sampled_again():
    schedule = Schedule([2] * 4, USUAL)
    schedule.advance([0.1, 0.6, 0.4, 1.2], set())
    assert schedule.wanted == {1: USUAL, 3: USUAL}


def test_a_trials_draws_are_never_kept_nor_its_failures_held_against_a_part():
    schedule = Schedule([2] * 24, USUAL)
    assert all(work(effort) < USUAL.draws for effort in schedule.wanted.values())
    schedule.advance([0.0] * 24, {5})
    assert schedule.wanted == dict.fromkeys(range(24), USUAL)


def test_one_slow_part_of_many_gets_one_longer_try():
    schedule = Schedule([1] * 8, USUAL)
    schedule.advance([0.9] + [0.1] * 7, {5})
    assert list(schedule.wanted) == [5, 0]
    assert work(longer := schedule.wanted[5]) > work(USUAL) and longer.draws == USUAL.draws
    schedule.advance([0.1] * 8, {5})
    assert not schedule.wanted
    schedule.advance([0.9] * 8, set())
    assert schedule.wanted[5] == longer


def test_a_table_whose_parts_often_fail_says_so_without_longer_tries():
    schedule = Schedule([1] * 8, USUAL)
    schedule.advance([0.1] * 8, {2, 5})
    assert not schedule.wanted
