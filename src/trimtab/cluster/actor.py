"""The Ray actor of one worker. It runs the driver's calls one at a time, on its process's main thread."""

import logging
import pickle
import signal
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from trimtab.cluster.remote_errors import RemoteError
from trimtab.core.runtime import STOP_SIGNALS

if TYPE_CHECKING:
    from trimtab.cluster.worker import ClusterWorker


@dataclass(frozen=True)
class RpcResponse:
    """The result or the error of one call, with the worker's peak memory and what it logged meanwhile."""

    value: Any
    error: RemoteError | None
    peak_bytes: int
    logs: list[tuple[int, str]]
    """The level and the text of each message."""


class WorkerActor:
    """Holds a `ClusterWorker`. Calls travel as pickled bytes, since Ray would hand torch read-only arrays."""

    def __init__(self) -> None:
        _ignore_blocked_signals()
        self._worker: ClusterWorker | None = None
        self._log_buffer = _LogBuffer()
        logger = logging.getLogger("trimtab")
        logger.setLevel(logging.INFO)
        logger.addHandler(self._log_buffer)

    def call(self, function: bytes) -> bytes:
        """Call a pickled function on the worker, and return the pickled `RpcResponse`."""
        value = remote_error = None
        try:
            # It is imported here so that a broken installation is reported like any other error.
            from trimtab.cluster.worker import ClusterWorker

            self._worker = self._worker or ClusterWorker()
            value = pickle.loads(function)(self._worker)
        except Exception as error:
            remote_error = RemoteError.of(error)
        logs, self._log_buffer.records = self._log_buffer.records, []
        return pickle.dumps(RpcResponse(value, remote_error, self._worker.peak_bytes if self._worker else 0, logs))

    def shares_file(self, file: Path, content: bytes) -> bool:
        """Return whether this node sees the driver's file and can write beside it. It imports no torch."""
        try:
            tempfile.TemporaryFile(dir=file.parent).close()
            return file.read_bytes() == content
        except OSError:
            return False


def _ignore_blocked_signals() -> None:
    """If Ray was started with the stop signals blocked, catch them instead. vLLM would inherit a blocked one."""
    if hasattr(signal, "pthread_sigmask"):
        for number in signal.pthread_sigmask(signal.SIG_BLOCK, ()).intersection(STOP_SIGNALS):
            signal.signal(number, lambda *_: None)
            signal.pthread_sigmask(signal.SIG_UNBLOCK, [number])


class _LogBuffer(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self.records: list[tuple[int, str]] = []

    def emit(self, record: logging.LogRecord) -> None:
        self.records.append((record.levelno, record.getMessage()))
