"""Follows `metrics.jsonl` and `evals.jsonl` while a run writes them, like `tail -f`. Each line is parsed once."""

import json
import math
import os
import threading
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray
from pydantic_core import from_json

from trimtab.core.text import plural

_BLOCK_BYTES = 2**20
_MIN_LINES_FOR_ARROW = 200
_MAX_METRICS = 256
_MAIN_METRICS = ("teacher_kl", "reward", "loss")  # A run trains for the first of these that it logs.

Column = NDArray[np.float64]


def parse_line(line: bytes) -> dict[str, Any] | None:
    """Return the record on a line, or None if the line is damaged."""
    try:
        try:
            record = from_json(line, cache_strings="keys")
        except ValueError:  # The fast parser refuses a lone surrogate, and a byte-order mark.
            record = json.loads(line)
    except (ValueError, RecursionError):
        return None
    return record if isinstance(record, dict) and type(record.get("step")) is int else None


def read_end(path: Path, max_bytes: int) -> str:
    """Return the last lines of a text file. It is "" unless the path leads to a plain file through no symbolic link."""
    with suppress(OSError, RuntimeError):
        if path.is_file() and path.resolve() == path:
            with path.open("rb") as file:
                start = file.seek(max(0, file.seek(0, os.SEEK_END) - max_bytes))
                text = file.read(max_bytes).decode(errors="replace")
            return (text.split("\n", 1)[-1] if start else text).strip()  # The first line may be cut.
    return ""


def damage_warnings(file: str, damaged_lines: int, has_half_line: bool) -> list[str]:
    warnings = [f"{file}: {plural(damaged_lines, 'damaged line')} left out."] if damaged_lines else []
    if has_half_line:
        warnings.append(f"{file} ends in a half-written line, which is left out.")
    return warnings


@dataclass(frozen=True)
class Curve:
    """A downsampled metric. Each point covers a range of steps, and has their mean, minimum and maximum."""

    steps: list[int]
    means: list[float]
    lows: list[float]
    highs: list[float]


class JsonlTail:
    """Reads the new lines of a JSON Lines file. It starts over if a resumed run has rewritten the file."""

    damaged_lines: int
    _offset: int
    _last_line: bytes

    def __init__(self, path: Path) -> None:
        self.path = path
        self.revision = 0  # It increases whenever the content changes.
        self._lock = threading.Lock()
        self._reset()

    def refresh(self) -> None:
        with self._lock:
            try:
                with self.path.open("rb") as file:
                    for lines in self._new_lines(file):
                        self._add_lines(lines)
            except FileNotFoundError:
                if self._offset:
                    self._reset()

    def _new_lines(self, file: BinaryIO) -> Iterator[list[bytes]]:
        file.seek(self._offset - len(self._last_line))
        if file.read(len(self._last_line)) != self._last_line:
            self._reset()
            file.seek(0)
        self.has_half_line = False
        while lines := file.readlines(_BLOCK_BYTES):
            if not lines[-1].endswith(b"\n"):
                self.has_half_line = bool(lines.pop().strip())
            if lines:
                self._offset += sum(map(len, lines))
                self._last_line = lines[-1]
                yield lines
                self.revision += 1
            file.seek(self._offset)
            if self.has_half_line or not lines:
                return

    def _reset(self) -> None:
        self._offset, self._last_line = 0, b""
        self.damaged_lines, self.has_half_line = 0, False
        self.revision += 1

    def _add_lines(self, lines: list[bytes]) -> None:
        parsed = [parse_line(line) for line in lines if not line.isspace()]
        self.damaged_lines += parsed.count(None)
        self._add_records([record for record in parsed if record])

    def _add_records(self, records: list[dict[str, Any]]) -> None:
        raise NotImplementedError


class MetricsTail(JsonlTail):
    """Holds `metrics.jsonl` as a column of numbers for each metric."""

    def main_metric(self) -> str:
        """Return the name of the metric that the run trains for, or "" if it has logged none yet."""
        return next((name for name in _MAIN_METRICS if name in self.names()), "")

    def names(self) -> list[str]:
        with self._lock:
            return [name for name, parts in self._columns.items() if name != "step" and parts]

    def latest(self, name: str, count: int) -> list[float]:
        return self._points(name)[1, -count:].tolist()

    def last_step(self, name: str) -> int | None:
        """Return the latest step at which a metric has a value."""
        steps = self._points(name)[0]
        return int(steps[-1]) if len(steps) else None

    def curve(self, name: str, points: int) -> Curve:
        steps, values = self._points(name)
        if not len(steps):
            return Curve([], [], [], [])
        starts = np.arange(0, len(steps), math.ceil(len(steps) / points))
        sizes = np.diff(starts, append=len(steps))
        return Curve(
            [int(step) for step in steps[starts + sizes - 1]],
            np.add.reduceat(values / np.repeat(sizes, sizes), starts).tolist(),
            np.minimum.reduceat(values, starts).tolist(),
            np.maximum.reduceat(values, starts).tolist(),
        )

    def _points(self, name: str) -> Column:
        """Return a metric's steps and values, as an array of shape [2, points]."""
        with self._lock:
            if len(parts := self._columns.get(name, [])) > 1:
                parts[:] = [np.concatenate(parts, axis=1)]
            return parts[0] if parts else np.empty((2, 0))

    def _reset(self) -> None:
        super()._reset()
        self._columns: dict[str, list[Column]] = {}

    def _add_lines(self, lines: list[bytes]) -> None:
        suits_arrow = len(lines) >= _MIN_LINES_FOR_ARROW and self._columns
        if suits_arrow and (columns := _parse_with_arrow(lines, self._columns)):
            for name, values in columns.items():
                self._add_column(name, columns["step"], values)
        else:
            super()._add_lines(lines)

    def _add_records(self, records: list[dict[str, Any]]) -> None:
        steps = _column(records, "step")
        for name in sorted(set().union(*records)):
            if name in self._columns or len(self._columns) < _MAX_METRICS:
                self._add_column(name, steps, _column(records, name))

    def _add_column(self, name: str, steps: Column, values: Column) -> None:
        parts, pairs = self._columns.setdefault(name, []), np.stack([steps, values])
        if (is_finite := np.isfinite(pairs).all(axis=0)).any():
            parts.append(pairs[:, is_finite])


