"""Measures the peak memory of `trimtab eval` beside that of the run that it scores.

python -m benchmarks.eval_memory [--model NAME]

The run is one step of DPO with full fine-tuning, which holds the most that scoring can do without: gradients, both of
Adam's moments and a reference model. Each command runs in a process of its own, on the CPU.
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path

from benchmarks.watching import run_watched
from benchmarks.workloads import MODEL
from trimtab.core.text import format_bytes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    model = parser.parse_args().model
    pairs = [{"prompt": f"Is {n} a number?", "chosen": "Yes.", "rejected": "No."} for n in range(20)]
    recipe = {
        "model": str(Path(model).absolute()) if Path(model).is_dir() else model,
        "data": {"train": "pairs.jsonl", "eval": 0.5},
        "algorithm": {"name": "dpo", "rows_per_step": 4},
        "tuning": {"method": "full"},
        "run": {"dir": "run", "steps": 1},
        "resources": {"device": "cpu"},
    }
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "pairs.jsonl").write_text("".join(json.dumps(pair) + "\n" for pair in pairs))
        Path(folder, "job.json").write_text(json.dumps(recipe))
        for command in (["train", "job.json"], ["eval", "run"]):
            _, peak = run_watched([sys.executable, "-m", "trimtab", *command], cwd=folder)
            print(f"{command[0]:<8}{format_bytes(peak)}")
        print(
            f"weights {format_bytes(sum(file.stat().st_size for file in Path(folder).glob('run/model/*.safetensors')))}"
        )


if __name__ == "__main__":
    main()
