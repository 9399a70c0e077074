"""The basic UI elements. All text from a user, a model or a run folder is shown through `text`, or escaped."""

import html
import inspect
import re
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any
from urllib.parse import urlencode

from nicegui import events, ui

from trimtab.core.errors import TrimtabError
from trimtab.core.text import format_bytes, printable

_MAX_TEXT_LENGTH = 40_000
_MAX_UPLOAD_BYTES = 2**26
_ICONS = {"error": "error_outline", "warning": "warning_amber", "info": "info_outline", "good": "check_circle_outline"}
_TONES = {
    **dict.fromkeys(["running", "starting"], "info"),
    **dict.fromkeys(["finished", "ok"], "good"),
    **dict.fromkeys(["stopping", "killed", "busy", "length", "max_turns"], "warning"),
    **dict.fromkeys(["failed", "unreadable", "error"], "error"),
}


def box(classes: str = "", tag: str = "div") -> ui.element:
    return ui.element(tag).classes(classes)


def set_class(element: ui.element, name: str, is_on: bool) -> None:
    element.classes(add=name if is_on else None, remove=None if is_on else name)


def format_memory(count: int | None) -> str:
    return format_bytes(count) if count else "–"


def text(content: object, classes: str = "", max_length: int = _MAX_TEXT_LENGTH) -> ui.label:
    """Draw plain text. If it is too long, its middle is left out."""
    shown, half = str(content), max_length // 2
    if len(shown) > max_length:
        shown = f"{shown[:half]}\n[… {len(shown) - 2 * half:,} more characters …]\n{shown[-half:]}"
    return ui.label(printable(shown)).classes(classes)


def help_text(markdown: str, classes: str = "help") -> None:
    """Draw trimtab's own Markdown, such as a key's description. Code spans are kept, and links become plain text."""
    escaped = html.escape(re.sub(r"\[([^]]+)\]\([^)]+\)", r"\1", markdown))
    ui.html(re.sub(r"`([^`]+)`", r"<code>\1</code>", escaped), sanitize=False).classes(classes)


def page_url(page: str, **query: Any) -> str:
    return f"{page}?{urlencode(query, doseq=True, errors='replace')}"


def with_token(url: str) -> str:
    """Return a URL that the browser can load by itself, such as an image's. NiceGUI does this for its own links."""
    return f"{ui.context.client.request.scope['root_path']}{url}"


def link(label: str, target: str, classes: str = "") -> ui.link:
    return ui.link(printable(label), target).classes(classes)


def button(label: str, action: Callable[[], Any] | None = None, icon: str | None = None, kind: str = "") -> ui.button:
    element = ui.button(printable(label), on_click=action and notify_errors(action), icon=icon, color=None)
    return element.props("unelevated no-caps no-wrap :ripple=false").classes(f"button {kind}")


def icon_button(label: str, action: Callable[[], Any], icon: str) -> ui.button:
    element = button("", action, icon, "quiet small")
    element.props.update({"aria-label": label, "title": label})
    return element


def notify_errors(action: Callable[[], Any]) -> Callable[[], Awaitable[None]]:
    """Wrap a user's action so that a `TrimtabError` from it is shown as a notification, until the next action."""

    async def run() -> None:
        client = ui.context.client
        if (earlier := client.storage.pop("error", None)) and not earlier.is_deleted:
            earlier.dismiss()
        try:
            if inspect.iscoroutine(result := action()):
                await result
        except TrimtabError as error:
            with client:
                client.storage["error"] = ui.notification(
                    printable(str(error)), type="negative", multi_line=True, close_button="Close", timeout=None
                )

    return run


def text_input(label: str, value: str = "", placeholder: str = "", *, multiline: bool = False) -> ui.input:
    element = ui.textarea(value=value).props("autogrow") if multiline else ui.input(value=value)
    element.props.update({"aria-label": label, "placeholder": placeholder})
    return element.props("outlined dense hide-bottom-space spellcheck=false")


def dropdown(label: str, options: Iterable[str] | Mapping[Any, str], value: Any = None, **settings: Any) -> ui.select:
    named = options if isinstance(options, Mapping) else {option: option for option in options}
    element = ui.select({key: printable(name) for key, name in named.items()}, value=value, **settings)
    element.props["aria-label"] = label
    return element.props("outlined dense options-dense hide-bottom-space")


