"""The presets of `trimtab init`, and how each is scaled down to a machine's memory and speed."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from trimtab.core.errors import InputError
from trimtab.core.plan import Plan
from trimtab.job.job import Job
from trimtab.planner.batch_search import BatchSearch
from trimtab.planner.layout_search import LayoutSearch
from trimtab.planner.plan import make_plan
from trimtab.planner.prediction import Predictor

_MIN_ROWS_PER_STEP = 2
_MIN_TOKENS = 64


@dataclass(frozen=True)
class RunSize:
    """The recipe values that a preset decides."""

    method: str
    tokens: int
    """The longest completion in RL, and otherwise the longest row."""
    rows_per_step: int
    steps: int
    eval_rows: int


@dataclass(frozen=True)
class Preset:
    """How much training a preset asks for, on a machine that is large and fast enough."""

    seconds: int
    """The time that training should take, unless even the fewest steps take longer."""
    steps: tuple[int, int]
    """The fewest and the most steps."""
    epochs: int
    eval_rows: int
    rl: tuple[int, int]
    """The rows per step and the token limit for RL. `supervised` is the same for SFT and DPO."""
    supervised: tuple[int, int]

    def full_size(self, *, samples: bool) -> RunSize:
        rows, tokens = self.rl if samples else self.supervised
        return RunSize("lora", tokens, rows, self.steps[0], self.eval_rows)


PRESETS = {
    "quick": Preset(600, (15, 30), epochs=1, eval_rows=32, rl=(2, 256), supervised=(8, 512)),
    "balanced": Preset(3600, (30, 200), epochs=2, eval_rows=100, rl=(8, 512), supervised=(16, 1024)),
    "thorough": Preset(8 * 3600, (60, 1000), epochs=4, eval_rows=300, rl=(16, 1024), supervised=(32, 2048)),
}


@dataclass(frozen=True)
class FittedPreset:
    """A preset's size on one machine, with the job and the plan at that size."""

    size: RunSize
    job: Job
    plan: Plan


def fit_preset(preset: Preset, wanted: RunSize, make_job: Callable[[RunSize], Job]) -> FittedPreset:
    """Return the largest size that fits, or else the shortest with LoRA, for which there are the most suggestions."""
    chosen = _fit_time(preset, wanted, make_job)
    for size in _smaller_sizes(chosen):
        try:
            job = make_job(size)
        except InputError:  # No row is this short, or the model cannot be quantized to 4 bits.
            continue
        might_fit = BatchSearch(LayoutSearch(Predictor.of(job)).tightest()).might_fit()
        if might_fit and (plan := make_plan(job, suggest=False).plan).fits:
            fewest, most = preset.steps
            for_epochs = preset.epochs * job.row_stats.train / size.rows_per_step
            steps = min(most, for_epochs, preset.seconds / plan.step_seconds)
            chosen = replace(size, steps=max(fewest, 5 * math.floor(steps / 5)))
            break
        if size.method == "lora":
            chosen = size
    job = make_job(chosen)
    return FittedPreset(chosen, job, make_plan(job, suggest=False).plan)


def _fit_time(preset: Preset, size: RunSize, make_job: Callable[[RunSize], Job]) -> RunSize:
    """Halve the rows per step until the fewest steps fit in the preset's time. This needs no trace."""
    size = replace(size, rows_per_step=min(size.rows_per_step, make_job(size).row_stats.train))
    while size.rows_per_step >= 2 * _MIN_ROWS_PER_STEP:
        predictor = Predictor.of(make_job(size))
        if preset.steps[0] * predictor.step_seconds(BatchSearch(predictor).fastest()) <= preset.seconds:
            break
        size = replace(size, rows_per_step=size.rows_per_step // 2)
    return size


def _smaller_sizes(size: RunSize) -> Iterator[RunSize]:
    """Yield the sizes to try, halving the length once before QLoRA. Micro-batches absorb any number of rows."""
    lengths = [size.tokens, *(size.tokens // parts for parts in (2, 4, 8) if size.tokens // parts >= _MIN_TOKENS)]
    for pair in (lengths[:2], lengths[2:]):
        for method in ("lora", "qlora"):
            yield from (replace(size, method=method, tokens=tokens) for tokens in pair)
