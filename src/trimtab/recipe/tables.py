"""Names that a recipe may use. Values are import strings, so that checking a name imports nothing."""

from pathlib import PurePath

REWARDS = {
    "exact": "trimtab.rewards.builtin:exact",
    "contains": "trimtab.rewards.builtin:contains",
    "regex": "trimtab.rewards.builtin:regex",
    "json": "trimtab.rewards.builtin:valid_json",
    "length": "trimtab.rewards.builtin:length",
    "math": "trimtab.rewards.math_answer:math_answer",
    "overlong": "trimtab.rewards.overlong:Overlong",
    "judge": "trimtab.rewards.judge:Judge",
}

ALGORITHMS = {
    "grpo": "trimtab.algorithms.policy_gradient:PolicyGradient",
    "ppo": "trimtab.algorithms.ppo:Ppo",
    "distill": "trimtab.algorithms.distillation:Distillation",
    "sft": "trimtab.algorithms.supervised:Sft",
    "dpo": "trimtab.algorithms.supervised:Dpo",
}

TRACKERS = {
    "tensorboard": "trimtab.runs.trackers.event_files:TensorBoard",
    "wandb": "trimtab.runs.trackers.weights_and_biases:WeightsAndBiases",
}
"""Each name is also that of its package, and of the extra that installs it."""

READERS = {
    ".jsonl": "trimtab.data.json_files:JsonFile",
    ".ndjson": "trimtab.data.json_files:JsonFile",
    ".json": "trimtab.data.json_files:JsonFile",
    ".csv": "trimtab.data.csv_files:CsvFile",
    ".tsv": "trimtab.data.csv_files:CsvFile",
    ".parquet": "trimtab.data.parquet_files:ParquetFile",
    ".xlsx": "trimtab.data.excel_files:ExcelFile",
}

COMPRESSIONS = (".gz", ".bz2", ".xz", ".zst")

GENERATED_ROWS = {
    "demo:train": "trimtab.data.demo:training_rows",
    "demo:eval": "trimtab.data.demo:held_out_rows",
}


def format_suffix(name: str) -> str:
    """The suffix that gives a file's format, in lower case: `.jsonl` for both a.jsonl and a.JSONL.gz."""
    path = PurePath(name.lower())
    return PurePath(path.stem).suffix if path.suffix in COMPRESSIONS else path.suffix
