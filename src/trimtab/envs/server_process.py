"""What the programs that environments start have in common: they end with the trainer, and their output is kept."""

import os
import shutil
import sys
import threading
from collections import deque
from collections.abc import Mapping, Sequence
from pathlib import Path

import psutil

_WAIT_SECONDS = 1
_LINES = 30
_MAX_LINE_LENGTH = 2**12


def guarded(command: Sequence[str]) -> list[str]:
    """Return the command under `guard.py`, which ends it and its descendants when this process ends."""
    if sys.platform == "win32":
        return list(command)
    script, library = Path(__file__).with_name("guard.py"), Path(psutil.__file__).parents[1]
    return [sys.executable, "-I", "-S", str(script), str(os.getpid()), str(library), *command]


class OutputTail:
    """The last lines that a program wrote to `sink`. They stay in memory, because they may hold secrets.

    Close `sink` once the program has its own copy.
    """

    def __init__(self) -> None:
        source, sink = os.pipe()
        self.sink = os.fdopen(sink, "w")
        self._lines: deque[str] = deque(maxlen=_LINES)
        self._reader = threading.Thread(target=self._read, args=[source], daemon=True)
        self._reader.start()

    def wait(self) -> None:
        """Give a program that has failed a moment to finish writing."""
        self._reader.join(_WAIT_SECONDS)

    def text(self) -> str:
        return "".join(self._lines.copy()).rstrip()

    def _read(self, source: int) -> None:
        """Long lines are dropped, because half a secret could not be redacted."""
        with os.fdopen(source, encoding="utf-8", errors="replace") as lines:
            is_whole = True
            while line := lines.readline(_MAX_LINE_LENGTH):
                is_cut = len(line) == _MAX_LINE_LENGTH and not line.endswith("\n")
                if is_whole:
                    self._lines.append("(a very long line)\n" if is_cut else line)
                is_whole = not is_cut


def missing_program_remedy(command: str, cwd: str | None, variables: Mapping[str, str]) -> str | None:
    """Return what to do if a command's program is not found from `cwd` with these variables, and otherwise None."""
    is_path = os.path.dirname(command)  # noqa: PTH120 (Path drops a leading ./)
    if shutil.which(Path(cwd or "", command).absolute() if is_path else command, path=variables.get("PATH")):
        return None
    return "No shell is used, so put the arguments under args." if " " in command else "Install it, or give its path."
