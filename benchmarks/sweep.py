"""Compares the step time of the planner's choice with that of pinned plans, under the same memory limit.

python -m benchmarks.sweep --data path/to/gsm8k/train.jsonl
"""

import argparse
import json
import subprocess
import tempfile
from pathlib import Path
from statistics import fmean

from benchmarks import workloads as w
from benchmarks.accuracy import Case, describe, train_command

_ALTERNATIVES = {
    None: [
        ("micro_batch_tokens=256",),
        ("micro_batch_tokens=512",),
        ("micro_batch_tokens=2048",),
        ("checkpointing=true",),
        ("sampling_copy=false",),
        ("parallel_episodes=8",),
    ],
    1900: [("micro_batch_tokens=1", "checkpointing=false"), ("checkpointing=true",), ("sampling_copy=false",)],
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--data", type=Path, default=Path("../shared/data/gsm8k/train.jsonl"), help="GSM8K problems")
    parser.add_argument("--steps", type=int, default=3, help="the first is dropped as warm-up")
    options = parser.parse_args()
    print("| Limit | Pinned | The plan | Seconds per step | Estimated |\n|--:|---|---|--:|--:|", flush=True)
    for limit, alternatives in _ALTERNATIVES.items():
        times = []
        for pins in [(), *alternatives]:
            case = Case(w.MODEL, "lora", "short", limit, 48, tuple(f"resources.{pin}" for pin in pins))
            with tempfile.TemporaryDirectory() as folder:
                command = train_command(case, options.data, Path(folder), options.steps)
                subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
                plan = json.loads(Path(folder, "run/plan.json").read_bytes())
                steps = Path(folder, "run/metrics.jsonl").read_bytes().splitlines()[1:]
            times.append(fmean(json.loads(line)["seconds"] for line in steps))
            cells = [str(limit or ""), ", ".join(f"`{pin}`" for pin in pins) or "Nothing", describe(plan["resources"])]
            print(f"| {' | '.join(cells)} | {times[-1]:.1f} | {plan['step_seconds']:g} |", flush=True)
        print(f"| | | The chosen plan over the best | {times[0] / min(times):.2f}× | |", flush=True)


if __name__ == "__main__":
    main()
