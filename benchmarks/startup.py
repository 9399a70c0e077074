"""How soon the command answers when it has no training to do, and how checking rows grows with their number.

python -m benchmarks.startup
"""

import json
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

TRIMTAB = ["-m", "trimtab"]


def run(arguments: list[str], status: int, folder: str) -> tuple[float, int]:
    """Seconds and peak resident memory of a new interpreter with these arguments."""
    start, peak, quiet = time.perf_counter(), 0, subprocess.DEVNULL
    process = psutil.Popen([sys.executable, *arguments], stdout=quiet, stderr=quiet, cwd=folder)
    while process.poll() is None:
        with suppress(psutil.Error):
            peak = max(peak, process.memory_info().rss)
        time.sleep(0.005)
    if process.returncode != status:
        sys.exit(f"python {' '.join(arguments)} gave status {process.returncode}, not {status}.")
    return time.perf_counter() - start, peak


def main() -> None:
    print("| Case | Seconds | Peak |\n|---|--:|--:|")
    with tempfile.TemporaryDirectory() as folder:
        cases = {
            "`--help`": ([*TRIMTAB, "--help"], 0),
            "A recipe error": ([*TRIMTAB, "train", "demo", "run.step=1"], 2),
            "`detect()`": (["-c", "import trimtab; trimtab.detect()"], 0),
            "`doctor`": ([*TRIMTAB, "doctor"], 0),
        }
        for name, case in cases.items():
            seconds, peaks = zip(*(run(*case, folder) for _ in range(9)), strict=True)
            print(f"| {name} | {statistics.median(seconds):.2f} | {max(peaks) / 2**20:.0f} MiB |", flush=True)
        for rows in (200_000, 2_000_000):
            with Path(folder, "rows.jsonl").open("w") as file:
                file.writelines(json.dumps({"prompt": f"{n} " + "word " * 40}) + "\n" for n in range(rows))
                file.write("{broken\n")
            seconds, peak = run([*TRIMTAB, "check", "demo", "data.train=rows.jsonl"], 2, folder)
            print(f"| A broken line after {rows:,} rows | {seconds:.1f} | {peak / 2**20:.0f} MiB |", flush=True)


if __name__ == "__main__":
    main()
