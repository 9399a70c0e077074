import pytest

from tests.model_support import group_samples, make_policy, recorded
from trimtab.core.records import LearnerConfig
from trimtab.core.settings import LearnerSettings
from trimtab.learner.learner import LocalLearner
from trimtab.learner.schedule import LRSchedule
from trimtab.recipe.algorithm import OptimizerConfig


@pytest.mark.parametrize(
    ("settings", "rates"),
    [
        ({}, [1, 1, 1]),
        ({"warmup": 4}, [0.25, 0.5, 0.75, 1, 1]),
        ({"warmup": 0.28}, [*(step / 7 for step in range(1, 8)), *[1] * 18]),
        ({"schedule": "linear"}, [1, 0.75, 0.5, 0.25]),
        ({"schedule": "cosine", "warmup": 2}, [0.5, 1, 1, 0.75, 0.25]),
    ],
)
def test_the_rate_of_each_step_is_shared_by_its_updates(settings, rates):
    schedule = LRSchedule(OptimizerConfig(lr=1, **settings), steps=len(rates), updates_per_step=2)
    assert [schedule.lr(update) for update in range(2 * len(rates))] == pytest.approx(
        [rate for rate in rates for _ in range(2)]
    )


def test_the_weights_move_at_the_scheduled_rate(tiny):
    """Adam's first update moves a weight by the rate, whatever its gradient."""
    schedule = LRSchedule(OptimizerConfig(lr=0.01, warmup=4), steps=10)
    learner = LocalLearner(make_policy(tiny()), schedule, LearnerSettings(micro_batch_tokens=4096), LearnerConfig())
    updates = recorded(learner)
    assert learner.step(group_samples(), lambda logprobs, _: (logprobs.sum(), {})).lr == 0.0025
    moves = [(weight - updates[0][0][name]).abs().max().item() for name, weight in learner.weights().items()]
    assert moves == pytest.approx([0.0025] * len(moves), rel=1e-3)
