"""The jobs that both trainers are timed on."""

import json
import zlib
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GROUP_SIZE = 8
RANK = 16
ALPHA = 32
LEARNING_RATE = 1e-6  # Small, so that completion lengths do not drift while the clock runs.

Row = dict[str, str]
Steps = list[tuple[int, float]]
"""The tokens learned from, and the seconds, of each step."""


@dataclass(frozen=True, kw_only=True)
class Workload:
    algorithm: str = "grpo"
    rows_per_step: int = 2
    worked_examples: int = 0
    new_tokens: int | None = None
    peer_micro_batch: int = 2
    """Sequences in one of TRL's forward passes."""
    goal: float


WORKLOADS = {
    "short": Workload(new_tokens=96, goal=3),
    "long": Workload(worked_examples=3, new_tokens=64, goal=8),
    "deep": Workload(new_tokens=384, goal=3),
    "sft": Workload(algorithm="sft", rows_per_step=16, peer_micro_batch=1, goal=1.5),
    "dpo": Workload(algorithm="dpo", rows_per_step=16, goal=1.5),
}


@dataclass(frozen=True)
class Job:
    workload: Workload
    model: str
    dtype: str
    rows: list[Row]
    folder: Path


def rows(workload: Workload, data: Path, steps: int) -> list[Row]:
    """From the problems that follow the worked examples in a GSM8K file."""
    problems = [json.loads(line) for line in data.read_text(encoding="utf-8").splitlines()]
    size = workload.rows_per_step
    if len(problems) < 4 + steps * size:
        raise SystemExit(f"{data} has too few problems for {steps} steps of {size}.")
    if workload.algorithm == "grpo":
        shown = problems[: workload.worked_examples]
        examples = "".join(f"Question: {p['question']}\nAnswer: {p['answer']}\n\n" for p in shown)
        lead = f"{examples}Question: " if shown else ""
        return [{"prompt": lead + p["question"]} for p in problems[3 : 3 + steps * size]]
    made = [
        {"prompt": own["question"], "completion": own["answer"]}
        if workload.algorithm == "sft"
        else {"prompt": own["question"], "chosen": own["answer"], "rejected": following["answer"]}
        for own, following in pairwise(problems[3 : 4 + steps * size])
    ]
    # A step's rows go from short to long, which spares the peer most of its padding.
    return [row for first in range(0, len(made), size) for row in sorted(made[first : first + size], key=_width)]


def hash_reward(completion: str) -> float:
    """Differs within every group, so that no trainer can skip one."""
    return zlib.crc32(completion.encode()) / 2**32


def _width(row: Row) -> int:
    return len(row["prompt"]) + max(len(text) for column, text in row.items() if column != "prompt")
