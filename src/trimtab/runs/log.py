"""Sends a command's log messages to the screen, and to `train.log` once the run has a folder. Secrets are hidden."""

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

# Values for a log call's `extra`. A live display replaces a routine line with its own view, and emphasizes a headline.
ROUTINE = {"routine": True}
HEADLINE = {"headline": True}
FILE_ONLY = {"file_only": True}

_FILE_FORMAT = logging.Formatter("%(asctime)s %(message)s\n", "%Y-%m-%d %H:%M:%S")


class RunLog(logging.Handler):
    """Takes over the `trimtab` logger in a block. The screen has its own level, and the file gets at least INFO."""

    def __init__(self, screen: logging.Handler, secrets: Secrets) -> None:
        super().__init__()
        self._screen, self._secrets = screen, secrets
        self._logger = logging.getLogger("trimtab")
        self._unwritten: list[str] = []
        self._path: Path | None = None

    def __enter__(self) -> Self:
        self._old_level, self._old_propagate = self._logger.level, self._logger.propagate
        self._logger.setLevel(min(self._screen.level or logging.INFO, logging.INFO))
        self._logger.propagate = False
        self._logger.addHandler(self)
        return self

    def __exit__(self, *_: object) -> None:
        self._logger.removeHandler(self)
        self._logger.setLevel(self._old_level)
        self._logger.propagate = self._old_propagate

    def write_to(self, path: Path) -> None:
        """Append to `path` from the next message on, starting with all the messages so far."""
        self._path = path

    def emit(self, record: logging.LogRecord) -> None:
        text = printable(self._secrets.hide(record.getMessage()))
        record.msg = f"Warning: {text}" if record.levelno == logging.WARNING else text
        record.args = None
        if record.levelno >= self._screen.level and not hasattr(record, "file_only"):
            self._screen.handle(record)
        self._unwritten.append(_FILE_FORMAT.format(record))
        if self._path:
            with suppress(OSError):  # On a full disk the lines wait, and the next checkpoint reports the error.
                with self._path.open("a", encoding="utf-8") as file:
                    file.writelines(self._unwritten)
                self._unwritten.clear()


@contextmanager
def run_log_for(recipe: Recipe, screen: logging.Handler) -> Iterator[RunLog]:
    """Log to `screen` in the block. Neither the log nor an error that leaves the block shows the recipe's secrets."""
    secrets = secrets_of(recipe)
    with RunLog(screen, secrets) as run_log, redact_errors(secrets):
        yield run_log


@contextmanager
def redact_errors(secrets: Secrets) -> Iterator[None]:
    try:
        yield
    except TrimtabError as error:
        error.redact(secrets.hide)
        raise
