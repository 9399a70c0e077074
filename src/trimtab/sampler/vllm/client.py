"""The trainer's side of vLLM's process.

vLLM sets up torch.distributed, an allocator and logging for its whole process, and reads its settings from the
environment, so the trainer never imports it. multiprocessing would import the user's main script again.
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
_LEARNERS_OWN = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")
_ALLOCATOR = ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF")
"""The trainer's choice of growing segments is not for the memory pools that vLLM sleeps with."""
_CLOSING_SECONDS = 10
_SHOWN_LINES = 25
_GONE = object()


class VllmClient:
    """Sends (number, method, arguments) to `vllm_engine.Engine`, and hears (number, answer)."""

    def __init__(self, options: dict[str, Any], devices: Sequence[str]) -> None:
        self.folder = Path(tempfile.mkdtemp(prefix="trimtab-vllm-"))
        self.is_alive = True
        self._numbers = itertools.count()
        self._listeners: dict[int, Callable[[Any], object]] = {}
        self._sending = threading.Lock()
        self._line, theirs = Pipe()
        with theirs, (self.folder / "vllm.log").open("wb") as log:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "trimtab.sampler.vllm.server", str(theirs.fileno()), str(self.folder)],
                env=_environment(devices),
                # vLLM ends when this pipe does, however the trainer went.
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # The trainer decides what Ctrl-C means.
            )
        threading.Thread(target=self._listen, name="vllm", daemon=True).start()
        try:
            self.call("start", options)
        except BaseException:
            self.close()
            raise

    def call(self, method: str, *arguments: Any) -> None:
        number, answers = next(self._numbers), SimpleQueue[Any]()
        self._listeners[number] = answers.put
        try:
            self._send(number, method, *arguments)
            if not self.is_alive or answers.get() is _GONE:
                raise self._failure()
        finally:
            del self._listeners[number]

    async def stream(self, prompt: list[int], settings: dict[str, Any]) -> AsyncGenerator[tuple[int, float], None]:
        """Tokens with their log-probabilities. Closing the stream drops the request."""
        number, answers, ended = next(self._numbers), asyncio.Queue[Any](), False
        loop = asyncio.get_running_loop()
        self._listeners[number] = lambda answer: loop.call_soon_threadsafe(answers.put_nowait, answer)
        try:
            self._send(number, "add", prompt, settings)
            while not ended:
                if not self.is_alive or (answer := await answers.get()) is _GONE:
                    raise self._failure()
                tokens, ended = answer
                for token in tokens:
                    yield token
        finally:
            del self._listeners[number]
            if not ended:
                self._send(number, "drop")

    def close(self) -> None:
        """Returns once the devices are free."""
        self.is_alive = False
        if self._process.returncode is not None:
            return
        leader = psutil.Process(self._process.pid)
        ranks = leader.children(recursive=True)
        assert self._process.stdin
        self._process.stdin.close()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(_CLOSING_SECONDS)
        psutil.wait_procs(ranks, _CLOSING_SECONDS)
        with suppress(ProcessLookupError):
            os.killpg(leader.pid, signal.SIGKILL)
        self._process.wait()
        shutil.rmtree(self.folder, ignore_errors=True)

    def _send(self, number: int, method: str, *arguments: Any) -> None:
        with self._sending, suppress(OSError):  # `_listen` reports the end of the process.
            self._line.send((number, method, arguments))

    def _listen(self) -> None:
        with suppress(EOFError, OSError):
            while True:
                self._tell(*self._line.recv())
        self.is_alive = False
        for number in list(self._listeners):
            self._tell(number, _GONE)

    def _tell(self, number: int, answer: Any) -> None:
        if listener := self._listeners.get(number):
            with suppress(RuntimeError):  # Its event loop has closed.
                listener(answer)

    def _failure(self) -> Exception:
        path = self.folder / "vllm.log"
        lines = path.read_text(errors="replace").splitlines() if path.exists() else []
        if shortage := next((line for line in lines if "OutOfMemoryError" in line or "Error: out of mem" in line), ""):
            return MemoryError(f"vLLM: {shortage}")
        # Where a rank fails, the cause is far above the end, among that rank's lines.
        causes = [line for line in lines[:-_SHOWN_LINES] if "Error: " in line and " ERROR " in line][:3]
        return TrimtabError(
            "\n".join(
                [
                    "vLLM has stopped. Mend what its log shows, or set sampling.engine to builtin.",
                    *causes,
                    *lines[-_SHOWN_LINES:],
                ]
            )
        )


def _environment(devices: Sequence[str]) -> dict[str, str]:
    inherited = {name: value for name, value in os.environ.items() if name not in _LEARNERS_OWN + _ALLOCATOR}
    mask = {"CUDA_VISIBLE_DEVICES": ",".join(devices)} if devices else {}
    return inherited | _ENVIRONMENT | mask | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
