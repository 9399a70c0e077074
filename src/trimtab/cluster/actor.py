"""The Ray actor. It runs the driver's calls one at a time, on its process's main thread."""

import logging
import pickle
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from trimtab.cluster.remote_errors import RemoteError

if TYPE_CHECKING:
    from trimtab.cluster.worker import Worker


@dataclass(frozen=True)
class RpcResponse:
    value: Any
    fault: RemoteError | None
    peak_bytes: int
    logged: list[tuple[int, str]]
    """Level and text."""


class WorkerActor:
    """Calls and answers travel as bytes: Ray would hand over read-only arrays, which torch does not support."""

    def __init__(self) -> None:
        self._worker: Worker | None = None
        self._logged = _Collected()
        logger = logging.getLogger("trimtab")
        logger.setLevel(logging.INFO)
        logger.addHandler(self._logged)

    def call(self, function: bytes) -> bytes:
        value = fault = None
        try:
            from trimtab.cluster.worker import Worker  # Here, so that a broken installation is reported as any fault.

            self._worker = self._worker or Worker()
            value = pickle.loads(function)(self._worker)
        except Exception as error:
            fault = RemoteError.of(error)
        logged, self._logged.lines = self._logged.lines, []
        return pickle.dumps(RpcResponse(value, fault, self._worker.peak_bytes if self._worker else 0, logged))

    def shares(self, file: Path, content: bytes) -> bool:
        """Whether this node sees the driver's own file, and may write beside it. It needs no torch, so it is quick."""
        try:
            tempfile.TemporaryFile(dir=file.parent).close()
            return file.read_bytes() == content
        except OSError:
            return False


class _Collected(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self.lines: list[tuple[int, str]] = []

    def emit(self, record: logging.LogRecord) -> None:
        self.lines.append((record.levelno, record.getMessage()))
