"""Tasks of hud 0.6, run by the real package. Every process of hud is in a network namespace with no route out."""

import json
import shlex
import shutil
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

import trimtab
from tests.envs_support import TASK, call, make_tokenizer, results, run_episodes
from tests.other_environments_support import other_python
from tests.runs_support import lines, write_rows
from trimtab import InputError
from trimtab.cli import main

ALONE = ["unshare", "--map-root-user", "--net"]
REACH = {"env": "counter", "id": "reach", "args": {"target": 4}}
LETTERS = """
from hud import Environment

env = Environment(name="letters")

@env.template()
async def say(word: str):
    answer = yield f"Say {word}"
    yield sum(letter.isalpha() for letter in answer) / 8

tasks = [say(word=word) for word in "one two three four five six".split()]
"""
SHELL = """
from pathlib import Path
from hud import Environment

env = Environment(name="shell")
root = Path("work").absolute()
env.workspace(root)

@env.template()
async def write():
    (root / "log").write_text("")
    yield [{"role": "user", "content": [{"type": "text", "text": "Write"}, {"type": "text", "text": "a line"}]}]
    yield len((root / "log").read_text().split())

tasks = [write()]
"""


@pytest.fixture(scope="module")
def tokenizer(tiny):
    return make_tokenizer(tiny())


@pytest.fixture
def hud(monkeypatch):
    """Return a function that gives an `env.hud` section. `before` is a shell command for the same namespace."""
    python = other_python("hud")
    if not shutil.which("ip") or subprocess.run([*ALONE, "true"], capture_output=True).returncode:
        pytest.skip("network namespaces are not allowed here")
    Path("home").mkdir()
    shutil.copy(Path(__file__).with_name("hud_env.py"), "env.py")

    def section(before="", **keys):
        inside = f'ip link set lo up; {before.format(python=python)}\nexec {python} "$@"'
        script = Path("python").absolute()
        script.write_text(f'#!/bin/sh\nexec {shlex.join([*ALONE, "sh", "-c", inside, "sh"])} "$@"\n')
        script.chmod(0o755)
        variables = {"HOME": str(Path("home").absolute()), "HUD_CLI_ANALYTICS_ENABLED": "false"}
        return {"python": str(script), **keys, "env": variables | keys.get("env", {})}

    return section


def living(pids):
    return [pid for pid in pids if psutil.pid_exists(pid) and psutil.Process(pid).status() != psutil.STATUS_ZOMBIE]


@pytest.mark.slow
def test_concurrent_episodes_have_their_own_state_and_are_graded_by_hud(tokenizer, hud, monkeypatch, caplog):
    monkeypatch.setenv("WITHHELD", "secret")
    rows = [REACH | {"slug": "plain", "agent_config": {"system_prompt": "Be brief", "max_steps": 1}}]
    rows.append(REACH | {"slug": "verified", "verifier": {"env": "counter", "id": "double"}})
    scripts = (
        [call("add", n=1), call("add", n=1), "<think>Hm</think> Bonus"],
        [call("add", n=4), call("act", how="raise"), call("add"), call("act", how="variables")],
    )
    env = {"hud": hud(env={"GIVEN": "yes"})}
    episodes = run_episodes(tokenizer, *scripts, rows=write_rows("tasks.jsonl", rows), env=env)
    assert [(e.task.id, e.reward) for e in episodes] == [("plain", 1.5), ("plain", 1), ("verified", 3), ("verified", 2)]
    assert [message["content"] for message in episodes[0].messages[:2]] == ["Be brief", "Reach 4."]
    assert results(episodes[0]) == ["At 1", "At 2"]
    count, raised, invalid, variables = results(episodes[1])
    assert (count, variables, episodes[1].tool_errors) == ("At 4", "yes - false", 2)
    assert "No such way" in raised and "Missing required argument" in invalid
    assert "agent_config (max_steps)" in caplog.text and "one at a time" not in caplog.text
    assert not list(Path("home").rglob("*.jsonl"))


@pytest.mark.slow
def test_an_environment_that_crashes_hangs_or_cannot_grade_costs_only_its_episode(tokenizer, hud, monkeypatch):
    left = []
    monkeypatch.setattr(
        "trimtab.rollout.agent_loop.AgentLoop.check_failures",
        lambda *_: left.append(living(map(int, Path("pids").read_text().split()))),
    )
    scripts = (
        [call("act", how="crash")],
        [call("act", how="hang")],
        ["break the grader"],
        ["error"],
        [call("add", n=-4)],
    )
    episodes = run_episodes(tokenizer, *scripts, rows="env.py", env={"hud": hud(), "timeout_seconds": 6})
    assert [(episode.reward, len(episode.sequences)) for episode in episodes] == [(-1, 1)] * 5
    crashed, hung, broken, refused, whole = (episode.error for episode in episodes)
    assert "ended in a call of act (exit status 3)" in crashed and "Last words" in crashed
    assert "gave no answer in a call of act within 6 s" in hung
    assert "failed in tasks.grade" in broken and "The grader broke" in broken
    assert "No judge" in refused and whole is None
    assert left == [[]]  # It was read before the run ended.


@pytest.mark.slow
def test_a_template_that_yields_no_grade_scores_zero_with_a_warning(tokenizer, hud, caplog):
    episodes = run_episodes(tokenizer, ["skip the grade"], ["Bonus"], rows="env.py", env={"hud": hud()})
    assert [(episode.reward, episode.error) for episode in episodes] == [(0, None), (1, None)]
    assert caplog.text.count("The hud template reach ended without a grade") == 1


