"""Reading a run's records while it writes them. Each line is parsed once."""

import json
import math
import threading
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray
from pydantic_core import from_json

_BLOCK_BYTES = 2**20
_MANY_LINES = 200
_MOST_METRICS = 256

Column = NDArray[np.float64]


def parse_line(line: bytes) -> dict[str, Any] | None:
    """None for a damaged one."""
    try:
        try:
            record = from_json(line, cache_strings="keys")
        except ValueError:  # The fast parser refuses a lone surrogate, and a byte-order mark.
            record = json.loads(line)
    except (ValueError, RecursionError):
        return None
    return record if isinstance(record, dict) and type(record.get("step")) is int else None


@dataclass(frozen=True)
class Curve:
    """A point stands for a stretch of steps, with their mean, least and greatest value."""

    steps: list[int]
    means: list[float]
    lows: list[float]
    highs: list[float]


class Followed:
    """A JSON Lines file that grows, and that a resumed run may cut back and write anew."""

    damaged: int
    _place: int
    _last: bytes

    def __init__(self, path: Path) -> None:
        self.path = path
        self.revision = 0
        """Rises whenever the content changes."""
        self._lock = threading.Lock()
        self._forget()

    def refresh(self) -> None:
        with self._lock:
            try:
                with self.path.open("rb") as file:
                    for lines in self._new_lines(file):
                        self._take_lines(lines)
            except FileNotFoundError:
                if self._place:
                    self._forget()

    def _new_lines(self, file: BinaryIO) -> Iterator[list[bytes]]:
        file.seek(self._place - len(self._last))
        if file.read(len(self._last)) != self._last:
            self._forget()
            file.seek(0)
        self.has_half_line = False
        while lines := file.readlines(_BLOCK_BYTES):
            if not lines[-1].endswith(b"\n"):
                self.has_half_line = bool(lines.pop().strip())
            if lines:
                self._place, self._last = self._place + sum(map(len, lines)), lines[-1]
                yield lines
                self.revision += 1
            file.seek(self._place)
            if self.has_half_line or not lines:
                return

    def _forget(self) -> None:
        self._place, self._last = 0, b""
        self.damaged, self.has_half_line = 0, False
        self.revision += 1

    def _take_lines(self, lines: list[bytes]) -> None:
        parsed = [parse_line(line) for line in lines if not line.isspace()]
        self.damaged += parsed.count(None)
        self._take([record for record in parsed if record])

    def _take(self, records: list[dict[str, Any]]) -> None:
        raise NotImplementedError


class Metrics(Followed):
    """`metrics.jsonl`, as a column of numbers for each metric."""

    def names(self) -> list[str]:
        with self._lock:
            return [name for name, parts in self._columns.items() if name != "step" and parts]

    def latest(self, name: str, count: int) -> list[float]:
        return self._joined(name)[1, -count:].tolist()

    def curve(self, name: str, points: int) -> Curve:
        steps, values = self._joined(name)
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

    def _joined(self, name: str) -> Column:
        """Its steps and its values."""
        with self._lock:
            if len(parts := self._columns.get(name, [])) > 1:
                parts[:] = [np.concatenate(parts, axis=1)]
            return parts[0] if parts else np.empty((2, 0))

    def _forget(self) -> None:
        super()._forget()
        self._columns: dict[str, list[Column]] = {}

    def _take_lines(self, lines: list[bytes]) -> None:
        if len(lines) >= _MANY_LINES and self._columns and (columns := _regular_columns(lines, self._columns)):
            for name, values in columns.items():
                self._add(name, columns["step"], values)
        else:
            super()._take_lines(lines)

    def _take(self, records: list[dict[str, Any]]) -> None:
        steps = _column(records, "step")
        for name in sorted(set().union(*records)):
            if name in self._columns or len(self._columns) < _MOST_METRICS:
                self._add(name, steps, _column(records, name))

    def _add(self, name: str, steps: Column, values: Column) -> None:
        parts, pairs = self._columns.setdefault(name, []), np.stack([steps, values])
        if (known := np.isfinite(pairs).all(axis=0)).any():
            parts.append(pairs[:, known])


class Evals(Followed):
    """`evals.jsonl`, without each row's value."""

    def lines(self) -> list[dict[str, Any]]:
        """By step. Only those with the latest record, since others cannot be compared with them."""
        with self._lock:
            return sorted(
                {
                    line["step"]: line for line in self._lines if line["settings"] == self._lines[-1]["settings"]
                }.values(),
                key=lambda line: line["step"],
            )

    def _forget(self) -> None:
        super()._forget()
        self._lines: list[dict[str, Any]] = []

    def _take(self, records: list[dict[str, Any]]) -> None:
        for record in records:
            step, score, interval = _number(record["step"]), _number(record.get("score")), record.get("interval")
            ends = [_number(end) for end in interval] if isinstance(interval, list) else []
            if math.isfinite(step + score):
                low, high = ends if len(ends) == 2 and math.isfinite(sum(ends)) else (score, score)
                figures = {"step": int(step), "score": score, "low": low, "high": high}
                self._lines.append(figures | {"settings": record.get("settings")})


def _regular_columns(lines: list[bytes], names: Iterable[str]) -> dict[str, Column] | None:
    """Over twice as fast as a line at a time. None unless each line holds a step, and only numbers of these names."""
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
