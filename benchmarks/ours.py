"""One workload under trimtab, with its default resources."""

import json
from pathlib import Path

import trimtab
from benchmarks import workloads as w
from trimtab.data.order import shuffled


def run(prompts: list[str], new_tokens: int, dtype: str, folder: Path) -> list[tuple[int, float]]:
    """Completion tokens and seconds of each step."""
    # Rows are shuffled, and the first step is dropped as warm-up. So that both sides are timed on the same rows,
    # each is put where the shuffle will look for it.
    rows = {shuffled(place, len(prompts), "0/0"): {"prompt": prompt} for place, prompt in enumerate(prompts)}
    recipe = trimtab.Recipe(
        model=w.MODEL,
        data={"train": [rows[number] for number in range(len(rows))]},
        reward=w.hash_reward,
        algorithm={"rows_per_step": w.ROWS_PER_STEP, "group_size": w.GROUP_SIZE},
        sampling={"max_new_tokens": new_tokens},
        tuning={"rank": w.RANK, "alpha": w.ALPHA, "dtype": dtype},
        optimizer={"lr": w.LEARNING_RATE},
        run={"dir": folder, "epochs": 1},
        resources={"device": "cpu"},
    )
    trimtab.train(recipe)
    samples, metrics = (
        [json.loads(line) for line in (folder / name).read_bytes().splitlines()]
        for name in ("samples.jsonl", "metrics.jsonl")
    )
    if [sample["prompt"] for sample in samples[:: w.GROUP_SIZE]] != prompts:
        raise RuntimeError("The rows came in another order than the peer's.")
    return [(line["completion_tokens"], line["seconds"]) for line in metrics]
