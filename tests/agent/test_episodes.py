"""Agents in their own processes, with a script in place of a model."""

import asyncio
import os
import re
import subprocess
import sys
import time
from contextlib import closing
from pathlib import Path

import psutil
import pytest

from tests.envs_support import ScriptedSampler, make_tokenizer, one, run_episodes, spelled_out
from trimtab import Recipe
from trimtab.core.errors import InputError, TrimtabError
from trimtab.core.event_loop import EventLoop
from trimtab.job.inputs import open_inputs
from trimtab.recipe.stored import secrets_of
from trimtab.recipe.trust import refuse_untrusted

CLIENT = """
import json, os, subprocess, sys, time, urllib.error, urllib.request

def ask(text="Go", key=None, timeout=None, **fields):
    body = json.dumps({"messages": [{"role": "user", "content": text}], **fields}).encode()
    headers = {"Authorization": "Bearer " + (key or os.environ["OPENAI_API_KEY"])}
    request = urllib.request.Request(os.environ["OPENAI_BASE_URL"] + "/chat/completions", body, headers)
    try:
        return json.load(urllib.request.urlopen(request, timeout=timeout))["choices"][0]["message"]["content"]
    except urllib.error.HTTPError as error:
        return error.code
"""


@pytest.fixture(scope="module")
def tokenizer(tiny):
    return make_tokenizer(tiny())


class SaysItsLine(ScriptedSampler):
    """Member m of a group always says `scripts[m]`."""

    async def generate(self, request):
        return spelled_out(self.tokenizer, self.scripts[request.rng_key[3]])


def run_agent(tokenizer, source, *lines, agent="agent.py:agent", env=None, rows=({"n": 1},), **options):
    Path("agent.py").write_text(CLIENT + source)
    options = {"make_sampler": SaysItsLine} | options
    return run_episodes(tokenizer, *lines, env={"agent": agent, **(env or {})}, rows=rows, **options)


def wait_until_gone(pids):
    def is_alive(pid):
        try:
            return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    deadline = time.monotonic() + 20
    while (alive := list(filter(is_alive, pids))) and time.monotonic() < deadline:
        time.sleep(0.05)
    assert not alive


@pytest.mark.slow
def test_a_failure_ends_only_its_own_episode_and_never_pays(tokenizer):
    source = """
def agent():
    said = ask()
    if said == "hang":
        print("waiting for a lock")
        time.sleep(999)
    while said == "loop":
        ask()
    act = {"raise": lambda: {}["typo"], "exit": lambda: os._exit(3), "quit": sys.exit, "list": list, "text": str}
    act["none"] = lambda: None
    return act[said]() if said in act else float(said)
"""
    lines = ["1", "-2", "nan", "hang", "loop", "raise", "exit", "quit", "list", "text", "none"]
    good, bad, nan, *failed = run_agent(tokenizer, source, *lines, env={"timeout_seconds": 3, "max_turns": 3})
    assert [episode.reward for episode in (good, bad, nan, *failed)] == [1] + [-2] * 10
    assert (good.error, nan.error) == (None, "The agent's reward is NaN, and must be finite.")
    causes = ["(env.timeout_seconds).\nwaiting for a lock", "more than 3 completions", "KeyError: 'typo'"]
    causes += ["exited with status 3", "SystemExit", "It returned []", "no reward to score it", "returned None"]
    for episode, cause in zip(failed, causes, strict=True):
        assert cause in episode.error
        assert len(episode.sequences) == (3 if "completions" in cause else 1)


def test_an_agent_that_never_calls_is_unscored_and_the_run_stops_if_none_does(tokenizer):
    source = "def agent(n):\n    print('No API today')\n    return len(ask()) if n else 100\n"
    called, idle = run_agent(tokenizer, source, "abc", rows=[{"n": 1}, {"n": 0}])
    assert (called.reward, idle.reward, idle.sequences) == (3, None, ())
    with pytest.raises(TrimtabError, match=r"(?s)agent failed in every episode.*without a completion.*No API today"):
        run_agent(tokenizer, source, "abc", rows=[{"n": 0}])


