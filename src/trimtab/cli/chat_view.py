"""The terminal side of `trimtab chat`. Answers go to standard output, and everything else to standard error."""

import re
import sys
from collections.abc import Iterator
from contextlib import suppress

from rich.console import Console
from rich.text import Text

from trimtab.commands.chat import ChatSession, describe_chat
from trimtab.core.errors import InputError
from trimtab.core.text import plural, printable

_IMAGE_COMMAND = re.compile(r"\s*/image(?:\s+(.*?))?\s*")


def run_chat(sessions: list[ChatSession]) -> None:
    """Answer each line of standard input. At a terminal, an error or Ctrl-C loses only that exchange."""
    interactive = sys.stdin.isatty()
    model = sessions[-1].model
    if interactive:
        _print_note(f"{model.label}. Ctrl-C stops an answer, and Ctrl-D exits.")
        if model.tokenizer.vision:
            _print_note("A line such as /image photo.jpg attaches an image to your next message.")
    for note in describe_chat(model):
        _print_note(note)
    images: list[bytes] = []
    for line in _typed_lines() if interactive else _piped_lines():
        if not line.strip():
            continue
        histories = [session.history for session in sessions]
        try:
            if match := _IMAGE_COMMAND.fullmatch(line):
                images.append(sessions[0].read_image(_as_path(match[1])))
                _print_note(f"{plural(len(images), 'image')} will go with your next message.")
                continue
            sent, images = images, []
            for session in sessions:
                _show_answer(session, line, sent, labeled=len(sessions) > 1)
        except (KeyboardInterrupt, InputError) as error:
            if not interactive:
                raise
            for session, history in zip(sessions, histories, strict=True):
                session.history = history
            _print_note(str(error) or "Stopped. That exchange is not kept.")
        if interactive:
            print()
    if images and not interactive:
        raise InputError("The input ends after /image.", remedy="Add a line with the message that goes with it.")


def _as_path(typed: str | None) -> str:
    """Undo the quotes or backslashes that a terminal adds to the name of a file that is dropped on it."""
    if not typed:
        raise InputError("/image needs the path of an image after it.")
    return typed[1:-1] if typed[0] == typed[-1] and typed[0] in "'\"" else re.sub(r"\\([ ()&'])", r"\1", typed)


def _show_answer(session: ChatSession, line: str, images: list[bytes], *, labeled: bool) -> None:
    if labeled:
        Console().print(Text(f"{session.name}:", style="bold cyan"), end=" ")
    try:
        notes = session.answer(line, lambda piece: print(printable(piece), end="", flush=True), images)
    finally:
        print(flush=True)
    for note in notes:
        _print_note(note)


def _typed_lines() -> Iterator[str]:
    with suppress(ImportError):  # Importing it gives `input` editing and recall. Windows' console has its own.
        import readline  # noqa: F401
    with suppress(EOFError):
        while True:
            yield input("> ").encode(errors="replace").decode()
    print()


def _piped_lines() -> Iterator[str]:
    for number, line in enumerate(sys.stdin.buffer, start=1):
        try:
            yield line.decode("utf-8-sig").rstrip("\r\n")
        except UnicodeDecodeError:
            raise InputError(f"Line {number} of the input is not UTF-8 text.", remedy="Save it as UTF-8.") from None


def _print_note(text: str) -> None:
    Console(stderr=True).print(Text(printable(text), style="dim"), soft_wrap=True)
