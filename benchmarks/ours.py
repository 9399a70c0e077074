"""The trimtab side of `throughput.py`: it runs one workload within a memory limit."""

import json
from pathlib import Path
from typing import Any

import trimtab
from benchmarks import workloads as w
from trimtab.data.splits import row_at


def run(job: w.Job, memory_limit: int) -> w.Steps:
    workload, count = job.workload, len(job.rows)
    # Rows are shuffled, and the first step is dropped as warm-up. So that both sides are timed on the same rows,
    # each is put where the shuffle will look for it.
    rows = {row_at(index, count, seed=0): row for index, row in enumerate(job.rows)}
    sections: dict[str, Any] = {"algorithm": {"name": workload.algorithm, "rows_per_step": workload.rows_per_step}}
    if is_rl := workload.algorithm == "grpo":
        sections["algorithm"]["group_size"] = w.GROUP_SIZE
        sections |= {"reward": w.hash_reward, "sampling": {"max_new_tokens": workload.new_tokens}}
    recipe = trimtab.Recipe(
        model=job.model,
        data={"train": [rows[number] for number in range(count)], "overlong": "error"},
        tuning={"rank": w.RANK, "alpha": w.ALPHA, "dtype": job.dtype}
        | ({} if job.adapts_experts else {"expert_rank": 0}),
        optimizer={"lr": w.LEARNING_RATE},
        run={"dir": job.folder, "epochs": 1},
        resources={"device": "cpu", "memory_limit": memory_limit},
        **sections,
    )
    trimtab.train(recipe)
    if is_rl:
        prompts = [sample["prompt"] for sample in _lines(job.folder / "samples.jsonl")[:: w.GROUP_SIZE]]
        if prompts != [row["prompt"] for row in job.rows]:
            raise RuntimeError("The rows came in another order than TRL's.")
    tokens = "completion_tokens" if is_rl else "trained_tokens"
    return [(line[tokens], line["seconds"]) for line in _lines(job.folder / "metrics.jsonl")]


def _lines(path: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in path.read_bytes().splitlines()]
