"""The jobs that both trainers are timed on."""

import json
import zlib
from dataclasses import dataclass
from pathlib import Path

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ROWS_PER_STEP = 2
GROUP_SIZE = 8
RANK = 16
ALPHA = 32
LEARNING_RATE = 1e-6  # Small, so that completion lengths do not drift while the clock runs.


@dataclass(frozen=True)
class Workload:
    worked_examples: int
    new_tokens: int
    goal: float


WORKLOADS = {
    "short": Workload(worked_examples=0, new_tokens=96, goal=2),
    "long": Workload(worked_examples=3, new_tokens=64, goal=5),
    "deep": Workload(worked_examples=0, new_tokens=384, goal=2),
}


def prompts(workload: Workload, data: Path, count: int) -> list[str]:
    """The first `count` questions that follow the worked examples in a GSM8K file."""
    problems = [json.loads(line) for line in data.read_text(encoding="utf-8").splitlines()]
    shown = problems[: workload.worked_examples]
    examples = "".join(f"Question: {p['question']}\nAnswer: {p['answer']}\n\n" for p in shown)
    lead = f"{examples}Question: " if shown else ""
    return [lead + p["question"] for p in problems[3 : 3 + count]]


def hash_reward(completion: str) -> float:
    """Differs within every group, so that no trainer can skip one."""
    return zlib.crc32(completion.encode()) / 2**32
