"""Write tiny run folders with a released trimtab, and record what that release makes of them.

`test_released.py` opens them with the present code. Each release gets a folder of its own, which never changes:

    mkdir /tmp/release && git archive COMMIT | tar -x -C /tmp/release
    PYTHONPATH=/tmp/release/src:/tmp/release python -P tests/runs/write_released.py tests/runs/released/COMMIT
"""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM

import trimtab
from trimtab.runs.checkpoints import Checkpoints

PROJECT = Path("/tmp/trimtab-stored-runs")
"""A run stores absolute paths, so the runs are made where the path says nothing of the machine."""

STORED_STEP = 2
SCORE = """def letters(completion):
    return sum("a" <= c <= "z" for c in completion) / 6
"""
COMMON = """model: base
eval: {every: 2}
run: {steps: 4, save_every: 2}
"""
RL = """data: {train: rows.jsonl, eval: 0.25}
reward: score.py:letters
sampling: {max_new_tokens: 6}
tuning: {rank: 2}
optimizer: {lr: 0.003, schedule: cosine}
resources: {device: cpu}
"""
RECIPES = {
    "grpo": RL + "algorithm: {name: grpo, rows_per_step: 2, group_size: 4, staleness: 1, kl_coef: 0.05}\n",
    "ppo": RL + "algorithm: {name: ppo, rows_per_step: 2, group_size: 4}\n",
    "sft": """data: {train: rows.jsonl, eval: 0.25}
algorithm: {name: sft, rows_per_step: 4}
tuning: {method: full}
optimizer: {lr: 0.003}
resources: {device: cpu}
""",
    "sharded": """data: {train: pairs.jsonl, eval: 0.25}
algorithm: {name: dpo, rows_per_step: 4}
tuning: {method: full}
optimizer: {lr: 0.003}
resources: {device: cpu, workers: 2, sharding: true}
""",
}
FINISHED = "sft"
"""This run ends at `STORED_STEP`, and is extended. The others are stored as a kill in mid-run leaves them."""


def fingerprint(model_folder):
    """A few logits of a whole model, which depend on every layer."""
    model = AutoModelForCausalLM.from_pretrained(model_folder, dtype="float32")
    with torch.no_grad():
        return model(torch.tensor([[1, 70, 80, 90, 100]])).logits[0, -1, ::34].tolist()


def results(run):
    """What a run did after `STORED_STEP`."""

    def read(name):
        path = Path(run, f"{name}.jsonl")
        return [json.loads(line) for line in path.read_bytes().splitlines()] if path.exists() else []

    figures = ("loss", "grad_norm", "lr", "reward", "kl", "value_loss", "margin")
    return {
        "metrics": [{key: line[key] for key in figures if key in line} for line in read("metrics")[STORED_STEP:]],
        "samples": [
            f"{line['task_id']} {line['completion']}" for line in read("samples") if line["step"] > STORED_STEP
        ],
        "evals": list({line["step"]: line["values"] for line in read("evals")}.values()),  # A step's latest score.
    }


def _write_project():
    from benchmarks.random_models import save_tiny

    shape = {"hidden_size": 8, "intermediate_size": 16, "num_attention_heads": 2, "num_key_value_heads": 1}
    save_tiny(Path("base"), num_hidden_layers=1, tie_word_embeddings=True, **shape)
    rows = [{"prompt": f"Row {n}", "answer": str(n * n)} for n in range(16)]
    pairs = [{"prompt": f"Row {n}", "chosen": str(n * n), "rejected": "no"} for n in range(16)]
    for name, content in {"rows": rows, "pairs": pairs}.items():
        Path(f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in content))
    Path("score.py").write_text(SCORE)
    for name, text in RECIPES.items():
        Path(f"{name}.yaml").write_text(COMMON + text)


def _train_and_store(name, stored):
    """Train to the last step, and copy the run folder to `stored` as it was at `STORED_STEP`."""

    def store():
        shutil.copytree(f"runs/{name}", stored, ignore=shutil.ignore_patterns(".*"))  # The lock names the host.

    def rotate_and_store(checkpoints, *arguments):
        rotate(checkpoints, *arguments)
        if checkpoints.steps() == [STORED_STEP] and not stored.exists():
            store()

    if name == FINISHED:
        trimtab.train(trimtab.Recipe.load(f"{name}.yaml", [f"run.steps={STORED_STEP}"]))
        store()
    rotate, Checkpoints.rotate = Checkpoints.rotate, rotate_and_store
    trimtab.train(trimtab.Recipe.load(f"{name}.yaml"))
    Checkpoints.rotate = rotate


def _exported(name, step):
    out = f"exports/{name}-{step}"
    command = ["export", f"runs/{name}", "--to", "hf", "--step", str(step), "--out", out]
    subprocess.run([sys.executable, "-P", "-m", "trimtab", *command], check=True)
    return fingerprint(out)


def main(destination):
    PROJECT.mkdir()
    os.chdir(PROJECT)
    try:
        _write_project()
        shutil.copytree(PROJECT, destination)
        expected = {}
        for name in RECIPES:
            _train_and_store(name, destination / "runs" / name)
            logits = {"stored_logits": _exported(name, STORED_STEP), "final_logits": _exported(name, 4)}
            expected[name] = results(f"runs/{name}") | logits
        (destination / "expected.json").write_text(json.dumps(expected, indent=1) + "\n")
    finally:
        shutil.rmtree(PROJECT)


if __name__ == "__main__":
    main(Path(sys.argv[1]).absolute())
