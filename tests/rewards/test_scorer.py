import asyncio
import functools
import logging
import os
import sys
import threading
import time
from pathlib import Path

import numpy as np
import psutil
import pytest

from tests.rewards_support import score
from trimtab import InputError, TrimtabError


def rewards(*arguments, **options):
    return [episode.reward for episode in score(*arguments, **options)[0]]


def test_a_reward_gets_the_parameters_that_it_declares():
    def reward(completion, answer, episode, bonus, absent="default", **row):
        seen = completion, answer, episode.token_count, episode.finish_reason, absent, row
        return {"score": bonus, "seen": repr(seen), "size": np.float32(len(completion))}

    (episode,), _ = score({"use": reward, "args": {"bonus": 2}}, ["yy"])
    seen = repr(("yy", "A", 2, "stop", "default", {"Question": "Q", "Answer": "A"}))
    assert episode.rewards == {"reward": 2.0, "reward/seen": seen, "reward/size": 2.0}


@pytest.mark.parametrize(
    ("returned", "logged"),
    [({"reward": 2, "size": 3}, {"f": 2, "f/size": 3}), ({"reward": 2, "score": 3}, {"f": 3, "f/reward": 2})],
)
def test_a_dict_has_its_number_under_score_or_else_under_reward(returned, logged):
    def f(completion):
        return returned

    (episode,), _ = score(f, ["a"])
    assert episode.rewards == logged


def test_rewards_are_weighted_and_one_that_abstains_is_left_out():
    def picky(completion):
        return {"a": 10}.get(completion)

    listed = [{"use": picky, "weight": 0.5}, {"use": "regex", "args": {"pattern": "[ab]"}, "weight": -1}]
    assert rewards(listed, "abcd") == [4, -1, 0, 0]
    assert rewards([picky, {"use": "exact", "weight": 0}], "abcd") == [10, None, None, None]


@pytest.mark.parametrize("chat", [False, True])
def test_a_function_written_for_trl_runs_unchanged(chat):
    prompt = [{"role": "user", "content": "Q"}] if chat else "Q"

    def reward(completions, solution, **kwargs):
        assert (kwargs["prompts"], solution, kwargs["completion_ids"]) == ([prompt] * 2, ["S", "S"], [[0], [0, 1]])
        assert (kwargs["trainer_state"].global_step, kwargs["trainer_state"].max_steps) == (3, 10)
        kwargs["log_metric"]("calls", 1)
        kwargs["log_extra"]("note", ["first", "second"])
        return [None, len(completions[1][0]["content"] if chat else completions[1])]

    scored, errors = score(reward, row={"prompt": prompt, "solution": "S"})
    assert ([episode.reward for episode in scored], errors) == ([None, 2], 0)
    assert scored[1].rewards == {"reward": 2, "reward/calls": 1, "reward/note": "second"}


def test_a_function_written_for_verl_runs_unchanged():
    def compute_score(data_source, solution_str, ground_truth, extra_info=None):
        return {"score": solution_str == ground_truth, "from": data_source + extra_info["split"]}

    row = {"prompt": "Q", "data_source": "quiz/", "reward_model": {"ground_truth": "yy"}, "extra_info": {"split": "a"}}
    scored, _ = score(compute_score, row=row)
    assert [episode.rewards for episode in scored] == [
        {"compute_score": s, "compute_score/from": "quiz/a"} for s in (0, 1)
    ]


def test_async_rewards_run_together():
    everyone = asyncio.Barrier(5)

    async def reward(completion):
        await everyone.wait()
        return 1

    assert rewards({"use": reward, "timeout_seconds": 20}, "abcde") == [1] * 5


def test_a_sync_reward_runs_in_one_lasting_process_without_torch():
    def where(completion, factor):
        return {"score": os.getpid() * factor, "torch": "torch" in sys.modules}

    scored, _ = score(functools.partial(where, factor=1))
    assert scored[0].reward == scored[1].reward != os.getpid()
    assert scored[0].rewards["partial/torch"] == 0
    assert not psutil.pid_exists(int(scored[0].reward))
    assert rewards({"use": where, "isolate": False, "args": {"factor": 1}}) == [os.getpid()] * 2


