"""Logs each step's metrics and sample completions to the run folder, the screen and the experiment trackers."""

import logging
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from trimtab.core.progress import Progress, StepView
from trimtab.core.records import Batch, EvalResult, Metrics, StepReport
from trimtab.evaluation.samples import RECORDED_GROUPS_PER_STEP, sample_line, with_stored_images
from trimtab.hardware.machine import Device
from trimtab.hardware.memory import MemoryMonitor
from trimtab.hardware.metrics import read_machine_metrics
from trimtab.recipe.variables import Secrets
from trimtab.runs.files import ImageStore
from trimtab.runs.folder import RunFolder
from trimtab.runs.log import ROUTINE
from trimtab.runs.trackers import Trackers
from trimtab.training.health import HealthMonitor
from trimtab.training.step_format import StepFormat

log = logging.getLogger(__name__)

_CURVE_STEPS = 240


@dataclass(kw_only=True)
class MetricsLogger:
    """A run's logger. `write` stores what a step's checkpoint relies on, and `show` then reports the step."""

    folder: RunFolder
    steps: int
    step_format: StepFormat
    health: HealthMonitor
    trackers: Trackers
    progress: Progress
    secrets: Secrets
    memory: MemoryMonitor
    device: Device | None
    _bytes_outside_torch: int = 0

    def replay(self, steps_done: int, scores: dict[int, EvalResult]) -> None:
        """Bring the warnings and the display up to date with the steps from before the run was resumed."""
        for line in self.folder.metrics.read():
            self.health.trends.observe(line)
        self.health.observe_scores(scores)
        self._show_position(steps_done)

    def open_trackers(self, scores: dict[int, EvalResult]) -> None:
        """Open the trackers and replay the steps so far, with wall times reconstructed from their durations."""
        self.trackers.open(self.folder.summary["tracking_id"])
        if not self.trackers:
            return
        wall_time = time.time() - sum(line.get("seconds", 0) for line in self.folder.metrics.read())
        if 0 in scores:
            self.trackers.write(0, _eval_metrics(scores[0]), wall_time)
        for line in self.folder.metrics.read():
            step = line["step"]
            wall_time += line.get("seconds", 0)
            self.trackers.write(step, line | (_eval_metrics(scores[step]) if step in scores else {}), wall_time)

    def write(self, step: int, batch: Batch, report: StepReport, seconds: float) -> tuple[Metrics, StepView]:
        """Append a step to `metrics.jsonl` and `samples.jsonl`, and return the arguments for `show`."""
        rollout_seconds = sum(value for key, value in batch.metrics.items() if key.startswith("seconds/"))
        metrics = {
            "step": step,
            **report.metrics,
            **(self.health.signal.observe(batch) if self.health.signal else {}),
            **batch.metrics,
            # An update that overlaps with sampling has timed itself.
            "seconds/learn": report.metrics.get("seconds/learn", seconds - rollout_seconds),
            "seconds": seconds,
            **read_machine_metrics(self.device),
        }
        self._bytes_outside_torch = _bytes_outside_torch(metrics)
        metrics = self.secrets.hide(metrics)
        samples = self.secrets.hide(list(_sample_lines(step, batch, report, self.folder.images)))
        self.folder.samples.append(samples)
        self.folder.metrics.append([metrics])
        first = samples[0] if samples else {}
        view = StepView(seconds, self.step_format.figures(metrics), first.get("completion"), first.get("reward"))
        return metrics, view

    def show(self, metrics: Metrics, view: StepView) -> None:
        """Report a step on the screen, to the trackers and in the summary, with any new warnings."""
        step = metrics["step"]
        log.info("%s", self.step_format.line(metrics, self.steps), extra=ROUTINE)
        self.health.trends.observe(metrics)
        self._show_position(step)
        self.progress.show_step(view)
        self.trackers.write(step, metrics, time.time())
        warnings, failures = self.health.log_new_warnings(step), self.health.trends.failures
        self.folder.update_summary(steps=step, peak_bytes=self.peak_bytes(), warnings=warnings, **failures)

    def add_to_last_step(self, metrics: Metrics, added: Metrics) -> None:
        """Log the callbacks' numbers with the `metrics` of the step that was written last."""
        added = self.secrets.hide(added)
        if self.folder.metrics.last().get("step") == metrics["step"]:  # The user may have deleted lines.
            self.folder.metrics.replace_last(metrics | added)
        self.trackers.write(metrics["step"], added, time.time())

    def show_score(self, step: int, scores: dict[int, EvalResult]) -> None:
        self.trackers.write(step, _eval_metrics(scores[step]), time.time())
        self.health.observe_scores(scores)
        if step < self.steps:  # After the last step, the closing summary has the warnings.
            self.folder.update_summary(warnings=self.health.log_new_warnings(step))

    def peak_bytes(self) -> int:
        """Return the run's peak memory, including that from before it was resumed."""
        return max(self.memory.peak_bytes + self._bytes_outside_torch, self.folder.summary.get("peak_bytes") or 0)

    def _show_position(self, step: int) -> None:
        curve = self.health.trends.main_curve(_CURVE_STEPS)
        self.progress.set_position(step, self.steps, self.step_format.main_metric_label, curve)


def _eval_metrics(score: EvalResult) -> Metrics:
    scores = {"eval": score} | {f"eval/source/{name}": part for name, part in score.by_source.items()}
    return {f"{prefix}/{r.metric}": r.mean for prefix, part in scores.items() for r in (part, *part.others.values())}


def _bytes_outside_torch(metrics: Metrics) -> int:
    """Return the memory of a GPU's context and kernels, if the driver reports this process's total."""
    total, reserved = metrics.get("machine/process_bytes"), metrics.get("machine/reserved_bytes")
    return max(0, total - reserved) if total and reserved else 0


def _sample_lines(step: int, batch: Batch, report: StepReport, images: ImageStore) -> Iterator[dict[str, Any]]:
    for number, group in enumerate(batch.groups[:RECORDED_GROUPS_PER_STEP] if report.advantages else ()):
        for episode, advantage in zip(group.episodes, report.advantages[number], strict=True):
            yield with_stored_images(sample_line(step, number, episode, advantage), images)
