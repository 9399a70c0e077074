"""Compares trimtab with TRL, in tokens per second over whole training steps.

Each side runs in a fresh process. TRL goes first, and its peak memory is trimtab's limit.

python -m benchmarks.throughput --data path/to/gsm8k/train.jsonl
"""

import argparse
import json
import sys
import tempfile
from importlib.metadata import version
from pathlib import Path

import psutil

from benchmarks import workloads as w
from benchmarks.watching import run_watched


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--data", type=Path, default=Path("../shared/data/gsm8k/train.jsonl"), help="GSM8K problems")
    parser.add_argument("--workloads", nargs="+", choices=w.WORKLOADS, default=list(w.WORKLOADS))
    parser.add_argument("--model", default=w.MODEL, help="a hub id or a folder")
    parser.add_argument("--steps", type=int, default=3, help="the first is dropped as warm-up")
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="float32")
    parser.add_argument("--peer-micro-batch", type=int, help="sequences in one of TRL's forward passes")
    parser.add_argument("--frozen-experts", action="store_true", help="give a mixture's experts no LoRA")
    parser.add_argument("--side", choices=["trimtab", "trl"], help=argparse.SUPPRESS)
    parser.add_argument("--folder", type=Path, help=argparse.SUPPRESS)
    parser.add_argument("--memory-limit", type=int, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if not options.data.is_file():
        parser.error(f"{options.data} does not exist. Give --data the train.jsonl of GSM8K.")
    if options.steps < 2:
        parser.error("--steps must be 2 or more, since the first is dropped.")
    if options.side:
        run_side(options)
        return

    machine = f"TRL {version('trl')}, torch {version('torch')}, {psutil.cpu_count()} cores"
    print(f"{options.model}, {options.dtype}, {machine}\n")
    print("| Workload | trimtab tokens/s | TRL tokens/s | Ratio | trimtab peak | TRL peak |")
    print("|---|--:|--:|--:|--:|--:|", flush=True)
    for name in options.workloads:
        trl_steps, trl_peak = measure(name, "--side", "trl")
        our_steps, our_peak = measure(name, "--side", "trimtab", "--memory-limit", str(trl_peak))
        check_same_rows(w.WORKLOADS[name], our_steps, trl_steps)
        ours, trl = rate(our_steps), rate(trl_steps)
        cells = [f"`{name}`", f"{ours:.1f}", f"{trl:.1f}", f"{ours / trl:.1f}×"]
        cells += [f"{peak / 2**30:.2f} GiB" for peak in (our_peak, trl_peak)]
        print(f"| {' | '.join(cells)} |", flush=True)


def measure(workload: str, *arguments: str) -> tuple[w.Steps, int]:
    """Run one side in a new process. Return its steps, and the peak resident memory of its processes."""
    with tempfile.TemporaryDirectory() as folder:
        own = [*arguments, "--workloads", workload, "--folder", folder]
        _, peak = run_watched([sys.executable, "-m", "benchmarks.throughput", *sys.argv[1:], *own])
        return json.loads((Path(folder) / "steps.json").read_bytes()), peak


def rate(steps: w.Steps) -> float:
    tokens, seconds = zip(*steps[1:], strict=True)
    return sum(tokens) / sum(seconds)


def check_same_rows(workload: w.Workload, ours: w.Steps, trl: w.Steps) -> None:
    """Compare token counts. TRL's may be higher, since it also trains on the line break after an end-of-turn token."""
    if answers := {"sft": 1, "dpo": 2}.get(workload.algorithm, 0) * workload.rows_per_step:
        extra = [trl_tokens - tokens for (tokens, _), (trl_tokens, _) in zip(ours, trl, strict=True)]
        if not all(0 <= tokens <= answers for tokens in extra):
            sys.exit(f"The two sides did not learn the same rows: by step, TRL had {extra} more tokens.")


def run_side(options: argparse.Namespace) -> None:
    workload = w.WORKLOADS[options.workloads[0]]
    rows = w.rows(workload, options.data, options.steps)
    job = w.Job(workload, options.model, options.dtype, rows, options.folder / "run", not options.frozen_experts)
    if options.side == "trl":
        from benchmarks import peer

        steps = peer.run(job, options.peer_micro_batch or workload.peer_micro_batch)
    else:
        from benchmarks import ours

        steps = ours.run(job, options.memory_limit)
    (options.folder / "steps.json").write_text(json.dumps(steps))


if __name__ == "__main__":
    main()
