"""Draws one episode: as a card with its reward and its answer, and in a dialog with everything that was recorded."""

from collections.abc import Iterable
from dataclasses import replace
from functools import partial

import numpy as np
from nicegui import ui

from trimtab.core.agent_calls import describe_calls
from trimtab.core.text import format_number, plural
from trimtab.studio.run_reader.sample_line import (
    ProgramTests,
    SampleLine,
    SearchScope,
    texts_of_message,
    tool_calls_of,
)
from trimtab.studio.views.conversation import MESSAGES_AT_FIRST, ConversationView, draw_first
from trimtab.studio.views.elements import box, dialog, key_values, notice, pill, text

EXCERPT_LENGTH = 900
_MATCH_LENGTH = 200
_OPENING_MESSAGES = 6
_MIN_DIGITS, _MAX_DIGITS = 4, 12


def format_reward(value: float | None, among: Iterable[float | None] = ()) -> str:
    """Write a reward with enough digits to tell it from the nearest whole number, and from the others `among`."""
    if value is None:
        return "unscored"
    if not 1e-6 <= abs(value) < 1e15:
        return f"{float(str(value)) + 0.0:.6g}"  # Through `str`, a huge integer becomes inf and does not overflow.
    exact = _rounded(value, _MAX_DIGITS)
    others = [other for other in (round(value), *among) if other is not None]
    others = [other for other in others if _rounded(other, _MAX_DIGITS) != exact]
    digits = max(_MIN_DIGITS, len(str(abs(int(value)))))
    while digits < _MAX_DIGITS and any(_rounded(other, digits) == _rounded(value, digits) for other in others):
        digits += 1
    whole, point, fraction = np.format_float_positional(_rounded(abs(value), digits), trim="-").partition(".")
    return f"{'-' if value < 0 else ''}{int(whole):,}{point}{fraction}"


def _rounded(value: float, digits: int) -> float:
    return float(f"{value:.{digits}g}")


def draw_opening(view: ConversationView, samples: Iterable[SampleLine]) -> None:
    """Draw the prompt that some episodes of one row share."""
    openings = [sample.opening for sample in samples if sample.opening]
    with box("prompt stack tight"):
        replace(view, max_length=EXCERPT_LENGTH).draw_messages(openings[0] if openings else [], _OPENING_MESSAGES)
        if not openings:
            text("No prompt was recorded.", "muted")
        elif any(opening != openings[0] for opening in openings):
            text("The episodes began with different prompts. This is the first one's.", "muted")


def episode_card(view: ConversationView, sample: SampleLine, classes: str = "") -> ui.element:
    """Return an empty card that opens the episode's dialog."""
    element = box(f"sample {classes}").props("role=button tabindex=0")
    for event in ("click", "keydown.enter"):
        element.on(event, partial(_open_episode, view, sample))
    return element


def draw_ending(sample: SampleLine) -> None:
    if (reason := "error" if sample.error else sample.finish_reason) not in ("stop", None):
        pill(str(reason))


def draw_answer(view: ConversationView, sample: SampleLine, scope: SearchScope = "anywhere") -> None:
    """Draw a card's body: the last turn, the first match if it is elsewhere, and what else the dialog has."""
    with box("completion mono"):
        replace(view, max_length=EXCERPT_LENGTH).draw_excerpt(sample.completion)
    if pattern := view.pattern:
        place, found = next((pair for pair in sample.texts(scope) if pattern.search(pair[1])), ("", ""))
        if place not in ("", "completion", "prompt"):
            with box("match"):
                text(f"Found in {place}", "label", 80)
                replace(view, max_length=_MATCH_LENGTH).draw_excerpt(found, "lines mono")
    program_tests = sample.program_tests
    for tests in program_tests:
        text(_describe_tests(tests), f"pill tests {'good' if tests.passed == tests.total else 'error'}")
    numbers = _reward_numbers(sample)
    for tests in program_tests:
        numbers.pop(f"{tests.key.removesuffix('/tests')}/passed")
    footer = [f"{name} {value}" for name, value in numbers.items()] if len(numbers) > 1 else []  # One is shown above.
    if sample.calls:
        footer.append(plural(len(sample.calls), "model call"))
    if calls := sum(len(tool_calls_of(message)) for message in sample.conversation[len(sample.opening) :]):
        footer.append(plural(calls, "tool call"))
    if footer:
        text(" · ".join(footer), "muted", 200)


def _reward_numbers(sample: SampleLine) -> dict[str, str]:
    values = (sample.rewards or {}).items()
    return {name: format_reward(value) for name, value in values if isinstance(value, int | float | None)}


def _describe_tests(tests: ProgramTests) -> str:
    return f"{tests.passed:,} of {plural(tests.total, 'test')} passed"


def _open_episode(view: ConversationView, sample: SampleLine) -> None:
    with dialog(f"Step {sample.step:,}, task {sample.task_id}", "wide"):
        facts = {"Source": sample.source, "Reward": format_reward(sample.reward)}
        facts["Advantage"] = None if sample.advantage is None else format_number(sample.advantage, "+.4g")
        numbers = _reward_numbers(sample)
        facts |= {f"reward/{name}": value for name, value in numbers.items()}
        key_values(facts | {"Finish reason": sample.finish_reason})
        if sample.error:
            notice(sample.error)
        program_tests = {tests.key: tests for tests in sample.program_tests}
        for name, value in (sample.rewards or {}).items():
            if name in program_tests:
                _draw_tests(view, program_tests[name])
            elif name not in numbers:
                text(f"reward/{name}", "label")
                view.draw_text(str(value), "code")
        _draw_messages(view, sample)


def _draw_tests(view: ConversationView, tests: ProgramTests) -> None:
    text(f"reward/{tests.key}: {_describe_tests(tests)}", "label")
    with box("test-results"):
        for label, reason in tests.outcomes:
            text("failed" if reason else "passed", "pill error" if reason else "pill good")
            with box():
                view.draw_text(label, "lines mono")
                if reason:
                    view.draw_text(reason, "lines muted")
    if unlisted := tests.total - len(tests.outcomes):
        text(f"The run did not record the other {plural(unlisted, 'test')}.", "muted")


def _draw_messages(view: ConversationView, sample: SampleLine) -> None:
    """Draw the messages at least up to the first match. Each of an agent's calls has a heading."""
    headings: dict[int, list[str]] = {}
    start = 0
    for call, description in zip(sample.calls, describe_calls(sample.calls), strict=True):
        headings.setdefault(start, []).append(description)
        start = max(start, call.message + 1)

    def draw(index: int) -> None:
        for heading in headings.get(index, ()):
            text(heading, "label agent-call")
        view.draw_message(messages[index])

    messages, count = sample.conversation, MESSAGES_AT_FIRST
    if pattern := view.pattern:
        found = (n for n, message in enumerate(messages, 1) if any(map(pattern.search, texts_of_message(message))))
        count = max(count, next(found, 0))
    draw_first(range(len(messages)), draw, count, "message")
