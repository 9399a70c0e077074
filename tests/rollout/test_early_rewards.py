"""Rewards start as completions end. The samplers here block the event loop, as the built-in one does."""

import asyncio
import threading
import time
from contextlib import closing, contextmanager
from pathlib import Path

import psutil
import pytest

import trimtab
from tests.envs_support import make_tokenizer, run_episodes, spelled_out
from tests.rewards.test_judge import server  # noqa: F401
from tests.runs_support import lines
from trimtab import Env, Recipe, Reply, TrimtabError
from trimtab.core.event_loop import EventLoop
from trimtab.core.records import SamplingParams, Task
from trimtab.job.inputs import scorer_for
from trimtab.rollout.runner import RolloutRunner
from trimtab.sampler.engine import BuiltinSampler

REWARDS = """
import os, time
from pathlib import Path

def note(text):
    with open("calls", "a") as file:
        file.write(text + "\\n")

def single(completion):
    note(completion)
    return float(completion)

async def single_async(completion):
    return single(completion)

def grouped(completions):
    note("+".join(completions))
    return [float(text) for text in completions]

def stuck(completion):
    if completion == "hang":
        note(str(os.getpid()))
        time.sleep(600)
    return single(completion)

def until_asleep(completion):
    note("called")
    while not Path("asleep").exists():
        time.sleep(0.01)
    return len(completion)
"""


@pytest.fixture(autouse=True)
def _reward_file(_alone):
    Path("early.py").write_text(REWARDS)
    Path("calls").touch()


@pytest.fixture(scope="module")
def tokenizer(tiny):
    return make_tokenizer(tiny())


def calls():
    return Path("calls").read_text().split()


def block_until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline, f"It never happened. The calls were {calls()}."
        time.sleep(0.005)


def after_calls(*expected):
    return lambda: block_until(lambda: calls() == list(expected))


class OrderedSampler:
    """Follows a script: a number ends the completion at that position of the batch, and a function is called."""

    def __init__(self, tokenizer, texts, script):
        self._tokenizer, self._texts, self._script = tokenizer, texts, list(script)

    async def generate(self, request):
        *_, group, member, _ = request.rng_key
        position = 2 * group + member
        while self._script[0] != position:
            if callable(self._script[0]):
                self._script.pop(0)()
            await asyncio.sleep(0)
        self._script.pop(0)
        return spelled_out(self._tokenizer, self._texts[position])


@contextmanager
def collector(tokenizer, reward):
    """Yield a function that samples and scores two groups of two, and returns their rewards."""
    scorer = scorer_for(Recipe(model="a/b", data={"train": [{"prompt": "Q"}]}, reward=reward))
    tasks = {slot: Task(str(slot), "Q", {}, {"prompt": "Q"}) for slot in range(2)}

    def collect(*script, texts="0123", is_local=True):
        sampler = OrderedSampler(tokenizer, texts, script)
        with rollouts.early_calls(2, steps_done=0, is_local=is_local) as early:
            sampled = rollouts.sample(sampler, tasks, 2, SamplingParams(9), stream=1, on_end=early.add)
            groups, _ = rollouts.score(sampled, early)
        return [episode.reward for group in groups for episode in group]

    with closing(EventLoop()) as loop:
        rollouts = RolloutRunner(
            tokenizer=tokenizer, scorer=scorer, agent_loop=None, event_loop=loop, context=None, seed=0, steps=1
        )
        try:
            loop.run(scorer.start())
            yield collect
        finally:
            loop.run(scorer.close())


def test_a_reward_is_called_as_each_completion_ends_and_its_results_keep_the_order_of_the_batch(tokenizer):
    with collector(tokenizer, "early.py:single") as collect:
        assert collect(3, after_calls("3"), 1, 2, after_calls("3", "1", "2"), 0) == [0, 1, 2, 3]
    assert calls() == ["3", "1", "2", "0"]


def test_a_group_reward_is_called_as_each_group_ends(tokenizer):
    with collector(tokenizer, "early.py:grouped") as collect:
        assert collect(3, 0, 2, after_calls("2+3"), 1) == [0, 1, 2, 3]
    assert calls() == ["2+3", "0+1"]


def test_the_judge_is_called_during_sampling(tokenizer, server):  # noqa: F811
    with collector(tokenizer, {"use": "judge", "args": {"base_url": server.url, "model": "m"}}) as collect:
        assert collect(3, 2, lambda: block_until(lambda: len(server.requests) == 2), 1, 0, is_local=False) == [0.7] * 4


@pytest.mark.parametrize("entry", [{"use": "early.py:single", "isolate": False}, {"use": "early.py:single_async"}])
def test_a_users_code_in_this_process_waits_for_sampling_to_end(tokenizer, entry):
    with collector(tokenizer, [entry, "early.py:grouped"]) as collect:
        assert collect(3, 2, after_calls("2+3"), 1, 0) == [0, 2, 4, 6]
    assert [call for call in calls() if "+" not in call] == ["0", "1", "2", "3"]