@pytest.mark.slow
def test_a_workspace_gives_shell_tools_and_episodes_that_share_one_take_turns(tokenizer, hud, caplog):
    Path("shell.py").write_text(SHELL)
    script = [call("bash", command="echo line >> log; cat log")]
    episodes = run_episodes(tokenizer, script, script, rows="shell.py", env={"hud": hud()})
    assert [(episode.reward, episode.messages[0]["content"]) for episode in episodes] == [(1, "Write\na line")] * 2
    assert "line\n\n(exit 0)" in results(episodes[0])[0]
    assert "one at a time" in caplog.text


@pytest.mark.slow
def test_episodes_take_turns_in_an_environment_that_is_already_served(tokenizer, hud):
    section = hud("{python} -m hud.environment.server env.py --port 8765 </dev/null &", url="tcp://127.0.0.1:8765")
    scripts = [call("add", n=1), call("add", n=1)], [call("add", n=4)]
    episodes = run_episodes(tokenizer, *scripts, rows=[REACH], env={"hud": section})
    assert [episode.reward for episode in episodes] == [0.5, 1]


@pytest.mark.slow
def test_nothing_of_hud_outlives_a_killed_run(tiny, hud):
    code = (
        "from tests.envs_support import *\n"
        f"run_episodes(make_tokenizer({str(tiny())!r}), [call('act', how='hang')], "
        f"rows={write_rows('tasks.jsonl', [REACH])!r}, env={{'hud': {hud(concurrent=True)!r}}})"
    )
    root = str(Path(__file__).parents[2])
    with subprocess.Popen([sys.executable, "-c", f"import sys; sys.path.append({root!r})\n{code}"]) as run:
        try:
            while not (Path("pids").exists() and Path("pids").read_text()):
                assert run.poll() is None
                time.sleep(0.1)
            pids = [process.pid for process in psutil.Process(run.pid).children(recursive=True)]
        finally:
            run.kill()
    assert set(map(int, Path("pids").read_text().split())) < set(pids)
    deadline = time.monotonic() + 20
    while living(pids) and time.monotonic() < deadline:
        time.sleep(0.1)
    assert not living(pids)


@pytest.mark.slow
def test_a_run_trains_on_a_python_task_file_and_its_folder_starts_nothing(recipe, hud, capsys):
    Path("tasks.py").write_text(LETTERS)
    env = {"hud": hud(), "max_tokens": 100}
    job = recipe(data={"train": "tasks.py", "eval": 0.3}, reward=None, env=env, algorithm={"group_size": 4})
    for steps in (1, 2):
        result = trimtab.train(job | {"run": job["run"] | {"steps": steps}})
    assert result.eval_after > 0
    assert [(line["failed_episodes"], line["reward/env"] > 0) for line in lines("metrics")] == [(0, True)] * 2
    assert max(line["logprob_gap"] for line in lines("metrics")) < 1e-3

    Path("run/tasks.py").write_text("open('ran', 'w')")
    stored = Path("run/recipe.yaml")
    stored.write_text(stored.read_text().replace("tasks.py", "run/tasks.py"))
    for overrides in ([], [f"env.hud={json.dumps(env['hud'])}"]):
        with pytest.raises(SystemExit, match="2"):
            main(["eval", "run", *overrides])
        assert "came with the run folder" in " ".join(capsys.readouterr().err.split())
    assert not Path("run/ran").exists()


@pytest.mark.slow
def test_a_mistake_in_the_environment_is_named_before_the_run(tokenizer, hud):
    Path("broken.py").write_text("import hud\n\nraise KeyError('oops')\n")
    for rows, message in [
        (write_rows("tasks.jsonl", [REACH | {"id": "raech"}]), r"has no such template\. Did you mean reach"),
        ("broken.py", r"""(?s)broken.py", line 3.*KeyError: 'oops'"""),
    ]:
        with pytest.raises(InputError, match=message):
            run_episodes(tokenizer, [], rows=rows, env={"hud": hud()})


@pytest.mark.parametrize(
    ("rows", "env", "message"),
    [
        ([REACH], None, "row 1: this is a task of hud 0.6. Set env.hud"),
        ("tasks.py", None, "If it defines tasks for hud, set env.hud"),
        ([TASK], {"hud": sys.executable}, 'the hud task has no "env". This is a task of hud 0.4'),
        ([REACH | {"args": [1]}], {"hud": sys.executable}, "row 1: args is a list"),
        ([REACH], {"hud": sys.executable}, "env.hud.source: missing"),
        ("tasks.py", {"hud": "nowhere"}, "there is no Python at .*nowhere"),
        ("tasks.py", {"hud": sys.prefix}, "(?s)could not import hud 0.6.*No module named 'hud'"),
        ("someone/tasks", {"hud": sys.executable}, "set trust_remote_code: true"),
        ([REACH], {"hud": {"python": sys.executable, "url": "localhost:1"}}, "tcp://HOST:PORT"),
        ([REACH], {"hud": sys.executable, "use": "tasks.py:Game"}, "and so does env.use"),
    ],
)
def test_a_mistake_in_the_recipe_or_the_rows_is_named(tokenizer, rows, env, message):
    Path("tasks.py").touch()
    with pytest.raises(InputError, match=message):
        run_episodes(tokenizer, [], rows=rows, env=env)
