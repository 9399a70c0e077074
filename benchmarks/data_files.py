"""Measures reading each data format at the usual size and at ten times that, and refusing decompression bombs.

Each figure comes from a process of its own: its CPU time after the imports, and its peak resident memory.

python -m benchmarks.data_files
"""

import argparse
import csv
import gzip
import json
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

Rows = list[dict[str, str]]

_FETCHES = 200


def write_json_lines(path: Path, rows: Rows, encoding: str = "utf-8") -> None:
    content = "".join(json.dumps(row) + "\n" for row in rows).encode(encoding)
    path.write_bytes(gzip.compress(content, 1) if path.suffix == ".gz" else content)


def write_json(path: Path, rows: Rows) -> None:
    path.write_text(json.dumps(rows))


def write_csv(path: Path, rows: Rows) -> None:
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([rows[0].keys(), *map(dict.values, rows)])


def write_parquet(path: Path, rows: Rows, group_rows: int | None = None) -> None:
    import pyarrow as pa
    import pyarrow.parquet as pq

    pq.write_table(pa.Table.from_pylist(rows), path, row_group_size=group_rows or len(rows), compression="zstd")


def write_workbook(path: Path, rows: Rows) -> None:
    import openpyxl

    book = openpyxl.Workbook(write_only=True)
    sheet = book.create_sheet()
    for cells in [rows[0].keys(), *map(dict.values, rows)]:
        sheet.append(list(cells))
    book.save(path)


def save_to_disk(path: Path, rows: Rows) -> None:
    import datasets

    datasets.disable_progress_bars()
    datasets.Dataset.from_list(rows).save_to_disk(path)


FORMATS: dict[str, tuple[str, Callable[[Path, Rows], None]]] = {
    "JSON Lines": ("a.jsonl", write_json_lines),
    "JSON Lines, gzip": ("a.jsonl.gz", write_json_lines),
    "JSON Lines, UTF-16": ("b.jsonl", partial(write_json_lines, encoding="utf-16")),
    "JSON array": ("a.json", write_json),
    "CSV": ("a.csv", write_csv),
    "Parquet, groups of 1,000 rows": ("a.parquet", partial(write_parquet, group_rows=1000)),
    "Parquet, one group": ("b.parquet", write_parquet),
    "Excel": ("a.xlsx", write_workbook),
    "`save_to_disk`": ("saved", save_to_disk),
}


def write_bombs(folder: Path) -> dict[str, Path]:
    (folder / "bomb.jsonl.gz").write_bytes(gzip.compress((b" " * 2**16 + b"\n") * 2**10) * 160)
    write_parquet(folder / "bomb.parquet", [{"prompt": "x" * 2**28}])
    (folder / "bomb.yaml").write_text(f"a: &a {'x' * 300_000}\nb: [{'*a, ' * 70_000}]\n")
    return {
        "10 GiB of blank lines in 11 MB of gzip": folder / "bomb.jsonl.gz",
        "A Parquet row of 256 MiB": folder / "bomb.parquet",
        "A 580 kB recipe whose aliases expand to 21 GB": folder / "bomb.yaml",
    }


def measure(path: Path) -> dict[str, float | bool]:
    """Read the file in this process. Linux keeps the parent's peak in `ru_maxrss`, so the peak is read from /proc."""
    from trimtab import InputError, Recipe
    from trimtab.data.index import RowIndex
    from trimtab.recipe.data import DataConfig

    if library := {".parquet": "pyarrow.parquet", ".xlsx": "openpyxl", "": "datasets"}.get(path.suffix):
        __import__(library)
    data, start = DataConfig(train=str(path)), time.process_time()
    try:
        if path.suffix == ".yaml":
            Recipe.load(path)
        rows = RowIndex(data.train, data, "data.train", lambda task: None)
    except InputError as error:
        figures = {"seconds": time.process_time() - start, "past_a_limit": "limit" in str(error)}
    else:
        indexed = time.process_time()
        for number in random.Random(0).choices(range(len(rows)), k=_FETCHES):
            rows[number]
        figures = {"seconds": indexed - start, "fetch_ms": 1e3 * (time.process_time() - indexed) / _FETCHES}
    peak_kib = int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0])
    return figures | {"peak_mib": peak_kib / 1024}


def measure_in_subprocess(path: Path) -> dict[str, float]:
    return json.loads(subprocess.check_output([sys.executable, "-m", "benchmarks.data_files", "--measure", path]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--rows", type=int, default=20_000, help="the usual size")
    parser.add_argument("--measure", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.measure:
        print(json.dumps(measure(options.measure)))
        return
    draw = random.Random(0).randbytes
    rows = [{"prompt": draw(80).hex(" ", 4), "answer": str(number)} for number in range(10 * options.rows)]
    with tempfile.TemporaryDirectory() as folder:
        print("| Format | Checking all rows, s | Fetching a row, ms | Peak, MiB |\n|---|--:|--:|--:|")
        for label, (name, write) in FORMATS.items():
            results = []
            for count in (options.rows, len(rows)):
                write(path := Path(folder, f"{count}-{name}"), rows[:count])
                results.append(measure_in_subprocess(path))
            formats = {"seconds": ".1f", "fetch_ms": ".2f", "peak_mib": ".0f"}
            cells = [" → ".join(format(result[key], spec) for result in results) for key, spec in formats.items()]
            print(f"| {label} | {' | '.join(cells)} |", flush=True)
        print("\n| Refused | After, s | Peak, MiB |\n|---|--:|--:|")
        for label, path in write_bombs(Path(folder)).items():
            result = measure_in_subprocess(path)
            if not result.get("past_a_limit"):
                sys.exit(f"{label} was not refused for its size.")
            print(f"| {label} | {result['seconds']:.1f} | {result['peak_mib']:.0f} |", flush=True)


if __name__ == "__main__":
    main()
