"""What the Export and Chat pages run in a `TaskWorker`: the functions behind `trimtab export` and `trimtab chat`."""

import functools
from base64 import b64encode
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

from trimtab.commands.export import run_export
from trimtab.core.records import Message
from trimtab.inference.settings import ModelChoice, choose_model
from trimtab.runs.log import redact_errors

if TYPE_CHECKING:
    from trimtab.commands.chat import ChatSession

_NOT_AS_SCORED = "The export differs from the trained model, so the held-out score of the run may not hold for it."
_OPEN_CHATS = ExitStack()
"""Keeps the models loaded until the process ends."""


def export_for_page(arguments: Mapping[str, Any], on_progress: Callable[[float], None]) -> tuple[list[str], list[str]]:
    """Return the lines and the warnings of `run_export`."""
    report = run_export(**arguments, on_progress=on_progress)
    return report.lines, report.warnings + ([] if report.is_as_scored else [_NOT_AS_SCORED])


def answer_chat(
    model: tuple[str, int, tuple[str, ...]],
    text: str,
    images: list[bytes],
    histories: list[list[Message]],
    send_chunk: Callable[[tuple[int, str]], None],
) -> tuple[list[tuple[list[Message], list[str]]], list[str]]:
    """Answer with the base model (side 0) and then the trained one (side 1), and stream `(side, chunk)` pairs.

    `model` is a run's folder, a step and overrides. Return each side's new history and remarks, and the warnings about
    the model. The studio keeps the histories, because this process may be killed.
    """
    choice, sessions, warnings = _open_chat(*model)
    image_files = [sessions[-1].read_image(f"data:image/*;base64,{b64encode(image).decode()}") for image in images]
    results = [(histories[0], ["There is no base model to answer."]), (histories[1], [])]
    for side, session in enumerate(sessions, start=2 - len(sessions)):
        session.history = histories[side]
        with redact_errors(choice.secrets):
            remarks = session.answer(text, functools.partial(_send_for_side, send_chunk, side), image_files)
        results[side] = session.history, remarks
    return results, warnings


def _send_for_side(send_chunk: Callable[[tuple[int, str]], None], side: int, chunk: str) -> None:
    send_chunk((side, chunk))


@functools.cache
def _open_chat(run: str, step: int, overrides: tuple[str, ...]) -> "tuple[ModelChoice, list[ChatSession], list[str]]":
    choice = choose_model(run, overrides, str(step))
    choice.refuse_row_keys("chat", "data.max_prompt_tokens")
    warnings = choice.secrets.hide(list(choice.run.warnings)) if choice.run else []

    from trimtab.commands.chat import NoBaseModelError, describe_chat, open_chat

    with redact_errors(choice.secrets):
        try:
            sessions = _OPEN_CHATS.enter_context(open_chat(choice, compare=True))
        except NoBaseModelError as error:
            warnings.append(f"Only the trained model answers, because {choice.secrets.hide(error.problem)}")
            sessions = _OPEN_CHATS.enter_context(open_chat(choice, compare=False))
    return choice, sessions, warnings + describe_chat(sessions[-1].model)
