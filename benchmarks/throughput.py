"""Completion tokens a second over whole training steps, beside TRL. Each side runs in a fresh process, in turn.

python -m benchmarks.throughput --data path/to/gsm8k/train.jsonl
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path

import psutil

from benchmarks import workloads as w


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--data", type=Path, default=Path("../shared/data/gsm8k/train.jsonl"), help="GSM8K problems")
    parser.add_argument("--workloads", nargs="+", choices=w.WORKLOADS, default=list(w.WORKLOADS))
    parser.add_argument("--steps", type=int, default=3, help="the first is dropped as warm-up")
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="float32")
    parser.add_argument("--peer-micro-batch", type=int, default=2, help="sequences in one of TRL's forward passes")
    parser.add_argument("--side", choices=["trimtab", "trl"], help=argparse.SUPPRESS)
    parser.add_argument("--folder", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if not options.data.is_file():
        parser.error(f"{options.data} does not exist. Give --data the train.jsonl of GSM8K.")
    if options.steps < 2:
        parser.error("--steps must be 2 or more, since the first is dropped.")
    if options.side:
        run_side(options)
        return

    print(f"{w.MODEL}, {options.dtype}, TRL {version('trl')}, torch {version('torch')}, {psutil.cpu_count()} cores\n")
    print("| Workload | trimtab tokens/s | TRL tokens/s | Ratio | Goal | trimtab peak | TRL peak |")
    print("|---|--:|--:|--:|--:|--:|--:|", flush=True)
    for name in options.workloads:
        (ours, our_peak), (theirs, their_peak) = (measure(side, name) for side in ("trimtab", "trl"))
        cells = [f"`{name}`", f"{ours:.1f}", f"{theirs:.1f}", f"{ours / theirs:.1f}×", f"{w.WORKLOADS[name].goal}×"]
        cells += [f"{peak / 2**30:.2f} GiB" for peak in (our_peak, their_peak)]
        print(f"| {' | '.join(cells)} |", flush=True)


def measure(side: str, workload: str) -> tuple[float, int]:
    """Tokens a second, and the peak resident memory of the process and its children."""
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile("w+") as output:
        own = ["--side", side, "--workloads", workload, "--folder", folder]
        command = [sys.executable, "-m", "benchmarks.throughput", *sys.argv[1:], *own]
        process, peak = psutil.Popen(command, stdout=output, stderr=subprocess.STDOUT), 0
        while process.poll() is None:
            with suppress(psutil.Error):
                peak = max(peak, sum(p.memory_info().rss for p in [process, *process.children(recursive=True)]))
            time.sleep(0.1)
        if process.returncode:
            output.seek(0)
            sys.exit(f"{side} failed on {workload}:\n{output.read()}")
        tokens, seconds = zip(*json.loads((Path(folder) / "steps.json").read_bytes())[1:], strict=True)
    return sum(tokens) / sum(seconds), peak


def run_side(options: argparse.Namespace) -> None:
    workload = w.WORKLOADS[options.workloads[0]]
    prompts = w.prompts(workload, options.data, options.steps * w.ROWS_PER_STEP)
    if options.side == "trl":
        from benchmarks import peer

        steps = peer.run(prompts, workload.new_tokens, options.dtype, options.peer_micro_batch, options.folder / "run")
    else:
        from benchmarks import ours

        steps = ours.run(prompts, workload.new_tokens, options.dtype, options.folder / "run")
    (options.folder / "steps.json").write_text(json.dumps(steps))


if __name__ == "__main__":
    main()
