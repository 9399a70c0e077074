"""The placement on Ray. Samplers are colocated with the learners and take turns, or split onto devices of their own."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from datetime import timedelta

from trimtab.cluster.remote import RemoteLearner, RemoteSampler, RemoteTeacher
from trimtab.cluster.rpc import WorkerHandle, call_all, mark_unusable
from trimtab.cluster.worker import ClusterWorker
from trimtab.cluster.worker_spec import WorkerRole
from trimtab.core.errors import TrimtabError
from trimtab.core.protocols import Learners, Sampler

_SHUTDOWN_SECONDS = 25
_SHUTDOWN_SECONDS_AFTER_FAILURE = 3


class RayPlacement:
    """Tells the workers when to sample, learn and sync weights. It implements `core.protocols.Placement`."""

    def __init__(self, roles: Mapping[WorkerHandle, WorkerRole], models: Collection[str], timeout: timedelta) -> None:
        """`models` names the fields of `Learners` that the workers hold."""
        self._workers, self._timeout = list(roles), timeout
        self._learner_workers = [worker for worker, role in roles.items() if role.rank is not None]
        self._sampler_workers = [worker for worker, role in roles.items() if role.engine_devices]
        self._is_split = len(self._learner_workers) < len(self._workers)
        self._policy = RemoteLearner(self._learner_workers, "policy")
        self.learners = Learners(
            self._policy,
            RemoteLearner(self._learner_workers, "critic") if "critic" in models else None,
            RemoteTeacher(self._learner_workers, "teacher") if "teacher" in models else None,
        )
        self._synced_version: int | None = None
        """The version of the weights that split samplers have."""
        self._is_overlapping = False

    @contextmanager
    def sampling(self) -> Iterator[Sampler]:
        if not self._is_split:
            call_all(self._learner_workers, ClusterWorker.start_sampling)
        involved = self._sampler_workers if self._is_split else self._learner_workers
        try:
            yield RemoteSampler(self._sampler_workers, self._timeout)
        except BaseException:
            with suppress(TrimtabError):  # The first failure is the one to report.
                call_all(involved, ClusterWorker.stop_sampling)
            raise
        call_all(involved, ClusterWorker.stop_sampling)

    def sync_weights(self) -> None:
        """Colocated workers sync their weights locally. Split ones broadcast them, if they have changed."""
        if not self._is_split:
            call_all(self._learner_workers, ClusterWorker.sync_weights_locally)
        elif not self._is_overlapping and self._synced_version != self._policy.version:
            call_all([*self._learner_workers, *self._sampler_workers], ClusterWorker.broadcast_weights)
            self._synced_version = self._policy.version

    @contextmanager
    def overlapping(self) -> Iterator[bool]:
        if not self._is_split:
            yield False
            return
        self.sync_weights()
        # Another thread is about to update the learners, so from here on there is no whole step to save.
        self._policy.updates += 1
        self._is_overlapping = True
        try:
            yield True
        except BaseException:
            mark_unusable(self._workers)  # This ends the other thread's wait.
            raise
        finally:
            self._is_overlapping = False

    def close(self, *, after_failure: bool = False) -> None:
        """Ask the workers to shut down before they are killed. After a failure they may be stuck in a long call."""
        seconds = _SHUTDOWN_SECONDS_AFTER_FAILURE if after_failure else _SHUTDOWN_SECONDS
        with suppress(TrimtabError):
            call_all(self._workers, ClusterWorker.shutdown, seconds)
