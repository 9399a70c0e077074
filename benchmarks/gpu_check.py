"""Checks the GPU path for correct numbers, and measures its speed. It needs no network, and ends within 9.5 minutes.

python -m benchmarks.gpu_check --out report.json          on a CUDA card
python -m benchmarks.gpu_check --out report.json --toy    anywhere, at toy size

For a machine where nothing can be installed, see benchmarks/gpu_bundle.py.
"""

import argparse
import json
import platform
import sys
import tempfile
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

import psutil

from benchmarks import gpu_numbers, gpu_runs, gpu_workloads
from benchmarks.gpu_worker import Check, Worker, best_device
from benchmarks.random_models import FAST
from trimtab import detect
from trimtab.hardware.machine import Device
from trimtab.hardware.process import set_allocator_options

_TOTAL_SECONDS = 540
"""With the start before it and the clean-up after it, the whole command stays under 10 minutes."""
_BYTES_PER_PROCESS = 5 * 2**30
"""A comparison, with the processes that it starts, takes less than this of the host's memory and of the GPU's."""


def comparisons(device: str, dtypes: list[str], folder: Path, *, toy: bool) -> dict[str, Check]:
    """Return the checks that measure no speed, the most important first. A run would choose the first of `dtypes`."""
    usual, *others = dtypes
    families = ["gemma3"] if toy else list(FAST)

    def numbers(dtype: str) -> dict[str, Check]:
        functions = {
            f"fast path, {dtype}": gpu_numbers.fast_against_stock,
            f"graphs, {dtype}": gpu_numbers.graphed_against_eager,
            f"turns, {dtype}": gpu_numbers.turns_against_learner,
        }
        return {name: partial(check, device, dtype, families, folder / name) for name, check in functions.items()}

    ordered: dict[str, Check] = {"doctor --full": gpu_runs.doctor_full}
    ordered["learning and resuming"] = partial(gpu_runs.learns_and_resumes, device, folder)
    ordered |= numbers(usual)
    for name, method in (("gradients, LoRA", "lora"), ("gradients, QLoRA", "qlora")):
        arguments = device, usual, ["llama", "qwen3"], folder / name, method
        ordered[name] = partial(gpu_numbers.fast_against_stock, *arguments)
    for name in gpu_runs.VARIANTS:
        ordered[f"learning, {name}"] = partial(gpu_runs.learns, device, folder, name)
    for dtype in others:
        ordered |= numbers(dtype)
    return ordered


def measurements(device: str, dtype: str, folder: Path, *, toy: bool) -> dict[str, Check]:
    """Return the checks that need the device to themselves, the most important first."""
    workloads = {name: w.shrunk() if toy else w for name, w in gpu_workloads.WORKLOADS.items()}
    measure = partial(gpu_workloads.measure, device, dtype, folder)
    new_lengths = partial(gpu_workloads.cost_of_new_lengths, device, dtype, folder)
    many_lengths = gpu_workloads.MANY_LENGTHS.shrunk() if toy else gpu_workloads.MANY_LENGTHS

    ordered: dict[str, Check] = {"workload reasoning": partial(measure, workloads.pop("reasoning"))}
    ordered["kernel timings"] = partial(gpu_workloads.time_kernels, device, dtype)
    ordered["new lengths, fast path"] = partial(new_lengths, many_lengths)
    ordered["new lengths, slow path"] = partial(new_lengths, replace(many_lengths, fast_path=False))
    for name, workload in workloads.items():
        ordered[f"workload {name}"] = partial(measure, workload)
    return ordered