def test_a_reward_file_may_import_its_neighbors_and_print(caplog):
    Path("lib").mkdir()
    Path("lib/beside_it.py").write_text("VALUE = 7\n")
    Path("lib/score.py").write_text(
        "import beside_it\ndef f(completion):\n    print('hello')\n    return beside_it.VALUE\n"
    )
    with caplog.at_level(logging.INFO):
        assert rewards("lib/score.py:f") == [7, 7]
    assert "hello" in caplog.text


def flaky(completion):
    if completion == "hang":
        time.sleep(60)
    if completion == "die":
        os._exit(9)
    return 1 / len(completion)


async def flaky_async(completion):
    await asyncio.sleep(60 * (completion == "hang"))
    return 1 / len(completion)


@pytest.mark.parametrize("entry", [{"use": flaky}, {"use": flaky, "isolate": False}, {"use": flaky_async}])
def test_a_reward_that_hangs_or_raises_once_counts_at_its_worst(entry):
    scored, errors = score(entry | {"timeout_seconds": 1}, ["a", "hang", "", "bb"])
    assert ([episode.reward for episode in scored], errors) == ([1, 0, 0, 0.5], 2)


def test_a_worker_that_dies_is_replaced():
    assert rewards(flaky, ["die", "a"]) == [0, 1]


def test_a_stopped_reward_takes_its_children_with_it():
    Path("score.py").write_text(
        "import subprocess, sys\ndef f(completion):\n"
        "    child = subprocess.Popen([sys.executable, '-c', 'import time; time.sleep(60)'])\n"
        "    open('pid', 'w').write(str(child.pid))\n    child.wait()\n"
    )
    with pytest.raises(TrimtabError, match="stopped at its limit of 2 s"):
        rewards({"use": "score.py:f", "timeout_seconds": 2}, ["a"])
    pid = int(Path("pid").read_text())
    assert not psutil.pid_exists(pid) or psutil.Process(pid).status() == psutil.STATUS_ZOMBIE


def test_on_error_can_score_zero_or_stop():
    assert rewards({"use": flaky, "on_error": "zero"}, ["", "a"]) == [0, 1]
    with pytest.raises(TrimtabError, match=r"(?s)on_error is stop.*ZeroDivisionError"):
        rewards({"use": flaky, "on_error": "stop"}, ["", "a"])


def test_math_gives_zero_when_it_runs_out_of_time():
    assert rewards(
        {"use": "math", "timeout_seconds": 1e-4}, [r"\boxed{\frac{6}{2}}"], {"prompt": "Q", "answer": 3}
    ) == [0]


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("return completion.nope", r'(?s)score\.py", line 2, in f.*AttributeError'),
        ("return '1'", "must return a number"),
        ("return {'points': 1}", 'under "score" or "reward"'),
    ],
)
def test_a_reward_that_always_fails_stops_the_run_with_its_traceback(body, message):
    Path("score.py").write_text(f"def f(completion):\n    {body}\n")
    with pytest.raises(TrimtabError, match=message):
        rewards("score.py:f")


@pytest.mark.parametrize(
    ("reward", "message"),
    [
        ("score.py:scor", "has no function scor. Did you mean score"),
        ("missing.py:f", "missing.py: No such file"),
        ("broken.py:f", r"(?s)failed when it was loaded.*SyntaxError"),
        ({"use": "regex", "args": {"pattern": "("}}, "not a regular expression"),
        ({"use": "regex", "args": {"patern": "a"}}, "Did you mean pattern"),
        ({"use": "length", "args": {"target": 0}}, "1 or more"),
        ({"use": "exact", "weight": 0}, "every weight is 0"),
        (functools.partial(lambda completion, lock: 1, lock=threading.Lock()), "set its isolate to false"),
    ],
)
def test_a_reward_that_cannot_work_is_refused(reward, message):
    Path("score.py").write_text("def score(completion):\n    return 1\n")
    Path("broken.py").write_text("def f(:\n")
    with pytest.raises(InputError, match=message):
        score(reward)
