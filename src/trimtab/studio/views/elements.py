"""Small elements. All text from a user, a model or a run folder is shown through `text`, and so stays text."""

import html
import inspect
import re
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple
from urllib.parse import urlencode

from nicegui import events, ui

from trimtab.core.errors import TrimtabError
from trimtab.core.text import printable

_LONGEST = 40_000
_LARGEST_FILE = 2**26
_ICONS = {"error": "error_outline", "warning": "warning_amber", "info": "info_outline", "good": "check_circle_outline"}
_TONES = {
    **dict.fromkeys(["running", "starting"], "info"),
    **dict.fromkeys(["finished", "ok"], "good"),
    **dict.fromkeys(["stopping", "killed", "busy", "length", "max_turns"], "warning"),
    **dict.fromkeys(["failed", "unreadable", "error"], "error"),
}


def box(classes: str = "", tag: str = "div") -> ui.element:
    return ui.element(tag).classes(classes)


def text(content: object, classes: str = "", most: int = _LONGEST) -> ui.label:
    shown, half = str(content), most // 2
    if len(shown) > most:
        shown = f"{shown[:half]}\n[… {len(shown) - 2 * half:,} more characters …]\n{shown[-half:]}"
    return ui.label(printable(shown)).classes(classes)


def prose(markdown: str, classes: str = "help") -> None:
    """The schema's help, which has code spans and links to the manual."""
    escaped = html.escape(re.sub(r"\[([^]]+)\]\([^)]+\)", r"\1", markdown))
    ui.html(re.sub(r"`([^`]+)`", r"<code>\1</code>", escaped), sanitize=False).classes(classes)


def address(page: str, **query: Any) -> str:
    return f"{page}?{urlencode(query, doseq=True, errors='replace')}"


def link(label: str, target: str, classes: str = "") -> ui.link:
    return ui.link(printable(label), target).classes(classes)


def button(label: str, action: Callable[[], Any] | None = None, icon: str | None = None, kind: str = "") -> ui.button:
    made = ui.button(printable(label), on_click=action and telling(action), icon=icon, color=None)
    return made.props("unelevated no-caps no-wrap :ripple=false").classes(f"button {kind}")


def icon_button(label: str, action: Callable[[], Any], icon: str) -> ui.button:
    made = button("", action, icon, "quiet small")
    made.props.update({"aria-label": label, "title": label})
    return made


def telling(action: Callable[[], Any]) -> Callable[[], Awaitable[None]]:
    """What goes wrong in a user's action is told to them."""

    async def act() -> None:
        client = ui.context.client
        try:
            if inspect.iscoroutine(outcome := action()):
                await outcome
        except TrimtabError as error:
            with client:
                ui.notify(printable(str(error)), type="negative", multi_line=True, close_button="Close", timeout=0)

    return act


def entry(label: str, value: str = "", hint: str = "", *, lines: bool = False) -> ui.input:
    made = ui.textarea(value=value).props("autogrow") if lines else ui.input(value=value)
    made.props.update({"aria-label": label, "placeholder": hint})
    return made.props("outlined dense hide-bottom-space spellcheck=false")


def choice(label: str, options: Iterable[str] | Mapping[Any, str], value: Any = None, **more: Any) -> ui.select:
    named = options if isinstance(options, Mapping) else {option: option for option in options}
    made = ui.select({key: printable(name) for key, name in named.items()}, value=value, **more)
    made.props["aria-label"] = label
    return made.props("outlined dense options-dense hide-bottom-space")


def file_picker(opener: ui.element, kinds: str, take: Callable[[str, bytes], Any]) -> None:
    """A click on `opener` lets the user choose a file in the browser. `take` gets its name and content."""

    async def uploaded(event: events.UploadEventArguments) -> None:
        content = await event.file.read()
        upload.reset()
        await telling(lambda: take(event.file.name, content))()

    with ui.context.client.content:
        upload = ui.upload(on_upload=uploaded, auto_upload=True, max_file_size=_LARGEST_FILE)
    upload.style("display: none").props["accept"] = kinds
    upload.on_rejected(lambda: ui.notify(f"Choose a file of at most 64 MiB, of the kind {kinds}.", type="negative"))
    # A browser opens its picker only within the click itself.
    opener.on("click", js_handler=f"() => runMethod({upload.id}, 'pickFiles', [])")


@contextmanager
def labelled(label: str) -> Iterator[None]:
    with box("field"):
        text(label, "label")
        yield


class Card(NamedTuple):
    whole: ui.element
    head: ui.element


@contextmanager
def card(title: str = "", note: str = "", classes: str = "") -> Iterator[Card]:
    with box(f"card {classes}", "section") as whole:
        with box("card-head").set_visibility(bool(title)) as head, box("grow"):
            text(title, "card-title").props("role=heading aria-level=2")
            text(note, "muted").set_visibility(bool(note))
        yield Card(whole, head)


def notice(message: str, tone: str = "error") -> ui.element:
    with box(f"notice {tone}").props("role=status") as made:
        ui.icon(_ICONS[tone])
        text(message, "grow lines")
    return made


def pill(state: str) -> None:
    text(state or "unknown", f"pill {_TONES.get(state, '')}", 40)


def waiting(what: str) -> ui.element:
    with box("line muted") as made:
        ui.spinner(color=None)
        text(what)
    return made


def meter(share: float, tone: str = "") -> None:
    with box(f"meter {tone}"):
        box().style(f"width: {min(1, max(0, share)):.2%}")


def figure(label: str, value: str, note: str = "", share: float | None = None) -> None:
    with box("figure"):
        text(label, "label")
        text(value, "value")
        if share is not None:
            meter(share)
        text(note, "muted").set_visibility(bool(note))


def facts(rows: Mapping[str, object]) -> None:
    with box("facts"):
        for label, value in rows.items():
            if value:
                text(label, "muted")
                text(value)


def empty(icon: str, title: str, advice: str) -> ui.element:
    with box("card empty") as made:
        ui.icon(icon)
        text(title, "card-title")
        prose(advice, "muted")
    return made


@contextmanager
def dialog(title: str, classes: str = "") -> Iterator[ui.dialog]:
    with ui.context.client.content, ui.dialog() as made, card(title, classes=f"dialog {classes}") as (_, head):
        with head:
            icon_button("Close", made.close, "close")
        made.on("hide", made.delete)
        yield made
    made.open()


async def agreed(title: str, question: str, verb: str, lines: Iterable[str] = ()) -> bool:
    with dialog(title) as asked:
        text(question)
        for line in lines:
            text(line, "code")
        with box("line end"):
            button("Cancel", asked.close)
            button(verb, lambda: asked.submit(True), kind="primary")
    return bool(await asked)


class Region:
    """A part of a page that is drawn anew only when what it shows has changed."""

    def __init__(self, draw: Callable[..., Any], classes: str = "contents") -> None:
        self._draw = draw
        self._shown: tuple[Any, ...] | None = None
        self.element = box(classes)

    def show(self, *state: Any) -> None:
        if state != self._shown:
            self._shown = state
            with self.element.clear():
                self._draw(*state)