def run_checks(
    stages: Sequence[tuple[Mapping[str, Check], int]],
    report: dict[str, Any],
    out: Path,
    *,
    total_seconds: float,
    seconds_per_check: float,
) -> bool:
    """Run each stage's checks on its number of processes, and return whether all passed.

    `out` is written again before and after each check.
    """
    deadline, lock = time.monotonic() + total_seconds, threading.Lock()
    results = {name: {"passed": False, "error": "It was not started."} for checks, _ in stages for name in checks}

    def record(name: str, result: dict[str, Any]) -> None:
        with lock:
            results[name] = result
            draft = out.with_name(f"{out.name}.partial")
            draft.write_text(json.dumps(report | {"checks": results}, indent=2))
            draft.replace(out)

    def run_one(worker: Worker, name: str, check: Check) -> None:
        start = time.monotonic()
        if start >= deadline:
            record(name, {"passed": False, "error": "No time was left for it. Run it with --only."})
            print(f"not run {name}", flush=True)
            return
        record(name, {"passed": False, "error": "It was started, and has not ended."})
        result = worker.run(check, seconds=min(seconds_per_check, deadline - start))
        record(name, result | {"seconds": round(time.monotonic() - start, 1)})
        verdict = "skipped" if "skipped" in result else "ok" if result["passed"] else "FAILED"
        cause = result.get("error", "").strip().rpartition("\n")[2]
        print(f"{verdict:7} {name} ({results[name]['seconds']} s) {cause}".rstrip(), flush=True)

    def work(pending: Iterator[tuple[str, Check]], threads: int | None) -> None:
        with closing(Worker(threads)) as worker:
            for name, check in pending:
                run_one(worker, name, check)

    for checks, processes in stages:
        pending = iter(list(checks.items()))
        with ThreadPoolExecutor(processes) as pool:
            for future in [pool.submit(work, pending, 1 if processes > 1 else None) for _ in range(processes)]:
                future.result()
    return all(result["passed"] for result in results.values())


def _side_by_side(gpu: Device | None) -> int:
    """Return how many comparisons run at once. Most of their time goes to compiling kernels, on one core each."""
    if gpu is None:
        return 1
    memory = min(psutil.virtual_memory().available, gpu.free_bytes or 0)
    return max(1, min(psutil.cpu_count() or 1, memory // _BYTES_PER_PROCESS))


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--out", type=Path, required=True, help="the JSON report")
    parser.add_argument("--toy", action="store_true", help="tiny shapes, on any device")
    parser.add_argument("--only", action="append", help="run the checks whose names hold this text; may be repeated")
    parser.add_argument(
        "--seconds",
        type=float,
        default=_TOTAL_SECONDS,
        help="the time for all checks, of which one may take half (default: %(default)s)",
    )
    options = parser.parse_args(arguments)
    if not options.out.parent.is_dir():
        parser.error(f"--out: there is no folder {options.out.parent}.")
    machine = detect()
    set_allocator_options(machine)  # As a run does, or the memory measured would not be a run's.
    device = best_device()
    if device != "cuda" and not options.toy:
        parser.error("torch finds no CUDA device. Add --toy to run at toy size.")

    # This process starts no CUDA context, which would take memory from the checks.
    gpu = machine.devices[0] if machine.devices and device != "cpu" else None
    dtypes = ["float32", "bfloat16", "float16"]
    if gpu:
        dtypes = [dtype for dtype in ("bfloat16", "float16", "float32") if dtype in (gpu.precisions or dtypes)]
    libraries = {name: version(name) for name in ("trimtab", "torch", "transformers", "peft")}
    report = {
        "device": gpu.name if gpu else device,
        "toy": options.toy,
        "versions": {"python": platform.python_version(), **libraries},
    }
    with tempfile.TemporaryDirectory() as folder:
        stages = [
            (comparisons(device, dtypes, Path(folder), toy=options.toy), _side_by_side(gpu)),
            (measurements(device, dtypes[0], Path(folder), toy=options.toy), 1),
        ]
        names = [name for checks, _ in stages for name in checks]
        for text in options.only or []:
            if not any(text in name for name in names):
                parser.error(f"--only: no check's name holds {text!r}. The checks are: {'; '.join(names)}.")
        chosen = {name for name in names if any(text in name for text in options.only or [""])}
        stages = [({name: checks[name] for name in checks if name in chosen}, count) for checks, count in stages]
        passed = run_checks(
            stages, report, options.out, total_seconds=options.seconds, seconds_per_check=options.seconds / 2
        )
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