def test_an_async_reward_keeps_the_main_thread(tokenizer):
    async def on_main_thread(completion):
        return threading.current_thread() is threading.main_thread()

    with collector(tokenizer, on_main_thread) as collect:
        assert collect(0, 1, 2, 3) == [1] * 4


def test_where_timing_orders_the_episodes_a_single_worker_gets_them_in_the_order_of_the_batch(tokenizer):
    with collector(tokenizer, "early.py:single") as collect:
        assert collect(3, 1, 0, after_calls("0", "1"), 2, is_local=False) == [0, 1, 2, 3]
    assert calls() == ["0", "1", "2", "3"]


@pytest.mark.parametrize(("name", "expected"), [("single", ["1", "2"]), ("grouped", ["1+2"])])
def test_with_an_environment_calls_follow_the_batch_and_leave_out_failed_episodes(tokenizer, name, expected):
    last_has_ended = asyncio.Event()

    class Game(Env):
        async def reset(self, task):
            self.said = None
            return "Go"

        async def step(self, message):
            self.said = message["content"]
            if self.said == "1":
                await last_has_ended.wait()
            return Reply(reward=0 * float(self.said), done=True)

        async def close(self):
            if self.said == "2":
                last_has_ended.set()

    episodes = run_episodes(tokenizer, ["1"], ["crash"], ["2"], env={"use": Game}, reward=f"early.py:{name}")
    assert ([episode.reward for episode in episodes], calls()) == ([1, 0, 2], expected)


def test_several_workers_wait_for_no_earlier_episode(tokenizer):
    with collector(tokenizer, {"use": "early.py:single", "concurrency": 2}) as collect:
        assert collect(3, after_calls("3"), 0, 1, 2, is_local=False) == [0, 1, 2, 3]


def test_the_retries_of_a_failed_group_come_before_the_next_group_however_soon_that_ends(tokenizer):
    with collector(tokenizer, "early.py:grouped") as collect:
        assert collect(0, 1, 2, 3, texts="x123") == [0, 1, 2, 3]
    assert calls() == ["x+1", "x", "1", "2+3"]


def test_a_time_limit_ends_only_the_call_that_hangs_while_the_sampler_blocks_the_event_loop(tokenizer):
    def outlast_the_limit():
        block_until(lambda: len(calls()) == 2 and not psutil.pid_exists(int(calls()[1])))

    with collector(tokenizer, {"use": "early.py:stuck", "timeout_seconds": 1}) as collect:
        assert collect(0, 1, outlast_the_limit, 2, 3, texts=["5", "hang", "2", "3"]) == [5, 0, 2, 3]


@pytest.mark.parametrize("error", [MemoryError, KeyboardInterrupt])
def test_outstanding_calls_are_cancelled_when_sampling_fails_and_the_next_batch_is_scored(tokenizer, error):
    def fail():
        block_until(calls)
        raise error

    with collector(tokenizer, {"use": "early.py:stuck", "timeout_seconds": 600}) as collect:
        with pytest.raises(error):
            collect(0, 1, fail, 2, 3, texts=["hang", "7", "8", "9"])
        assert not psutil.pid_exists(int(calls()[0]))
        assert collect(0, 1, 2, 3) == [0, 1, 2, 3]
    assert calls()[1:] == ["0", "1", "2", "3"]


@pytest.mark.parametrize(
    ("on_error", "texts", "message"), [("stop", "0x23", "on_error is stop"), ("worst", "xxxx", "every completion")]
)
def test_early_failures_stop_the_run(tokenizer, on_error, texts, message):
    entry = {"use": "early.py:single", "on_error": on_error}
    with collector(tokenizer, entry) as collect, pytest.raises(TrimtabError, match=message):
        collect(1, after_calls("x"), 0, 2, 3, texts=texts)


def test_in_training_and_evaluation_the_sampler_sleeps_while_rewards_are_running(recipe, monkeypatch):
    wake, sleep, earlier_calls, overlaps = BuiltinSampler.wake, BuiltinSampler.sleep, [], []

    def on_wake(sampler):
        wake(sampler)
        Path("asleep").unlink(missing_ok=True)
        earlier_calls.append(len(calls()))

    def on_sleep(sampler):
        sleep(sampler)
        if earlier_calls:
            before = earlier_calls.pop()
            block_until(lambda: len(calls()) > before)
            overlaps.append(len(calls()) - before)
            Path("asleep").touch()

    monkeypatch.setattr(BuiltinSampler, "wake", on_wake)
    monkeypatch.setattr(BuiltinSampler, "sleep", on_sleep)
    trimtab.train(recipe(reward="early.py:until_asleep", data={"eval": 0.2}, run={"steps": 1}))
    assert overlaps == [1, 1, 1]  # The step, and the evaluations before and after it.
    assert lines("metrics")[0]["reward_errors"] == 0
