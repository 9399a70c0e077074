"""The process's signal handling, standard streams, background threads, garbage collection and cache folder."""

import _thread
import gc
import os
import signal
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO, Self, TypeVar

T = TypeVar("T")

_MAX_DEFER_SECONDS = 20
_OBJECTS_PER_COLLECTION = 200_000
STOP_SIGNALS = tuple(getattr(signal, name) for name in ("SIGTERM", "SIGUSR1") if hasattr(signal, name))
"""The signals with which a scheduler asks a job to stop. It may send them twice, and to every process of the job."""


class Interrupts:
    """Turns Ctrl-C, SIGTERM and SIGUSR1 into KeyboardInterrupt, at a moment when the weights can be saved.

    While `must_defer` returns true, the interrupt waits for `raise_if_deferred`, so that a step that has begun to
    change the weights can finish. A second Ctrl-C or a long wait raises it anyway, and that step is lost. SIGUSR1 is
    an early warning, so its wait has no limit.
    """

    def __init__(self) -> None:
        self.must_defer: Callable[[], bool] = lambda: False
        self._received: set[int] = set()
        self._is_deferred = False
        self._timer: threading.Timer | None = None
        self._previous: dict[int, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():  # No other thread may handle signals.
            for number in (signal.SIGINT, *STOP_SIGNALS):
                # A program that calls trimtab may have its own use for SIGUSR1.
                if number in (signal.SIGINT, signal.SIGTERM) or not callable(signal.getsignal(number)):
                    self._previous[number] = signal.signal(number, self._handle)
        return self

    def __exit__(self, *_: object) -> None:
        self._stop_deferring()
        for number, handler in self._previous.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    @property
    def was_signaled(self) -> bool:
        return bool(self._received)

    @property
    def may_have_hit_children(self) -> bool:
        """Whether a signal has come that may also have ended the processes of rewards, tools and agents."""
        return not self._received.isdisjoint(STOP_SIGNALS)

    def raise_if_deferred(self) -> None:
        """Raise the interrupt if a signal has come. A user's function may have caught it the first time."""
        if self._received:
            self._stop_deferring()
            raise KeyboardInterrupt

    def _handle(self, number: int, _: object) -> None:
        is_first = not self._received
        self._received.add(number)
        if number == signal.SIGINT and self._is_deferred:
            self.raise_if_deferred()
        if is_first or number == signal.SIGINT:
            if not self.must_defer():
                raise KeyboardInterrupt
            self._is_deferred = True
        if self._is_deferred and not self._timer and number in (signal.SIGINT, signal.SIGTERM):
            self._timer = threading.Timer(_MAX_DEFER_SECONDS, _thread.interrupt_main)
            self._timer.daemon = True
            self._timer.start()

    def _stop_deferring(self) -> None:
        self._is_deferred = False
        if self._timer:
            self._timer.cancel()
            self._timer = None


@contextmanager
def stop_signals_blocked() -> Iterator[None]:
    """Block `STOP_SIGNALS` in this thread. A process that it starts meanwhile has them blocked for good."""
    if not hasattr(signal, "pthread_sigmask"):
        yield
        return
    before = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def in_background(function: Callable[..., T], *arguments: object) -> Future[T]:
    """Run a function on a daemon thread. At exit, Python would wait for an executor's thread, even a hung one."""
    future: Future[T] = Future()

    def work() -> None:
        try:
            future.set_result(function(*arguments))
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=work, daemon=True).start()
    return future


@contextmanager
def infrequent_gc() -> Iterator[None]:
    """Make Python's cyclic garbage collector run seldom inside the block, and restore its thresholds afterwards.

    Importing torch and transformers makes a great many objects that stay alive, and by default the collector scans
    them again and again. Do not use this around real tensors, which a reference cycle would keep for longer.
    """
    before = gc.get_threshold()
    if 0 < before[0] < _OBJECTS_PER_COLLECTION:  # Zero means that the program has turned collection off.
        gc.set_threshold(_OBJECTS_PER_COLLECTION)
    try:
        yield
    finally:
        gc.set_threshold(*before)


def cache_folder() -> Path:
    """Return the folder of trimtab's disk caches, which is always safe to delete."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "trimtab")


def take_standard_pipes() -> tuple[BinaryIO, BinaryIO]:
    """Return a child's pipes from and to its parent. The user's code then reads nothing, and prints to stderr."""
    incoming, outgoing = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    return incoming, outgoing
