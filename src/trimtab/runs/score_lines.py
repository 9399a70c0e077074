"""A held-out score as a line of `evals.jsonl`."""

import zlib
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from trimtab.core.records import Score
from trimtab.recipe import schema
from trimtab.runs.folder import RunFolder


class ScoreLines:
    """Scores under other `eval` settings cannot be compared with these, so each line says which it had."""

    def __init__(self, folder: RunFolder, settings: schema.Eval) -> None:
        chosen = settings.model_dump_json(exclude={"every"}, exclude_defaults=True)
        self._folder, self.digest = folder, f"{zlib.crc32(chosen.encode()):08x}"

    def read(self) -> dict[int, Score]:
        lines = self._folder.evals.read() if self._folder.evals.path.is_file() else ()
        return {
            line["step"]: _score(line) for line in lines if line.get("settings") == self.digest and "values" in line
        }

    def append(self, step: int, score: Score, change: Score | None) -> None:
        line = {"step": step, **in_brief(score), "metric": score.metric, "lower_is_better": score.is_loss}
        line["change"] = in_brief(change) if change else None
        line["others"] = {name: in_brief(other) for name, other in score.others.items()}
        self._folder.evals.append([line | {"settings": self.digest, "values": score.values, "weights": score.weights}])


def in_brief(score: Score) -> dict[str, Any]:
    return {"score": score.mean, "interval": score.interval, "count": score.count}


def _score(line: Mapping[str, Any]) -> Score:
    others = {name: _from_brief(other, name) for name, other in line["others"].items()}
    rows = {"values": line["values"], "weights": line["weights"]}
    return replace(_from_brief(line, line["metric"]), is_loss=line["lower_is_better"], others=others, **rows)


def _from_brief(brief: Mapping[str, Any], metric: str) -> Score:
    return Score(brief["score"], brief["interval"] and tuple(brief["interval"]), brief["count"], metric)
