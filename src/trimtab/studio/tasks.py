"""The functions that a `TaskWorker` can run. Only its child process imports this module."""

import functools
import logging
from base64 import b64encode
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING

from trimtab.core.plan import Plan
from trimtab.core.records import Message
from trimtab.core.text import format_bytes
from trimtab.inference.settings import ModelChoice, choose_model
from trimtab.planner.explain import describe_devices, describe_peak, describe_shortfall, describe_ways_to_fit
from trimtab.planner.plan import make_plan
from trimtab.recipe.schema import Recipe
from trimtab.recipe.yaml_io import parse_yaml
from trimtab.runs.log import redact_errors, run_log_for
from trimtab.training.resolve import job_to_plan

if TYPE_CHECKING:
    from trimtab.commands.chat import ChatSession
    from trimtab.commands.check import DataPreview
    from trimtab.doctor.checkup import Checkup

_OPEN_CHATS = ExitStack()
"""Keeps the models loaded until the process ends."""


def check_machine() -> "Checkup":
    from trimtab.commands.doctor import run_checkup

    return run_checkup(None)


def plan_draft(text: str, folder: Path, machine: str | None) -> tuple[Plan, str]:
    """Return the plan for a recipe's text, and whether it fits in words. The page draws the suggestions itself."""
    recipe = _recipe(text, folder)
    with run_log_for(recipe, logging.NullHandler()):
        plan = make_plan(job_to_plan(recipe, machine)).plan
    if plan.fits:
        capacity = format_bytes(plan.capacity_bytes)
        return plan, f"It fits: {describe_peak(plan)} of {capacity} on {describe_devices(plan)}."
    return plan, " ".join([describe_shortfall(plan), *describe_ways_to_fit(plan, list_suggestions=False)])


def preset_for_draft(text: str, folder: Path, machine: str | None, name: str) -> list[str]:
    from trimtab.commands.init import preset_overrides

    return preset_overrides(parse_yaml(text, "recipe", folder), name, machine)


def preview_draft(text: str, folder: Path) -> "DataPreview":
    from trimtab.commands.check import run_preview

    return run_preview(_recipe(text, folder))


def answer_chat(
    run: str,
    step: str,
    text: str,
    images: list[bytes],
    histories: list[list[Message]],
    send_chunk: Callable[[tuple[int, str]], None],
) -> list[tuple[list[Message], list[str]]]:
    """Answer with the base model (side 0) and then the trained one (side 1), and stream `(side, chunk)` pairs.

    Return each side's new history and remarks. The page keeps the histories, because this process may be killed.
    """
    choice, sessions = _open_chat(run, step)
    image_files = [sessions[-1].read_image(f"data:image/*;base64,{b64encode(image).decode()}") for image in images]
    results = []
    for side, (session, history) in enumerate(zip(sessions, histories, strict=True)):
        session.history = history
        with redact_errors(choice.secrets):
            remarks = session.answer(text, functools.partial(_send_for_side, send_chunk, side), image_files)
        results.append((session.history, remarks))
    return results


def _send_for_side(send_chunk: Callable[[tuple[int, str]], None], side: int, chunk: str) -> None:
    send_chunk((side, chunk))


@functools.cache
def _open_chat(run: str, step: str) -> "tuple[ModelChoice, list[ChatSession]]":
    from trimtab.commands.chat import open_chat

    choice = choose_model(run, (), step)
    with redact_errors(choice.secrets):
        return choice, _OPEN_CHATS.enter_context(open_chat(choice, compare=True))


def _recipe(text: str, folder: Path) -> Recipe:
    return Recipe(**parse_yaml(text, "recipe", folder))
