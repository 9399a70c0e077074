"""Reads two of a run's evaluations, and pairs their scores and their samples row by row."""

from collections import defaultdict
from dataclasses import dataclass, field

from pydantic import TypeAdapter

from trimtab.core.errors import InputError
from trimtab.core.records import EvalResult
from trimtab.evaluation.changed_rows import RowChange, row_changes
from trimtab.evaluation.comparison import ScoreComparison, compare_scores
from trimtab.runs.eval_log import EvalLog
from trimtab.runs.folder import RunFolder
from trimtab.studio.run_index import RunIndex
from trimtab.studio.run_reader.sample_line import SampleLine
from trimtab.studio.run_reader.tail import damage_warnings

_FILE = "eval_samples.jsonl"
_DAMAGE = (KeyError, IndexError, TypeError, ValueError, AttributeError, ArithmeticError)
_SUMMARY = TypeAdapter(tuple[str, float | None, tuple[float, float] | None])

SamplesByRow = dict[int, list[SampleLine]]


@dataclass(frozen=True)
class EvaluatedStep:
    """One evaluation, with the completions that the run still has of it."""

    step: int
    score: EvalResult
    samples: SamplesByRow


@dataclass(frozen=True)
class StepPair:
    """Two evaluations of one run, compared."""

    before: EvaluatedStep
    after: EvaluatedStep
    comparison: ScoreComparison
    rows: list[RowChange]

    def source_of(self, row: int) -> str | None:
        sources = self.after.score.row_sources
        return sources[row] if row < len(sources) else None


@dataclass
class HeldOutAnswers:
    """A run's evaluations that can be compared with its latest, and their completions."""

    runs: RunIndex
    name: str
    scores: dict[int, EvalResult] = field(init=False)
    warnings: list[str] = field(init=False, default_factory=list)

    def __post_init__(self) -> None:
        self._folder = RunFolder(self.runs.folder(self.name))
        self.runs.file(self.name, self._folder.evals.path.name)  # Refuses a link out of the runs' folder.
        try:
            self._log = EvalLog(self._folder, EvalLog(self._folder, {}).latest_record() or {})
            self.scores = dict(sorted(self._log.read().items()))
            for score in self.scores.values():
                for part in (score, *score.by_source.values()):
                    _SUMMARY.validate_python((part.metric, part.mean, part.interval), strict=True)
        except _DAMAGE:
            raise _damaged() from None
        self._samples = self._read_samples(_FILE)

    @property
    def steps_with_samples(self) -> list[int]:
        return [step for step in self.scores if step in self._samples]

    def pair(self, before: int, after: int) -> StepPair:
        old, new = (EvaluatedStep(step, self.scores[step], self._samples_of(step)) for step in (before, after))
        try:
            return StepPair(old, new, compare_scores(old.score, new.score), row_changes(old.score, new.score))
        except _DAMAGE:
            raise _damaged() from None

    def _samples_of(self, step: int) -> SamplesByRow:
        """The file has only the first, the best and the latest evaluation, but each checkpoint has a copy of it."""
        for saved in sorted(self._folder.checkpoints.steps()):
            if saved >= step and step not in self._samples:
                copy = self._folder.checkpoints.path(saved).relative_to(self._folder.path) / _FILE
                self._samples = self._read_samples(copy.as_posix()) | self._samples
        return self._samples.setdefault(step, {})

    def _read_samples(self, relative_path: str) -> dict[int, SamplesByRow]:
        by_step: dict[int, SamplesByRow] = defaultdict(dict)
        damaged_lines = 0
        if (path := self.runs.file(self.name, relative_path)).is_file():
            with path.open("rb") as file:
                for line in file:
                    if not (sample := SampleLine.parse(line)):
                        damaged_lines += not line.isspace()
                    elif sample.settings == self._log.digest:
                        by_step[sample.step].setdefault(sample.group, []).append(sample)
        self.warnings += damage_warnings(relative_path, damaged_lines, has_half_line=False)
        return dict(by_step)


def _damaged() -> InputError:
    return InputError("evals.jsonl is damaged: its scores cannot be paired row by row.", remedy="Restore it.")
