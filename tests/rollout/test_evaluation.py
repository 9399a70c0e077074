import pytest

from trimtab.rollout.evaluation import summarise


def test_right_or_wrong_scores_get_wilsons_interval():
    assert summarise([1.0] * 8 + [0.0] * 2).interval == pytest.approx((0.4902, 0.9433), abs=1e-4)
    assert summarise([0.0] * 64).interval == pytest.approx((0, 0.0566), abs=1e-4)


def test_other_scores_get_the_normal_interval():
    assert summarise([2.0, 4.0, 6.0]).interval == pytest.approx((4 - 2.2632, 4 + 2.2632), abs=1e-4)
    assert (summarise([0.5]).interval, summarise([]).mean) == (None, None)
