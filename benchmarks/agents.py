"""Measures what slow tools add to a step, and how prefill grows with an episode's turns.

python -m benchmarks.agents waiting
python -m benchmarks.agents prefill
"""

import argparse
import json
import logging
import random
import tempfile
from collections import Counter
from pathlib import Path
from typing import Any
from unittest.mock import patch

from trimtab import Env, Recipe, Reply
from trimtab.commands.train import open_trainer
from trimtab.core.progress import Progress
from trimtab.envs.function_tools import FunctionTools
from trimtab.sampler.engine import BuiltinSampler
from trimtab.sampler.model_runner import ModelRunner

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ROWS, GROUP_SIZE, TURNS = 4, 8, 4
TOOLS = {
    "plain": "import time\ndef wait():\n    time.sleep({seconds})\n    return 'Again.'\n",
    "async": "import asyncio\nasync def wait():\n    await asyncio.sleep({seconds})\n    return 'Again.'\n",
}
PROMPTS = [{"prompt": f"Wait at gate {number}."} for number in range(ROWS)]


async def any_reward(completion: str) -> float:
    return random.random()


async def same_reward(completion: str) -> float:
    return 0.0


class Chatter(Env):
    REPLY = "The gate is still shut, and nobody has come to open it. What now?"

    async def reset(self, row: Any) -> str:
        return row["prompt"]

    async def step(self, message: Any) -> Reply:
        return Reply(self.REPLY)


def train_for_metrics(folder: Path, steps: int, **sections: Any) -> list[dict[str, Any]]:
    recipe = Recipe(run={"dir": folder, "steps": steps}, **sections)
    with open_trainer(recipe, restart=False, screen=logging.NullHandler(), progress=Progress()) as trainer:
        trainer.train()
    return [json.loads(line) for line in (folder / "metrics.jsonl").read_bytes().splitlines()]


def write_tool(folder: Path, kind: str, seconds: float) -> str:
    (file := folder / f"{kind}_{seconds}.py").write_text(TOOLS[kind].format(seconds=seconds))
    return f"{file}:wait"


def train_to_call_tool(model: str, folder: Path) -> Path:
    """Fine-tune the model to write the tool call, since a malformed call would never reach the tool."""
    call = {"role": "assistant", "content": "", "tool_calls": [{"function": {"name": "wait", "arguments": {}}}]}
    turns = [call, {"role": "tool", "content": "Again."}] * TURNS
    tools = [tool.schema for tool in FunctionTools([write_tool(folder, "async", 0)], 1).tools]
    rows = [{"messages": [{"role": "user", "content": row["prompt"]}, *turns[:-1]], "tools": tools} for row in PROMPTS]
    sections = {"algorithm": {"name": "sft", "rows_per_step": 1}, "optimizer": {"lr": 1e-3}}
    train_for_metrics(folder / "sft", 8, model=model, data={"train": rows}, **sections)
    return folder / "sft/model"


def waiting(model: str, folder: Path) -> None:
    trained = train_to_call_tool(model, folder)
    print("| Tool | Step | Instant | Waiting 1 s | Added |\n|---|--:|--:|--:|--:|")
    for kind in TOOLS:
        runs = [
            train_for_metrics(
                folder / f"{kind}-{seconds}",
                2,
                model=trained,
                data={"train": PROMPTS},
                env={"tools": write_tool(folder, kind, seconds), "max_turns": TURNS, "max_tokens": 512},
                reward=any_reward,
                algorithm={"rows_per_step": ROWS, "group_size": GROUP_SIZE},
                sampling={"max_new_tokens": 32, "top_k": 1},
                optimizer={"lr": 1e-7},
            )
            for seconds in (0, 1)
        ]
        for instant, slow in zip(*runs, strict=True):
            if {(line["tool_calls"], line["tool_errors"]) for line in (instant, slow)} != {
                (ROWS * GROUP_SIZE * TURNS, 0)
            }:
                raise RuntimeError("Some turn made no call, so the steps cannot be compared.")
            times = instant["seconds"], slow["seconds"], slow["seconds"] - instant["seconds"]
            print(f"| {kind} | {slow['step']} | {' | '.join(f'{each:.1f} s' for each in times)} |", flush=True)


def prefill_counts(model: str, folder: Path, turns: int) -> Counter[str]:
    """Count the tokens that were `computed`, that were `new` to their episode, and that were in all `histories`."""
    counts, cached = Counter[str](), dict[Any, int]()
    run, generate = ModelRunner._run_prefill, BuiltinSampler.generate

    def counted_run(self: ModelRunner, packed: Any, *others: Any) -> None:
        if counts["new"]:  # Before the first request, it is the planner's trace.
            counts["computed"] += len(packed)
        run(self, packed, *others)

    async def counted_generate(self: BuiltinSampler, request: Any) -> Any:
        counts.update(histories=len(request.prompt), new=len(request.prompt) - cached.get(request.episode, 0))
        completion = await generate(self, request)
        cached[request.episode] = len(request.prompt) + len(completion.ids)
        return completion

    with (
        patch.object(ModelRunner, "_run_prefill", counted_run),
        patch.object(BuiltinSampler, "generate", counted_generate),
    ):
        train_for_metrics(
            folder / f"turns-{turns}",
            1,
            model=model,
            data={"train": PROMPTS},
            env={"use": Chatter, "max_turns": turns},
            reward=same_reward,
            algorithm={"rows_per_step": 1, "group_size": 4},
            sampling={"max_new_tokens": 8},
        )
    return counts


def prefill(model: str, folder: Path) -> None:
    print("| Turns | Prefilled | New tokens | Turns × history |\n|--:|--:|--:|--:|")
    for turns in (2, 20):
        counts = prefill_counts(model, folder, turns)
        print("| {} | {computed:,} | {new:,} | {histories:,} |".format(turns, **counts), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("figure", choices=["waiting", "prefill"])
    parser.add_argument("--model", default=MODEL)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        {"waiting": waiting, "prefill": prefill}[options.figure](options.model, Path(folder))


if __name__ == "__main__":
    main()
