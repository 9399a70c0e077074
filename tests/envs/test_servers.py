"""MCP servers, from the recipe and from hud's task files."""

import json
import logging
import os
import socket
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from tests.envs_support import BARE, TASK, call, make_tokenizer, one, results, run_episodes
from tests.images_support import noise
from trimtab import InputError, Recipe, TrimtabError
from trimtab.job.inputs import scan_rows, scorer_for

ROOT = Path(__file__).parents[2]
COUNT = call("act", how="count")


@pytest.fixture(scope="module")
def tokenizer(tiny):
    return make_tokenizer(tiny())


def until(condition):
    for _ in range(1200):
        if condition():
            return
        time.sleep(0.05)
    pytest.fail("It never happened.")


def hung_processes():
    left = []
    for pid in Path("pids").read_text().split():
        with suppress(psutil.NoSuchProcess):
            left += [pid] * (psutil.Process(int(pid)).status() != psutil.STATUS_ZOMBIE)
    return left


def test_a_task_has_one_session_per_episode_and_hides_its_own_tools(tokenizer, caplog):
    caplog.set_level(logging.INFO, "trimtab")
    task = TASK | {"system_prompt": "Be brief", "agent_tools": ["act", "grade"]}
    twice, cheat = run_episodes(tokenizer, [COUNT] * 2, [call("start", at=99), call("other")], rows=[task])
    assert [message["content"] for message in twice.messages[:2]] == ["Be brief", "Count\n\nAt 10"]
    assert (results(twice), twice.reward, cheat.reward) == (["11", "12"], 12, 10)
    assert results(cheat) == [f"Error: there is no tool named {n!r}. The tools are: act." for n in ("start", "other")]
    assert "grade" not in tokenizer.decode(twice.prompt_ids.tolist())
    assert " ".join(BARE["args"]) in caplog.text


def test_a_task_file_may_hold_arrays_json_text_and_several_servers(tokenizer, caplog):
    as_text = {key: value if key == "prompt" else json.dumps(value) for key, value in TASK.items()}
    graded = [TASK | {"evaluate_tool": [{"name": "grade", "arguments": {"key": k}}]} for k in ("grade", "score", "x")]
    both = {"mcp_config": {"a": BARE, "b": BARE}, "setup_tool": {"name": "b_start", "arguments": {"at": 3}}}
    both |= {"evaluate_tool": {"name": "b_grade", "arguments": {"key": "reward"}}}
    Path("tasks.jsonl").write_text("\n".join(map(json.dumps, [as_text, graded, TASK | both])))
    assert [episode.reward for episode in run_episodes(tokenizer, [], rows="tasks.jsonl")] == [10, 10, 10, 0, 3]
    assert caplog.text.count("evaluate_tool returned no reward or grade or score") == 1


@pytest.mark.slow
def test_a_server_that_crashes_or_hangs_costs_its_episode_and_leaves_nothing(tokenizer):
    scripts = [COUNT], [call("act", how="crash")], [call("act", how="hang")]
    fine, crashed, hung = run_episodes(tokenizer, *scripts, env={"tools": BARE, "timeout_seconds": 2}, reward=one)
    assert (fine.reward, crashed.reward, hung.reward) == (1, 0, 0)
    assert "The disk is on fire" in crashed.error
    assert "gave no answer in a call of act within 2 s" in hung.error
    until(lambda: not hung_processes())


def test_a_tasks_variable_reaches_the_server_and_no_record(tokenizer, monkeypatch, caplog):
    caplog.set_level(logging.INFO, "trimtab")
    monkeypatch.setenv("TOKEN", "hunter22")
    rows = [TASK | {"mcp_config": {"game": BARE | {"env": {"KEY": "${TOKEN}/${UNSET}/${UNSET:else}"}}}}]
    (episode,) = run_episodes(tokenizer, [call("act", how="echo")], rows=rows)
    assert "hunter22//else" in tokenizer.decode(episode.sequences[0].ids.tolist())
    assert results(episode) == ["${TOKEN}//else"]
    with pytest.raises(TrimtabError, match=r"(?s)failed in every episode.*on fire, \$\{TOKEN\}//else"):
        run_episodes(tokenizer, [call("act", how="crash")], rows=rows)
    assert "hunter22" not in caplog.text
    assert "not set, and so are empty: UNSET" in caplog.text


