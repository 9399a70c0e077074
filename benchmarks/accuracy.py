"""Compares predicted with measured peak memory on real runs. Each is a new process, measured from outside.

python -m benchmarks.accuracy --data path/to/gsm8k/train.jsonl
"""

import argparse
import json
import statistics
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

from benchmarks import workloads as w
from benchmarks.watching import run_watched

GPT2 = "openai-community/gpt2"
RANDOM = {
    "qwen3": {"hidden_size": 512, "intermediate_size": 1536, "num_attention_heads": 8, "num_key_value_heads": 4},
    "olmo2": {"hidden_size": 512, "intermediate_size": 1536, "num_attention_heads": 8},
    "qwen3_moe": {"hidden_size": 512, "num_attention_heads": 8, "num_key_value_heads": 4}
    | {"num_experts": 32, "num_experts_per_tok": 4, "moe_intermediate_size": 384},
}
"""Random weights, 12 layers, and SmolLM2's tokenizer. OLMo 2 takes the slow path. The mixture has 286M parameters."""


@dataclass(frozen=True)
class Case:
    model: str
    method: str
    workload: str
    limit_mib: int | None = None
    new_tokens: int | None = None
    overrides: tuple[str, ...] = ()


CASES = [
    Case(w.MODEL, "lora", "short"),
    Case(w.MODEL, "lora", "short", 1900, new_tokens=80),
    Case(w.MODEL, "lora", "short", 1400),
    Case(w.MODEL, "lora", "long"),
    Case(w.MODEL, "full", "short"),
    Case(w.MODEL, "full", "long", 2400),
    Case(GPT2, "lora", "short"),
    Case(GPT2, "lora", "long", 1700),
    Case(GPT2, "full", "short", overrides=("algorithm.kl_coef=0.05",)),
    Case("qwen3", "lora", "long", overrides=("data.eval=0.5", "eval.limit=8")),
    Case("qwen3", "full", "short", 1900),
    Case("olmo2", "lora", "short"),
    Case("olmo2", "full", "long", 2400),
    Case("qwen3_moe", "lora", "short"),
    Case("qwen3_moe", "qlora", "short", new_tokens=32),
    Case("qwen3_moe", "qlora", "long", 1100, new_tokens=16),
]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--data", type=Path, default=Path("../shared/data/gsm8k/train.jsonl"), help="GSM8K problems")
    parser.add_argument("--cases", type=int, nargs="+", default=range(len(CASES)), help="by number, from 0")
    options = parser.parse_args()
    print("| Model | Tuning | Workload | Limit | The plan | Predicted | Measured | Error |")
    print("|---|---|---|--:|---|--:|--:|--:|", flush=True)
    errors, over = [], 0
    for case in (CASES[number] for number in options.cases):
        with tempfile.TemporaryDirectory() as folder:
            command = train_command(case, options.data, Path(folder), steps=2)
            measured = run_watched(command)[1] / 2**20
            plan = json.loads(Path(folder, "run/plan.json").read_bytes())
            retries = Path(folder, "run/train.log").read_text(encoding="utf-8").count("Out of memory")
        predicted = plan["peak_bytes"] / 2**20
        errors.append(abs(predicted / measured - 1))
        over += measured > (case.limit_mib or measured)
        cells = [case.model.split("/")[-1], case.method, f"`{case.workload}`", str(case.limit_mib or "")]
        cells += [describe(plan["resources"]) + (f", {retries} retries" if retries else ""), f"{predicted:.0f}"]
        print(f"| {' | '.join(cells)} | {measured:.0f} | {predicted / measured - 1:+.1%} |", flush=True)
    print(f"\nMedian error {statistics.median(errors):.1%}, worst {max(errors):.1%}; {over} over their limit.")


def train_command(case: Case, data: Path, folder: Path, steps: int) -> list[str]:
    workload = w.WORKLOADS[case.workload]
    rows = list(map(json.dumps, w.rows(workload, data, 8)))
    (folder / "rows.jsonl").write_text("\n".join(rows), encoding="utf-8")
    recipe = {
        "model": str(_random_model(case.model, folder)) if case.model in RANDOM else case.model,
        "data": {"train": "rows.jsonl"},
        "reward": f"{w.__file__}:hash_reward",
        "algorithm": {"rows_per_step": workload.rows_per_step, "group_size": w.GROUP_SIZE},
        "sampling": {"max_new_tokens": case.new_tokens or workload.new_tokens},
        "tuning": {"method": case.method},
        "optimizer": {"lr": w.LEARNING_RATE},
        "run": {"dir": "run", "steps": steps},
        "resources": {"device": "cpu", "memory_limit": case.limit_mib and f"{case.limit_mib}MiB"},
    }
    (folder / "recipe.json").write_text(json.dumps(recipe))
    return [sys.executable, "-m", "trimtab", "train", str(folder / "recipe.json"), *case.overrides]


def describe(resources: dict) -> str:
    parts = [f"{resources['micro_batch_tokens']} tokens"]
    if resources["checkpointing"]:
        parts.append("checkpointing")
    if resources["offload"]:
        parts.append(f"offload {' and '.join(resources['offload'])}")
    if resources["sampling_copy"]:
        parts.append("copy")
    return ", ".join(parts)


def _random_model(family: str, folder: Path) -> Path:
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, logging

    logging.disable_progress_bar()
    tokenizer = AutoTokenizer.from_pretrained(w.MODEL)
    shape = RANDOM[family] | {"num_hidden_layers": 12, "vocab_size": len(tokenizer), "eos_token_id": 2}
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **shape), dtype=torch.bfloat16)
    for part in (model, tokenizer):
        part.save_pretrained(folder / family)
    return folder / family


if __name__ == "__main__":
    main()
