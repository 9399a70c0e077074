"""Compares the peak memory of loading a model with the planner's prediction. It runs only on Linux.

python -m benchmarks.loading

The model has random weights, Qwen3's vocabulary, and an embedding table and an LM head of its own. Each load runs in a
fresh process on the CPU. The figures are what loading adds to the process's resident memory.
"""

import argparse
import multiprocessing
import tempfile
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM, logging

from trimtab.hardware.detection import detect
from trimtab.job.device_budget import device_budget
from trimtab.models.files import locate_model
from trimtab.models.loading import load_policy, tuned_skeleton
from trimtab.models.spec import read_model_spec
from trimtab.planner.memory import overheads
from trimtab.planner.trace.model_stats import compute_model_stats
from trimtab.recipe.resources import ResourcesConfig
from trimtab.recipe.schema import TuningConfig

MIB = 2**20
CASES = (
    ("qlora", "bfloat16", "bfloat16"),
    ("qlora", "bfloat16", "float16"),
    ("qlora", "float32", "bfloat16"),
    ("lora", "bfloat16", "bfloat16"),
    ("lora", "bfloat16", "float32"),
)
"""The tuning method, the checkpoint's dtype and the run's."""


@dataclass(frozen=True)
class Load:
    weight_bytes: int
    predicted_bytes: int
    measured_bytes: int


def save_model(folder: Path, stored: str, width: int = 1024) -> Path:
    shape = {"hidden_size": width, "intermediate_size": 3 * width, "num_attention_heads": 8, "num_key_value_heads": 2}
    config = AutoConfig.for_model("qwen3", vocab_size=151_936, num_hidden_layers=4, tie_word_embeddings=False, **shape)
    AutoModelForCausalLM.from_config(config, dtype=getattr(torch, stored)).save_pretrained(folder)
    return folder


def measure(folder: Path, method: str, dtype: str) -> Load:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(_load, folder, method, dtype).result()


def _load(folder: Path, method: str, dtype: str) -> Load:
    logging.disable_progress_bar()
    files = locate_model(str(folder), None, to_plan=True)
    spec = read_model_spec(files, False)
    tuning = TuningConfig(method=method, dtype=dtype, rank=16, alpha=32)
    stats = compute_model_stats(spec, tuned_skeleton(files, spec, tuning), tuning, "cpu")
    budget = device_budget(detect(), ResourcesConfig(device="cpu"), is_here=True)
    lines = overheads.of_phase("load", {"weights": stats.weight_bytes}, budget, stats)
    Path("/proc/self/clear_refs").write_text("5")  # This resets the kernel's record of the peak.
    before = _peak_resident_bytes()
    load_policy(files, spec, tuning, device="cpu", seed=0, longest=512)
    return Load(stats.weight_bytes, stats.weight_bytes + sum(lines.values()), _peak_resident_bytes() - before)


def _peak_resident_bytes() -> int:
    return 1024 * int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0])


def main() -> None:
    argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter).parse_args()
    logging.disable_progress_bar()
    print("| Tuning | Stored in | Run in | Weights, MiB | Predicted | Measured |\n|---|---|---|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as scratch:
        folders = {stored: save_model(Path(scratch, stored), stored) for stored in {case[1] for case in CASES}}
        for method, stored, dtype in CASES:
            load = measure(folders[stored], method, dtype)
            sizes = (load.weight_bytes, load.predicted_bytes, load.measured_bytes)
            print(f"| {method} | {stored} | {dtype} |", " | ".join(str(size // MIB) for size in sizes), "|", flush=True)


if __name__ == "__main__":
    main()
