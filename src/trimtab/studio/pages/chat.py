"""The Chat page, where the base model and the trained model answer each message side by side."""

import json
from contextlib import suppress
from functools import partial

from nicegui import ui

from trimtab.core.errors import InputError
from trimtab.core.text import excerpt, printable
from trimtab.inference.prompt_gaps import describe_prompt_gaps
from trimtab.studio.chats import ChatModel, Exchange
from trimtab.studio.run_reader.sample_search import SampleFilter, search_samples
from trimtab.studio.state import Studio
from trimtab.studio.views.elements import (
    Region,
    box,
    button,
    dropdown,
    empty_state,
    file_picker,
    icon_button,
    notice,
    notify_errors,
    set_class,
    text,
    text_input,
)
from trimtab.studio.views.frame import draw_no_runs, frame, run_picker
from trimtab.studio.views.page_words import in_page_words, split_overrides

_POLL_SECONDS = 0.1
_WELCOME = "Both answer with the run's chat template and sampling settings, and with its `chat.system` if it has one."


def show_chat(studio: Studio, requested: str) -> None:
    with frame("Chat") as heading:
        with heading:
            box("grow")
            name = run_picker(studio, requested, "/chat")
        if not name:
            draw_no_runs("Once a run has saved a step, you can chat with it next to its base model.")
        elif steps := studio.runs.saved_steps(name):
            _ChatPage(studio, name, steps, heading)
        elif problem := studio.runs.overview(name).problem:
            notice(in_page_words(problem))
        else:
            notice("This run has not saved a checkpoint yet.", "info")


