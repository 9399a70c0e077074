"""The Chat page, where the base model and the trained model answer each message side by side."""

import asyncio
from contextlib import suppress
from functools import partial
from typing import Any

from nicegui import ui

from trimtab.core.errors import InputError, TrimtabError
from trimtab.core.text import excerpt, printable
from trimtab.studio.run_reader.sample_search import SampleFilter, search_samples
from trimtab.studio.state import Studio
from trimtab.studio.views.elements import (
    box,
    button,
    dropdown,
    empty_state,
    file_picker,
    icon_button,
    notice,
    text,
    text_input,
)
from trimtab.studio.views.frame import draw_no_runs, frame, run_picker
from trimtab.studio.worker import TaskWorker


def show_chat(studio: Studio, requested: str) -> None:
    with frame("Chat") as heading:
        with heading:
            box("grow")
            name = run_picker(studio, requested, "/chat")
        if not name:
            draw_no_runs("Once a run has saved a step, you can chat with it next to its base model.")
        elif steps := studio.runs.saved_steps(name):
            _ChatPage(studio, name, steps, heading)
        else:
            notice(studio.runs.overview(name).problem or "This run has not saved a checkpoint yet.", "info")


class _ChatPage:
    def __init__(self, studio: Studio, name: str, steps: list[int], heading: ui.element) -> None:
        self._runs, self._name = studio.runs, name
        self._worker = TaskWorker()
        self._answering: asyncio.Future[Any] | None = None
        ui.context.client.on_delete(self._close)
        with heading:
            self._step = dropdown("Step", {step: f"step {step:,}" for step in steps}, steps[0])
            self._step.on_value_change(self._change_step)
            icon_button("Start a new conversation", self._clear, "restart_alt")
        self._thread = box("stack loose thread")
        self._images: list[tuple[str, bytes]] = []
        with box("line composer"):
            file_picker(icon_button("Attach an image", lambda: None, "add_photo_alternate"), "image/*", self._attach)
            self._attached = box("contents")
            self._message = text_input("Message", placeholder="A message for both models", multiline=True)
            self._message.classes("grow").props("autofocus").on(
                "keydown.enter.exact.prevent",
                lambda event: self._send(event.args),
                js_handler="(e) => emit(e.target.value)",
            )
            self._send_button = button("Send", lambda: self._send(self._message.value), "send", "primary")
            self._stop_button = button("Stop", self._stop, "stop", "danger").set_visibility(False)
        self._clear()

    def _clear(self) -> None:
        self._stop()
        self._histories: list[list[Any]] = [[], []]
        advice = "Both answer with the template, system prompt and sampling settings of the run."
        with self._thread.clear(), empty_state("compare", "Before and after", advice) as self._welcome:
            for prompt in self._prompts():
                button(excerpt(prompt, 90), partial(self._send, prompt), kind="quiet starter")

    def _prompts(self) -> list[str]:
        """Return a few prompts that the run was trained on."""
        with suppress(InputError, OSError):
            groups = search_samples(self._runs.file(self._name, "samples.jsonl"), SampleFilter(), 3).groups
            return list(dict.fromkeys(group[0].prompt for group in groups if isinstance(group[0].prompt, str)))
        return []

    def _attach(self, name: str, content: bytes) -> None:
        self._images.append((name, content))
        with self._attached:
            chip = ui.chip(excerpt(name, 30), color=None, removable=True)
            chip.on_value_change(lambda: self._images.remove((name, content)))

    def _change_step(self) -> None:
        self._close()
        self._clear()

    def _stop(self) -> None:
        if self._answering:
            self._answering.cancel()

    def _close(self) -> None:
        self._stop()
        self._worker.kill()

    async def _send(self, message: str) -> None:
        if self._answering or not message.strip():
            return
        self._message.set_value("")
        self._welcome.set_visibility(False)
        self._attached.clear()
        images, self._images = self._images, []
        sides, answers = [], []
        with self._thread, box("stack") as turn:
            text("".join(f"[{name}] " for name, _ in images) + message, "asked lines")
            with box("halves"):
                for title in ("Before: the base model", f"After: step {self._step.value:,}"):
                    with box("card answer") as side:
                        text(title, "label")
                        sides.append(side)
                        answers.append(text("", "lines pending"))

        def add_chunk(update: tuple[int, str]) -> None:
            side, chunk = update
            answers[side].text += printable(chunk)

        run, step = str(self._runs.folder(self._name)), str(self._step.value)
        contents = [content for _, content in images]
        call = self._worker.call("answer_chat", run, step, message, contents, self._histories, on_update=add_chunk)
        self._answering = answering = asyncio.ensure_future(call)
        self._show_busy(True)
        await asyncio.wait([answering])
        self._answering = None
        self._show_busy(False)
        if not turn.is_deleted:
            for answer in answers:
                answer.classes(remove="pending")
            self._finish_turn(answering, turn, sides)

    def _finish_turn(self, answering: asyncio.Future[Any], turn: ui.element, sides: list[ui.element]) -> None:
        try:
            results = answering.result()
        except (TrimtabError, asyncio.CancelledError) as error:
            with turn:
                if answering.cancelled():
                    notice("Stopped. This turn is in neither model's history.", "info")
                else:
                    notice(str(error))
            return
        self._histories = [history for history, _ in results]
        for side, (_, remarks) in zip(sides, results, strict=True):
            with side:
                for remark in remarks:
                    text(remark, "muted")

    def _show_busy(self, is_busy: bool) -> None:
        self._send_button.set_visibility(not is_busy)
        self._stop_button.set_visibility(is_busy)
        ui.run_javascript("window.scrollTo(0, document.body.scrollHeight)")
