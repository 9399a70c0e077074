"""Learners and samplers as Ray workers: taking turns on the same devices, or each on its own."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from datetime import timedelta

from trimtab.cluster.remote import RemoteLearner, RemoteSampler, RemoteTeacher
from trimtab.cluster.rpc import WorkerHandle, call_all, retire
from trimtab.cluster.worker import Worker
from trimtab.cluster.worker_spec import WorkerRole
from trimtab.core.errors import TrimtabError
from trimtab.core.protocols import Learners, Sampler

_LEAVING_SECONDS = 25
_HURRIED_SECONDS = 3


class RayPlacement:
    def __init__(self, posts: Mapping[WorkerHandle, WorkerRole], roles: Collection[str], patience: timedelta) -> None:
        """`roles` are those of `Learners` that the workers hold."""
        self._everyone, self._patience = list(posts), patience
        self._learning = [member for member, post in posts.items() if post.rank is not None]
        self._sampling = [member for member, post in posts.items() if post.engine_devices]
        self._is_split = len(self._learning) < len(self._everyone)
        self._policy = RemoteLearner(self._learning, "policy")
        self.learners = Learners(
            self._policy,
            RemoteLearner(self._learning, "critic") if "critic" in roles else None,
            RemoteTeacher(self._learning, "teacher") if "teacher" in roles else None,
        )
        self._passed: int | None = None
        """The version of the weights that split samplers have."""
        self._overlaps = False

    @contextmanager
    def sampling(self) -> Iterator[Sampler]:
        if not self._is_split:
            call_all(self._learning, Worker.start_sampling)
        busy = self._sampling if self._is_split else self._learning
        try:
            yield RemoteSampler(self._sampling, self._patience)
        except BaseException:
            with suppress(TrimtabError):  # The first failure is the one to report.
                call_all(busy, Worker.stop_sampling)
            raise
        call_all(busy, Worker.stop_sampling)

    def sync_weights(self) -> None:
        """Samplers with devices of their own get a broadcast, and only if the weights have changed."""
        if not self._is_split:
            call_all(self._learning, Worker.sync_weights_locally)
        elif not self._overlaps and self._passed != self._policy.version:
            call_all([*self._learning, *self._sampling], Worker.broadcast_weights)
            self._passed = self._policy.version

    @contextmanager
    def overlapping(self) -> Iterator[bool]:
        if not self._is_split:
            yield False
            return
        self.sync_weights()
        # Another thread is about to step the learners, so from here on there is no whole step to save.
        self._policy.updates += 1
        self._overlaps = True
        try:
            yield True
        except BaseException:
            retire(self._everyone)  # That ends the other thread's wait.
            raise
        finally:
            self._overlaps = False

    def close(self, *, hurried: bool = False) -> None:
        """Workers that do not leave are killed afterwards. After a failure they may be busy with a long call."""
        with suppress(TrimtabError):
            call_all(self._everyone, Worker.leave, _HURRIED_SECONDS if hurried else _LEAVING_SECONDS)
