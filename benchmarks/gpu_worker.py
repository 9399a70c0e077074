"""Runs the GPU checks in a child process, so that a hang, a crash or a broken CUDA context costs only one check."""

import multiprocessing
import os
import traceback
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

import psutil
import torch
from transformers.utils.logging import disable_progress_bar, set_verbosity_error

from trimtab.hardware.devices import release_all_memory
from trimtab.hardware.library_defaults import torch_settings

Check = Callable[[], dict[str, Any]]
"""A function that can be pickled, and whose result has the key `passed`."""


def best_device() -> str:
    """Return the type of torch's accelerator, or else the CPU."""
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    return accelerator.type if accelerator else "cpu"


class Worker:
    """A child process that runs one check after another, since importing torch is slow. Any error replaces it."""

    def __init__(self, threads: int | None = None) -> None:
        """`threads` limits the CPU threads of the child, and of the processes that it starts."""
        self._threads = threads
        self._child: tuple[multiprocessing.process.BaseProcess, Connection] | None = None

    def run(self, check: Check, *, seconds: float) -> dict[str, Any]:
        process, connection = self._child = self._child or _start(self._threads)
        try:
            connection.send(check)
            if connection.poll(seconds):
                result = connection.recv()
            else:
                result = {"passed": False, "error": f"It was stopped after {seconds:.0f} s."}
        except (EOFError, ConnectionError):
            process.join(5)
            result = {"passed": False, "error": f"Its process died, with exit code {process.exitcode}."}
        if "error" in result:
            self.close()
        return result

    def close(self) -> None:
        """Kill the child, and the processes that its check started."""
        if self._child is None:
            return
        process, connection = self._child
        self._child = None
        descendants = psutil.Process(process.pid).children(recursive=True) if process.is_alive() else []
        for member in (process, *descendants):
            with suppress(psutil.NoSuchProcess):
                member.kill()
        process.join(5)
        connection.close()


def _start(threads: int | None) -> tuple[multiprocessing.process.BaseProcess, Connection]:
    context = multiprocessing.get_context("spawn")
    parent_end, child_end = context.Pipe()
    process = context.Process(target=_serve, args=(child_end, threads))
    process.start()
    child_end.close()
    return process, parent_end


def _serve(connection: Connection, threads: int | None) -> None:
    if threads:
        os.environ["OMP_NUM_THREADS"] = str(threads)
        torch.set_num_threads(threads)
    disable_progress_bar()
    set_verbosity_error()
    while True:
        check = connection.recv()
        try:
            with torch_settings():
                result = check()
            release_all_memory(best_device())
        except Exception:
            result = {"passed": False, "error": traceback.format_exc()}
        connection.send(result)
