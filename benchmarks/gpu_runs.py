"""The part of the GPU check that uses trimtab as a user does: the doctor, and whole training runs of a tiny model."""

import io
import json
import subprocess
import sys
import time
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import trimtab
from benchmarks.random_models import save_tiny

VARIANTS: dict[str, dict[str, Any]] = {
    "float16": {"tuning": {"dtype": "float16"}},
    "QLoRA": {"tuning": {"method": "qlora"}},
    "8-bit Adam": {"tuning": {"method": "full"}, "optimizer": {"name": "adamw_8bit"}},
}
"""What each run changes in the recipe."""
_STEPS = 40


def doctor_full() -> dict[str, Any]:
    """Run the self-check of every accelerated path."""
    command = [sys.executable, "-m", "trimtab", "doctor", "--full", "--json"]
    ended = subprocess.run(command, capture_output=True, text=True)
    if ended.returncode not in (0, 3):
        return {"passed": False, "error": ended.stderr}
    return {"passed": ended.returncode == 0, "doctor": json.loads(ended.stdout)}


def learns(device: str, folder: Path, variant: str) -> dict[str, Any]:
    return _assess(_train(_write_job(folder / f"learning {variant}", device, VARIANTS[variant])))


def learns_and_resumes(device: str, folder: Path) -> dict[str, Any]:
    """Kill a run at its first checkpoint, and resume it."""
    recipe = _write_job(folder / "resuming", device, {"run": {"save_every": 2}})
    run = recipe.parent / "run"
    with subprocess.Popen([sys.executable, "-m", "trimtab", "train", recipe], stdout=subprocess.DEVNULL) as process:
        while process.poll() is None and not any(run.glob("checkpoints/step-*")):
            time.sleep(0.01)
        if process.returncode is not None:
            return {"passed": False, "error": f"The run ended by itself, with exit code {process.returncode}."}
        process.kill()
    killed_at = json.loads((run / "summary.json").read_bytes())["steps"]
    result = _assess(_train(recipe))
    return result | {"passed": result["passed"] and 0 < killed_at < _STEPS, "killed_at": killed_at}


def _train(recipe: Path) -> trimtab.Result:
    """Train without printing each step among the checks' verdicts."""
    with redirect_stdout(io.StringIO()):
        return trimtab.train(recipe)


def _write_job(folder: Path, device: str, changes: dict[str, Any]) -> Path:
    """Write a model, data and a recipe that rewards small letters. Return the recipe's path."""
    # Each matrix of the MLP is large enough for 8-bit Adam to quantize its moments.
    model = save_tiny(folder / "model", intermediate_size=128)
    (folder / "rows.jsonl").write_text("".join(json.dumps({"prompt": f"Row {n}"}) + "\n" for n in range(64)))
    (folder / "letters.py").write_text(
        "def share(completion):\n    return sum('a' <= c <= 'z' for c in completion) / 8\n"
    )
    recipe: dict[str, Any] = {
        "model": str(model),
        "data": {"train": "rows.jsonl", "eval": 0.5},
        "reward": "letters.py:share",
        "sampling": {"max_new_tokens": 8},
        "optimizer": {"lr": 0.005},  # At higher rates, about one seed in eight stalls.
        "run": {"dir": "run", "steps": _STEPS},
        "resources": {"device": device},
    }
    for section, keys in changes.items():
        recipe[section] = recipe.get(section, {}) | keys
    (folder / "recipe.json").write_text(json.dumps(recipe))
    return folder / "recipe.json"


def _assess(result: Any) -> dict[str, Any]:
    """A run passes if it took each step once, its score rose, and the self-check turned no path off."""
    lines = [json.loads(line) for line in (result.dir / "metrics.jsonl").read_bytes().splitlines()]
    plan = json.loads((result.dir / "plan.json").read_bytes())
    took_each_step = [line["step"] for line in lines] == list(range(1, _STEPS + 1))
    return {
        "passed": took_each_step and result.eval_after > result.eval_before + 0.2 and not plan["turned_off"],
        "before": result.eval_before,
        "after": result.eval_after,
        "dtype": plan["dtype"],
        "turned_off": plan["turned_off"],
        "logprob_gap": max(line["logprob_gap"] or 0 for line in lines),
    }
