"""Compares the planner's tracer with the peak memory of GPU runs that others have published.

python -m benchmarks.published CSV CONFIGS_FOLDER

The CSV has one run per row. Its `config` column names the subfolder that has the model's config.json.
"""

import argparse
import csv
import re
import statistics
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig

from benchmarks.stock_step import NotModelledError, Step, peak_bytes
from trimtab.core.errors import first_line
from trimtab.core.text import plural, printable

Row = Mapping[str, str]

_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
_MEANINGS: dict[str, dict[str, Any]] = {
    "compile": {"no": None},
    "sharding": {"none": False, "fsdp1-full-shard": True, "fsdp2-full-shard": True},
    "offload": {"none": None},
    "optimizer_in_backward": {"no": None},
    "metric": {"allocated": None, "active": None},
    "method": {"full": False, "lora": True, "qlora": True},
    "weights_dtype": _DTYPES,
    "autocast": {"none": None, "bf16": torch.bfloat16, "fp16": torch.float16},
    "quantization": {"none": None, "nf4 (bitsandbytes)": "single", "nf4 double-quant (bitsandbytes)": "double"},
    # Where the variant is not stated, PyTorch's default on a GPU is taken.
    "optimizer": {"adamw-foreach": "foreach", "adamw": "foreach", "adamw-fused": "fused"},
    "checkpointing": {"none": False, "full": True},
    "attention": dict.fromkeys(("flash_attention_2", "flash_attention_3"), "shared_keys")
    | {"sdpa": "copied_keys", "": "copied_keys", "eager": "eager"},
    "loss": {"plain": False, "fused-linear": True},
}
"""For each column, the values that can be set up, and what each means for the step."""
_COLUMNS = (
    *("id", "config", "gpus", "complete", "implementation", "versions", "peak_gib", "micro_batch", "grad_accum"),
    *("seq_len", "lora_rank", "lora_targets", "lora_dropout", *_MEANINGS),
)


def is_strict(row: Row) -> bool:
    wanted = {"complete": "yes", "implementation": "transformers", "metric": "allocated", "gpus": "1"}
    return wanted.items() <= row.items()


def step_of(row: Row) -> Step:
    if row["complete"] != "yes":
        raise NotModelledError("the source does not give all the settings")
    for column, meanings in _MEANINGS.items():
        if row[column] not in meanings:
            raise NotModelledError(f"{column} = {row[column] or 'not stated'} is not modelled")
    meant = {column: meanings[row[column]] for column, meanings in _MEANINGS.items()}
    if (row["method"] == "qlora") != bool(meant["quantization"]):
        raise NotModelledError(f"method = {row['method']} contradicts quantization = {row['quantization']}")
    if _number(row, "gpus") > 1 and not meant["sharding"]:
        raise NotModelledError("several GPUs without sharding are not modelled")
    release = re.search(r"transformers (\d+)\.(\d+)", row["versions"])
    return Step(
        micro_batch=_number(row, "micro_batch"),
        tokens=_number(row, "seq_len"),
        dtype=meant["weights_dtype"],
        accumulates=_number(row, "grad_accum") > 1,
        autocast=meant["autocast"],
        lora=_adapter(row) if meant["method"] else None,
        four_bits=meant["quantization"],
        optimizer=meant["optimizer"],
        checkpointing=meant["checkpointing"],
        attention=meant["attention"],
        fused_loss=meant["loss"],
        shards=_number(row, "gpus"),
        transformers=(int(release[1]), int(release[2])) if release else None,
    )


def _adapter(row: Row) -> LoraConfig:
    if not (targets := row["lora_targets"].split()):
        raise NotModelledError("lora_targets is not stated")
    return LoraConfig(
        r=_number(row, "lora_rank"),
        target_modules="all-linear" if targets == ["all-linear"] else targets,
        lora_dropout=float(row["lora_dropout"] or 0),
    )


def _number(row: Row, column: str, kind: type = int) -> Any:
    if not re.fullmatch(r"\d+" if kind is int else r"\d+(\.\d+)?", row[column]) or not kind(row[column]):
        raise NotModelledError(f"{column} = {row[column] or 'not stated'} is not a positive number")
    return kind(row[column])


def compare(row: Row, configs: Path) -> tuple[float, float]:
    """Return the published and the traced peak, in GiB."""
    step, published = step_of(row), _number(row, "peak_gib", float)
    if not (configs / row["config"] / "config.json").is_file():
        raise NotModelledError(f"{configs / row['config']} has no config.json")
    try:
        return published, peak_bytes(configs / row["config"], step) / 2**30
    except NotModelledError:
        raise
    except Exception as error:
        raise NotModelledError(f"it cannot be traced ({first_line(error)[:160]})") from error


def report(title: str, rows: list[Row], configs: Path) -> None:
    errors, skipped = [], defaultdict(list)
    print(f"{title}\n\n| Run | Published, GiB | Traced, GiB | Error |\n|---|---:|---:|---:|")
    for row in rows:
        try:
            published, traced = compare(row, configs)
        except NotModelledError as reason:
            skipped[str(reason)].append(row["id"])
            continue
        errors.append(abs(error := traced / published - 1))
        print(printable(f"| {row['id']} | {published:.2f} | {traced:.2f} | {error:+.1%} |"), flush=True)
    if errors:
        share = f"{len(errors)} of {plural(len(rows), 'row')}"
        print(f"\nMedian error {statistics.median(errors):.1%}, worst {max(errors):.1%}, on {share}.")
    for reason, names in skipped.items():
        print(printable(f"\nSkipped, {reason} ({len(names)}): {', '.join(names)}."))
    print()


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("csv", type=Path, metavar="CSV")
    parser.add_argument("configs", type=Path, metavar="CONFIGS_FOLDER")
    options = parser.parse_args(arguments)
    try:
        with options.csv.open(encoding="utf-8-sig", newline="") as file:
            reader = csv.DictReader(file, restval="")
            rows, found = list(reader), reader.fieldnames or ()
    except (OSError, UnicodeDecodeError, csv.Error) as error:
        parser.error(f"{options.csv} cannot be read ({first_line(error)}). Give a CSV file in UTF-8.")
    if missing := [column for column in _COLUMNS if column not in found]:
        parser.error(f"{options.csv} lacks columns. Add: {', '.join(missing)}.")
    if not options.configs.is_dir():
        parser.error(f"{options.configs} is not a folder. Give the one that has a subfolder for each model.")
    strict = [row for row in rows if is_strict(row)]
    sharded = [row for row in rows if not is_strict(row) and is_strict(row | {"gpus": "1"})]
    others = [row for row in rows if not is_strict(row | {"gpus": "1"})]
    report("Strict rows: stock transformers on one GPU, all settings known, allocated memory.", strict, options.configs)
    report("The same on several GPUs, with FSDP's shards derived from the one-GPU trace.", sharded, options.configs)
    report("Other rows, traced with transformers' layers in place of the run's own.", others, options.configs)


if __name__ == "__main__":
    main()
