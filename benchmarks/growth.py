"""Measures a job at its usual size and at ten times that, in rows, in steps and in completions per step.

Rows and steps use a tiny random model, so that the bookkeeping dominates.

python -m benchmarks.growth
"""

import argparse
import json
import statistics
import sys
import tempfile
from pathlib import Path
from typing import Any

from benchmarks.random_models import save_tiny
from benchmarks.watching import run_watched
from benchmarks.workloads import GROUP_SIZE, MODEL

Figures = dict[str, str]

_REWARD = "import zlib\n\ndef hashed(completion):\n    return zlib.crc32(completion.encode()) / 2**32\n"


class Jobs:
    """Runs one recipe at different sizes. Each public method grows one dimension."""

    def __init__(self, folder: Path, model: str) -> None:
        self._folder, self._model = folder, model
        (folder / "score.py").write_text(_REWARD)
        (folder / "tiny").mkdir()
        save_tiny(folder / "tiny", "llama")
        recipe = {"model": "tiny", "reward": "score.py:hashed", "data": {"train": "rows.jsonl"}}
        recipe |= {"algorithm": {"rows_per_step": 2, "group_size": GROUP_SIZE}, "sampling": {"max_new_tokens": 16}}
        (folder / "job.json").write_text(json.dumps(recipe | {"resources": {"device": "cpu"}}))
        self.rows(100)  # Compiles the kernels and fills the planner's cache.

    def rows(self, count: int) -> Figures:
        self._write_rows(count)
        seconds, peak, _ = self._train(f"rows-{count}", "run.steps=1")
        return {"A run of one step": f"{seconds:.1f} s", "Peak": peak}

    def steps(self, count: int) -> Figures:
        self._write_rows(1000)
        saving = f"steps-{count}", "run.save_every=10", f"run.keep={count}"
        _, peak, lines = self._train(*saving, f"run.steps={count}")
        late = statistics.median(line["seconds"] for line in lines[-count // 10 :])
        resuming, _, _ = self._train(*saving, f"run.steps={count + 1}")
        return {"A late step": f"{late * 1e3:.0f} ms", "Peak": peak, "Resuming for one more": f"{resuming:.1f} s"}

    def completions(self, count: int) -> Figures:
        self._write_rows(1000)
        sizes = f"algorithm.rows_per_step={count // GROUP_SIZE}", "sampling.max_new_tokens=32", "run.steps=2"
        _, peak, (_, line) = self._train(f"completions-{count}", f"model={self._model}", *sizes)
        return {"Per token": f"{1e3 * line['seconds'] / line['completion_tokens']:.1f} ms", "Peak": peak}

    def _write_rows(self, count: int) -> None:
        prompts = (f"Write a long story about a town of {number:07} people." for number in range(count))
        with (self._folder / "rows.jsonl").open("w") as file:
            file.writelines(json.dumps({"prompt": prompt}) + "\n" for prompt in prompts)

    def _train(self, name: str, *overrides: str) -> tuple[float, str, list[dict[str, Any]]]:
        command = [sys.executable, "-m", "trimtab", "train", "job.json", f"run.dir={name}", *overrides]
        seconds, peak = run_watched(command, cwd=self._folder)
        lines = (self._folder / name / "metrics.jsonl").read_bytes().splitlines()
        return seconds, f"{peak / 2**20:,.0f} MiB", [json.loads(line) for line in lines]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default=MODEL, help="for the completions: a hub id, or a folder's whole path")
    options = parser.parse_args()
    print("| What grows | Measure | Usual | Ten times |\n|---|---|--:|--:|")
    with tempfile.TemporaryDirectory() as folder:
        jobs = Jobs(Path(folder), options.model)
        for measure, usual in ((jobs.rows, 20_000), (jobs.steps, 100), (jobs.completions, 16)):
            small, large = measure(usual), measure(10 * usual)
            for name in small:
                print(f"| {usual:,} {measure.__name__} | {name} | {small[name]} | {large[name]} |", flush=True)


if __name__ == "__main__":
    main()
