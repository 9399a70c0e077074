"""The workloads that trimtab and TRL are timed on."""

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


@dataclass(frozen=True, kw_only=True)
class Workload:
    """The shape of one training step."""

    algorithm: str = "grpo"
    rows_per_step: int = 2
    worked_examples: int = 0
    new_tokens: int | None = None
    peer_micro_batch: int = 2
    """Sequences in one of TRL's forward passes."""


WORKLOADS = {
    "short": Workload(new_tokens=96),
    "long": Workload(worked_examples=3, new_tokens=64),
    "deep": Workload(new_tokens=384),
    "sft": Workload(algorithm="sft", rows_per_step=16, peer_micro_batch=1),
    "dpo": Workload(algorithm="dpo", rows_per_step=16),
}


@dataclass(frozen=True)
class Job:
    """A workload with its model and rows."""

    workload: Workload
    model: str
    dtype: str
    rows: list[Row]
    folder: Path
    adapts_experts: bool = True


def rows(workload: Workload, data: Path, steps: int) -> list[Row]:
    """Build the rows from a GSM8K file. Its first three problems are reserved as worked examples."""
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
    # A step's rows go from short to long, which spares TRL most of its padding.
    return [row for first in range(0, len(made), size) for row in sorted(made[first : first + size], key=_width)]


def hash_reward(completion: str) -> float:
    """Return a reward that varies within every group, so that no trainer can skip a group."""
    return zlib.crc32(completion.encode()) / 2**32


def _width(row: Row) -> int:
    return len(row["prompt"]) + max(len(text) for column, text in row.items() if column != "prompt")