@pytest.mark.slow
def test_the_time_limit_leaves_out_sampling_and_a_failed_sampler_is_not_the_agents_fault(tokenizer):
    class Slow(SaysItsLine):
        async def generate(self, request):
            await asyncio.sleep(2.5)
            if self.scripts == ("broken",):
                raise MemoryError
            return await super().generate(request)

    source = "def agent():\n    return float(ask() == 'ok')\n"
    (episode,) = run_agent(tokenizer, source, "ok", env={"timeout_seconds": 2}, make_sampler=Slow)
    assert (episode.error, episode.reward) == (None, 1)
    with pytest.raises(MemoryError):
        run_agent(tokenizer, source, "broken", make_sampler=Slow)


def test_each_episode_has_its_own_key_for_only_as_long_as_it_runs(tokenizer, monkeypatch):
    for name in ("OPENAI_API_KEY", "OPENAI_ADMIN_KEY", "OPENAI_BASE_URL", "OPENAI_API_BASE", "OPENAI_ORG_ID"):
        monkeypatch.setenv(name, "the-users-own")
    for name, value in {"http_proxy": "http://127.0.0.1:0", "no_proxy": "intranet", "SEARCH_TOKEN": "kept"}.items():
        monkeypatch.setenv(name, value)
    source = """
import pathlib
os.environ["OPENAI_API_KEY"] = "from-a-dotenv-file"
KEY = os.environ["OPENAI_API_KEY"]

async def agent(Question, base_url, api_key, **row):
    assert (Question, row, api_key, base_url) == ("Why?", {"question": "Why?"}, KEY, os.environ["OPENAI_API_BASE"])
    assert "the-users-own" not in os.environ.values() and os.environ["SEARCH_TOKEN"] == "kept"
    earlier = [path.name for path in pathlib.Path().glob("sk-*")]
    pathlib.Path(KEY).touch()
    return str([ask(key=key) for key in [KEY, "the-users-own", *earlier]])
"""
    episodes = run_agent(tokenizer, source, "a", "b", rows=[{"question": "Why?"}], at_once=1, reward=one)
    assert [episode.text for episode in episodes] == ["['a', 401]", "['b', 401, 401]"]


def test_a_command_reads_its_row_and_prints_its_reward(tokenizer):
    source = """
row, said = json.load(sys.stdin), ask()
print("log\\n" * 10**6)
print({"json": json.dumps({"reward": row["n"] + int(os.environ["BONUS"])}), "repr": {"reward": 1}}.get(said, "Bye"))
sys.exit("No such table" if said == "fail" else 0)
"""
    agent = {"command": sys.executable, "args": ["-S", "agent.py"], "env": {"BONUS": "2"}}
    scored, plain, misspelled, failed = run_agent(tokenizer, source, "json", "plain", "repr", "fail", agent=agent)
    assert scored.reward == 3
    assert "ends with 'Bye', and the recipe has no reward" in plain.error
    assert misspelled.error == "The agent's last line is not JSON: {'reward': 1}"
    assert failed.error == "The agent exited with status 1.\nNo such table"


@pytest.mark.parametrize("reward", [None, pytest.param(one, marks=pytest.mark.slow)])
def test_a_reward_that_a_command_misprints_does_not_become_zero(tokenizer, reward, caplog):
    outputs = {
        "line": '{"reward": -0.5, "steps": 3, "note": "text"}',
        "indented": 'Starting\n{\n  "steps": {\n    "a": 1\n  },\n  "reward": -0.25\n}\n',
        "followed": '{"reward": -0.5}\ndone',
        "indented and followed": '{\n  "reward": -0.5\n}\ndone',
        "bare": "-0.5",
        "null": '{"reward": null}',
        "nothing": "",
    }
    source = f"said = ask()\nprint({outputs!r}.get(said))\nsys.exit(75 if said == 'outage' else 0)"
    agent = {"command": sys.executable, "args": ["-S", "agent.py"]}
    episodes = run_agent(tokenizer, source, *outputs, "outage", agent=agent, reward=reward)
    expected = [0.5, 0.75, -0.5, -0.5, 1, 1, 1, None] if reward else [-0.5, -0.25, *[-0.5] * 5, None]
    assert [episode.reward for episode in episodes] == expected
    assert episodes[0].rewards["env/steps"] == 3
    assert "printed a reward, and after it 'done'" in episodes[3].error
    assert ("a negative reward and others none" in caplog.text) == bool(reward)


