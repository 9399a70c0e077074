"""Compares trimtab with TRL, or with another checkout of trimtab, in tokens per second over whole training steps.

python -m benchmarks.throughput --data path/to/gsm8k/train.jsonl
python -m benchmarks.throughput --data path/to/gsm8k/train.jsonl --against path/to/checkout busy

The sides take turns, one step each, on the same rows. The peak memory of the first peer's first step is trimtab's
limit if that peer is TRL. `busy` is this checkout beside a process that keeps one core busy.
"""

import argparse
import json
import os
import sys
import tempfile
from contextlib import ExitStack, closing
from importlib.metadata import version
from pathlib import Path

import psutil

from benchmarks import workloads as w
from benchmarks.alternation import Side
from trimtab.data.splits import row_at


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--data", type=Path, default=Path("../shared/data/gsm8k/train.jsonl"), help="GSM8K problems")
    parser.add_argument("--workloads", nargs="+", choices=w.WORKLOADS, default=list(w.WORKLOADS))
    parser.add_argument("--against", nargs="+", default=["trl"], help="trl, busy, or the folder of a checkout")
    parser.add_argument("--model", default=w.MODEL, help="a hub id or a folder")
    parser.add_argument("--steps", type=int, default=5, help="the steps that are timed, after one to warm up")
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="float32")
    parser.add_argument("--peer-micro-batch", type=int, help="sequences in one of TRL's forward passes")
    parser.add_argument("--peer-continuous-batching", action="store_true", help="TRL samples with continuous batching")
    parser.add_argument("--frozen-experts", action="store_true", help="give a mixture's experts no LoRA")
    parser.add_argument("--run-trl-in", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if not options.data.is_file():
        parser.error(f"{options.data} does not exist. Give --data the train.jsonl of GSM8K.")
    if options.steps < 1:
        parser.error("--steps must be 1 or more.")
    for peer in options.against:
        if peer not in ("trl", "busy") and not Path(peer, "src/trimtab").is_dir():
            parser.error(f"--against: {peer} is neither trl, busy nor a checkout of trimtab.")
    if options.run_trl_in:
        from benchmarks import peer as trl_side

        job = make_job(options, options.workloads[0], options.run_trl_in)
        micro_batch = options.peer_micro_batch or job.workload.peer_micro_batch
        trl_side.run(job, micro_batch, continuous_batching=options.peer_continuous_batching)
        return

    machine = f"TRL {version('trl')}, torch {version('torch')}, {psutil.cpu_count()} cores"
    print(f"{options.model}, {options.dtype}, {machine}\n")
    print("| Workload | Peer | trimtab tokens/s | Peer tokens/s | Ratio | Ratio by step | trimtab peak | Peer peak |")
    print("|---|---|--:|--:|--:|--:|--:|--:|", flush=True)
    for name in options.workloads:
        compare(options, name)


def compare(options: argparse.Namespace, name: str) -> None:
    with ExitStack() as stack:

        def start(kind: str, memory_limit: int | None = None) -> Side:
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            side = stack.enter_context(closing(make_side(options, name, kind, folder, memory_limit)))
            side.take_step()
            return side

        peers = {kind: start(kind) for kind in options.against}
        ours = start("ours", peers["trl"].peak_bytes if options.against[0] == "trl" else None)
        for _ in range(options.steps):
            for side in (*peers.values(), ours):
                side.take_step()
        workload = w.WORKLOADS[name]
        for kind, peer in peers.items():
            check_same_rows(workload, ours, peer)
            by_step = [a / b for a, b in zip(step_rates(workload, ours), step_rates(workload, peer), strict=True)]
            own, other = rate(workload, ours), rate(workload, peer)
            cells = [f"`{name}`", Path(kind).name, f"{own:.1f}", f"{other:.1f}", f"{own / other:.2f}×"]
            cells += [f"{min(by_step):.2f}–{max(by_step):.2f}×"]
            cells += [f"{side.peak_bytes / 2**30:.2f} GiB" for side in (ours, peer)]
            print(f"| {' | '.join(cells)} |", flush=True)


def make_job(options: argparse.Namespace, name: str, folder: Path) -> w.Job:
    """The job has one step more than are run, so that no side ends or saves its result in a step that is timed."""
    rows = w.rows(w.WORKLOADS[name], options.data, options.steps + 2)
    return w.Job(w.WORKLOADS[name], options.model, options.dtype, rows, folder / "run", not options.frozen_experts)


def make_side(options: argparse.Namespace, name: str, kind: str, folder: Path, memory_limit: int | None) -> Side:
    if kind == "trl":
        arguments = [*sys.argv[1:], "--workloads", name, "--run-trl-in", str(folder)]
        return Side([sys.executable, "-m", "benchmarks.throughput", *arguments], folder, os.environ)
    recipe = write_recipe(make_job(options, name, folder), folder, memory_limit)
    source = {} if kind in ("ours", "busy") else {"PYTHONPATH": str(Path(kind, "src").resolve())}
    command = [sys.executable, "-m", "trimtab", "train", str(recipe)]
    return Side(command, folder, os.environ | source, is_busy=kind == "busy")


def write_recipe(job: w.Job, folder: Path, memory_limit: int | None) -> Path:
    workload, count = job.workload, len(job.rows)
    # trimtab shuffles the rows. To give all sides one order, each is put where the shuffle will look for it.
    rows = {row_at(index, count, seed=0): row for index, row in enumerate(job.rows)}
    (folder / "rows.jsonl").write_text("\n".join(json.dumps(rows[number]) for number in range(count)))
    recipe: dict = {
        "model": str(Path(job.model).resolve()) if Path(job.model).is_dir() else job.model,
        "data": {"train": "rows.jsonl", "overlong": "error"},
        "algorithm": {"name": workload.algorithm, "rows_per_step": workload.rows_per_step},
        "tuning": {"rank": w.RANK, "alpha": w.ALPHA, "dtype": job.dtype},
        "optimizer": {"lr": w.LEARNING_RATE},
        "run": {"dir": str(job.folder), "epochs": 1, "save_every": count},
        "resources": {"device": "cpu", "memory_limit": memory_limit},
    }
    if not job.adapts_experts:
        recipe["tuning"]["expert_rank"] = 0
    if workload.algorithm == "grpo":
        recipe["algorithm"]["group_size"] = w.GROUP_SIZE
        recipe |= {"reward": f"{w.__file__}:hash_reward", "sampling": {"max_new_tokens": workload.new_tokens}}
    (folder / "recipe.json").write_text(json.dumps(recipe))
    return folder / "recipe.json"


def step_tokens(workload: w.Workload, side: Side) -> list[int]:
    """Return the tokens in the loss of each timed step."""
    key = "completion_tokens" if workload.algorithm == "grpo" else "trained_tokens"
    return [line[key] for line in side.metrics()[1 : len(side.seconds)]]


def step_rates(workload: w.Workload, side: Side) -> list[float]:
    return [tokens / seconds for tokens, seconds in zip(step_tokens(workload, side), side.seconds[1:], strict=True)]


def rate(workload: w.Workload, side: Side) -> float:
    return sum(step_tokens(workload, side)) / sum(side.seconds[1:])


def check_same_rows(workload: w.Workload, ours: Side, peer: Side) -> None:
    """Compare the prompts, or else the token counts. TRL also trains on the line break after an end-of-turn token."""
    if workload.algorithm == "grpo":
        samples = (ours.folder / "run/samples.jsonl").read_bytes().split(b"\n")[:-1][:: w.GROUP_SIZE]
        stored = (ours.folder / "rows.jsonl").read_bytes().splitlines()
        expected = [json.loads(stored[row_at(index, len(stored), seed=0)])["prompt"] for index in range(len(samples))]
        if [json.loads(sample)["prompt"] for sample in samples] != expected:
            sys.exit("The rows came in another order than the peer's.")
        return
    answers = {"sft": 1, "dpo": 2}[workload.algorithm] * workload.rows_per_step
    extra = [b - a for a, b in zip(step_tokens(workload, ours), step_tokens(workload, peer), strict=True)]
    if not all(0 <= tokens <= answers for tokens in extra):
        sys.exit(f"The two sides did not learn the same rows: by step, the peer had {extra} more tokens.")


if __name__ == "__main__":
    main()
