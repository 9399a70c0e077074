"""What a `Worker` can be asked. Only its process imports this."""

import functools
import logging
from base64 import b64encode
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TYPE_CHECKING

from trimtab.core.plan import Plan
from trimtab.core.records import Message
from trimtab.core.text import format_bytes
from trimtab.planner.explain import describe_devices, describe_shortfall
from trimtab.planner.plan import make_plan
from trimtab.recipe.schema import Recipe
from trimtab.recipe.yaml_io import parse_yaml
from trimtab.runs.log import run_log_for
from trimtab.runs.saved_run import open_run
from trimtab.training.resolve import job_to_plan

if TYPE_CHECKING:
    from trimtab.commands.chat import ChatSession
    from trimtab.commands.check import DataPreview
    from trimtab.doctor.checkup import Checkup


def check_machine() -> "Checkup":
    from trimtab.commands.doctor import run_checkup

    return run_checkup(None)


def plan_draft(text: str, folder: Path, machine: str | None) -> tuple[Plan, str]:
    """With its verdict in words."""
    recipe = _recipe(text, folder)
    with run_log_for(recipe, logging.NullHandler()):
        found = make_plan(job_to_plan(recipe, machine)).plan
    if found.fits:
        peak = f"{'roughly ' * found.rough}{format_bytes(found.peak_bytes)} of {format_bytes(found.capacity_bytes)}"
        return found, f"It fits: {peak} on {describe_devices(found)}."
    first, *rest = describe_shortfall(found)
    return found, " ".join([first, *rest[len(found.suggestions) + bool(found.suggestions) :]])


def preset(text: str, folder: Path, machine: str | None, name: str) -> list[str]:
    from trimtab.commands.init import preset_overrides

    return preset_overrides(parse_yaml(text, "recipe", folder), name, machine)


def preview(text: str, folder: Path) -> "DataPreview":
    from trimtab.commands.check import run_preview

    return run_preview(_recipe(text, folder))


def answer(
    run: str,
    step: str,
    text: str,
    images: list[bytes],
    histories: list[list[Message]],
    tell: Callable[[tuple[int, str]], None],
) -> list[tuple[list[Message], list[str]]]:
    """The base model's history and remarks, then the trained one's. The page keeps them, since a worker may end."""
    speakers, hide = _speakers(run, step)
    outcomes = []
    image_files = [speakers[-1].read_image(f"data:image/*;base64,{b64encode(image).decode()}") for image in images]
    for side, (speaker, history) in enumerate(zip(speakers, histories, strict=True)):
        speaker.history = history
        with hide():
            remarks = speaker.answer(text, functools.partial(_tell_piece, tell, side), image_files)
        outcomes.append((speaker.history, remarks))
    return outcomes


def _tell_piece(tell: Callable[[tuple[int, str]], None], side: int, piece: str) -> None:
    tell((side, piece))


@functools.cache
def _speakers(run: str, step: str) -> "tuple[list[ChatSession], Callable[[], AbstractContextManager[None]]]":
    from trimtab.commands.chat import open_chat

    kept = open_run(run, step)
    with kept.hiding_secrets():
        return open_chat(kept, compare=True), kept.hiding_secrets


def _recipe(text: str, folder: Path) -> Recipe:
    return Recipe(**parse_yaml(text, "recipe", folder))
