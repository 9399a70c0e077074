"""Helpers that make small runs and read what they wrote."""

import json
from pathlib import Path

from torch.utils._python_dispatch import _get_current_dispatch_mode

LETTERS = "def letters(completion):\n    return sum('a' <= c <= 'z' for c in completion) / 8\n"


def write_rows(path, rows):
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def small_recipe(model_folder, **changes):
    if not Path("rows.jsonl").exists():
        write_rows("rows.jsonl", [{"prompt": f"Row {n}", "answer": str(n)} for n in range(10)])
        Path("score.py").write_text(LETTERS)
    recipe = {
        "model": str(model_folder),
        "data": {"train": "rows.jsonl"},
        "reward": [{"use": "score.py:letters", "isolate": False}],
        "algorithm": {"rows_per_step": 2, "group_size": 4},
        "sampling": {"max_new_tokens": 8},
        "optimizer": {"lr": 0.01},
        "run": {"dir": "run", "steps": 2},
        "resources": {"device": "cpu"},
    }
    for key, value in changes.items():
        recipe[key] = recipe.get(key, {}) | value if isinstance(value, dict) else value
    return recipe


def lines(name, run="run"):
    return [json.loads(line) for line in Path(run, f"{name}.jsonl").read_bytes().splitlines()]


def summary(run="run"):
    return json.loads(Path(run, "summary.json").read_bytes())


def checkpoints(run="run"):
    return sorted(int(path.name[5:]) for path in Path(run, "checkpoints").glob("step-*"))


def outcome(run):
    """Return everything that must not depend on whether the run was ever stopped."""
    metrics = [
        {k: v for k, v in line.items() if not k.startswith(("seconds", "machine/"))} for line in lines("metrics", run)
    ]
    weights = [path.read_bytes() for path in sorted(Path(run, "model").glob("*.safetensors"))]
    assert weights
    return metrics, lines("samples", run), lines("evals", run), weights


def snapshot(folder):
    files = (path for path in Path(folder).rglob("*") if path.is_file() and path.name != ".lock")
    return {path: path.read_bytes() for path in files}


def is_dry_run():
    """Whether this call is the planner's, on tensors without storage."""
    return _get_current_dispatch_mode() is not None


def on_call(monkeypatch, owner, name, number, action):
    """Run `action` just after call `number` of a method, counting from 1."""
    original, calls = getattr(owner, name), []

    def wrapper(*arguments, **options):
        result = original(*arguments, **options)
        if not is_dry_run():
            calls.append(None)
            if len(calls) == number:
                action()
        return result

    monkeypatch.setattr(owner, name, wrapper)


def raising(error):
    def action():
        raise error

    return action
