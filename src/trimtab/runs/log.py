"""Where a command's messages go: the screen at once, and `train.log` once there is a run to keep them with."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Self

from trimtab.core.errors import TrimtabError
from trimtab.core.text import printable
from trimtab.recipe.schema import Recipe
from trimtab.recipe.stored import secrets_of
from trimtab.recipe.variables import Secrets

ROUTINE = {"routine": True}
"""Marks a line that a live view shows in its own way."""
FILE_ONLY = {"file_only": True}


class RunLog(logging.Handler):
    """The screen shows what its own level lets through, INFO if it has none. The file always has INFO at least."""

    def __init__(self, screen: logging.Handler, secrets: Secrets) -> None:
        super().__init__()
        self._screen, self._secrets = screen, secrets
        self._logger = logging.getLogger("trimtab")
        self._unwritten: list[str] = []
        self._path: Path | None = None

    def __enter__(self) -> Self:
        self._before = self._logger.level, self._logger.propagate
        self._logger.setLevel(min(self._screen.level or logging.INFO, logging.INFO))
        self._logger.propagate = False
        self._logger.addHandler(self)
        return self

    def __exit__(self, *_: object) -> None:
        self._logger.removeHandler(self)
        self._logger.setLevel(self._before[0])
        self._logger.propagate = self._before[1]

    def write_to(self, path: Path) -> None:
        self._path = path

    def emit(self, record: logging.LogRecord) -> None:
        text = printable(self._secrets.hide(record.getMessage()))
        record.msg, record.args = f"Warning: {text}" if record.levelno == logging.WARNING else text, None
        if record.levelno >= self._screen.level and not hasattr(record, "file_only"):
            self._screen.handle(record)
        self._unwritten.append(logging.Formatter("%(asctime)s %(message)s\n", "%Y-%m-%d %H:%M:%S").format(record))
        # On a full disk the lines wait, and the next save reports the trouble.
        with suppress(OSError):
            if self._path:
                with self._path.open("a", encoding="utf-8") as file:
                    file.writelines(self._unwritten)
                self._unwritten.clear()


@contextmanager
def run_log_for(recipe: Recipe, screen: logging.Handler) -> Iterator[RunLog]:
    """Log to `screen` in the block. Neither the log nor an error that leaves the block shows the recipe's secrets."""
    secrets = secrets_of(recipe)
    with RunLog(screen, secrets) as run_log:
        try:
            yield run_log
        except TrimtabError as error:
            error.redact(secrets.hide)
            raise
