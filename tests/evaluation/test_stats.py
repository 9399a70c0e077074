import itertools
import math
from statistics import fmean, stdev

import numpy as np
import pytest

from trimtab.evaluation.format import describe_change
from trimtab.evaluation.stats import paired_change, pass_at_k, summarize


def t_quantile(freedom):
    """By adding up the density."""
    x = np.arange(0.00005, 14, 0.0001)
    scale = math.exp(math.lgamma((freedom + 1) / 2) - math.lgamma(freedom / 2)) / math.sqrt(freedom * math.pi)
    return x[np.searchsorted(np.cumsum(scale * (1 + x**2 / freedom) ** (-(freedom + 1) / 2)) * 0.0001, 0.475)]


def t_interval(values):
    half = t_quantile(len(values) - 1) * stdev(values) / math.sqrt(len(values))
    return pytest.approx((fmean(values) - half, fmean(values) + half), abs=half * 1e-3)


def test_right_or_wrong_scores_get_wilsons_interval():
    assert summarize([1.0] * 8 + [0.0] * 2).interval == pytest.approx((0.4902, 0.9433), abs=1e-4)
    assert summarize([0.0] * 64).interval == pytest.approx((0, 0.0566), abs=1e-4)


@pytest.mark.parametrize("count", [*range(2, 12), 200])
def test_other_scores_get_students_interval(count):
    values = np.random.default_rng(count).normal(size=count).tolist()
    assert summarize([*values, None, math.nan]).interval == t_interval(values)


def test_an_interval_stays_within_the_range_of_a_share_or_a_loss():
    low, high = [0.0] * 7 + [0.25], [1.0] * 7 + [0.75]
    half = t_quantile(7) * stdev(low) / math.sqrt(8)
    assert summarize(low).interval == pytest.approx((0, fmean(low) + half), abs=1e-4)
    assert summarize(high).interval == pytest.approx((fmean(high) - half, 1), abs=1e-4)
    assert summarize(high, is_loss=True).interval == t_interval(high)
    assert summarize([-value for value in low]).interval == t_interval([-value for value in low])


def test_the_interval_of_a_change_in_a_share_stays_between_minus_one_and_one():
    low, high = [0.0, 0.0, 0.0, 0.25], [1.0, 1.0, 1.0, 0.75]
    half = t_quantile(3) * stdev([1, 1, 1, 0.5]) / 2
    assert paired_change(summarize(low), summarize(high)).interval == pytest.approx((0.875 - half, 1), abs=1e-4)
    assert paired_change(summarize(high), summarize(low)).interval == pytest.approx((-1, half - 0.875), abs=1e-4)
    losses = [summarize(values, is_loss=True) for values in (low, high)]
    assert paired_change(*losses).interval == t_interval([1, 1, 1, 0.5])


def test_one_row_has_no_interval_and_none_has_no_mean():
    assert (summarize([0.5]).interval, summarize([None]).mean) == (None, None)


def test_pass_at_k_is_the_share_of_all_choices_of_k_that_hold_a_pass():
    for k, passed in itertools.product(range(1, 7), range(7)):
        choices = itertools.combinations([True] * passed + [False] * (6 - passed), k)
        assert pass_at_k(k, 6, passed) == pytest.approx(fmean(map(any, choices)))


def test_pairing_finds_a_small_steady_gain_that_two_intervals_would_hide():
    random = np.random.default_rng(0)
    old = random.normal(size=30)
    new = old + random.normal(0.1, 0.05, size=30)
    before, after = summarize([*old, None, 9.0]), summarize([*new, 9.0, None])
    change = paired_change(before, after)
    assert after.interval[0] < before.interval[1]
    assert (change.count, change.interval) == (30, t_interval((new - old).tolist()))
    assert "got better" in describe_change(change)
    losses = (summarize(values.tolist(), metric="loss", is_loss=True) for values in (old, new))
    assert "loss rose" in (words := describe_change(paired_change(*losses)))
    assert "got worse" in words


def test_the_change_in_a_loss_over_tokens_has_the_spread_that_leaving_out_each_row_gives():
    random = np.random.default_rng(1)
    old, tokens = random.gamma(2, size=400), random.integers(1, 50, size=(2, 400))
    new = old * 0.9 + random.normal(0, 0.3, size=400)

    def difference(rows):
        return np.average(new[rows], weights=tokens[1, rows]) - np.average(old[rows], weights=tokens[0, rows])

    change = paired_change(summarize(old.tolist(), tokens[0].tolist()), summarize(new.tolist(), tokens[1].tolist()))
    jackknife = np.std([difference(np.arange(400) != row) for row in range(400)]) * math.sqrt(399)
    assert change.mean == pytest.approx(difference(np.arange(400)))
    assert change.interval[1] - change.mean == pytest.approx(t_quantile(399) * jackknife, rel=0.02)


def test_a_few_rows_that_turn_right_prove_nothing_and_many_do():
    assert "may be chance" in describe_change(paired_change(summarize([0.0] * 2), summarize([1.0] * 2)))
    change = paired_change(summarize([0.0] * 12 + [1.0] * 28), summarize([1.0] * 10 + [0.0] * 4 + [1.0] * 26))
    padded, cells = np.array([1, -1, 0]), np.array([10.5, 2.5, 29])
    centre = np.average(padded, weights=cells)
    half = 1.959964 * math.sqrt(np.average((padded - centre) ** 2, weights=cells) / 42)
    assert (change.mean, *change.interval) == pytest.approx((0.2, centre - half, centre + half))
    assert "got better" in describe_change(change)
