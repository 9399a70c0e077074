"""Where a step's outcome goes: the run folder, the screen and the trackers."""

import logging
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from trimtab.core.progress import Progress, StepView
from trimtab.core.records import Batch, EvalResult, Metrics, StepReport
from trimtab.data.errors import RowError
from trimtab.data.images import preview_png
from trimtab.data.messages import ContentPart, map_image_parts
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

_GROUPS_RECORDED = 4
_STEPS_DRAWN = 240


@dataclass(kw_only=True)
class MetricsLogger:
    folder: RunFolder
    steps: int
    step_format: StepFormat
    health: HealthMonitor
    trackers: Trackers
    progress: Progress
    secrets: Secrets
    memory: MemoryMonitor
    device: Device | None
    _outside_torch: int = 0

    def catch_up(self, done: int, scores: dict[int, EvalResult]) -> None:
        """Go through the records of earlier starts."""
        for line in self.folder.metrics.read():
            self.health.trends.observe(line)
        self.health.observe_scores(scores)
        self._show_position(done)

    def open_trackers(self, scores: dict[int, EvalResult]) -> None:
        """Give the trackers the records so far. Those hold no time of day, so steps are laid end to end."""
        self.trackers.open(self.folder.summary["tracking_id"])
        if not self.trackers:
            return
        moment = time.time() - sum(line.get("seconds", 0) for line in self.folder.metrics.read())
        if 0 in scores:
            self.trackers.write(0, _tracked(scores[0]), moment)
        for line in self.folder.metrics.read():
            step, moment = line["step"], moment + line.get("seconds", 0)
            self.trackers.write(step, line | (_tracked(scores[step]) if step in scores else {}), moment)

    def write(self, step: int, batch: Batch, report: StepReport, seconds: float) -> tuple[Metrics, StepView]:
        """All that a checkpoint of the step relies on."""
        learning = seconds - sum(value for key, value in batch.metrics.items() if key.startswith("seconds/"))
        learning = report.metrics.get("seconds/learn", learning)  # Where it overlaps with sampling, it is timed.
        shares = self.health.signal.observe(batch) if self.health.signal else {}
        metrics = {"step": step, **report.metrics, **shares, **batch.metrics}
        metrics |= {"seconds/learn": learning, "seconds": seconds} | read_machine_metrics(self.device)
        metrics, self._outside_torch = self.secrets.hide(metrics), _outside_torch(metrics)
        samples = self.secrets.hide(list(_sample_lines(step, batch, report, self.folder.images)))
        self.folder.samples.append(samples)
        self.folder.metrics.append([metrics])
        sample = (samples[0]["completion"], samples[0]["reward"]) if samples else (None, None)
        return metrics, StepView(seconds, self.step_format.figures(metrics), *sample)

    def show(self, metrics: Metrics, view: StepView) -> None:
        step = metrics["step"]
        log.info("%s", self.step_format.line(metrics, self.steps), extra=ROUTINE)
        self.health.trends.observe(metrics)
        self._show_position(step)
        self.progress.show_step(view)
        self.trackers.write(step, metrics, time.time())
        warnings, failures = self.health.log_new_warnings(step), self.health.trends.failures
        self.folder.update_summary(steps=step, peak_bytes=self.peak_bytes(), warnings=warnings, **failures)

    def show_score(self, step: int, scores: dict[int, EvalResult]) -> None:
        self.trackers.write(step, _tracked(scores[step]), time.time())
        self.health.observe_scores(scores)
        if step < self.steps:  # The closing words have the warnings of the last.
            self.folder.update_summary(warnings=self.health.log_new_warnings(step))

    def peak_bytes(self) -> int:
        return max(self.memory.peak_bytes + self._outside_torch, self.folder.summary.get("peak_bytes") or 0)

    def _show_position(self, step: int) -> None:
        self.progress.set_position(
            step, self.steps, self.step_format.main_metric_label, self.health.trends.main_curve(_STEPS_DRAWN)
        )


def _tracked(score: EvalResult) -> Metrics:
    return {f"eval/{each.metric}": each.mean for each in (score, *score.others.values())}


def _outside_torch(metrics: Metrics) -> int:
    """A GPU's context and kernels, where the driver says what this process holds."""
    held, reserved = metrics.get("machine/process_bytes"), metrics.get("machine/reserved_bytes")
    return max(0, held - reserved) if held and reserved else 0


def _sample_lines(step: int, batch: Batch, report: StepReport, images: ImageStore) -> Iterator[dict[str, Any]]:
    def stored(part: ContentPart) -> ContentPart:
        try:
            return {"type": "image", "path": images.keep(part["image"], preview_png)}
        except RowError as error:  # It has already cost its episode.
            return {"type": "text", "text": f"[{error}]"}

    for number, group in enumerate(batch.groups[:_GROUPS_RECORDED] if report.advantages else ()):
        for episode, advantage in zip(group.episodes, report.advantages[number], strict=True):
            yield {
                "step": step,
                "task_id": episode.task.id,
                "group": number,
                "prompt": map_image_parts(episode.task.prompt, stored),
                "completion": episode.text,
                "messages": map_image_parts(episode.messages, stored),
                "reward": episode.reward,
                "rewards": episode.rewards,
                "advantage": advantage,
                "finish_reason": episode.finish_reason,
                **({"error": episode.error} if episode.error else {}),
            }
