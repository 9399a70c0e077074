import json
from dataclasses import replace
from pathlib import Path

import pytest

from tests.studio_support import make_run, sample, tool_episode, write_evaluations, write_lines
from trimtab.core.errors import InputError
from trimtab.evaluation.changed_rows import change_labels, row_changes
from trimtab.evaluation.stats import summarize
from trimtab.rewards.code_listing import format_listing
from trimtab.studio.run_index import RunIndex
from trimtab.studio.run_reader.held_out import HeldOutAnswers
from trimtab.studio.run_reader.sample_line import SampleLine
from trimtab.studio.run_reader.sample_search import SampleFilter, search_samples
from trimtab.studio.views.episode import format_reward


def steps_found(lines, **conditions):
    write_lines("samples.jsonl", lines)
    return [group[0].step for group in search_samples(Path("samples.jsonl"), SampleFilter(**conditions), 99).groups]


def test_a_search_reads_every_turn_and_can_be_narrowed():
    lines = [
        tool_episode(1, {"path": "answers.txt"}),
        tool_episode(2, {"path": "notes.txt"}),
        tool_episode(3, json.dumps({"code": 'x = 1\nopen("ANSWERS.txt")'})),
        tool_episode(4, {"path": "."}, result="answers.txt"),
        sample(5, prompt="Do not read answers.txt."),
        sample(6, error="answers.txt is missing"),
    ]
    assert steps_found(lines, text="answers.txt") == [6, 5, 4, 3, 1]
    assert steps_found(lines, text="answers.txt", scope="model") == [3, 1]
    assert steps_found(lines, text="answers.txt", scope="prompt") == [5]
    assert steps_found(lines, text='open("answers') == [3]
    assert steps_found(lines, text="answers.t.t") == []


def test_rewards_differ_only_among_the_scored():
    groups = [
        [1, 1, 1, None],
        [1, 0, None],
        [None, None],
        [0.1 + 0.2, 0.3],
        [float("nan")] * 2,
        [0.0, -0.0],
        [1, 0.9996],
    ]
    lines = [sample(step, reward=reward) for step, rewards in enumerate(groups, 1) for reward in rewards]
    assert steps_found(lines, rewards_differ=True) == [7, 2]


def test_groups_are_filtered_by_source():
    assert steps_found([sample(1, source="math"), sample(2, source="code"), sample(3)], source="math") == [1]


@pytest.mark.parametrize(
    ("rewards", "written"),
    [
        ([0.9996, 1.0, 0.999996], ["0.9996", "1", "0.999996"]),
        ([1008.0, 1010.0, 1008.25], ["1,008", "1,010", "1,008.2"]),
        ([0.123451, 0.123459], ["0.12345", "0.12346"]),
        ([1 / 3, 0.1 + 0.2, 0.3, -0.0, -0.5, None], ["0.3333", "0.3", "0.3", "0", "-0.5", "unscored"]),
        ([1e-9, 1e300, float("inf"), 10**400], ["1e-09", "1e+300", "inf", "inf"]),
    ],
)
def test_rewards_have_enough_digits_to_tell_them_apart(rewards, written):
    assert [format_reward(reward, rewards[:3]) for reward in rewards] == written


def test_the_prompt_is_what_the_model_saw_before_its_first_turn():
    user, assistant = ({"role": role, "content": role} for role in ("user", "assistant"))
    from_env = SampleLine(step=1, prompt="", messages=[user, assistant, user, assistant])
    assert from_env.opening == [user]
    few_shot = SampleLine(step=1, prompt=[user, assistant, user], messages=[user, assistant, user, assistant])
    assert few_shot.opening == [user, assistant, user]
    assert SampleLine(step=1, prompt=[user, assistant], messages=[user, assistant]).opening == [user]
    assert SampleLine(step=1, prompt="user").opening == [user]


def test_test_results_are_read_from_what_the_reward_saved():
    outcomes = [(f"assert f({n})", "AssertionError" if n < 55 else None) for n in range(60)]
    rewards = {"unit": 0.0, "unit/passed": 5 / 60, "unit/tests": format_listing(outcomes), "other/tests": "passed: x"}
    (tests,) = SampleLine(step=1, rewards=rewards).program_tests
    assert (tests.outcomes, tests.passed, tests.total) == (outcomes[:50], 5, 60)


def test_rows_are_ordered_by_their_change_and_a_lower_loss_is_better():
    before, after = (
        summarize(values, [1] * 4, metric="reward", is_loss=False)
        for values in ([1, 0.5, 0.2, None], [1 + 1e-7, 0.4, 0.9, 1])
    )
    assert [(row.row, row.direction) for row in row_changes(before, after)] == [(2, 1), (1, -1), (0, 0), (3, 0)]
    assert [row.direction for row in row_changes(before, replace(after, is_loss=True))] == [-1, 1, 0, 0]
    assert change_labels(before, after) == ("Better", "Worse")


def test_answers_that_left_the_file_are_found_in_a_checkpoint():
    folder = make_run("runs/a")
    write_evaluations(folder, {0: [0, 1], 1: [1, 1], 2: [0, 0], 3: [1, 0]})
    lines = [json.loads(line) for line in (folder / "eval_samples.jsonl").read_text().splitlines()]
    (folder / "checkpoints/step-000002").mkdir(parents=True)
    write_lines(folder / "checkpoints/step-000002/eval_samples.jsonl", [line for line in lines if line["step"] == 2])
    stale = lines[2] | {"settings": "other"}
    write_lines(folder / "eval_samples.jsonl", [stale, *(line for line in lines if line["step"] in (0, 3))], "{\n")
    answers = HeldOutAnswers(RunIndex("runs"), "a")
    pair = answers.pair(1, 2)
    assert (pair.before.samples, pair.after.samples[1][0].completion) == ({}, "step 2, row 1")
    assert answers.warnings == ["eval_samples.jsonl: 1 damaged line left out."]


@pytest.mark.parametrize(
    "damage",
    [
        {"values": [1]},
        {"values": "ab"},
        {"values": None},
        {"interval": 3},
        {"record": 3},
        {"score": "1"},
        {"interval": [1]},
    ],
)
def test_damaged_scores_get_a_message(damage):
    folder = make_run("runs/a")
    write_evaluations(folder, {0: [0, 1], 3: [1, 0]})
    first, last = map(json.loads, (folder / "evals.jsonl").read_text().splitlines())
    write_lines(folder / "evals.jsonl", [first, last | damage])
    with pytest.raises(InputError, match=r"evals\.jsonl is damaged"):
        HeldOutAnswers(RunIndex("runs"), "a").pair(0, 3)
