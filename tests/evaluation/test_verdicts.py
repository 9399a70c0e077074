"""Two scores are compared only if they cover the same unseen rows, under the same reward code and settings."""

import logging
from dataclasses import replace
from pathlib import Path

import pytest

import trimtab
from tests.runs_support import LETTERS, lines, summary
from trimtab.commands.default_folder import default_run_dir, python_values_digest
from trimtab.commands.eval import run_eval
from trimtab.core.progress import Progress
from trimtab.evaluation import evaluators
from trimtab.evaluation.comparison import best_step, compare_scores
from trimtab.evaluation.format import describe_comparison
from trimtab.evaluation.stats import summarize, units_of
from trimtab.runs.folder import RunFolder
from trimtab.studio.run_reader.overview import SummaryView, comparison_warnings

slow = pytest.mark.slow
UNCHANGING = {"data": {"eval": 0.4}, "optimizer": {"lr": 1e-9}}


def score(values, **facts):
    """None stands for a row whose one completion was unscored."""
    shares = [float(value is None) for value in values]
    return replace(summarize(values), **{"unscored": int(sum(shares)), "unscored_shares": shares} | facts)


def log_of_training():
    return Path("run/train.log").read_text()


def log_of_eval():
    messages, screen = [], logging.Handler()
    screen.emit = lambda record: messages.append(record.getMessage())
    run_eval("run", None, screen=screen, progress=Progress())
    return "\n".join(messages)


@pytest.mark.parametrize("part", ["rows", "reward", "environment", "settings", "model"])
def test_scores_with_different_records_are_not_compared(part):
    comparison = compare_scores(score([0.0] * 20, record={part: "a"}), score([1.0] * 20, record={part: "b"}))
    assert (comparison.change, comparison.verdict) == (None, None)
    assert part in describe_comparison(comparison)


@pytest.mark.parametrize(
    ("before", "after", "verdict"),
    [
        ([0.0] * 40, [1.0] * 38 + [None] * 2, "better"),
        ([1.0] * 38 + [None] * 2, [0.0] * 40, "worse"),
        ([0.0] * 10 + [1.0] * 30, [1.0] * 10 + [None] * 30, None),
        ([0.0] * 10 + [None] * 30, [1.0] * 10 + [0.0] * 30, None),
        ([0.0] * 40, [0.0] * 10 + [None] * 30, None),
        ([0.0] * 10 + [None] * 30, [1.0] * 10 + [None] * 30, None),
        ([0.0, 1.0] * 20, [1.0, 0.0] * 19 + [None, 0.0], "inconclusive"),
    ],
)
def test_there_is_no_verdict_that_unscored_completions_could_overturn(before, after, verdict):
    comparison = compare_scores(score(before), score(after))
    assert comparison.verdict == verdict
    assert ("completions unscored" in describe_comparison(comparison)) == (verdict is None)


def test_a_row_that_is_partly_unscored_counts_by_its_share():
    before = score([0.5] * 20)
    assert compare_scores(before, score([0.75] * 20, unscored=20, unscored_shares=[0.25] * 20)).verdict == "better"
    assert compare_scores(before, score([0.75] * 20, unscored=40, unscored_shares=[0.5] * 20)).verdict is None


def test_rows_that_a_reward_never_applies_to_are_no_gap_but_rows_that_it_stops_applying_to_are():
    after = summarize([1.0] * 10 + [None] * 30)
    assert compare_scores(summarize([0.0] * 10 + [None] * 30), after).verdict == "better"
    assert compare_scores(summarize([0.0] * 10 + [1.0] * 30), after).verdict is None


def test_a_loss_that_is_no_longer_finite_on_some_row_is_no_improvement():
    before, after = (summarize(values, is_loss=True) for values in ([2.0] * 20, [1.0] * 19 + [float("inf")]))
    assert compare_scores(before, after).verdict is None


@pytest.mark.parametrize(("old", "new"), [(0.0, 1.0), (0.2, 0.7)])
def test_copies_of_a_row_are_not_more_evidence(old, new):
    def verdict(inputs):
        units = units_of(inputs)
        return compare_scores(summarize([old] * 20, units=units), summarize([new] * 20, units=units)).verdict

    assert verdict(range(20)) == verdict([*range(19), 0]) == "better"
    assert "better" not in (verdict([7] * 20), verdict([7, 8] * 10))


def test_rounding_is_no_improvement():
    assert compare_scores(summarize([2.0] * 20, is_loss=True), summarize([2 - 1e-7] * 20, is_loss=True)).verdict is None


@slow
def test_one_held_out_row_repeated_gives_no_interval(recipe):
    sft = {"reward": None, "sampling": None, "algorithm": {"name": "sft", "group_size": None}}
    rows = [{"prompt": f"Row {n}", "completion": "aaaa"} for n in range(10)] * 20
    result = trimtab.train(recipe(data={"train": rows, "eval": 0.1}, **sft))
    assert result.eval_after < result.eval_before
    assert (summary()["eval_change"]["count"], summary()["eval_change"]["interval"]) == (20, None)
    assert "got better" not in log_of_training()