def test_a_task_from_a_hub_runs_a_command_only_if_trusted(monkeypatch):
    from trimtab.data.readers.base import SequenceTable

    monkeypatch.setattr("trimtab.data.sources.hub_table", lambda name, *_: SequenceTable([TASK], name))
    recipe = Recipe(model="a/b", data={"train": "someone/tasks"})
    with pytest.raises(InputError, match=r"row 1: this task runs the command .*bare_server.*trust_remote_code"):
        scan_rows(recipe, scorer_for(recipe))
    assert len(scan_rows(recipe.model_copy(update={"trust_remote_code": True}), scorer_for(recipe))[0].index) == 1


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"mcp_config": {}}, "row 1: mcp_config names no server"),
        ({"mcp_config": "{"}, "row 1: mcp_config is text, and not valid JSON"),
        ({"mcp_config": {"a": {"args": []}}}, "row 1: mcp_config.a needs a command or a url"),
        ({"mcp_config": {"a": {"command": "no-such-program"}}}, "'no-such-program' is not found"),
        ({"setup_tool": {"arguments": {}}}, "row 1: setup_tool names no tool"),
        ({"evaluate_tool": None}, "row 1: the task has no evaluate_tool"),
        ({"evaluate_tool": {"name": "grader"}}, "evaluate_tool names grader.*Did you mean grade"),
    ],
)
def test_a_bad_task_is_named(tokenizer, change, message):
    with pytest.raises(TrimtabError, match=message):
        run_episodes(tokenizer, [], rows=[TASK | change])


@pytest.mark.slow
def test_no_server_outlives_a_killed_run():
    code = f"""
import asyncio
from trimtab.core.records import Task
from trimtab.envs.factory import EnvFactory
from trimtab.recipe.env import EnvConfig

async def hang(env):
    await env.call(lambda env: env.reset(task))
    call = dict(id="1", function=dict(name="act", arguments=dict(how="hang")))
    await env.call(lambda env: env.step(dict(tool_calls=[call]), None))

task, environments = Task("0", "Go", {{}}, {{}}), EnvFactory(EnvConfig(tools={BARE!r}), [], None)
environments.start()
asyncio.run(hang(environments.open(task)))
"""
    with subprocess.Popen([sys.executable, "-c", code]) as run:
        try:
            until(lambda: Path("pids").exists() and len(hung_processes()) == 2)
        finally:
            run.kill()
    until(lambda: not hung_processes())


@pytest.mark.slow
def test_a_server_built_on_the_package_gives_images_and_errors(tiny):
    noise().save("screen.png")
    Path("server.py").write_text(
        "from mcp.server.mcpserver import Image, MCPServer\nserver = MCPServer('s')\n"
        "@server.tool()\ndef look(times: int):\n    return [Image('screen.png')] * times\nserver.run()\n"
    )
    env = {"tools": {"command": sys.executable, "args": "server.py"}}
    script = [call("look", times=2), call("look", times="many")]
    (episode,) = run_episodes(make_tokenizer(tiny("gemma3")), script, env=env, reward=one)
    assert results(episode)[0] == [{"type": "image", "image": Path("screen.png").read_bytes()}] * 2
    assert (len(episode.sequences[-1].images), episode.tool_errors) == (2, 1)


@pytest.mark.slow
def test_the_treasure_hunt_runs_over_http(tokenizer, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    monkeypatch.setenv("TREASURE_PORT", str(port))
    rows = {"path": os.fspath(ROOT / "examples/treasure/tasks.jsonl"), "limit": 1}
    scripts = [[call("move", direction="west")] * steps for steps in (3, 1, 0)]

    def is_up():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    with subprocess.Popen([sys.executable, ROOT / "examples/treasure/server.py", str(port)]) as server:
        try:
            until(is_up)
            episodes = run_episodes(tokenizer, *scripts, rows=rows)
        finally:
            server.kill()
    assert [episode.reward for episode in episodes] == pytest.approx([1, 1 / 3, 0])
    with pytest.raises(TrimtabError, match=r"(?s)every episode.*TREASURE_PORT.*failed at its start.*onnect"):
        run_episodes(tokenizer, [], rows=rows)
