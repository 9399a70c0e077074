"""Answers about a model, from disk if they were traced before. Only a new question imports torch."""

from collections.abc import Callable
from dataclasses import asdict
from functools import cached_property
from typing import TYPE_CHECKING, Any

from trimtab.core.settings import ParallelDims
from trimtab.job.disk_cache import digest, disk_cached
from trimtab.job.job import ModelRole
from trimtab.models.families import Capabilities
from trimtab.planner.trace import queries as q

if TYPE_CHECKING:
    from trimtab.planner.trace.dry_run import Rehearsal


class Answers:
    def __init__(self, subject: ModelRole) -> None:
        self._subject = subject
        files = subject.files
        described = [*files.root.folder.glob("config.json"), *sorted(files.root.folder.glob("*.py"))]
        self._key = digest(
            [path.read_bytes() for path in described],
            files.adapter_config,
            subject.tuning,
            subject.optimizer.name,
            (subject.learner_config.keep_reference, subject.learner_config.entropy),
            (subject.role, subject.trust_remote_code, subject.device, subject.flash, subject.paths_off),
        )
        stats = disk_cached([self._key, "facts"], lambda: asdict(self._rehearsal.stats()))
        self._facts = q.ModelStats(**stats | {"capabilities": Capabilities(**stats["capabilities"])})

    def stats(self) -> q.ModelStats:
        return self._facts

    def learning(self, question: q.Learning) -> q.Learned:
        return q.Learned(**self._ask(question, lambda: asdict(self._rehearsal.learning(question))))

    def sampling(self, question: q.Sampling) -> q.Usage:
        return self._ask(question, lambda: self._rehearsal.sampling(question))

    def seeing(self, question: q.Seeing) -> q.Seen:
        return q.Seen(**self._ask(question, lambda: asdict(self._rehearsal.seeing(question))))

    def refusal(self, layout: ParallelDims) -> str | None:
        """Why the model cannot be split so."""
        return disk_cached([self._key, self._subject.files.name, layout], lambda: self._rehearsal.refusal(layout))

    def _ask(self, question: object, trace: Callable[[], Any]) -> Any:
        def attempt() -> Any:
            try:
                return trace()
            except q.UntraceableError as error:
                return str(error)

        if isinstance(answer := disk_cached([self._key, question], attempt), str):
            raise q.UntraceableError(answer)
        return answer

    @cached_property
    def _rehearsal(self) -> "Rehearsal":
        from trimtab.planner.trace.dry_run import Rehearsal

        return Rehearsal(self._subject)
