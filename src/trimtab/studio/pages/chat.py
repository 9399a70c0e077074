"""Before and after: one message, answered by the base model and by the trained one."""

import asyncio
from contextlib import suppress
from functools import partial
from typing import Any

from nicegui import ui

from trimtab.core.errors import InputError, TrimtabError
from trimtab.core.text import excerpt, printable
from trimtab.studio.run_reader.sample_search import Filter, search
from trimtab.studio.state import Studio
from trimtab.studio.views.elements import box, button, choice, empty, entry, file_picker, icon_button, notice, text
from trimtab.studio.views.frame import chosen_run, frame, no_runs
from trimtab.studio.worker import Worker


def show(studio: Studio, asked: str) -> None:
    with frame("Chat") as heading:
        with heading:
            box("grow")
            name = chosen_run(studio, asked, "/chat")
        if not name:
            no_runs("Once a run has saved a step, you can talk to it beside its base model.")
        elif steps := studio.shelf.kept_steps(name):
            _ChatPage(studio, name, steps, heading)
        else:
            notice(studio.shelf.overview(name).problem or "This run has yet to save a checkpoint.", "info")


class _ChatPage:
    def __init__(self, studio: Studio, name: str, steps: list[int], heading: ui.element) -> None:
        self._shelf, self._name, self._worker = studio.shelf, name, Worker()
        self._answering: asyncio.Future[Any] | None = None
        ui.context.client.on_delete(self._end)
        with heading:
            self._step = choice("Step", {step: f"step {step:,}" for step in steps}, steps[0])
            self._step.on_value_change(self._change_step)
            icon_button("Start a new conversation", self._clear, "restart_alt")
        self._thread = box("stack loose thread")
        self._images: list[tuple[str, bytes]] = []
        with box("line composer"):
            file_picker(icon_button("Attach an image", lambda: None, "add_photo_alternate"), "image/*", self._attach)
            self._attached = box("contents")
            self._message = entry("Message", hint="A message for both models", lines=True).classes("grow")
            self._message.props("autofocus").on(
                "keydown.enter.exact.prevent",
                lambda event: self._send(event.args),
                js_handler="(e) => emit(e.target.value)",
            )
            self._go = button("Send", lambda: self._send(self._message.value), "send", "primary")
            self._halt = button("Stop", self._stop, "stop", "danger").set_visibility(False)
        self._clear()

    def _clear(self) -> None:
        self._stop()
        self._histories: list[list[Any]] = [[], []]
        advice = "Both answer with the template, system prompt and sampling settings of the run."
        with self._thread.clear(), empty("compare", "Before and after", advice) as self._welcome:
            for prompt in self._prompts():
                button(excerpt(prompt, 90), partial(self._send, prompt), kind="quiet starter")

    def _prompts(self) -> list[str]:
        """Some that it was trained on."""
        with suppress(InputError, OSError):
            found = search(self._shelf.inside(self._shelf.folder(self._name) / "samples.jsonl"), Filter(), 3)
            return list(dict.fromkeys(group[0].prompt for group in found.groups if isinstance(group[0].prompt, str)))
        return []

    def _attach(self, name: str, content: bytes) -> None:
        self._images.append((name, content))
        with self._attached:
            chip = ui.chip(excerpt(name, 30), color=None, removable=True)
            chip.on_value_change(lambda: self._images.remove((name, content)))

    def _change_step(self) -> None:
        self._end()
        self._clear()

    def _stop(self) -> None:
        if self._answering:
            self._answering.cancel()

    def _end(self) -> None:
        self._stop()
        self._worker.end()

    async def _send(self, message: str) -> None:
        if self._answering or not message.strip():
            return
        self._message.set_value("")
        self._welcome.set_visibility(False)
        self._attached.clear()
        sides, answers, images, self._images = [], [], self._images, []
        with self._thread, box("stack") as turn:
            text("".join(f"[{name}] " for name, _ in images) + message, "asked lines")
            with box("halves"):
                for title in ("Before: the base model", f"After: step {self._step.value:,}"):
                    with box("card answer") as side:
                        text(title, "label")
                        sides.append(side)
                        answers.append(text("", "lines pending"))

        def heard(news: tuple[int, str]) -> None:
            answers[news[0]].text += printable(news[1])

        question = (
            str(self._shelf.folder(self._name)),
            str(self._step.value),
            message,
            [each for _, each in images],
            self._histories,
        )
        self._answering = answering = asyncio.ensure_future(self._worker.call("answer", *question, listen=heard))
        self._show_busy(True)
        await asyncio.wait([answering])
        self._answering = None
        self._show_busy(False)
        if not turn.is_deleted:
            for answer in answers:
                answer.classes(remove="pending")
            self._conclude(answering, turn, sides)

    def _conclude(self, answering: asyncio.Future[Any], turn: ui.element, sides: list[ui.element]) -> None:
        try:
            outcomes = answering.result()
        except (TrimtabError, asyncio.CancelledError) as error:
            with turn:
                notice(str(error) or "Stopped. Neither model will remember this.", "error" if str(error) else "info")
            return
        self._histories = [history for history, _ in outcomes]
        for side, (_, remarks) in zip(sides, outcomes, strict=True):
            with side:
                for remark in remarks:
                    text(remark, "muted")

    def _show_busy(self, is_busy: bool) -> None:
        self._go.set_visibility(not is_busy)
        self._halt.set_visibility(is_busy)
        ui.run_javascript("window.scrollTo(0, document.body.scrollHeight)")