@pytest.mark.slow
def test_a_function_can_log_numbers_and_report_an_outage(tokenizer, caplog):
    source = """
import trimtab

def agent():
    said = ask(frequency_penalty=0.5, presence_penalty=0, reasoning_effort="low", store=True)
    if said == "outage":
        raise trimtab.ServiceError("The grader is down")
    return {"score": -1, "steps": 3} if said == "dict" else json.loads(said)
"""
    scored, outage, failed = run_agent(tokenizer, source, "dict", "outage", "no JSON")
    assert scored.rewards == {"env": -1, "env/steps": 3}
    assert (outage.reward, outage.sequences, failed.reward) == (None, (), -1)
    assert re.findall(r'File ".*?(\w+\.py)"', failed.error) == ["agent.py"]
    assert sorted(re.findall(r"sends (\w+), .* serve will refuse", caplog.text)) == [
        "frequency_penalty",
        "reasoning_effort",
    ]


@pytest.mark.slow
def test_a_completion_that_makes_the_client_time_out_is_trained_on_unless_the_agent_recovers(tokenizer):
    class SlowOnRequest(SaysItsLine):
        async def generate(self, request):
            await asyncio.sleep(2 * ("Slow" in self.tokenizer.decode(request.prompt.tolist())))
            return await super().generate(request)

    source = """
def agent(mode):
    if mode in ("honest", "second", "recovers"):
        ask()
    try:
        mode == "honest" or ask("Slow", timeout=1)
    except TimeoutError:
        if mode in ("first", "second"):
            raise
    return {"honest": -1, "recovers": 2, "judges": -0.5}.get(mode)
"""
    rows = [{"mode": mode} for mode in ("honest", "first", "second", "recovers", "judges", "swallows")]
    episodes = run_agent(tokenizer, source, "long", rows=rows, make_sampler=SlowOnRequest)
    assert [(e.reward, len(e.sequences)) for e in episodes] == [(-1, 1), (-1, 1), (-1, 2), (2, 1), (-0.5, 1), (-1, 1)]


@pytest.mark.slow
def test_an_episode_that_sends_no_request_says_why_that_may_be_and_the_others_go_on(tokenizer):
    source = "def agent(n):\n    return len(ask()) if n > 9 else 1\n"
    episodes = run_agent(tokenizer, source, *"a", rows=[{"n": 0}, {"n": 1}, {"n": 2}, {"n": 10}])
    assert [episode.reward for episode in episodes] == [None, None, None, 1]
    assert "its own base_url or API key, or loads them from a .env file" in episodes[0].error


def test_a_callable_that_holds_the_users_key_is_refused(tokenizer, monkeypatch):
    key = "sk-the-users-own-key-1234"
    monkeypatch.setenv("OPENAI_API_KEY", key)
    with pytest.raises(InputError, match="holds the value of your OPENAI_API_KEY") as refusal:
        run_agent(tokenizer, "", "a", agent=lambda: key)
    assert key not in str(refusal.value)


def test_closing_the_event_loop_ends_what_still_runs():
    async def start():
        return asyncio.create_task(asyncio.sleep(999))

    with closing(EventLoop()) as loop:
        task = loop.run(start())
    assert task.cancelled()


@pytest.mark.parametrize(
    ("agent", "source", "message"),
    [
        ("agent.py:agent", "def agent(query): ...", r'parameter "query" is not a column of task \d \(found: n\)'),
        ("agent.py:agnet", "def agent(): ...", "no function agnet. Did you mean agent"),
        ("agent.py:agent", "import no_such_framework", "No module named 'no_such_framework'"),
        ("agent.py:agent", "print('Aborting')\nos._exit(1)", "died as it loaded:\nAborting"),
        ({"command": "node agent.js"}, "", "not found. No shell is used"),
    ],
)
def test_an_agent_that_cannot_start_is_refused_before_any_episode(tokenizer, agent, source, message):
    with pytest.raises(InputError, match=message):
        run_agent(tokenizer, source, "a", agent=agent)


