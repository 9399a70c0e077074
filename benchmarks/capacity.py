"""Predicts the largest model, and its longest context, that trains on one GPU. Nothing is measured.

python -m benchmarks.capacity CONFIGS_FOLDER

The folder has a subfolder with the config.json of each model that is tried.
"""

import argparse
from bisect import bisect_left
from pathlib import Path

from trimtab.core.errors import InputError
from trimtab.hardware.machine_spec import load_machine
from trimtab.job.defaults import fill_defaults
from trimtab.job.device_budget import device_budget
from trimtab.job.job import Job, RowStats
from trimtab.models.files import ModelFiles, locate_model
from trimtab.planner.batch_search import BatchSearch
from trimtab.planner.prediction import Predictor
from trimtab.recipe.schema import Recipe

LADDER = (
    *("Qwen--Qwen2.5-0.5B", "Qwen--Qwen2.5-1.5B", "Qwen--Qwen2.5-3B"),
    *("meta-llama--Llama-3.1-8B", "Qwen--Qwen2.5-32B", "meta-llama--Llama-3.1-70B"),
)
CARDS = {"8 GB": "rtx3070", "16 GB": "rtx4080-super", "24 GB": "rtx4090", "80 GB": "h100"}
METHODS = {"LoRA": "lora", "QLoRA": "qlora", "full": "full"}
CONTEXTS = (1024, 2048, 4096, 8192, 16384, 32768)
PROMPT = 256
ON_8_GB = ("meta-llama--Llama-3.1-8B", "Qwen--Qwen3-8B")
"""For these, the longest context with QLoRA on an 8 GB card is found to the nearest 1,024 tokens."""


def fits(files: ModelFiles, card: str, algorithm: str, method: str, context: int) -> bool:
    """Only the tightest plan is traced: if any plan fits, that one does."""
    sections = {"algorithm": {"name": algorithm}, "tuning": {"method": method}}
    rows = RowStats([0], 1000, 0, [context])
    if algorithm == "grpo":
        sections |= {"reward": "exact", "sampling": {"max_new_tokens": context - PROMPT}}
        rows = RowStats([PROMPT], 1000, 0)
    recipe = Recipe(model=files.name, data={"train": "demo:train"}, **sections)
    budget = device_budget(load_machine(card), recipe.resources, is_here=False)
    job = Job(fill_defaults(recipe, files, budget), files, rows, budget)
    predictor = Predictor.of(job)
    search = BatchSearch(predictor)
    if context > (predictor.stats.context or context) or not search.might_fit():
        return False
    return predictor.peak_bytes(search.tightest()) <= budget.capacity


def largest(ladder: list[ModelFiles], card: str, algorithm: str, method: str) -> str:
    for files in reversed(ladder):
        if fits(files, card, algorithm, method, CONTEXTS[0]):
            too_long = bisect_left(CONTEXTS, True, lo=1, key=lambda n: not fits(files, card, algorithm, method, n))
            return f"{files.folder.name.rpartition('--')[2]}, {CONTEXTS[too_long - 1] // 1024}K"
    return "none"


def longest_context(files: ModelFiles, card: str, algorithm: str, method: str) -> int:
    """Return the longest context that fits, as a multiple of the shortest one, or 0 if none fits."""
    contexts = range(CONTEXTS[0], CONTEXTS[-1] + 1, CONTEXTS[0])
    return CONTEXTS[0] * bisect_left(contexts, True, key=lambda n: not fits(files, card, algorithm, method, n))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("configs", type=Path, metavar="CONFIGS_FOLDER")
    folder = parser.parse_args().configs.absolute()
    names = dict.fromkeys((*LADDER, *ON_8_GB))
    try:
        models = {name: locate_model(str(folder / name), None, to_plan=True) for name in names}
    except InputError as error:
        parser.error(f"{error} {folder} needs a subfolder with config.json for each of: {', '.join(names)}.")
    ladder = [models[name] for name in LADDER]
    print("Predictions, not measurements: the largest model that trains, and its longest context in tokens.\n")
    print("| Training |", " | ".join(f"{size} (`{card}`)" for size, card in CARDS.items()), "|")
    print("|---" * (1 + len(CARDS)) + "|")
    for algorithm in ("grpo", "sft"):
        for label, method in METHODS.items():
            cells = [largest(ladder, card, algorithm, method) for card in CARDS.values()]
            print(f"| {algorithm.upper()}, {label} |", " | ".join(cells), "|", flush=True)
    print(
        f"\nModels tried: {', '.join(name.rpartition('--')[2] for name in LADDER)}. Contexts: powers of two from "
        f"{CONTEXTS[0]:,} to {CONTEXTS[-1]:,}; for GRPO, {PROMPT} of them are the prompt. Each cell is the tightest "
        "plan in bfloat16, with activations and optimizer state offloaded to a host that has room for them."
    )
    print("\n| QLoRA on 8 GB | SFT | GRPO |\n|---|--:|--:|")
    for name in ON_8_GB:
        lengths = [longest_context(models[name], CARDS["8 GB"], algorithm, "qlora") for algorithm in ("sft", "grpo")]
        print(f"| {name.rpartition('--')[2]} |", " | ".join(f"{tokens:,}" for tokens in lengths), "|", flush=True)


if __name__ == "__main__":
    main()