class EvalsTail(JsonlTail):
    """Holds the scores and intervals of `evals.jsonl`. Only the first and the latest evaluation are kept whole.

    It returns only those with the settings of the last line, because the others cannot be compared with it.
    """

    def lines(self, source: str | None = None) -> list[dict[str, Any]]:
        """Return a point for each step, in order: the score over all the rows, or over those of a named source."""
        with self._lock:
            by_step = dict(self._current.points.get(source, {}))
        return [by_step[step] for step in sorted(by_step)]

    def sources(self) -> list[str]:
        with self._lock:
            return [name for name in self._current.points if name is not None]

    def first_and_latest(self) -> tuple[dict[str, Any] | None, dict[str, Any] | None]:
        """Return the line of step 0, and that of the highest step."""
        with self._lock:
            return self._current.first, self._current.latest

    def _reset(self) -> None:
        super()._reset()
        self._by_settings: dict[str, _Evaluations] = {}
        self._current = _Evaluations()

    def _add_records(self, records: list[dict[str, Any]]) -> None:
        for record in records:
            if math.isfinite(_number(record["step"])):
                self._current = self._by_settings.setdefault(str(record.get("settings")), _Evaluations())
                self._current.add(record)


@dataclass
class _Evaluations:
    """The evaluations that have the same settings."""

    points: dict[str | None, dict[int, dict[str, Any]]] = field(default_factory=dict)
    """The points by source and step. The score over all the rows is under None."""
    first: dict[str, Any] | None = None
    latest: dict[str, Any] | None = None

    def add(self, record: dict[str, Any]) -> None:
        step, sources = record["step"], record.get("sources")
        if step == 0:
            self.first = record
        if not self.latest or step >= self.latest["step"]:
            self.latest = record
        for source, part in [(None, record), *(sources.items() if isinstance(sources, dict) else ())]:
            if isinstance(part, dict) and math.isfinite(score := _number(part.get("score"))):
                interval = part.get("interval")
                ends = [_number(end) for end in interval] if isinstance(interval, list) else []
                low, high = ends if len(ends) == 2 and math.isfinite(sum(ends)) else (score, score)
                self.points.setdefault(source, {})[step] = {"step": step, "score": score, "low": low, "high": high}


def _parse_with_arrow(lines: list[bytes], names: Iterable[str]) -> dict[str, Column] | None:
    """Parse lines with Arrow, which is over twice as fast. Return None unless they hold only numbers under `names`."""
    import pyarrow as pa  # A short run is not worth its 45 MiB.
    from pyarrow.json import ParseOptions, ReadOptions, read_json

    if not all(line.startswith(b"{") for line in lines):
        return None
    try:
        schema = pa.schema(dict.fromkeys(names, pa.float64()) | {"step": pa.int64()})
        options = ParseOptions(explicit_schema=schema, unexpected_field_behavior="error")
        table = read_json(pa.BufferReader(b"".join(lines)), ReadOptions(block_size=_BLOCK_BYTES // 8), options)
    except ValueError:
        return None
    if table.num_rows != len(lines) or table["step"].null_count:
        return None
    # `to_numpy` would import pandas, which takes as long as the whole file.
    rows = np.concatenate([np.asarray(batch.to_tensor(null_to_nan=True)) for batch in table.to_batches()])
    return dict(zip(schema.names, rows.T.astype(np.float64), strict=True))


def _column(records: list[dict[str, Any]], name: str) -> Column:
    values = [record.get(name) for record in records]
    try:
        return np.fromiter(values, np.float64, len(values))
    except (TypeError, ValueError, OverflowError):
        return np.array([_number(value) for value in values])


def _number(value: Any) -> float:
    return float(value) if isinstance(value, int | float) and abs(value) < 1e300 else math.nan
