"""Measures a run's GGUF export in each type, and compares the quantized files with those of `llama-quantize`.

python -m benchmarks.gguf_export RUN

Each export runs in a process of its own, on Linux. Its time and memory exclude the imports. The error is the norm of
the difference from the f32 file, over the norm of the weights. With `--divergence TEXT`, `llama-perplexity` also gives
each file's mean KL divergence from the f32 file on that text. llama.cpp's programs must be on the PATH.
"""

import argparse
import json
import math
import multiprocessing
import re
import subprocess
import tempfile
import time
from pathlib import Path
from typing import Any

import gguf
import numpy as np

QUANTIZED = ("q8_0", "q4_k_m")


def memory_mib(field: str) -> float:
    return int(Path("/proc/self/status").read_text().partition(f"{field}:")[2].split()[0]) / 1024


def export(run: str, path: Path, quantize: str) -> dict[str, Any]:
    import trimtab.export.gguf.model_file  # noqa: F401
    from trimtab.commands.export import run_export

    idle, start = memory_mib("VmRSS"), time.perf_counter()
    report = run_export(run, to="gguf", out=str(path), quantize=quantize)
    seconds = time.perf_counter() - start
    return {"seconds": round(seconds, 1), "peak_mib": round(memory_mib("VmHWM") - idle), "update": report.lines[1]}


def relative_error(path: Path, exact_path: Path) -> float:
    exact = {tensor.name: tensor.data for tensor in gguf.GGUFReader(exact_path).tensors}
    error = total = 0.0
    for tensor in gguf.GGUFReader(path).tensors:
        weight = exact[tensor.name]
        error += np.square(gguf.dequantize(tensor.data, tensor.tensor_type) - weight).sum(dtype=np.float64)
        total += np.square(weight).sum(dtype=np.float64)
    return math.sqrt(error / total)


def perplexity(path: Path, logits: Path, *options: str) -> str:
    command = ["llama-perplexity", "-m", str(path), "-c", "256", "--chunks", "4", "--kl-divergence-base", str(logits)]
    return subprocess.run([*command, *options], check=True, capture_output=True, text=True).stdout


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run")
    parser.add_argument("--divergence", metavar="TEXT")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        exact, logits = Path(folder, "f32.gguf"), Path(folder, "logits")

        def report(path: Path, **figures: Any) -> None:
            figures |= {"mib": round(path.stat().st_size / 2**20), "error": round(relative_error(path, exact), 5)}
            if arguments.divergence and path == exact:
                perplexity(exact, logits, "-f", arguments.divergence)
            elif arguments.divergence:
                figures["kl"] = float(re.findall(r"Mean +KLD: +(\S+)", perplexity(path, logits, "--kl-divergence"))[0])
            print(json.dumps({"file": path.stem, **figures}), flush=True)

        for quantize in ("f32", "f16", *QUANTIZED):
            path = Path(folder, f"{quantize}.gguf")
            with multiprocessing.get_context("spawn").Pool(1) as process:
                report(path, **process.apply(export, (arguments.run, path, quantize)))
        for quantize in QUANTIZED:
            path, start = Path(folder, f"llama-quantize {quantize}.gguf"), time.perf_counter()
            subprocess.run(["llama-quantize", exact, path, quantize], check=True, capture_output=True)
            report(path, seconds=round(time.perf_counter() - start, 1))


if __name__ == "__main__":
    main()
