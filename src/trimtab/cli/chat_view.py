"""A chat on the screen. Answers go to standard output, and everything else to standard error."""

import re
import sys
from collections.abc import Iterator
from contextlib import suppress

from rich.console import Console
from rich.text import Text

from trimtab.commands.chat import ChatSession
from trimtab.core.errors import InputError
from trimtab.core.text import plural, printable
from trimtab.runs.saved_run import SavedRun

_ATTACH = re.compile(r"\s*/image(?:\s+(.*?))?\s*")


def run_chat(run: SavedRun, speakers: list[ChatSession]) -> None:
    typed = sys.stdin.isatty()
    if typed:
        _remark(f"Step {run.step} of {run.folder.path}. Ctrl-C stops an answer, and Ctrl-D leaves.")
        if speakers[0].kept.tokenizer.vision:
            _remark("A line such as /image photo.jpg attaches a picture to your next message.")
    if not speakers[0].kept.tokenizer.has_template:
        _remark("No chat template is in use, so the model continues each line as raw text, with no history.")
    images: list[bytes] = []
    for line in _typed_lines() if typed else _piped_lines():
        if not line.strip():
            continue
        before = [speaker.history for speaker in speakers]
        try:
            if found := _ATTACH.fullmatch(line):
                images.append(speakers[0].read_image(_as_path(found[1])))
                _remark(f"{plural(len(images), 'image')} will go with your next message.")
                continue
            sent, images = images, []
            for speaker in speakers:
                _show_answer(speaker, line, sent, labelled=len(speakers) > 1)
        except (KeyboardInterrupt, InputError) as error:
            if not typed:
                raise
            for speaker, history in zip(speakers, before, strict=True):
                speaker.history = history
            _remark(str(error) or "Stopped. That exchange is not kept.")
        if typed:
            print()
    if images and not typed:
        raise InputError("The input ends after /image. Add a line with the message that goes with it.")


def _as_path(typed: str | None) -> str:
    """A terminal quotes the name of a file that is dropped on it, or escapes its spaces."""
    if not typed:
        raise InputError("/image needs the path of a picture after it.")
    return typed[1:-1] if typed[0] == typed[-1] and typed[0] in "'\"" else re.sub(r"\\([ ()&'])", r"\1", typed)


def _show_answer(speaker: ChatSession, line: str, images: list[bytes], *, labelled: bool) -> None:
    if labelled:
        Console().print(Text(f"{speaker.name}:", style="bold cyan"), end=" ")
    try:
        remarks = speaker.answer(line, lambda piece: print(printable(piece), end="", flush=True), images)
    finally:
        print(flush=True)
    for remark in remarks:
        _remark(remark)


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
            raise InputError(f"Line {number} of the input is not UTF-8 text. Save it as UTF-8.") from None


def _remark(text: str) -> None:
    Console(stderr=True).print(Text(printable(text), style="dim"), soft_wrap=True)
