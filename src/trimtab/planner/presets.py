"""How much training each preset asks for, and how that is cut to a machine's memory and speed."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from trimtab.core.errors import InputError
from trimtab.core.plan import Plan
from trimtab.job.job import Job
from trimtab.planner.batch_search import BatchSearch
from trimtab.planner.layout_search import Spreading
from trimtab.planner.plan import make_plan
from trimtab.planner.prediction import Predictor


@dataclass(frozen=True)
class RunSize:
    method: str
    tokens: int
    """The longest completion in RL, and otherwise the longest row."""
    rows_per_step: int
    steps: int
    eval_rows: int
    """Held-out rows."""


@dataclass(frozen=True)
class Preset:
    seconds: int
    """What its steps should take, unless even the fewest take longer."""
    steps: tuple[int, int]
    """The fewest and the most."""
    epochs: int
    eval_rows: int
    rl: tuple[int, int]
    """Rows in a step, and tokens."""
    supervised: tuple[int, int]

    def full_size(self, *, samples: bool) -> RunSize:
        rows, tokens = self.rl if samples else self.supervised
        return RunSize("lora", tokens, rows, self.steps[0], self.eval_rows)


PRESETS = {
    "quick": Preset(600, (15, 30), epochs=1, eval_rows=32, rl=(2, 256), supervised=(8, 512)),
    "balanced": Preset(3600, (30, 200), epochs=2, eval_rows=100, rl=(8, 512), supervised=(16, 1024)),
    "thorough": Preset(8 * 3600, (60, 1000), epochs=4, eval_rows=300, rl=(16, 1024), supervised=(32, 2048)),
}
_FEWEST_ROWS = 2
_FEWEST_TOKENS = 64


@dataclass(frozen=True)
class FittedPreset:
    size: RunSize
    job: Job
    plan: Plan


def fit_preset(preset: Preset, wanted: RunSize, pose: Callable[[RunSize], Job]) -> FittedPreset:
    """The largest form of the preset that fits. Failing that, the shortest with LoRA, which has the most remedies."""
    chosen = paced = _paced(preset, wanted, pose)
    for size in _shrinking(paced):
        try:
            job = pose(size)
        except InputError:  # No row is this short, or the model cannot be held in 4 bits.
            continue
        could_fit = BatchSearch(Spreading(Predictor.of(job)).tightest()).might_fit()
        if could_fit and (plan := make_plan(job, suggest=False).plan).fits:
            chosen = replace(size, steps=_steps(preset, size, job.row_stats.train, plan.step_seconds))
            break
        if size.method == "lora":
            chosen = size
    job = pose(chosen)
    return FittedPreset(chosen, job, make_plan(job, suggest=False).plan)


def _paced(preset: Preset, size: RunSize, pose: Callable[[RunSize], Job]) -> RunSize:
    """A slow machine gets smaller steps rather than too few. Time needs no trace."""
    size = replace(size, rows_per_step=min(size.rows_per_step, pose(size).row_stats.train))
    while size.rows_per_step >= 2 * _FEWEST_ROWS:
        predictor = Predictor.of(pose(size))
        seconds = predictor.step_seconds(BatchSearch(predictor).fastest())
        if preset.steps[0] * seconds <= preset.seconds:
            break
        size = replace(size, rows_per_step=size.rows_per_step // 2)
    return size


def _shrinking(size: RunSize) -> Iterator[RunSize]:
    """Half the length is given up before 4 bits are used. The batch is left, since micro-batches absorb it."""
    lengths = [size.tokens >> shift for shift in range(4) if not shift or size.tokens >> shift >= _FEWEST_TOKENS]
    for stretch in (lengths[:2], lengths[2:]):
        for method in ("lora", "qlora"):
            yield from (replace(size, method=method, tokens=tokens) for tokens in stretch)


def _steps(preset: Preset, size: RunSize, rows: int, step_seconds: float) -> int:
    fewest, most = preset.steps
    enough = min(most, preset.epochs * rows / size.rows_per_step, preset.seconds / step_seconds)
    return max(fewest, 5 * math.floor(enough / 5))
