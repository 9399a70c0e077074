"""Compares two workers that divide a random mixture's experts with one process and with FSDP2, in memory and speed.

python -m benchmarks.expert_parallel
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.random_models import save_tiny

SHAPE = {"num_hidden_layers": 4, "hidden_size": 512, "head_dim": 128, "moe_intermediate_size": 384}
SHAPE |= {"num_experts": 32, "num_experts_per_tok": 4}
"""A Qwen3 MoE of 79M parameters, of which 75M are in the experts."""
LAYOUTS = {
    "one": {"workers": 1},
    "experts": {"workers": 2, "expert_parallel": 2, "sharding": False},
    "experts+fsdp": {"workers": 2, "expert_parallel": 2, "sharding": True},
    "fsdp": {"workers": 2, "expert_parallel": 1, "sharding": True},
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--layouts", nargs="+", choices=LAYOUTS, default=["one", "experts", "fsdp"])
    parser.add_argument("--method", default="full")
    parser.add_argument("--steps", type=int, default=2, help="timed, after one that is not")
    options = parser.parse_args()
    print("| Layout | Tokens/s | Held, MiB | Predicted, MiB | Measured, MiB | Error |")
    print("|---|--:|--:|--:|--:|--:|", flush=True)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        save_tiny(folder / "model", "qwen3_moe", **SHAPE)
        texts = (" ".join(str(row * word * 7919 % 1000) for word in range(32)) for row in range(1, 65))
        rows = ({"prompt": f"Row {row}", "completion": text} for row, text in enumerate(texts))
        (folder / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)), encoding="utf-8")
        for layout in options.layouts:
            print(f"| {' | '.join([layout, *measure(folder, layout, options)])} |", flush=True)


def measure(folder: Path, layout: str, options: argparse.Namespace) -> list[str]:
    recipe = {
        "model": str(folder / "model"),
        "data": {"train": "rows.jsonl"},
        "algorithm": {"name": "sft", "rows_per_step": 8},
        "tuning": {"method": options.method},
        "run": {"dir": layout, "steps": options.steps + 1},
        "resources": {"device": "cpu"} | LAYOUTS[layout],
    }
    (folder / "recipe.json").write_text(json.dumps(recipe))
    command = [sys.executable, "-m", "benchmarks.cluster", "--run", str(folder / "recipe.json")]
    environment = os.environ | {"OMP_NUM_THREADS": "1", "MKL_NUM_THREADS": "1"}
    subprocess.run(command, env=environment, stdout=subprocess.DEVNULL, check=True)
    plan, summary = (json.loads((folder / layout / f"{file}.json").read_bytes()) for file in ("plan", "summary"))
    lines = list(map(json.loads, (folder / layout / "metrics.jsonl").read_bytes().splitlines()))[1:]
    speed = sum(line["trained_tokens"] for line in lines) / sum(line["seconds"] for line in lines)
    cells = [f"{speed:.0f}", f"{int((folder / 'held').read_text()) / 2**20:.0f}"]
    if not summary["worker_peak_bytes"]:
        return [*cells, "", "", ""]
    predicted, peak = plan["process_bytes"]["learner"], max(summary["worker_peak_bytes"].values())
    return [*cells, f"{predicted / 2**20:.0f}", f"{peak / 2**20:.0f}", f"{predicted / peak - 1:+.1%}"]


if __name__ == "__main__":
    main()
