"""Measures the commands that do not train, and how the time to check rows grows with their number.

python -m benchmarks.startup
python -m benchmarks.startup --configs FOLDER...    # instead, time an uncached plan of each model in these folders
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.gpu_workloads import QWEN3_8B
from benchmarks.watching import run_watched

TRIMTAB = [sys.executable, "-m", "trimtab"]
PLAN = [*TRIMTAB, "plan", "demo", "algorithm.rows_per_step=8", "sampling.max_new_tokens=1024"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--configs", nargs="+", type=Path, metavar="FOLDER", help="folders to search for config.json")
    if not (folders := parser.parse_args().configs):
        time_commands()
        return
    if empty := [folder for folder in folders if not any(folder.rglob("config.json"))]:
        parser.error(f"there is no config.json under {empty[0]}")
    print("| Model | CPU seconds | Seconds | Plan |\n|---|--:|--:|---|")
    for folder in folders:
        for config in sorted(folder.resolve().rglob("config.json")):
            cpu_seconds, seconds, outcome = time_plan(config.parent)
            print(f"| {config.parent.name} | {cpu_seconds:.1f} | {seconds:.1f} | {outcome} |", flush=True)


def time_plan(model: Path) -> tuple[float, float, str]:
    """Plan GRPO with QLoRA for an H100, with an empty cache. Return its CPU seconds, its seconds and its outcome."""
    command = [*PLAN, f"model={model}", "algorithm.name=grpo", "tuning.method=qlora", "--machine", "h100", "--json"]
    with tempfile.TemporaryDirectory() as folder:
        environment = os.environ | {"XDG_CACHE_HOME": str(Path(folder, "cache"))}
        cpu_start, start = _cpu_seconds_of_children(), time.perf_counter()
        result = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, check=False)
        cpu_seconds, seconds = _cpu_seconds_of_children() - cpu_start, time.perf_counter() - start
    if not result.stdout:
        last_line = result.stderr.strip().rpartition("\n")[2]
        return cpu_seconds, seconds, f"failed with status {result.returncode}: {last_line}"
    plan = json.loads(result.stdout)
    method = "rough" if plan["rough"] else "traced"
    return cpu_seconds, seconds, f"{method}, {'fits' if plan['fits'] else 'does not fit'}"


def _cpu_seconds_of_children() -> float:
    times = os.times()
    return times.children_user + times.children_system


def time_commands() -> None:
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
        plan = [*PLAN, "model=8b"]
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
