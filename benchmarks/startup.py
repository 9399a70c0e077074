"""Measures the commands that do not train, and how the time to check rows grows with their number.

python -m benchmarks.startup
"""

import json
import os
import statistics
import sys
import tempfile
from pathlib import Path

from benchmarks.gpu_workloads import QWEN3_8B
from benchmarks.watching import run_watched

TRIMTAB = [sys.executable, "-m", "trimtab"]


def main() -> None:
    print("| Case | Seconds | Peak |\n|---|--:|--:|")
    with tempfile.TemporaryDirectory() as folder:

        def report(name: str, command: list[str], status: int = 0, runs: int = 1, cache: str = "cache") -> None:
            options = {"cwd": folder, "env": os.environ | {"XDG_CACHE_HOME": str(Path(folder, cache))}}
            seconds, peaks = zip(*(run_watched(command, status, **options) for _ in range(runs)), strict=True)
            print(f"| {name} | {statistics.median(seconds):.3g} | {max(peaks) / 2**20:.0f} MiB |", flush=True)

        report("`--help`", [*TRIMTAB, "--help"], runs=9)
        report("A recipe error", [*TRIMTAB, "train", "demo", "run.step=1"], 2, runs=9)
        report("`detect()`", [sys.executable, "-c", "import trimtab; trimtab.detect()"], runs=9)
        report("`doctor`", [*TRIMTAB, "doctor"], runs=3)
        report("`doctor --full`", [*TRIMTAB, "doctor", "--full"])
        Path(folder, "8b").mkdir()
        Path(folder, "8b/config.json").write_text(json.dumps({"model_type": "qwen3", **QWEN3_8B}))
        plan = [*TRIMTAB, "plan", "demo", "model=8b", "algorithm.rows_per_step=8", "sampling.max_new_tokens=1024"]
        for card, outcome in {"h100": "fits", "rtx4090": "fits when searched for", "rtx3070": "does not fit"}.items():
            status = 3 if card == "rtx3070" else 0
            report(f"`plan`, 8B on `{card}`: it {outcome}", [*plan, "--machine", card], status, cache=card)
        report("`plan`, the last from the cache", [*plan, "--machine", card], status, runs=9, cache=card)
        for rows in (200_000, 2_000_000):
            with Path(folder, "rows.jsonl").open("w") as file:
                file.writelines(json.dumps({"prompt": f"{n} " + "word " * 40}) + "\n" for n in range(rows))
                file.write("{broken\n")
            report(f"A broken line after {rows:,} rows", [*TRIMTAB, "check", "demo", "data.train=rows.jsonl"], 2)


if __name__ == "__main__":
    main()
