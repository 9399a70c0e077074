"""`eval_samples.jsonl`, `eval.patience`, and an `eval.metric` that is wrong."""

from pathlib import Path

import pytest

import trimtab
from tests.runs_support import checkpoints, lines, on_call, outcome, raising, snapshot, summary
from trimtab.runs.eval_log import EvalLog
from trimtab.studio.run_reader.overview import SummaryView

slow = pytest.mark.slow


@pytest.fixture
def scripted(recipe):
    """A recipe whose held-out score has a set value at each step."""

    def make(values, eval=None, **run):
        def scripted(completions, trainer_state):
            return [{"score": len(text) / 8, "held": values[trainer_state.global_step]} for text in completions]

        settings = {"every": 1, "metric": "scripted/held"} | (eval or {})
        run = {"steps": len(values) - 1, "save_every": 1} | run
        return recipe(reward=[{"use": scripted, "isolate": False}], data={"eval": 0.4}, eval=settings, run=run)

    return make


def sampled_steps(run="run"):
    return sorted({line["step"] for line in lines("eval_samples", run)})


def test_the_first_the_best_and_the_latest_samples_are_kept_in_the_form_of_trainings(scripted):
    trimtab.train(scripted([0.1, 0.2, 0.9, 0.3, 0.4]))
    samples = lines("eval_samples")
    assert [(line["step"], line["group"]) for line in samples] == [(s, row) for s in (0, 2, 4) for row in range(4)]
    assert samples[0].keys() - lines("samples")[0].keys() == {"answer", "settings"}
    assert samples[0].keys() >= lines("samples")[0].keys()
    assert [line["prompt"] for line in samples[:4]] == [f"Row {line['answer']}" for line in samples[-4:]]
    assert [line["rewards"]["scripted/held"] for line in samples[-4:]] == lines("evals")[-1]["values"]


@slow
def test_samples_follow_the_run_back_to_an_earlier_step_and_through_a_restart(scripted):
    values = [0.1, 0.5, 0.2, 0.3, 0.9, 0.4]
    trimtab.train(scripted(values, dir="short", steps=3))
    trimtab.train(scripted(values, keep=9))
    assert sampled_steps() == [0, 4, 5]
    trimtab.train(scripted(values, keep=9, steps=3), from_step=3)
    assert (sampled_steps(), sampled_steps("run/set-aside/1")) == ([0, 1, 3], [0, 4, 5])
    assert (lines("eval_samples"), lines("evals")) == (lines("eval_samples", "short"), lines("evals", "short"))
    trimtab.train(scripted(values, steps=2, seed=1), restart=True)
    assert sampled_steps() == [0, 1, 2]
    assert {line["settings"] for line in lines("eval_samples")} == {lines("evals")[0]["settings"]}
    trimtab.train(scripted(values, {"limit": 2}, steps=2, seed=1))
    assert [(line["step"], line["group"]) for line in lines("eval_samples")] == [(0, 0), (0, 1), (2, 0), (2, 1)]


@slow
@pytest.mark.parametrize("evaluation", [3, 5])
def test_a_run_that_dies_in_an_evaluation_stops_where_an_unbroken_one_does(scripted, monkeypatch, evaluation):
    values, patience = [0.1, 0.5, 0.9, 0.9, 0.2, 1.0, 1.0], {"patience": 2}
    trimtab.train(scripted(values, patience, dir="unbroken"))
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        on_call(patch, EvalLog, "append", evaluation, raising(KeyboardInterrupt))
        trimtab.train(scripted(values, patience))
    trimtab.train(scripted(values, patience))
    assert (outcome("run"), lines("eval_samples")) == (outcome("unbroken"), lines("eval_samples", "unbroken"))


def test_patience_finishes_the_run_keeps_its_best_step_and_can_be_raised(scripted):
    values = [0.1, 0.9, 0.9, 0.2, 1.0]
    result = trimtab.train(scripted(values, {"patience": 2}, keep=1))
    ended = summary()
    assert (result.steps, result.eval_after, checkpoints()) == (3, 0.2, [1, 3])
    assert [ended[key] for key in ("status", "total_steps", "model_step", "best_step")] == ["finished", 4, 3, 1]
    assert "not improved in the 2 evaluations since step 1" in ended["stopped_early"]
    assert "Finished early, after 3 of 4 steps" in Path("run/train.log").read_text()
    assert (SummaryView(**ended).format_steps(), SummaryView(**ended).fraction_done) == ("3 (stopped early)", 1)
    assert trimtab.train(scripted(values, {"patience": 2}, keep=1)).steps == 3
    assert trimtab.train(scripted(values, {"patience": 3}, keep=1)).steps == 4
    assert (summary()["stopped_early"], summary()["best_step"]) == (None, 4)


@slow
def test_a_secret_that_a_reward_returns_is_hidden(recipe, monkeypatch):
    monkeypatch.setenv("KEY", "hunter2-xyzzy")
    reward = {"use": lambda completion, key: {"score": 1, "said": key}, "args": {"key": "${KEY}"}, "isolate": False}
    trimtab.train(recipe(reward=[reward], data={"eval": 0.4}, run={"steps": 1}))
    assert lines("eval_samples")[0]["rewards"]["lambda/said"] == "${KEY}"
    assert not any(b"hunter2" in content for content in snapshot("run").values())


def test_a_wrong_metric_changes_nothing_in_the_folder(scripted, recipe):
    with pytest.raises(trimtab.InputError, match="exact gives one number, and has no score"):
        trimtab.train(recipe(model="./missing", reward="exact", data={"eval": 0.4}, eval={"metric": "exact/score"}))
    trimtab.train(scripted([0.1, 0.2]))
    before = snapshot("run")
    with pytest.raises(trimtab.InputError, match="Did you mean scripted/held"):
        trimtab.train(scripted([0.1, 0.2, 0.3], {"metric": "scripted/hold"}))
    assert snapshot("run") == before