class _ChatPage:
    def __init__(self, studio: Studio, name: str, steps: list[int], heading: ui.element) -> None:
        self._runs, self._chats, self._name = studio.runs, studio.chats, name
        self._gaps = self._prompt_gaps()
        step = last if (last := self._chats.last_steps.get(name, steps[0])) in steps else steps[0]
        self._conversation = conversation = self._chats.conversation(name, step)
        self._views: list[_ExchangeView] = []
        with heading:
            self._step = dropdown("Step", {step: f"step {step:,}" for step in steps}, step, on_change=self._change_step)
            icon_button("Start a new conversation", lambda: self._chats.clear(self._conversation), "restart_alt")
        hint = 'Overrides, such as sampling.temperature=0 chat.system="Be brief."'
        with box("stack loose chat"):
            self._settings = text_input("Overrides", conversation.settings, hint).on_value_change(self._remember)
            self._warnings = Region(_draw_warnings, "stack")
            with empty_state("compare", "The base model beside the trained one", _WELCOME) as self._welcome:
                for prompt in self._prompts():
                    button(excerpt(prompt, 90), partial(self._send, prompt, is_typed=False), kind="quiet starter")
            self._thread = box("stack loose thread")
        with box("line composer"):
            file_picker(icon_button("Attach an image", lambda: None, "add_photo_alternate"), "image/*", self._attach)
            self._attached = Region(self._draw_images)
            self._message = text_input("Message", conversation.typed, "A message for both models", multiline=True)
            self._message.classes("grow").props("autofocus").on_value_change(self._remember).on(
                "keydown.enter.exact",
                lambda event: notify_errors(partial(self._send, event.args))(),
                js_handler="(e) => { if (!e.isComposing) { e.preventDefault(); emit(e.target.value) } }",
            )
            # Stop has a place of its own, so that the second click of a double click on Send cannot land on it.
            self._stop_button = button("Stop", lambda: self._chats.stop(self._conversation), "stop", "danger")
            self._send_button = button("Send", lambda: self._send(self._message.value), "send", "primary")
        self._refresh()
        ui.timer(_POLL_SECONDS, self._refresh)

    def _prompt_gaps(self) -> list[str]:
        with suppress(InputError, OSError, ValueError):
            summary = json.loads(self._runs.file(self._name, "summary.json").read_bytes())
            return describe_prompt_gaps(self._runs.stored_recipe(self._name), summary)
        return []

    def _prompts(self) -> list[str]:
        """Return a few prompts that the run was trained on."""
        with suppress(InputError, OSError):
            groups = search_samples(self._runs.file(self._name, "samples.jsonl"), SampleFilter(), 3).groups
            contents = [message.get("content") for group in groups for message in group[0].opening[-1:]]
            return list(dict.fromkeys(content for content in contents if content and isinstance(content, str)))
        return []

    def _remember(self) -> None:
        self._conversation.typed, self._conversation.settings = self._message.value, self._settings.value

    def _change_step(self) -> None:
        """Show the other step's conversation. What is typed stays in its field."""
        self._conversation = self._chats.conversation(self._name, self._step.value)
        self._remember()
        self._refresh()

    def _attach(self, name: str, content: bytes) -> None:
        self._conversation.images.append((name, content))

    def _draw_images(self, images: list[tuple[str, bytes]]) -> None:
        def remove(image: tuple[str, bytes]) -> None:
            with suppress(ValueError):  # Another tab may have sent it.
                self._conversation.images.remove(image)

        for image in images:
            ui.chip(excerpt(image[0], 30), color=None, removable=True).on_value_change(partial(remove, image))

    def _send(self, message: str, *, is_typed: bool = True) -> None:
        if self._conversation.is_pending or not message.strip():
            return
        overrides = split_overrides(self._settings.value, "Overrides")
        model = ChatModel(str(self._runs.folder(self._name)), self._step.value, overrides)
        self._chats.send(self._conversation, model, message)
        if is_typed:
            self._message.set_value("")
        self._refresh()

    def _refresh(self) -> None:
        conversation = self._conversation
        exchanges = conversation.exchanges
        self._warnings.show(list(dict.fromkeys([*self._gaps, *conversation.warnings])))
        self._attached.show(list(conversation.images))
        self._welcome.set_visibility(not exchanges)
        if [view.exchange for view in self._views] != exchanges[: len(self._views)]:
            self._thread.clear()
            self._views = []
        with self._thread:
            self._views += [_ExchangeView(exchange, self._step.value) for exchange in exchanges[len(self._views) :]]
        for view in self._views:
            view.refresh()
        if self._send_button.enabled == conversation.is_pending:
            ui.run_javascript("window.scrollTo(0, document.body.scrollHeight)")
        self._send_button.set_enabled(not conversation.is_pending)
        self._stop_button.set_visibility(conversation.is_pending)


class _ExchangeView:
    """A message and its two answers, which grow as they are generated."""

    def __init__(self, exchange: Exchange, step: int) -> None:
        self.exchange = exchange
        self._is_final = False
        self._sides, self._answers = [], []
        with box("stack") as self._box:
            text("".join(f"[{name}] " for name in exchange.image_names) + exchange.message, "asked lines")
            with box("halves"):
                for title in ("Before: the base model", f"After: step {step:,}"):
                    with box("card answer") as side:
                        text(title, "label")
                        self._sides.append(side)
                        self._answers.append(text("", "lines"))

    def refresh(self) -> None:
        if self._is_final:
            return
        exchange = self.exchange
        for label, answer in zip(self._answers, exchange.answers, strict=True):
            label.set_text(printable(answer))
            set_class(label, "pending", exchange.is_pending)
        if exchange.is_pending:
            return
        self._is_final = True
        for side, remarks in zip(self._sides, exchange.remarks, strict=True):
            with side:
                for remark in remarks:
                    text(remark, "muted")
        with self._box:
            if exchange.error:
                notice(in_page_words(exchange.error))
            elif exchange.was_stopped:
                notice("Stopped. This turn is in neither model's history.", "info")


def _draw_warnings(warnings: list[str]) -> None:
    for warning in warnings:
        notice(in_page_words(warning), "warning")