def test_an_unknown_parameter_is_told_of_the_roles_that_the_columns_have():
    Path("agent.py").write_text("def agent(question): ...")
    Path("rows.csv").write_text("Customer question,City\nWhere?,Oslo\n")
    data = {"train": "rows.csv", "columns": {"prompt": "Customer question", "answer": "City"}}
    recipe = Recipe(model="any/model", data=data, env={"agent": "agent.py:agent"})
    with pytest.raises(InputError, match="may also take prompt, answer, base_url"), open_inputs(recipe):
        pass


@pytest.mark.parametrize(
    ("env", "message"),
    [
        ({"agent": "a.py:f", "tools": "t.py:f"}, "env.tools: is for trimtab's own loop"),
        ({"agent": "a.py:f", "tool_choice": "required"}, "env.tool_choice"),
        ({"agent": {"use": "a.py:f", "command": "node"}}, "exactly one of"),
        ({"agent": {"use": "a.py:f", "args": ["x"]}}, "env.agent.args"),
        ({"agent": {"command": "node", "env": {"OPENAI_API_KEY": "x"}}}, "is set by trimtab"),
    ],
)
def test_keys_that_an_agent_would_ignore_are_refused(env, message):
    with pytest.raises(InputError, match=message):
        Recipe(model="a/b", data={"train": "rows.jsonl"}, env=env)


def test_a_run_folder_cannot_start_an_agent_and_does_not_store_its_credentials():
    command = {"command": "node", "args": ["--token", "abc123def456"], "env": {"API_KEY": "xyz987uvw654"}}
    for agent in (command, "run/agent.py:agent"):
        recipe = Recipe(model="a/b", data={"train": "rows.jsonl"}, env={"agent": agent})
        with pytest.raises(InputError, match=r"(program node in env.agent.command|agent.py) came with the run folder"):
            refuse_untrusted(recipe, Path("run"))
    hidden = secrets_of(Recipe(model="a/b", data={"train": "rows.jsonl"}, env={"agent": command})).hide
    assert hidden("abc123def456 xyz987uvw654").count("${") == 2


LEAVES_CHILDREN = """
def agent(n):
    ask()
    children = [subprocess.Popen(["sleep", "999"], start_new_session=apart).pid for apart in (False, True)]
    with open("pids", "a") as file:
        print(os.getpid(), *children, file=file)
    time.sleep(n)
    return 1
"""


def recorded_pids():
    return list(map(int, Path("pids").read_text().split())) if Path("pids").exists() else []


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux can find a child that has left its session.")
def test_an_agents_children_end_with_its_episode(tokenizer):
    class ChecksTheEpisodeBefore(SaysItsLine):
        async def generate(self, request):
            await asyncio.to_thread(wait_until_gone, recorded_pids())
            return await super().generate(request)

    run_agent(tokenizer, LEAVES_CHILDREN, "a", "b", rows=[{"n": 0}], at_once=1, make_sampler=ChecksTheEpisodeBefore)
    assert len(recorded_pids()) == 6
    wait_until_gone(recorded_pids())


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux can find a child that has left its session.")
def test_a_killed_trainer_leaves_no_agent_running(recipe):
    Path("agent.py").write_text(CLIENT + LEAVES_CHILDREN)
    given = recipe(data={"train": [{"n": 999}, {"n": 998}]}, env={"agent": "agent.py:agent", "max_tokens": 100})
    trainer = subprocess.Popen([sys.executable, "-c", f"import trimtab; trimtab.train({given!r})"], env=os.environ)
    try:
        while len(recorded_pids()) < 24 and trainer.poll() is None:
            time.sleep(0.1)
        descendants = [process.pid for process in psutil.Process(trainer.pid).children(recursive=True)]
    finally:
        trainer.kill()
        trainer.wait()
    assert set(descendants) > set(recorded_pids())
    wait_until_gone(descendants)


@pytest.mark.slow
def test_256_episodes_run_at_once(tokenizer):
    class WaitsForAll(SaysItsLine):
        barrier = asyncio.Barrier(256)

        async def generate(self, request):
            async with asyncio.timeout(120):
                await self.barrier.wait()
            return await super().generate(request)

    lines = map(str, range(256))
    episodes = run_agent(
        tokenizer, "def agent():\n    return int(ask())\n", *lines, at_once=256, make_sampler=WaitsForAll
    )
    assert [episode.reward for episode in episodes] == list(range(256))
