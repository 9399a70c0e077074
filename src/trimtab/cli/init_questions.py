"""Asks one question at a time: with line editing and arrow keys, or in plain lines if the terminal is dumb."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from rich.cells import cell_len, set_cell_size
from rich.console import Console
from rich.text import Text

from trimtab.core.errors import did_you_mean
from trimtab.core.text import excerpt, printable

_MAX_NAME_WIDTH = 32
_STYLE = [
    ("qmark", "fg:ansicyan"),
    ("answer", "fg:ansicyan nobold"),
    ("pointer", "fg:ansicyan bold"),
    ("highlighted", "fg:ansicyan bold"),
    ("selected", "noreverse"),
    ("instruction", "fg:ansibrightblack"),
]


class MenuItem(NamedTuple):
    """One choice of a menu. Both texts may come from the user's data."""

    name: str
    description: str


class PlainQuestions:
    """Questions that need no cursor movement. Ctrl-C and the end of input both raise KeyboardInterrupt."""

    def __init__(self, console: Console) -> None:
        self._console = console
        self.menus_shown = 0

    def text(self, question: str, default: str | None, *, is_path: bool = False) -> str:
        """Return the line that was typed. An empty one stands for `default`."""
        prompt = Text.assemble((printable(question), "bold"), f" [{printable(default)}]: " if default else ": ")
        try:
            return self._console.input(prompt)
        except (EOFError, KeyboardInterrupt):
            self._console.print()
            raise KeyboardInterrupt from None

    def confirm(self, question: str, *, default: bool) -> bool:
        word = "yes" if default else "no"
        while (answer := self.text(question, word).strip().lower() or word) not in ("y", "yes", "n", "no"):
            self._console.print("Answer yes or no.")
        return answer.startswith("y")

    def select(self, question: str, items: Sequence[MenuItem], default: int) -> int:
        """Return the position of the chosen item."""
        self.menus_shown += 1
        return self._select(question, items, default)

    def _select(self, question: str, items: Sequence[MenuItem], default: int) -> int:
        for number, line in enumerate(self._lines(items), 1):
            self._console.print(Text(f"{number:>3} {line}"), soft_wrap=True)
        names = [item.name for item in items]
        positions = {name.lower(): position for position, name in enumerate(names)}
        positions |= {"": default} | {str(position + 1): position for position in range(len(names))}
        while (
            answer := self.text(question, excerpt(names[default], _MAX_NAME_WIDTH)).strip()
        ).lower() not in positions:
            self._console.print(Text(printable(f"{answer} is not in the list. {did_you_mean(answer, names)}"), "red"))
        return positions[answer.lower()]

    def _lines(self, items: Sequence[MenuItem]) -> list[str]:
        """Return a line for each item that fits the terminal, with the descriptions aligned."""
        names = [excerpt(item.name, _MAX_NAME_WIDTH) for item in items]
        width, room = max(map(cell_len, names)), self._console.width - 5
        lines = []
        for name, item in zip(names, items, strict=True):
            line = Text(f"{set_cell_size(name, width)}  {excerpt(item.description, room)}".rstrip())
            line.truncate(room, overflow="ellipsis")
            lines.append(line.plain)
        return lines


class EditableQuestions(PlainQuestions):
    """Questions with line editing, completion of paths by Tab, and menus for the arrow keys."""

    def text(self, question: str, default: str | None, *, is_path: bool = False) -> str:
        import questionary
        from questionary.prompts.path import GreatUXPathCompleter

        # `questionary.path` opens its menu at each slash, and Enter would then close the menu instead of answering.
        completer = GreatUXPathCompleter(expanduser=True) if is_path else None
        placeholder = [("class:instruction", printable(default or ""))]
        options = {"completer": completer, "complete_while_typing": False, "placeholder": placeholder}
        return self._ask(questionary.text, question, **options)

    def confirm(self, question: str, *, default: bool) -> bool:
        import questionary

        # Otherwise the Enter that follows "y" would answer the next question.
        return self._ask(questionary.confirm, question, default=default, auto_enter=False)

    def _select(self, question: str, items: Sequence[MenuItem], default: int) -> int:
        import questionary

        choices = [questionary.Choice(line, position) for position, line in enumerate(self._lines(items))]
        position: int = self._ask(
            questionary.select, question, choices=choices, default=choices[default], erase_when_done=True
        )
        # questionary would repeat the whole line, with its description.
        name = excerpt(items[position].name, _MAX_NAME_WIDTH)
        self._console.print(Text.assemble(("? ", "cyan"), (printable(question), "bold"), " ", (name, "cyan")))
        return position

    def _ask(self, kind: Callable[..., Any], question: str, **options: Any) -> Any:
        import questionary

        try:
            return kind(printable(question), style=questionary.Style(_STYLE), **options).unsafe_ask()
        except EOFError:
            raise KeyboardInterrupt from None


def questions_for(console: Console) -> PlainQuestions:
    return PlainQuestions(console) if console.is_dumb_terminal else EditableQuestions(console)
