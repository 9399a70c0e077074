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
import time
from collections.abc import Mapping
from contextlib import closing
from dataclasses import replace
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

from benchmarks import gpu_numbers, gpu_runs, gpu_workloads
from benchmarks.gpu_worker import Check, Worker, best_device
from benchmarks.random_models import FAST
from trimtab import detect
from trimtab.hardware.process import set_allocator_options

_TOTAL_SECONDS = 540
"""With the start before it and the clean-up after it, the whole command stays under 10 minutes."""


def checks(device: str, dtypes: list[str], folder: Path, *, toy: bool) -> dict[str, Check]:
    """Return the checks, the most important first. The first of `dtypes` is the one that a run would choose."""
    usual, *others = dtypes
    families = ["gemma3"] if toy else list(FAST)
    workloads = {name: w.shrunk() if toy else w for name, w in gpu_workloads.WORKLOADS.items()}

    def numbers(dtype: str) -> dict[str, Check]:
        return {
            f"fast path, {dtype}": partial(gpu_numbers.fast_against_stock, device, dtype, families, folder),
            f"graphs, {dtype}": partial(gpu_numbers.graphed_against_eager, device, dtype, families, folder),
            f"turns, {dtype}": partial(gpu_numbers.turns_against_learner, device, dtype, families, folder),
        }

    measure = partial(gpu_workloads.measure, device, usual, folder)
    new_lengths = partial(gpu_workloads.cost_of_new_lengths, device, usual, folder)
    many_lengths = gpu_workloads.MANY_LENGTHS.shrunk() if toy else gpu_workloads.MANY_LENGTHS
    adapter = partial(gpu_numbers.fast_against_stock, device, usual, ["llama", "qwen3"], folder)

    ordered: dict[str, Check] = {"doctor --full": gpu_runs.doctor_full}
    ordered["learning and resuming"] = partial(gpu_runs.learns_and_resumes, device, folder)
    ordered |= numbers(usual)
    ordered["workload reasoning"] = partial(measure, workloads.pop("reasoning"))
    ordered["kernel timings"] = partial(gpu_workloads.time_kernels, device, usual)
    ordered["new lengths, fast path"] = partial(new_lengths, many_lengths)
    ordered["new lengths, slow path"] = partial(new_lengths, replace(many_lengths, fast_path=False))
    ordered["gradients, LoRA"] = partial(adapter, method="lora")
    ordered["gradients, QLoRA"] = partial(adapter, method="qlora")
    for name in gpu_runs.VARIANTS:
        ordered[f"learning, {name}"] = partial(gpu_runs.learns, device, folder, name)
    for dtype in others:
        ordered |= numbers(dtype)
    for name, workload in workloads.items():
        ordered[f"workload {name}"] = partial(measure, workload)
    return ordered


def run_checks(
    chosen: Mapping[str, Check], report: dict[str, Any], out: Path, *, total_seconds: float, seconds_per_check: float
) -> bool:
    """Run the checks in order, and return whether all passed. `out` is written again before and after each."""
    deadline = time.monotonic() + total_seconds
    results = {name: {"passed": False, "error": "It was not started."} for name in chosen}

    def record(name: str, result: dict[str, Any]) -> None:
        results[name] = result
        draft = out.with_name(f"{out.name}.partial")
        draft.write_text(json.dumps(report | {"checks": results}, indent=2))
        draft.replace(out)

    with closing(Worker()) as worker:
        for name, check in chosen.items():
            start = time.monotonic()
            if start >= deadline:
                record(name, {"passed": False, "error": "No time was left for it. Run it with --only."})
                print(f"not run {name}", flush=True)
                continue
            record(name, {"passed": False, "error": "It was started, and has not ended."})
            result = worker.run(check, seconds=min(seconds_per_check, deadline - start))
            record(name, result | {"seconds": round(time.monotonic() - start, 1)})
            verdict = "skipped" if "skipped" in result else "ok" if result["passed"] else "FAILED"
            cause = result.get("error", "").strip().rpartition("\n")[2]
            print(f"{verdict:7} {name} ({results[name]['seconds']} s) {cause}".rstrip(), flush=True)
    return all(result["passed"] for result in results.values())


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--out", type=Path, required=True, help="the JSON report")
    parser.add_argument("--toy", action="store_true", help="tiny shapes, on any device")
    parser.add_argument("--only", action="append", help="run the checks whose names hold this text; may be repeated")
    parser.add_argument(
        "--seconds",
        type=float,
        default=_TOTAL_SECONDS,
        help="the time for all checks, of which one may take a third (default: %(default)s)",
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
        chosen = checks(device, dtypes, Path(folder), toy=options.toy)
        for text in options.only or []:
            if not any(text in name for name in chosen):
                parser.error(f"--only: no check's name holds {text!r}. The checks are: {'; '.join(chosen)}.")
        if options.only:
            chosen = {name: check for name, check in chosen.items() if any(text in name for text in options.only)}
        passed = run_checks(
            chosen, report, options.out, total_seconds=options.seconds, seconds_per_check=options.seconds / 3
        )
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
