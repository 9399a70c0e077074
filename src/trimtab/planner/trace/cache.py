"""Keeps the results of dry runs on disk, so that a repeated plan does not import torch."""

from collections.abc import Callable
from functools import cache, cached_property
from typing import TYPE_CHECKING, TypeVar

from trimtab.core.errors import InputError
from trimtab.core.settings import ParallelDims
from trimtab.cpu_kernels.build import library_path
from trimtab.job.disk_cache import digest, disk_cached
from trimtab.job.job import ModelRole
from trimtab.planner.trace import queries as q

if TYPE_CHECKING:
    from trimtab.planner.trace.dry_run import DryRun

_Result = TypeVar("_Result")
_ErrorFields = tuple[str, str | None, str | None]


class CachedDryRun:
    """A `MemoryEstimator` that starts a `DryRun` only for a query whose result is not in the disk cache."""

    def __init__(self, model: ModelRole) -> None:
        self._model = model
        folder = model.files.root.folder
        self._key = digest(
            [path.read_bytes() for path in (*folder.glob("config.json"), *sorted(folder.glob("*.py")))],
            (model.files.adapter_config, model.files.text_only),
            model.tuning,
            model.optimizer.name,
            (model.learner_config.keep_reference, model.learner_config.entropy, model.learner_config.trains),
            (model.role, model.trust_remote_code, model.device, model.has_flash_attention, model.paths_off),
            model.device == "cpu" and library_path() is not None,  # A plan for a GPU does not wait for the compiler.
        )
        self._layout_error = cache(self._find_layout_error)
        self.stats: q.ModelStats = disk_cached([self._key, "stats"], q.ModelStats, lambda: self._dry_run.stats)

    def learner_memory(self, query: q.LearnerQuery) -> q.LearnerMemory:
        return self._traced(query, q.LearnerMemory, lambda: self._dry_run.learner_memory(query))

    def sampler_memory(self, query: q.SamplerQuery) -> q.SamplerMemory:
        return self._traced(query, q.SamplerMemory, lambda: self._dry_run.sampler_memory(query))

    def vision_memory(self, query: q.VisionQuery) -> q.VisionMemory:
        return self._traced(query, q.VisionMemory, lambda: self._dry_run.vision_memory(query))

    def check_layout(self, dims: ParallelDims) -> None:
        """Raise `InputError` if the model cannot be split in this way."""
        if fields := self._layout_error(dims):
            problem, key, remedy = fields
            raise InputError(problem, key=key, remedy=remedy)

    def _find_layout_error(self, dims: ParallelDims) -> _ErrorFields | None:
        def check() -> _ErrorFields | None:
            try:
                self._dry_run.check_layout(dims)
            except InputError as error:
                return error.problem, error.key, error.remedy
            return None

        return disk_cached([self._key, self._model.files.name, dims], _ErrorFields | None, check)

    def _traced(self, query: object, result_type: type[_Result], trace: Callable[[], _Result]) -> _Result:
        """Return a trace's result. If it fails, the reason is cached in its place, and raised each time."""

        def attempt() -> _Result | str:
            try:
                return trace()
            except q.UntraceableError as error:
                return str(error)

        result = disk_cached([self._key, query], result_type | str, attempt)
        if isinstance(result, str):
            raise q.UntraceableError(result)
        return result

    @cached_property
    def _dry_run(self) -> "DryRun":
        from trimtab.planner.trace.dry_run import DryRun

        return DryRun(self._model)
