"""Reads and writes `evals.jsonl`, and tells from their records whether two scores can be compared.

A score's record has a digest of each thing that produced it. `training/evaluator.py` computes them.
"""

import json
import zlib
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from trimtab.core.records import EvalResult
from trimtab.runs.folder import RunFolder
from trimtab.runs.summary import ScoreSummary

_RECORD_PARTS = {
    "rows": "the rows",
    "reward": "the reward",
    "environment": "the environment",
    "settings": "the settings",
    "model": "the starting model",
    "seed": "the seed",
    "platform": "the device or trimtab's version",
}


class EvalLog:
    """The scores in a run's `evals.jsonl` that have a given record. Lines with another record, or none, are ignored."""

    def __init__(self, folder: RunFolder, record: Mapping[str, str]) -> None:
        self._folder = folder
        self.record = dict(record)
        self.digest = _digest(self.record)

    def read(self) -> dict[int, EvalResult]:
        return {line["step"]: parse_eval_line(line) for line in self._lines() if line.get("record") == self.record}

    def line(self, step: int) -> dict[str, Any] | None:
        """Return a step's line as it is in the file, or None if the step has no score."""
        lines = [line for line in self._lines() if (line["step"], line.get("record")) == (step, self.record)]
        return lines[-1] if lines else None

    def latest_record(self) -> Mapping[str, str] | None:
        """Return the record of the last line. It is empty if that line has none, and None if there are no lines."""
        lines = self._lines()
        return lines[-1].get("record", {}) if lines else None

    def append(self, step: int, score: EvalResult, change: EvalResult | None) -> None:
        self._folder.evals.append([eval_line(step, replace(score, record=self.record), change)])

    def _lines(self) -> list[dict[str, Any]]:
        return [line for line in self._folder.evals.read() if "values" in line]


def eval_line(step: int, score: EvalResult, change: EvalResult | None) -> dict[str, Any]:
    """Return a line of `evals.jsonl`. `change` is the paired change since step 0."""
    return {
        "step": step,
        **score_summary(score),
        "metric": score.metric,
        "lower_is_better": score.is_loss,
        "on_training_rows": score.on_training_rows,
        "unscored": score.unscored,
        "change": score_summary(change) if change else None,
        "others": {name: score_summary(other) for name, other in score.others.items()},
        "record": dict(score.record),
        "settings": _digest(score.record),
        "values": score.values,
        "weights": score.weights,
        "unscored_shares": score.unscored_shares,
        "extremes": score.extremes,
        "units": score.units,
    } | _source_keys(score, change)


def _source_keys(score: EvalResult, change: EvalResult | None) -> dict[str, Any]:
    """Return the keys that a line has only if some held-out rows come from a named source."""
    changes = change.by_source if change else {}
    sources = {
        name: {
            **score_summary(part),
            "unscored": part.unscored,
            "change": score_summary(changes[name]) if name in changes else None,
            "others": {metric: score_summary(other) for metric, other in part.others.items()},
        }
        for name, part in score.by_source.items()
    }
    return {"sources": sources, "row_sources": score.row_sources} if sources else {}


def score_summary(score: EvalResult) -> ScoreSummary:
    return {"score": score.mean, "interval": score.interval, "count": score.count}


def differences_within_run(one: Mapping[str, str], other: Mapping[str, str]) -> list[str]:
    """Name what differs between the records of two scores of one run. They can be compared if nothing does."""
    return [name for part, name in _RECORD_PARTS.items() if one.get(part) != other.get(part)]


def differences_between_runs(one: Mapping[str, str], other: Mapping[str, str], *, is_loss: bool) -> list[str]:
    """Name what keeps the scores of two runs from being compared. The starting model matters only for a loss."""
    parts = ["rows", "reward", "environment", "settings"]
    if is_loss:
        parts.append("model")
    return [_RECORD_PARTS[part] for part in parts if one.get(part, "") != other.get(part, "")]


def _digest(record: Mapping[str, str]) -> str:
    return f"{zlib.crc32(json.dumps(dict(record), sort_keys=True).encode()):08x}"


def parse_eval_line(line: Mapping[str, Any]) -> EvalResult:
    """Return the score on a line of `evals.jsonl`. The lines of the first release lack some of the keys."""
    same_names = ("values", "weights", "record", "on_training_rows", "unscored_shares", "extremes", "units")
    return replace(
        _parse_summary(line, line["metric"]),
        is_loss=line["lower_is_better"],
        row_sources=line.get("row_sources", ()),
        by_source={name: _parse_summary(part, line["metric"]) for name, part in line.get("sources", {}).items()},
        **{name: line[name] for name in same_names if name in line},
    )


def _parse_summary(stored: Mapping[str, Any], metric: str) -> EvalResult:
    others = {name: _parse_summary(other, name) for name, other in stored.get("others", {}).items()}
    interval, unscored = stored["interval"] and tuple(stored["interval"]), stored.get("unscored", 0)
    return EvalResult(stored["score"], interval, stored["count"], metric, others=others, unscored=unscored)