def file_picker(opener: ui.element, accept: str, on_file: Callable[[str, bytes], Any]) -> None:
    """Open the browser's file picker when `opener` is clicked. `on_file` gets the file's name and content."""

    async def uploaded(event: events.UploadEventArguments) -> None:
        content = await event.file.read()
        upload.reset()
        await notify_errors(lambda: on_file(event.file.name, content))()

    with ui.context.client.content:
        upload = ui.upload(on_upload=uploaded, auto_upload=True, max_file_size=_MAX_UPLOAD_BYTES)
    upload.style("display: none").props["accept"] = accept
    upload.on_rejected(lambda: ui.notify(f"Choose a file of at most 64 MiB, of type {accept}.", type="negative"))
    # A browser opens its picker only within the click itself.
    opener.on("click", js_handler=f"() => runMethod({upload.id}, 'pickFiles', [])")


@contextmanager
def labeled(label: str) -> Iterator[None]:
    with box("field"):
        text(label, "label")
        yield


@contextmanager
def card(title: str = "", note: str = "", classes: str = "") -> Iterator[tuple[ui.element, ui.element]]:
    """Draw a card, and yield it with its header."""
    with box(f"card {classes}", "section") as whole:
        with box("card-head").set_visibility(bool(title)) as head, box("grow"):
            text(title, "card-title").props("role=heading aria-level=2")
            text(note, "muted").set_visibility(bool(note))
        yield whole, head


def notice(message: str, tone: str = "error") -> ui.element:
    with box(f"notice {tone}").props("role=status") as element:
        ui.icon(_ICONS[tone])
        text(message, "grow lines")
    return element


def pill(state: str) -> None:
    text(state or "unknown", f"pill {_TONES.get(state, '')}", 40)


def spinner(what: str) -> ui.element:
    with box("line muted") as element:
        ui.spinner(color=None)
        text(what)
    return element


def progress_bar(fraction: float) -> None:
    with box("meter"):
        box().style(f"width: {min(1, max(0, fraction)):.2%}")


def stat(label: str, value: str, note: str = "", fraction: float | None = None) -> None:
    with box("figure"):
        text(label, "label")
        text(value, "value")
        if fraction is not None:
            progress_bar(fraction)
        text(note, "muted").set_visibility(bool(note))


def key_values(rows: Mapping[str, object]) -> None:
    with box("facts"):
        for label, value in rows.items():
            if value:
                text(label, "muted")
                text(value)


def empty_state(icon: str, title: str, advice: str) -> ui.element:
    with box("card empty") as element:
        ui.icon(icon)
        text(title, "card-title")
        help_text(advice, "muted")
    return element


@contextmanager
def dialog(title: str, classes: str = "") -> Iterator[ui.dialog]:
    """Open a dialog. A double click on its opener gives just one, and presses nothing in it or behind it."""
    by_title = ui.context.client.storage.setdefault("dialogs", {})
    if (earlier := by_title.get(title)) and not earlier.is_deleted:
        earlier.close()
    with ui.context.client.content, ui.dialog() as element, card(title, classes=f"dialog {classes}") as (_, head):
        with head:
            icon_button("Close", element.close, "close")
        by_title[title] = element.on("hide", element.delete)
        element.on("click.capture", js_handler="(event) => event.detail > 1 && event.stopPropagation()")
        yield element
    element.open()


async def confirm(title: str, question: str, verb: str, details: Iterable[str] = ()) -> bool:
    """Ask a question in a dialog, and return whether the user clicked the button labeled `verb`."""
    with dialog(title) as window:
        text(question)
        for line in details:
            text(line, "code")
        with box("line end"):
            button("Cancel", window.close)
            button(verb, lambda: window.submit(True), kind="primary")
    return bool(await window)


class Region:
    """A part of a page that is redrawn only when the arguments of `show` change."""

    def __init__(self, draw: Callable[..., Any], classes: str = "contents") -> None:
        self._draw = draw
        self._shown: tuple[Any, ...] | None = None
        self._element = box(classes)

    def show(self, *state: Any) -> None:
        if state != self._shown:
            self._shown = state
            with self._element.clear():
                self._draw(*state)
