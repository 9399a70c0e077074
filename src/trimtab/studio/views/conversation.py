"""Draws an episode's messages. What is too long is cut with a mark and shown on request, and matches are marked."""

import html
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

from nicegui import ui

from trimtab.core.text import plural, printable
from trimtab.studio.run_reader.sample_line import format_tool_call, parts_of, text_of_part, tool_calls_of
from trimtab.studio.views.elements import box, button, dialog, page_url, text, with_token

T = TypeVar("T")

MESSAGES_AT_FIRST = 100
_PARTS_AT_FIRST = 50
_MAX_MARKS = 500


@dataclass(frozen=True)
class ConversationView:
    """How a page draws the messages of one run."""

    run: str
    pattern: re.Pattern[str] | None = None
    """Its matches are marked."""
    max_length: int = 4000
    """The characters of a text that are shown at first."""

    def draw_messages(self, messages: Sequence[Mapping[str, Any]], at_first: int = MESSAGES_AT_FIRST) -> None:
        draw_first(messages, self.draw_message, at_first, "message")

    def draw_message(self, message: Mapping[str, Any]) -> None:
        role = str(message.get("role", "user"))
        with box(f"message {role if role in ('assistant', 'tool') else ''}"):
            text(f"{role} · {message['name']}" if message.get("name") else role, "label", 80)
            with box("stack tight"):
                if message.get("reasoning_content"):
                    self.draw_text(str(message["reasoning_content"]), "lines muted")
                draw_first(parts_of(message), self._draw_part, _PARTS_AT_FIRST, "part")
                calls = list(map(format_tool_call, tool_calls_of(message)))
                draw_first(calls, partial(self.draw_text, classes="code call"), _PARTS_AT_FIRST, "tool call")

    def draw_text(self, content: str, classes: str = "lines") -> None:
        """Draw a text. A long one has a button that shows all of it."""

        def show_all() -> None:
            shown.set_content(self._marked(content))
            more.set_visibility(False)

        shown = self.draw_excerpt(content, classes)
        if len(content) > self.max_length:
            more = button(f"Show all {len(content):,} characters", show_all, kind="quiet small more")

    def draw_excerpt(self, content: str, classes: str = "lines") -> ui.html:
        """Draw a text, or of a long one its start and its end, or else the stretch around its first match."""
        limit = self.max_length
        if len(content) <= limit:
            stretches = [(0, len(content))]
        elif self.pattern and (match := self.pattern.search(content)):
            start = max(0, match.start() - min(limit // 4, 80))
            stretches = [(start, min(len(content), max(start + limit, match.end())))]
        else:
            stretches = [(0, limit // 2), (len(content) - limit // 2, len(content))]
        pieces, position = [], 0
        for start, end in [*stretches, (len(content), len(content))]:
            if start > position:
                pieces.append(f'<span class="cut">… {plural(start - position, "more character")} …</span>')
            pieces.append(self._marked(content[start:end]))
            position = end
        return ui.html("".join(pieces), sanitize=False).classes(classes)

    def _marked(self, content: str) -> str:
        """Return the text as HTML. Every character of it is escaped."""
        pieces = re.split(self.pattern, content, maxsplit=_MAX_MARKS) if self.pattern else [content]
        escaped = [html.escape(printable(piece)) for piece in pieces]
        return "".join(f"<mark>{piece}</mark>" if index % 2 else piece for index, piece in enumerate(escaped))

    def _draw_part(self, part: Any) -> None:
        if not (isinstance(part, Mapping) and part.get("type") == "image" and isinstance(part.get("path"), str)):
            self.draw_text(text_of_part(part))
            return
        source = with_token(page_url("/image", run=self.run, path=part["path"]))

        def draw_image() -> None:
            box(tag="img").props.update(src=source, alt="An image in the conversation", loading="lazy")

        def enlarge() -> None:
            with dialog("Image", "wide"), box("scrolls"):
                draw_image()

        with box("image", "button").on("click", enlarge):
            draw_image()


def draw_first(items: Sequence[T], draw: Callable[[T], object], count: int, noun: str) -> None:
    """Draw the first `count` items, and a button that draws the others in its place."""

    def draw_rest() -> None:
        with rest.clear():
            for item in items[count:]:
                draw(item)

    for item in items[:count]:
        draw(item)
    if len(items) > count:
        with box("contents") as rest:
            button(f"Show {plural(len(items) - count, f'more {noun}')}", draw_rest, kind="small more across")
