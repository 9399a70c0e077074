"""A held-out score as a line of `evals.jsonl`."""

import json
import zlib
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from trimtab.core.records import EvalResult
from trimtab.runs.folder import RunFolder
from trimtab.runs.summary import ScoreSummary


class EvalLog:
    """The scores of a run that have one record. Lines with another record, or with none, are never read as scores."""

    def __init__(self, folder: RunFolder, record: Mapping[str, str]) -> None:
        self._folder, self.record = folder, dict(record)
        self.digest = f"{zlib.crc32(json.dumps(self.record, sort_keys=True).encode()):08x}"

    def read(self) -> dict[int, EvalResult]:
        return {line["step"]: _score(line) for line in self._lines() if line.get("record") == self.record}

    def latest_record(self) -> Mapping[str, str] | None:
        """The record of the last line. It is empty if that line has none, and None if there is no line."""
        lines = self._lines()
        return lines[-1].get("record", {}) if lines else None

    def append(self, step: int, score: EvalResult, change: EvalResult | None) -> None:
        line = {
            "step": step,
            **score_summary(score),
            "metric": score.metric,
            "lower_is_better": score.is_loss,
            "on_training_rows": score.on_training_rows,
            "unscored": score.unscored,
            "change": score_summary(change) if change else None,
            "others": {name: score_summary(other) for name, other in score.others.items()},
            "record": self.record,
            "settings": self.digest,
            "values": score.values,
            "weights": score.weights,
            "unscored_shares": score.unscored_shares,
            "extremes": score.extremes,
            "units": score.units,
        }
        self._folder.evals.append([line])

    def _lines(self) -> list[dict[str, Any]]:
        evals = self._folder.evals
        return [line for line in evals.read() if "values" in line] if evals.path.is_file() else []


def score_summary(score: EvalResult) -> ScoreSummary:
    return {"score": score.mean, "interval": score.interval, "count": score.count}


def _score(line: Mapping[str, Any]) -> EvalResult:
    same_names = ("values", "weights", "record", "on_training_rows", "unscored", "unscored_shares", "extremes")
    return replace(
        _from_brief(line, line["metric"]),
        is_loss=line["lower_is_better"],
        others={name: _from_brief(other, name) for name, other in line["others"].items()},
        **{name: line[name] for name in same_names},
        units=line.get("units", ()),
    )


def _from_brief(brief: Mapping[str, Any], metric: str) -> EvalResult:
    return EvalResult(brief["score"], brief["interval"] and tuple(brief["interval"]), brief["count"], metric)


_NAMES = {
    "rows": "the rows",
    "reward": "the reward",
    "environment": "the environment",
    "settings": "the settings",
    "model": "the starting model",
    "seed": "the seed",
    "platform": "the device or trimtab's version",
}
_BETWEEN_RUNS = ("rows", "reward", "environment", "settings")


def differences_within_run(one: Mapping[str, str], other: Mapping[str, str]) -> list[str]:
    """Name what differs between the records of two scores of one run. They can be compared if nothing does."""
    return [name for part, name in _NAMES.items() if one.get(part) != other.get(part)]


def differences_between_runs(one: Mapping[str, str], other: Mapping[str, str], *, is_loss: bool) -> list[str]:
    """As `differences`, for two runs. Their starting models may differ, unless the score is a loss."""
    parts = (*_BETWEEN_RUNS, "model") if is_loss else _BETWEEN_RUNS
    return differences_within_run(
        {part: one.get(part, "") for part in parts}, {part: other.get(part, "") for part in parts}
    )
