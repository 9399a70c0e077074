"""Compares two single-thread Ray workers with one single-thread process, in speed and in memory.

python -m benchmarks.cluster --data path/to/gsm8k/train.jsonl

A second table says where a step's time goes. "Training" is the CPU time of the thread that computes, and "other
threads" that of gloo and the memory monitor. For the rest of the step, a worker waits. A separate sampler counts
as a part of Ray.
"""

import argparse
import gc
import json
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import psutil

from benchmarks import workloads as w

WORKLOADS = w.WORKLOADS | {"wide": replace(w.WORKLOADS["short"], rows_per_step=8, new_tokens=48)}


@dataclass(frozen=True)
class Case:
    workload: str
    method: str
    sharding: bool = False
    sampler_devices: int = 0


CASES = [
    Case("sft", "lora"),
    Case("wide", "lora"),
    Case("short", "lora"),
    Case("sft", "full", sharding=True),
    Case("short", "full", sharding=True),
    Case("short", "lora", sampler_devices=1),
]
"""With a sampler of its own, one worker learns, and `staleness` is 1 on both sides."""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--data", type=Path, default=Path("../shared/data/gsm8k/train.jsonl"), help="GSM8K problems")
    parser.add_argument("--model", default=w.MODEL)
    parser.add_argument("--cases", type=int, nargs="+", default=range(len(CASES)), help="by number, from 0")
    parser.add_argument("--steps", type=int, default=3, help="timed, after one that is not")
    parser.add_argument("--memory-only", action="store_true", help="skip the runs in one process")
    parser.add_argument("--ceiling", action="store_true", help="also time two unrelated one-process runs at once")
    parser.add_argument("--run", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.run:
        train_and_count(options.run)
        return
    print(
        "| Workload | Tuning | Layout | One, tokens/s | Two, tokens/s | Ratio | Held | Predicted | Measured | Error |"
    )
    print("|---|---|---|--:|--:|--:|--:|--:|--:|--:|", flush=True)
    profile = []
    for case in (CASES[number] for number in options.cases):
        two = measure(case, options, alone=False)
        one = None if options.memory_only else measure(case, options, alone=True)
        layout = "a learner and a sampler" if case.sampler_devices else "FSDP2" if case.sharding else "data parallel"
        cells = [f"`{case.workload}`", case.method, layout]
        cells += (
            [f"{one['speed']:.1f}", f"{two['speed']:.1f}", f"{two['speed'] / one['speed']:.2f}×"] if one else [""] * 3
        )
        cells.append(f"{two['held'] / one['held']:.1%}" if one else f"{two['held'] / 2**20:.0f} MiB")
        pairs = two["memory"].values()
        cells += [", ".join(f"{pair[side] / 2**20:.0f}" for pair in pairs) for side in (0, 1)]
        cells.append(", ".join(f"{predicted / peak - 1:+.1%}" for predicted, peak in pairs))
        print(f"| {' | '.join(cells)} |", flush=True)
        runs = {"one process": one, layout: two}
        if options.ceiling:
            with ThreadPoolExecutor() as threads:
                pair = [threads.submit(measure, case, options, alone=True) for _ in range(2)]
            runs |= {
                f"one process, {name} of two": run.result() for name, run in zip(("first", "second"), pair, strict=True)
            }
        profile += [profile_row(case, name, run) for name, run in runs.items() if run]
    print("\n| Seconds per step | Tokens/s | Step | Sampling | Learning | Training | Other threads | Driver and Ray |")
    print("|---|--:|--:|--:|--:|--:|--:|--:|", *profile, sep="\n")


def profile_row(case: Case, name: str, run: dict) -> str:
    *workers, rest = run["cpu"]
    cells = [f"`{case.workload}`, {case.method}, {name}", f"{run['speed']:.1f}", *(f"{s:.2f}" for s in run["seconds"])]
    cells.append(", ".join(f"{thread:.2f}" for thread, _ in workers))
    cells.append(", ".join(f"{process - thread:.2f}" for thread, process in workers))
    return f"| {' | '.join(cells)} | {rest[1]:.2f} |"


def measure(case: Case, options: argparse.Namespace, *, alone: bool) -> dict:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        path = write_recipe(case, options.model, options.data, folder, options.steps + 1, alone=alone)
        command = [sys.executable, "-m", "benchmarks.cluster", "--run", str(path)]
        environment = os.environ | {"OMP_NUM_THREADS": "1", "MKL_NUM_THREADS": "1"}
        # Nothing watches the run from outside, since that would take time from two workers but not from one.
        done = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
        if done.returncode:
            sys.exit(done.stdout + done.stderr)
        plan, summary = (json.loads((folder / f"run/{file}.json").read_bytes()) for file in ("plan", "summary"))
        lines = list(map(json.loads, (folder / "run/metrics.jsonl").read_bytes().splitlines()))[1 : options.steps + 1]
        held = int((folder / "held").read_text())
        cpu = np.load(folder / "cpu.npy")
    tokens = sum(line.get("completion_tokens") or line["trained_tokens"] for line in lines)
    memory = {}
    for worker, peak in (summary["worker_peak_bytes"] or {}).items():
        role = "sampler" if worker.startswith("sampler") else "learner"
        memory[role] = max(memory.get(role, (0, 0)), (plan["process_bytes"][role], peak))
    seconds = [np.mean([line.get(key, 0) for line in lines]) for key in ("seconds", "seconds/sample", "seconds/learn")]
    cpu_per_step = (cpu[options.steps] - cpu[0]) / options.steps
    speed = tokens / options.steps / seconds[0]
    return {"speed": speed, "held": held, "memory": memory, "seconds": seconds, "cpu": cpu_per_step}


def write_recipe(case: Case, model: str, data: Path, folder: Path, steps: int, *, alone: bool) -> Path:
    workload = WORKLOADS[case.workload]
    steps += case.sampler_devices  # With staleness the last step samples nothing, so it is not timed.
    (folder / "rows.jsonl").write_text("\n".join(map(json.dumps, w.rows(workload, data, steps))), encoding="utf-8")
    layout = {"workers": 2 - case.sampler_devices, "sharding": case.sharding}
    recipe = {
        "model": model,
        "data": {"train": "rows.jsonl"},
        "algorithm": {"name": workload.algorithm, "rows_per_step": workload.rows_per_step},
        "tuning": {"method": case.method},
        "optimizer": {"lr": w.LEARNING_RATE},
        "run": {"dir": "run", "steps": steps},
        "resources": {"device": "cpu"} | ({"workers": 1} if alone else layout),
    }
    if workload.new_tokens:
        recipe |= {"reward": f"{w.__file__}:hash_reward", "sampling": {"max_new_tokens": workload.new_tokens}}
        recipe["algorithm"] |= {"group_size": w.GROUP_SIZE, "staleness": case.sampler_devices}
        recipe["resources"]["sampler_devices"] = 0 if alone else case.sampler_devices
    (folder / "recipe.json").write_text(json.dumps(recipe))
    return folder / "recipe.json"


def train_and_count(recipe: Path) -> None:
    """Train, and write down the CPU times after each step, and at the end the fullest learner's bytes of tensors."""
    import trimtab
    from trimtab.training.state import TrainState

    def live_bytes(_worker=None) -> int:
        import torch

        gc.collect()
        plain = (torch.Tensor, torch.nn.Parameter)  # A DTensor's shard is one of these.
        tensors = [item for item in gc.get_objects() if type(item) in plain and item.layout == torch.strided]
        tensors += [item._local_tensor for item in gc.get_objects() if type(item).__name__ == "DTensor"]
        storages = (tensor.untyped_storage() for tensor in tensors if not tensor.is_meta)
        return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())

    def own_cpu_seconds(_worker=None) -> tuple[float, float]:
        return time.thread_time(), time.process_time()

    def total_cpu_seconds() -> float:
        total = 0.0
        for process in (psutil.Process(), *psutil.Process().children(recursive=True)):
            with suppress(psutil.Error):
                total += sum(process.cpu_times()[:2])
        return total

    def on_learners(run, function) -> list:
        if workers := getattr(run.learners.policy, "_workers", None):
            from trimtab.cluster.rpc import call_all

            return call_all(workers, function)
        return [function()]

    def record_and_count(run, step, *outcome):
        record(run, step, *outcome)
        learners = on_learners(run, own_cpu_seconds)
        cpu_seconds.append([*learners, (0, total_cpu_seconds() - sum(process for _, process in learners))])
        if step == run.steps:
            np.save(recipe.parent / "cpu.npy", cpu_seconds)
            (recipe.parent / "held").write_text(str(max(on_learners(run, live_bytes))))

    cpu_seconds = []
    record, TrainState.record = TrainState.record, record_and_count
    trimtab.train(recipe)


if __name__ == "__main__":
    main()
