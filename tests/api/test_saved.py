"""What was trained is what is scored, saved and shipped."""

import pytest

import trimtab
from tests.runs_support import lines
from trimtab.learner.schedule import describe_new_length
from trimtab.recipe.schema import Optimizer


@pytest.mark.parametrize(("training", "evaluation"), [(1.0, 0.6), (0.7, 0)])
def test_a_student_that_equals_its_teacher_has_no_divergence_at_any_temperature(recipe, tiny, training, evaluation):
    settings = recipe(
        reward=None,
        data={"eval": 0.3},
        algorithm={"name": "distill", "teacher": str(tiny())},
        sampling={"temperature": training},
        eval={"sampling": {"temperature": evaluation}},
        run={"steps": 1},
    )
    assert trimtab.train(settings).eval_before == pytest.approx(0, abs=1e-5)


def test_a_longer_run_says_what_its_rate_will_do_before_it_trains(recipe, capsys):
    trimtab.train(recipe(optimizer={"schedule": "cosine"}))
    assert "schedule is spread" not in "".join(capsys.readouterr())
    trimtab.train(recipe(optimizer={"schedule": "cosine"}, run={"steps": 4}))
    rates = [line["lr"] for line in lines("metrics")]
    said = " ".join("".join(capsys.readouterr()).split())
    assert f"was {rates[1]:.3g} at step 2, and will be {rates[2]:.3g} at step 3, then {rates[3]:.3g} at step 4" in said


@pytest.mark.parametrize(
    ("settings", "idle", "expected"),
    [
        ({}, 0, None),
        ({"warmup": 20}, 0, None),
        ({"warmup": 0.05}, 0, None),
        ({"warmup": 0.2}, 0, "was 1 at step 10, and will be 0.55 at step 11, then 1 at step 20, then 1 at step 100"),
        ({"schedule": "linear"}, 0, "was 0.1 at step 10, and will be 0.9 at step 11, then 0.01 at step 100"),
        ({"schedule": "linear"}, 5, "was 0.2 at step 10, and will be 0.947 at step 11, then 0.0105 at step 100"),
    ],
)
def test_a_new_length_is_mentioned_only_if_it_moves_the_rate(settings, idle, expected):
    assert describe_new_length(Optimizer(lr=1, **settings), 10, 10, 100, idle) == expected
