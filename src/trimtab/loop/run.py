"""A run's bookkeeping: where it stands, what it has recorded, and when it saves and evaluates."""

import logging
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from trimtab.core.interrupts import Interrupts
from trimtab.core.progress import Progress
from trimtab.core.protocols import Learners, Resumable
from trimtab.core.records import Batch, Metrics, Report, Score
from trimtab.core.text import format_number
from trimtab.hardware.machine import Device
from trimtab.hardware.memory import MemoryWatch
from trimtab.hardware.readings import readings
from trimtab.loop.scores import Scores
from trimtab.loop.signal_watch import SignalWatch
from trimtab.recipe import schema
from trimtab.recipe.variables import Secrets
from trimtab.runs.folder import RunFolder
from trimtab.runs.log import ROUTINE

log = logging.getLogger(__name__)

_GROUPS_RECORDED = 4


@dataclass
class Run:
    folder: RunFolder
    settings: schema.Run
    steps: int
    learners: Learners
    parts: Sequence[Resumable]
    """Whatever else has state to save."""
    scores: Scores | None
    progress: Progress
    interrupts: Interrupts
    secrets: Secrets
    memory: MemoryWatch
    device: Device | None
    watch: SignalWatch = field(default_factory=SignalWatch)
    done: int = 0
    before: Score | None = None
    _saved: int = 0
    _outside_torch: int = 0
    _updates_at_done: int = 0
    _saving: bool = False
    _step_began: float = 0.0
    _warned: set[str] = field(default_factory=set)

    def start(self, checkpoint: int) -> None:
        """Score the starting weights while they are still loaded, then move to the checkpoint, if there is one."""
        if self.scores:
            self.before = self.scores.at(0)
            self.folder.update_summary(eval_before=self.before.mean)
        if checkpoint:
            self.folder.checkpoints.load(checkpoint, self._everything())
            self.done = self._saved = checkpoint
            log.info("Resuming after step %d.", checkpoint)
        self.interrupts.must_wait = lambda: self._saving or not self._is_whole()
        self.progress.position(self.done, self.steps, self.watch.recent_rewards)
        self.evaluate_if_due()

    def remaining_steps(self) -> Iterator[int]:
        for step in range(self.done + 1, self.steps + 1):
            self.progress.activity("Training")
            self._step_began = time.perf_counter()
            yield step

    def record(self, step: int, batch: Batch, report: Report) -> None:
        seconds = time.perf_counter() - self._step_began
        learning = seconds - sum(value for key, value in batch.metrics.items() if key.startswith("seconds/"))
        metrics = {
            "step": step,
            **report.metrics,
            **(self.watch.observe(batch) if self._has_rewards(batch) else {}),
            **batch.metrics,
        }
        metrics |= {"seconds/learn": learning, "seconds": seconds} | readings(self.device)
        self._outside_torch = _outside_torch(metrics)
        samples = self.secrets.hide(list(_sample_lines(step, batch, report)))
        self.folder.samples.append(samples)
        self.folder.metrics.append([metrics])
        self.done, self._updates_at_done = step, self._updates()
        self.interrupts.raise_if_waiting()

        log.info("%s", _step_line(metrics, self.steps), extra=ROUTINE)
        self.progress.position(step, self.steps, self.watch.recent_rewards)
        if "signal_share" in metrics:
            self.progress.stepped(metrics, samples[0]["completion"], samples[0]["reward"])
        concerns = self.watch.concerns() if self.watch.has_seen_enough(step) else {}
        for kind in sorted(concerns.keys() - self._warned):
            self._warned.add(kind)
            log.warning("%s", concerns[kind])
        self.folder.update_summary(steps=step, peak_bytes=self.peak_bytes(), warnings=list(concerns.values()))

    def save_if_due(self) -> None:
        if self.done % self.settings.save_every == 0 or self.done == self.steps:
            self.save()
            self.interrupts.raise_if_waiting()

    def evaluate_if_due(self) -> None:
        if self.scores and self.scores.every and self.done % self.scores.every == 0:
            self.scores.at(self.done)

    def save(self) -> None:
        """Does nothing between two updates of one step: half a step is never saved."""
        if self.done > self._saved and self._is_whole():
            self.progress.activity("Saving")
            self._saving = True
            try:
                self.folder.sync_records()
                self.folder.checkpoints.save(self.done, self._everything(), self.settings.keep)
                self._saved = self.done
            finally:
                self._saving = False

    def peak_bytes(self) -> int:
        return max(self.memory.bytes + self._outside_torch, self.folder.summary.get("peak_bytes") or 0)

    def _has_rewards(self, batch: Batch) -> bool:
        return "reward" in batch.metrics and self.learners.teacher is None

    def _is_whole(self) -> bool:
        return self._updates() == self._updates_at_done

    def _updates(self) -> int:
        return sum(learner.updates for learner in self.learners.trained)

    def _everything(self) -> list[Resumable]:
        return [*self.learners.trained, self.watch, *self.parts]


def _outside_torch(metrics: Metrics) -> int:
    """A GPU's context and kernels, where the driver says what this process holds."""
    held, reserved = metrics.get("machine/process_bytes"), metrics.get("machine/reserved_bytes")
    return max(0, held - reserved) if held and reserved else 0


def _sample_lines(step: int, batch: Batch, report: Report) -> Iterator[dict[str, Any]]:
    for number, group in enumerate(batch.groups[:_GROUPS_RECORDED] if report.advantages else ()):
        for episode, advantage in zip(group.episodes, report.advantages[number], strict=True):
            yield {
                "step": step,
                "task_id": episode.task.id,
                "group": number,
                "prompt": episode.task.prompt,
                "completion": episode.text,
                "messages": episode.messages,
                "reward": episode.reward,
                "rewards": episode.rewards,
                "advantage": advantage,
                "finish_reason": episode.completion.finish_reason,
            }


def _step_line(metrics: Metrics, steps: int) -> str:
    if "signal_share" not in metrics:
        return f"step {metrics['step']}/{steps}  loss {metrics['loss']:.3f}  {metrics['seconds']:.1f} s"
    return (
        f"step {metrics['step']}/{steps}  reward {format_number(metrics['reward'])}  "
        f"signal {metrics['signal_share']:.0%}  solved {metrics['solved_share']:.0%}  "
        f"cut off {metrics['truncated_share']:.0%}  {metrics['seconds']:.1f} s  "
        f"{metrics['completion_tokens'] / metrics['seconds']:.0f} tokens/s"
    )