def test_a_step_is_not_best_for_the_rows_that_it_lacks():
    assert best_step({1: score([1.0, 1.0, 1.0, 0.0]), 2: score([1.0, None, None, None])}, [1, 2]) == 1


def test_the_studio_says_which_runs_cannot_be_compared():
    def run(**record):
        return SummaryView(eval_before=0.5, eval_record={"rows": "a", "model": "a"} | record)

    runs = {"first": run(), "larger": run(model="b"), "other": run(rows="b"), "old": SummaryView(eval_before=0.5)}
    unknown, different = comparison_warnings(runs)
    assert "old do not record" in unknown
    assert different == "The scores of first and other cannot be compared: they differ in the rows."


def test_adding_to_the_reward_is_no_improvement(recipe):
    run = {"keep_best": True, "save_every": 1, "keep": 1}
    first = trimtab.train(recipe(run=run, **UNCHANGING))
    Path("score.py").write_text(LETTERS.replace("/ 8", "/ 8 + 0.5"))
    assert "did not change" in log_of_eval()
    second = trimtab.train(recipe(run=run | {"steps": 3}, **UNCHANGING))
    assert second.eval_before == second.eval_after == pytest.approx(first.eval_before + 0.5)
    assert (summary()["best_step"], summary()["eval_verdict"]) == (1, "inconclusive")
    assert "differ in the reward" in log_of_training()
    assert "steps 1 to 2 were trained with the earlier one" in log_of_training()
    assert "got better" not in log_of_training()


@slow
def test_an_unchanged_run_is_not_scored_again_and_an_undone_change_shows_its_own_scores(recipe):
    for limit in (None, None, 2, None):
        trimtab.train(recipe(eval={"limit": limit}, **UNCHANGING))
    assert [(line["step"], line["count"]) for line in lines("evals")] == [(0, 4), (2, 4), (0, 2), (2, 2), (0, 4)]


@slow
def test_a_score_on_the_training_rows_is_labelled_and_gets_no_verdict(recipe):
    sft = {"reward": None, "sampling": None, "algorithm": {"name": "sft", "group_size": None}}
    result = trimtab.train(recipe(data={"eval": "rows.jsonl"}, run={"steps": 4}, **sft))
    assert result.eval_after < result.eval_before
    assert (summary()["eval_verdict"], summary()["eval_on_training_rows"]) == (None, True)
    for log in (log_of_training(), log_of_eval()):
        assert "(includes training rows)" in log
        assert "There is no verdict" in log
        assert "got better" not in log


@slow
def test_an_evaluation_counts_its_unscored_completions(recipe):
    def reward(completions, answer, trainer_state):
        is_last = trainer_state.global_step == 2
        if is_last and int(answer[0]) % 4:
            raise trimtab.ServiceError("The judge is down.")
        return [float(is_last or int(answer[0]) % 4 > 0)] * len(completions)

    held_out = [{"prompt": f"Other {n}", "answer": str(n)} for n in range(32)]
    trimtab.train(recipe(reward=[{"use": reward, "isolate": False}], data={"eval": held_out}))
    assert (lines("evals")[-1]["unscored"], summary()["eval_verdict"]) == (24, None)
    assert "24 completions unscored" in log_of_training()
    assert "got better" not in log_of_training()


@slow
def test_a_failed_reward_counts_at_the_worst_of_the_whole_evaluation(recipe, monkeypatch):
    def penalty(answer):
        return -1 / {"0": 0, "7": 1}.get(answer, 4)

    monkeypatch.setattr(evaluators, "EVAL_EPISODES_PER_CHUNK", 4)
    held_out = [{"prompt": f"Other {n}", "answer": str(n)} for n in (1, 2, 0, 3, 4, 5, 6, 7)]
    train = [{"prompt": f"Row {n}", "answer": "1"} for n in range(4)]
    trimtab.train(recipe(reward=[{"use": penalty, "isolate": False}], data={"train": train, "eval": held_out}))
    assert [line["values"][2] for line in lines("evals")] == [-1, -1]


@slow
def test_without_a_run_dir_another_lambda_is_another_run(recipe):
    def train(reward):
        return trimtab.train(recipe(reward=[{"use": reward, "isolate": False}], run={"dir": None, "steps": 1})).dir

    first, second = train(lambda completion: len(completion)), train(lambda completion: -len(completion))
    assert second.name == f"{first.name}-2"
    assert train(lambda completion: -len(completion)) == second
    assert "Resuming after step 1" in (second / "train.log").read_text()


def test_without_a_run_dir_other_rows_are_another_run():
    def folder_for(*prompts):
        recipe = trimtab.Recipe(model="a/b", data={"train": [{"prompt": text} for text in prompts]}, reward="exact")
        folder = RunFolder(Path(default_run_dir(recipe, digest := python_values_digest(recipe))))
        folder.path.mkdir(parents=True, exist_ok=True)
        folder.begin(1, {}, {}, versions={"trimtab": "0"}, python_values=digest)
        folder.metrics.append([{"step": 1}])
        return folder.path.name

    assert [folder_for("x"), folder_for("y"), folder_for("x", "y"), folder_for("y")] == ["b", "b-2", "b-3", "b-2"]
