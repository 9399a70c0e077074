"""Python functions as tools, and a user's own Env."""

import asyncio
import gc
import os
import threading
from pathlib import Path
from typing import Literal

import numpy as np
import pytest

from tests.envs_support import ScriptedSampler, call, make_tokenizer, one, results, rollouts_of, run_episodes
from tests.images_support import noise, saved
from trimtab import Env, InputError, Reply, TrimtabError
from trimtab.core.records import SamplingParams
from trimtab.envs.function_tools import FunctionTools
from trimtab.envs.tools import TRUNCATION_MARK, to_content


@pytest.fixture(scope="module")
def tokenizer(tiny):
    return make_tokenizer(tiny())


async def add(a: int, b: int = 1):
    return {"sum": a + b}


def test_the_signature_and_docstring_become_the_schema():
    async def find(schema: str, order: Literal["up", "down"] = "up"):
        """Look it up.

        Args:
            schema: Where to look.
        """

    (tool,) = FunctionTools([find], 1).tools
    properties = {
        "schema": {"description": "Where to look.", "type": "string"},
        "order": {"default": "up", "enum": ["up", "down"], "type": "string"},
    }
    parameters = {"type": "object", "properties": properties, "required": ["schema"]}
    assert tool.schema["function"] == {"name": "find", "description": "Look it up.", "parameters": parameters}


def test_bad_calls_go_back_to_the_model(tokenizer):
    script = [call("add", a="2") + call("add", a=1, b=5), call("sub"), call("add", c=1), "<tool_call>{oops"]
    (episode,) = run_episodes(tokenizer, script, env={"tools": add}, reward=one)
    first, second, unknown, bad = results(episode)
    assert (first, second) == ('{"sum": 3}', '{"sum": 6}')
    assert unknown == "Error: there is no tool named 'sub'. The tools are: add."
    assert "a: Field required; c: Extra inputs" in bad
    assert "not valid JSON" in episode.messages[-2]["content"]
    assert (episode.tool_errors, episode.text, episode.reward, episode.finish_reason) == (3, "Done", 1, "stop")


def test_a_sync_tool_that_hangs_dies_or_raises_costs_only_its_call(tokenizer, caplog):
    Path("t.py").write_text(
        "import os, time\ndef act(how: str):\n    print('noise')\n"
        "    return {'hang': lambda: time.sleep(99), 'die': lambda: os._exit(3), 'pid': os.getpid}[how]()\n"
    )
    scripts = [[call("act", how=how), call("act", how="pid")] for how in ("hang", "die", "other")]
    episodes = run_episodes(tokenizer, *scripts, env={"tools": "t.py:act", "timeout_seconds": 1}, reward=one)
    errors, pids = zip(*map(results, episodes), strict=True)
    assert errors == ("Error: act was stopped at its limit of 1 s.", "Error: act crashed.", "Error: KeyError: 'other'")
    assert os.getpid() not in map(int, pids)
    assert "The tool act failed" in caplog.text


def test_a_slow_tool_holds_up_only_its_own_episode(tokenizer):
    opened = asyncio.Event()

    async def gate(opens: bool):
        opened.set() if opens else await opened.wait()
        return "through"

    scripts = [call("gate", opens=False)], [call("add", a=1)] * 3 + [call("gate", opens=True)]
    waited, _ = run_episodes(tokenizer, *scripts, env={"tools": [gate, add], "timeout_seconds": 20}, reward=one)
    assert results(waited) == ["through"]


def test_slow_sync_calls_run_concurrently(tokenizer):
    Path("t.py").write_text(
        "import glob, time\ndef meet(name: str):\n    open(name, 'w').close()\n"
        "    while len(glob.glob('met*')) < 3:\n        time.sleep(0.01)\n    return 'met'\n"
    )
    scripts = [[call("meet", name=f"met{number}")] for number in range(3)]
    assert (
        list(map(results, run_episodes(tokenizer, *scripts, env={"tools": "t.py:meet"}, reward=one))) == [["met"]] * 3
    )


def test_an_async_tool_that_blocks_the_event_loop_stops_the_run_and_is_named(tokenizer, monkeypatch):
    monkeypatch.setattr("trimtab.envs.async_thread._GRACE_SECONDS", 0)
    monkeypatch.setattr("trimtab.envs.async_thread._POLL_SECONDS", 0.6)
    lock = threading.Lock()

    async def blocking():
        lock.acquire(timeout=60)

    with lock, pytest.raises(TrimtabError, match=r"(?s)blocked every episode.*in blocking.*asyncio\.to_thread"):
        run_episodes(tokenizer, [call("blocking")], env={"tools": blocking, "timeout_seconds": 0.1}, reward=one)
    for thread in threading.enumerate():
        if thread.name == "environments":
            thread.join(5)
    gc.collect()  # asyncio logs the abandoned episode when it is collected, which must not happen in another test.


def test_a_long_result_is_cut_with_a_mark():
    assert to_content("é" * 2**20) == "é" * 2**19 + TRUNCATION_MARK
    assert to_content("a" * 2**20) == "a" * 2**20


