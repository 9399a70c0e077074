"""Does the GPU path give the right numbers, and how fast? No network and no downloads; under 8 minutes.

python -m benchmarks.gpu_check --out report.json          on a CUDA card
python -m benchmarks.gpu_check --out report.json --toy    anywhere, at toy size
"""

import argparse
import gc
import json
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers

from benchmarks import gpu_numbers, gpu_workloads
from benchmarks.random_models import FAST
from trimtab import detect
from trimtab.hardware.devices import best_device
from trimtab.hardware.process import set_allocator_options

_LAST_START_SECONDS = 390


def checks(device: str, folder: Path, *, toy: bool) -> dict[str, Callable[[], dict[str, Any]]]:
    families = ["gemma3"] if toy else list(FAST)
    dtypes = ["float32", "bfloat16" if device != "cuda" or torch.cuda.is_bf16_supported(False) else "float16"]
    found = {}
    for dtype in dtypes:
        found[f"fast path, {dtype}"] = partial(gpu_numbers.fast_against_stock, device, dtype, families, folder)
        found[f"graphs, {dtype}"] = partial(gpu_numbers.graphed_against_eager, device, dtype, families, folder)
        found[f"turns, {dtype}"] = partial(gpu_numbers.turns_against_learner, device, dtype, families, folder)
    found["learning and resuming"] = partial(gpu_numbers.learns_and_resumes, device, folder)
    workloads = {name: w.shrunk() if toy else w for name, w in gpu_workloads.WORKLOADS.items()}
    measure = partial(gpu_workloads.measure, device, "float32" if device == "cpu" else dtypes[-1])
    found |= {f"workload {name}": partial(measure, workload) for name, workload in workloads.items()}
    found["memory, capped at 8 GiB"] = partial(measure, replace(workloads["small card"], cap_gib=8))
    for name in ("reasoning", "context"):
        found[f"baseline {name}"] = partial(measure, workloads[name], baseline=True)
    return found


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--out", type=Path, required=True, help="the JSON report")
    parser.add_argument("--toy", action="store_true", help="tiny shapes, on any device")
    parser.add_argument("--only", default="", help="run the checks whose names hold this text")
    options = parser.parse_args(arguments)
    set_allocator_options(detect())  # As a run does, or the memory measured would not be a run's.
    device = best_device()
    if device != "cuda" and not options.toy:
        parser.error("torch finds no CUDA device. Add --toy to run at toy size.")

    began, results = time.monotonic(), {}
    versions = {"torch": torch.__version__, "transformers": transformers.__version__}
    report = {
        "device": torch.cuda.get_device_name() if device == "cuda" else device,
        "toy": options.toy,
        "versions": versions,
        "checks": results,
    }
    with tempfile.TemporaryDirectory() as folder:
        chosen = {n: c for n, c in checks(device, Path(folder), toy=options.toy).items() if options.only in n}
        if not chosen:
            parser.error(f"no check's name holds {options.only!r}.")
        for name, check in chosen.items():
            start = time.monotonic()
            try:
                result = check() if start - began < _LAST_START_SECONDS else {"passed": False, "error": "out of time"}
            except Exception:  # One failure must not hide the others.
                result = {"passed": False, "error": traceback.format_exc()}
            results[name] = result | {"seconds": round(time.monotonic() - start, 1)}
            verdict = "skipped" if "skipped" in result else "ok" if result["passed"] else "FAILED"
            print(f"{verdict:7} {name}", flush=True)
            options.out.write_text(json.dumps(report, indent=2))
            gc.collect()
    return 0 if all(result["passed"] for result in results.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
