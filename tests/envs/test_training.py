"""Whole runs of a tiny random model in an environment."""

import json
from pathlib import Path

import pytest

import trimtab
from tests.runs_support import lines, outcome, write_rows
from trimtab import Env, InputError, Reply


class Letters(Env):
    """Three turns, each paid by its letters."""

    def __init__(self, turns=3):
        self.left = turns

    async def reset(self, row):
        return f"Go {row['answer']}"

    async def step(self, message):
        self.left -= 1
        return Reply("More", sum("a" <= c <= "z" for c in message["content"]) / 8, done=not self.left)


@pytest.mark.parametrize("algorithm", ["grpo", "ppo"])
def test_the_reward_of_an_env_rises_with_no_reward_key(recipe, algorithm):
    result = trimtab.train(
        recipe(
            reward=None,
            env={"use": Letters, "args": {"turns": 2}, "max_tokens": 100},
            data={"eval": 0.4},
            eval={"samples": 8},
            algorithm={"name": algorithm, "group_size": 8},
            sampling={"max_new_tokens": 4},
            optimizer={"lr": 0.03},
            run={"steps": 16},
        )
    )
    assert result.eval_after > result.eval_before + 0.1
    for line in lines("metrics"):
        assert (line["turns"], line["failed_episodes"], line["reward/env"]) == (2, 0, line["reward"])
        assert line["logprob_gap"] < 1e-3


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
