"""Whole runs of a tiny random model in an environment."""

import json
from pathlib import Path

import pytest

import trimtab
from benchmarks.agents import prefill_counts
from tests.envs_support import BARE, TASK
from tests.runs_support import lines, summary, write_rows
from trimtab import Env, Reply
from trimtab.cli import main


class Letters(Env):
    """Three turns, each rewarded for its letters."""

    def __init__(self, turns=3):
        self.left = turns

    async def reset(self, row):
        return f"Go {row['answer']}"

    async def step(self, message):
        self.left -= 1
        return Reply("More", sum("a" <= c <= "z" for c in message["content"]) / 8, done=not self.left)


@pytest.mark.slow
def test_the_reward_of_an_env_rises_with_no_reward_key(recipe):
    result = trimtab.train(
        recipe(
            reward=None,
            env={"use": Letters, "args": {"turns": 2}, "max_tokens": 100},
            data={"eval": 0.4},
            eval={"samples": 8},
            algorithm={"group_size": 8},
            sampling={"max_new_tokens": 4},
            optimizer={"lr": 0.03},
            run={"steps": 16},
        )
    )
    assert result.eval_after > result.eval_before + 0.1
    for line in lines("metrics"):
        assert (line["turns"], line["failed_episodes"], line["reward/env"]) == (2, 0, line["reward"])
        assert line["logprob_gap"] < 1e-3


@pytest.mark.slow
def test_forced_calls_of_a_plain_function_reach_the_records(tiny, recipe):
    Path("tools.py").write_text("def add(a: int):\n    return a + 1\n")
    env = {"tools": "tools.py:add", "tool_choice": "required", "max_turns": 2}
    trimtab.train(recipe(model=tiny(max_position_embeddings=1024), env=env, run={"steps": 1}))
    (line,), sample = lines("metrics"), lines("samples")[0]
    assert (line["turns"], line["tool_errors"], line["out_of_turns_share"]) == (2, 16, 1)
    assert line["logprob_gap"] < 1e-3
    assert line["completion_tokens"] <= 16 * 8
    assert sample["finish_reason"] == "max_turns"
    assert sample["messages"][1]["content"].startswith('<tool_call>\n{"name": "add", "arguments":')
    assert "ignores tools" in Path("run/train.log").read_text()


class Flaky(Letters):
    failures = range(0)
    resets = 0

    async def reset(self, row):
        Flaky.resets += 1
        if Flaky.resets in self.failures:
            raise ConnectionError("No line")
        return await super().reset(row)


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", ["ppo", "distill"])
def test_failed_episodes_are_counted_until_all_fail(tiny, recipe, monkeypatch, algorithm):
    monkeypatch.setattr(Flaky, "resets", 0)
    monkeypatch.setattr(Flaky, "failures", range(4, 99))
    keys = {"name": algorithm, "group_size": 2} | ({"teacher": tiny("qwen2")} if algorithm == "distill" else {})
    with pytest.raises(trimtab.TrimtabError, match=r"(?s)failed in every episode.*ConnectionError: No line"):
        trimtab.train(recipe(env={"use": Flaky, "max_tokens": 100}, algorithm=keys, run={"steps": 5}))
    assert [(line["failed_episodes"], line["unscored"]) for line in lines("metrics")] == [(1, 1), (4, 4)]
    failed = lines("samples")[3]
    assert (failed["reward"], failed["advantage"], failed["finish_reason"]) == (None, None, "error")
    assert (summary()["status"], summary()["steps"]) == ("failed", 2)


@pytest.mark.slow
def test_hud_tasks_are_checked_trained_resumed_and_scored(tiny, recipe, capsys):
    tasks = write_rows("tasks.jsonl", [TASK | {"agent_tools": ["other"]}] * 2)
    sections = {"data": {"train": tasks, "eval": tasks}, "reward": None, "algorithm": {"group_size": 2}}
    sections |= {"model": str(tiny(max_position_embeddings=1024)), "env": {"max_tokens": 400}}
    Path("job.json").write_text(json.dumps(recipe(**sections)))
    main(["check", "job.json"])
    shown = capsys.readouterr().out
    assert all(text in shown for text in ("bare_server.py", "At 10", "«", "1.0 turns per episode", "rewards 10 10"))
    main(["train", "job.json", "run.steps=1"])
    main(["train", "job.json", "env.timeout_seconds=30"])
    assert [line["reward"] for line in lines("metrics")] == [10, 10]
    capsys.readouterr()
    main(["eval", "run"])
    assert "10.000" in capsys.readouterr().out


@pytest.mark.slow
def test_opening_a_run_folder_starts_no_server_that_it_names(tiny, recipe, capsys):
    trimtab.train(recipe(data={"eval": 0.2}, run={"steps": 1}))
    stored = Path("run/recipe.yaml").read_text()
    tasks = write_rows("run/tasks.jsonl", [TASK] * 9)
    for text in (f"{stored}env: {json.dumps({'tools': BARE})}\n", stored.replace("rows.jsonl", tasks)):
        Path("run/recipe.yaml").write_text(text)
        with pytest.raises(SystemExit, match="2"):
            main(["eval", "run"])
        assert "came with the run folder" in " ".join(capsys.readouterr().err.split())


@pytest.mark.slow
def test_prefill_grows_with_new_tokens(tiny, tmp_path):
    counts = prefill_counts(str(tiny(max_position_embeddings=2048)), tmp_path, 20)
    assert 0.8 * counts["new"] < counts["computed"] < 1.2 * counts["new"] < counts["histories"] / 5
