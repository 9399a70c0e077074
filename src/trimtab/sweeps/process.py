"""A child process of a sweep, which reports to it, stops when it is told to, and cannot outlive it.

The child's standard input carries its task, and then stays open. One more byte asks it to stop as Ctrl-C would. The
end of that input means that the sweep is gone, however it died, and the child then exits at once. Its standard output
carries its messages. It has a session of its own, so that Ctrl-C reaches it once, through the sweep.
"""

import _thread
import os
import pickle
import select
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from queue import Empty, SimpleQueue
from typing import IO, Any

from trimtab.core.runtime import STOP_SIGNALS, in_background, take_standard_pipes

Send = Callable[[object], None]

_PROGRAM = "from trimtab.sweeps.process import serve_task; serve_task()"
_NEW_GROUP = getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0)  # Windows's equivalent of `start_new_session`.
_SIGNAL_SKEW_SECONDS = 0.2


@dataclass(frozen=True)
class ProcessExit:
    """A child's last message: its exit status, which is minus the signal's number if it was killed."""

    status: int

    def __str__(self) -> str:
        if self.status >= 0:
            return f"Its process exited with status {self.status}."
        name = signal.Signals(-self.status).name
        hint = " The machine may have run out of memory." if name == "SIGKILL" else ""
        return f"Its process was killed by {name}.{hint}"


class Inbox(SimpleQueue[tuple["TaskProcess | None", Any]]):
    """The messages of a sweep's children, each after its sender."""

    def receive(self) -> tuple["TaskProcess | None", Any]:
        while True:
            with suppress(Empty):
                return self.get(timeout=1)  # On Windows, Ctrl-C cannot interrupt a wait.


class TaskProcess:
    """Calls `task(send)` in a new process, and puts each message that it sends in `inbox`."""

    def __init__(
        self,
        task: Callable[[Send], None],
        inbox: Inbox,
        output: IO[bytes],
        environment: Mapping[str, str],
    ) -> None:
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-u", "-c", _PROGRAM],
            env={**os.environ, **environment},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=output,
            start_new_session=True,
            creationflags=_NEW_GROUP,
        )
        assert self._process.stdin is not None
        assert self._process.stdout is not None
        self._input = self._process.stdin
        self._write(pickle.dumps(task))
        in_background(self._forward, self._process.stdout, inbox)

    def stop(self) -> None:
        """Ask the child to save its last completed step and exit."""
        self._write(b".")

    def kill(self) -> None:
        """End the child if it is still running, and wait for that."""
        self._process.kill()
        self._process.wait()
        with suppress(OSError):
            self._input.close()

    def _write(self, content: bytes) -> None:
        with suppress(OSError):  # The child has exited, which its last message reports.
            self._input.write(content)
            self._input.flush()

    def _forward(self, messages: IO[bytes], inbox: Inbox) -> None:
        with messages, suppress(EOFError, pickle.UnpicklingError):
            while True:
                inbox.put((self, pickle.load(messages)))
        inbox.put((self, ProcessExit(self._process.wait())))


def serve_task() -> None:
    """Run the child's side. The task and the user's code get an empty input, and print to standard error."""
    commands, messages = take_standard_pipes()
    if hasattr(os, "register_at_fork"):  # A forked copy that outlived this process would hide its exit from the sweep.
        os.register_at_fork(after_in_child=lambda: os.dup2(2, messages.fileno(), inheritable=False))
    task = pickle.load(commands)

    signals, wakeup = socket.socketpair()
    wakeup.setblocking(False)
    signal.set_wakeup_fd(wakeup.fileno())
    threading.Thread(target=_obey, args=[commands, signals], daemon=True).start()

    def send(message: object) -> None:
        messages.write(pickle.dumps(message))
        messages.flush()

    try:
        task(send)
    except KeyboardInterrupt:
        sys.exit(130)
    finally:
        signal.set_wakeup_fd(-1)


def _obey(commands: IO[bytes], signals: socket.socket) -> None:
    while commands.read(1):
        # Slurm and systemd signal every process of a job, and a child that is stopping needs no second signal.
        is_readable = select.select([signals], [], [], _SIGNAL_SKEW_SECONDS)[0]
        if is_readable and {signal.SIGINT, *STOP_SIGNALS} & set(signals.recv(4096)):
            continue
        if sys.platform == "win32":
            _thread.interrupt_main()
        else:
            signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)
    os._exit(1)
