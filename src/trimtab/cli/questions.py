"""Asking at a terminal until the answer will do."""

from collections.abc import Callable, Sequence
from typing import TypeVar

from rich.console import Console
from rich.text import Text

from trimtab.core.errors import InputError, did_you_mean
from trimtab.core.text import printable

T = TypeVar("T")


def ask(console: Console, question: str, default: str | None, accept: Callable[[str], T]) -> T:
    """`accept` raises InputError to have the question asked again."""
    while True:
        try:
            answer = console.input(Text.assemble((printable(question), "bold"), f" [{default}]: " if default else ": "))
        except (EOFError, KeyboardInterrupt):
            console.print()
            raise KeyboardInterrupt from None
        try:
            if not (answer := answer.strip() or default or ""):
                raise InputError("This needs an answer. Ctrl-C leaves without writing anything.")
            return accept(answer)
        except InputError as error:
            console.print(Text(printable(str(error)), "red"))


def chosen(answer: str, names: Sequence[str]) -> str:
    """By its name, or by its number from 1."""
    spellings = {str(number): name for number, name in enumerate(names, 1)} | {name: name for name in names}
    if answer.lower() not in spellings:
        raise InputError(f"{answer} is not in the list. {did_you_mean(answer, names)}")
    return spellings[answer.lower()]


def agrees(answer: str) -> bool:
    if answer.lower() not in ("y", "yes", "n", "no"):
        raise InputError("Answer yes or no.")
    return answer.lower().startswith("y")
