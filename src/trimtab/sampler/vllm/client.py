"""Starts vLLM in a process of its own, and sends it calls and requests.

vLLM sets up torch.distributed, an allocator and logging for its whole process, and reads its settings from the
environment, so the trainer never imports it. It is a subprocess, since multiprocessing would import the user's main
script again.
"""

import asyncio
import itertools
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import AsyncGenerator, Callable, Sequence
from contextlib import suppress
from multiprocessing import Pipe
from pathlib import Path
from queue import SimpleQueue
from typing import Any

import psutil

from trimtab.core.errors import TrimtabError

_ENVIRONMENT = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_OFFLINE": "1",
    # Left to itself, vLLM finds its address by a route to a public DNS server, and its ranks listen there.
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_WORKER_MULTIPROC_METHOD": "spawn",
}
_NOT_INHERITED = (
    *("RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"),  # These describe the learners' process group.
    *("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"),  # Expandable segments do not work with vLLM's sleep mode.
)
_SHUTDOWN_SECONDS = 10
_LOG_TAIL_LINES = 25
_PROCESS_ENDED = object()


class VllmClient:
    """The trainer's end of the pipe to `VllmServer`. It sends (call id, method, args), and gets (call id, result)."""

    def __init__(self, engine_args: dict[str, Any], devices: Sequence[str]) -> None:
        self.folder = Path(tempfile.mkdtemp(prefix="trimtab-vllm-"))
        """A temporary folder for vLLM's log and the adapter's files."""
        self.is_alive = True
        self._call_ids = itertools.count()
        self._callbacks: dict[int, Callable[[Any], object]] = {}
        self._send_lock = threading.Lock()
        self._pipe, child_end = Pipe()
        with child_end, (self.folder / "vllm.log").open("wb") as log:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "trimtab.sampler.vllm.server", str(child_end.fileno()), str(self.folder)],
                env=_environment(devices),
                stdin=subprocess.PIPE,  # vLLM ends when this pipe closes, however the trainer ended.
                stdout=log,
                stderr=log,
                pass_fds=[child_end.fileno()],
                start_new_session=True,  # The trainer decides what Ctrl-C means.
            )
        threading.Thread(target=self._receive, name="vllm", daemon=True).start()
        try:
            self.call("start", engine_args)
        except BaseException:
            self.close()
            raise

    def call(self, method: str, *args: Any) -> None:
        """Call a method of `VllmServer`, and wait until it returns."""
        call_id, results = next(self._call_ids), SimpleQueue[Any]()
        self._callbacks[call_id] = results.put
        try:
            self._send(call_id, method, *args)
            if not self.is_alive or results.get() is _PROCESS_ENDED:
                raise self._error_from_log()
        finally:
            del self._callbacks[call_id]

    async def stream(self, prompt: list[int], params: dict[str, Any]) -> AsyncGenerator[tuple[int, float], None]:
        """Yield a completion's tokens with their log-probabilities. Closing the stream aborts the request."""
        call_id, results = next(self._call_ids), asyncio.Queue[Any]()
        loop = asyncio.get_running_loop()
        self._callbacks[call_id] = lambda result: loop.call_soon_threadsafe(results.put_nowait, result)
        finished = False
        try:
            self._send(call_id, "add_request", prompt, params)
            while not finished:
                if not self.is_alive or (result := await results.get()) is _PROCESS_ENDED:
                    raise self._error_from_log()
                tokens, finished = result
                for token in tokens:
                    yield token
        finally:
            del self._callbacks[call_id]
            if not finished:
                self._send(call_id, "abort_request")

    def close(self) -> None:
        """End vLLM, and return once its devices are free."""
        self.is_alive = False
        if self._process.returncode is not None:
            return
        leader = psutil.Process(self._process.pid)
        ranks = leader.children(recursive=True)
        assert self._process.stdin
        self._process.stdin.close()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(_SHUTDOWN_SECONDS)
        psutil.wait_procs(ranks, _SHUTDOWN_SECONDS)
        with suppress(ProcessLookupError):
            os.killpg(leader.pid, signal.SIGKILL)
        self._process.wait()
        shutil.rmtree(self.folder, ignore_errors=True)

    def _send(self, call_id: int, method: str, *args: Any) -> None:
        with self._send_lock, suppress(OSError):  # `_receive` reports the end of the process.
            self._pipe.send((call_id, method, args))

    def _receive(self) -> None:
        with suppress(EOFError, OSError):
            while True:
                self._deliver(*self._pipe.recv())
        self.is_alive = False
        for call_id in list(self._callbacks):
            self._deliver(call_id, _PROCESS_ENDED)

    def _deliver(self, call_id: int, result: Any) -> None:
        if callback := self._callbacks.get(call_id):
            with suppress(RuntimeError):  # The caller's event loop has closed.
                callback(result)

    def _error_from_log(self) -> Exception:
        path = self.folder / "vllm.log"
        lines = path.read_text(errors="replace").splitlines() if path.exists() else []
        if oom := next((line for line in lines if "OutOfMemoryError" in line or "Error: out of mem" in line), ""):
            return MemoryError(f"vLLM: {oom}")
        # When a rank fails, the cause is far above the end of the log, among that rank's lines.
        causes = [line for line in lines[:-_LOG_TAIL_LINES] if "Error: " in line and " ERROR " in line][:3]
        problem = "\n".join(["vLLM has stopped.", *causes, *lines[-_LOG_TAIL_LINES:]])
        return TrimtabError(problem, remedy="Fix what its log shows, or set sampling.engine to builtin.")


def _environment(devices: Sequence[str]) -> dict[str, str]:
    inherited = {name: value for name, value in os.environ.items() if name not in _NOT_INHERITED}
    mask = {"CUDA_VISIBLE_DEVICES": ",".join(devices)} if devices else {}
    return inherited | _ENVIRONMENT | mask | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