def test_turns_and_tokens_are_limited(tokenizer):
    (episode,) = run_episodes(tokenizer, [call("add", a=1)] * 30, env={"tools": add}, reward=one)
    assert (len(episode.turns), episode.finish_reason, episode.reward) == (20, "max_turns", 1)
    sampler = ScriptedSampler(tokenizer, [[call("add", a=1)] * 30])
    with rollouts_of(tokenizer, longest=700, env={"tools": add}, reward=one) as (rollouts, tasks):
        ((episode,),) = rollouts.sample(sampler, {0: tasks[0]}, 1, SamplingParams(500), stream=1)
    assert episode.finish_reason == "length"
    assert {len(request.prompt) + request.sampling_params.max_new_tokens for request in sampler.requests} == {700}
    assert {request.episode for request in sampler.requests} == set(sampler.forgotten) == {(0, 1, 0, 0)}
    with pytest.raises(TrimtabError, match=r"first prompt has \d+ tokens with its tools.*env.max_tokens"):
        run_episodes(tokenizer, [], longest=50, env={"tools": add}, reward=one)


def test_rewards_of_turns_and_of_the_recipe_add_up(tokenizer):
    async def bonus(amount: float, last: bool = False) -> Reply:
        return Reply("Added", amount, last)

    async def calls(episode):
        return len(episode.tool_calls) * 10

    script = [call("bonus", amount=0.25), call("bonus", amount=0.5, last=True), call("bonus", amount=9)]
    (episode,) = run_episodes(tokenizer, script, env={"tools": bonus}, reward=calls)
    assert [turn.reward for turn in episode.turns] == [0.25, 0.5]
    assert (episode.reward, episode.rewards) == (20.75, {"env": 0.75, "calls": 20})
    assert [episode.reward for episode in run_episodes(tokenizer, script, [], env={"tools": bonus})] == [0.75, 0]

    async def cannot_tell(completion):
        return None

    assert run_episodes(tokenizer, [], env={"tools": bonus}, reward=cannot_tell)[0].reward is None


class Counter(Env):
    def __init__(self, closed="closed"):
        self.count, self.closed = 0, Path(closed)
        self.tools = [self.up, {"name": "raw", "parameters": {}}]

    async def reset(self, row):
        return f"Count to {row['goal']}"

    def up(self, by: int) -> int:
        self.count += by
        return self.count

    async def step(self, message):
        if "tool_calls" in message:
            return Reply(f"raw {message['tool_calls'][0]['function']['arguments']}")
        if message["content"] == "Hang":
            await asyncio.sleep(99)
        return "", 1 / self.count, True

    async def close(self):
        with self.closed.open("a") as file:
            file.write("x")


def test_an_env_keeps_its_own_state_and_a_failure_costs_one_episode(tokenizer, caplog):
    scripts = [call("up", by=1)] * 2, [call("up", by=4), call("raw", x=1)], [], ["Hang"]
    env = {"use": Counter, "timeout_seconds": 0.5}
    two, four, raised, hung = run_episodes(tokenizer, *scripts, rows=[{"goal": 3}], env=env, reward=one)
    assert two.messages[0]["content"] == "Count to 3"
    assert (results(two), two.reward, results(four), four.reward) == (["1", "2"], 1.5, ["4", "raw {'x': 1}"], 1.25)
    assert (raised.reward, len(raised.sequences), raised.finish_reason, hung.reward) == (0, 1, "error", 0)
    assert "1 / self.count" in raised.error
    assert "stopped at its limit of 0.5 s" in hung.error
    assert "ZeroDivisionError" in caplog.text
    assert Path("closed").read_text() == "xxxx"


def test_an_env_that_always_fails_stops_the_run_with_its_traceback(tokenizer):
    with pytest.raises(TrimtabError, match=r"(?s)failed in every episode.*row\['goal'\].*KeyError"):
        run_episodes(tokenizer, [], [], env={"use": Counter})


def test_an_image_in_a_result_reaches_the_model_and_a_broken_one_costs_the_episode(tiny, tokenizer):
    async def look(broken: bool = False):
        return ["Here", saved(noise())[:60] if broken else noise()]

    vision_tokenizer, sections = make_tokenizer(tiny("qwen3_vl")), {"env": {"tools": look}, "reward": one}
    seen, broken = run_episodes(vision_tokenizer, [call("look")] * 2, [call("look", broken=True)], **sections)
    (sample,) = seen.sequences
    assert len(sample.images) == 2
    places = np.concatenate([image.places for image in sample.images])
    np.testing.assert_array_equal(places, np.flatnonzero(sample.ids == vision_tokenizer.vision.token_id))
    assert not sample.loss_mask[places].any()
    assert "an image is broken" in broken.error
    with pytest.raises(TrimtabError, match="it has an image"):
        run_episodes(tokenizer, [call("look")], **sections)


class Blocking:
    def reset(self, row): ...


@pytest.mark.parametrize(
    ("sections", "message"),
    [
        ({"reward": None}, "reward: missing. Add it, as in `reward: exact`"),
        ({"reward": None, "env": {"tools": add}}, "declared with `-> Reply`"),
        ({"env": {"max_turns": 3}}, "no tools and no environment"),
        ({"env": {"tools": [add, add]}}, "two tools are named add"),
        ({"env": {"tools": lambda: 0}}, "a tool needs a name"),
        ({"env": {"use": Blocking}}, "lacks `async def reset`"),
        ({"env": {"use": Counter, "args": {"size": 1}}}, "env.args: Counter cannot be made.*size"),
        ({"env": {"tools": {"command": "python server.py"}}}, "put the arguments under args"),
        ({"env": {"tools": {"url": "http://127.0.0.1", "args": ["x"]}}}, "args: goes with command"),
        ({"algorithm": {"resample": {"metric": "env"}}}, "no reward is named env"),
    ],
)
def test_what_cannot_work_is_refused_before_any_episode(sections, message):
    with pytest.raises(InputError, match=message):
        run_episodes(None, [], **{"reward": one} | sections)
