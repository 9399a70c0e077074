"""The Samples page, which shows the completions of each group side by side, with their rewards."""

import asyncio
import json
import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from nicegui import ui

from trimtab.core.agent_calls import describe_calls
from trimtab.core.errors import InputError
from trimtab.core.text import format_number, plural, printable
from trimtab.studio.run_index import RunIndex
from trimtab.studio.run_reader.sample_search import SampleFilter, SampleLine, search_samples
from trimtab.studio.run_reader.tail import damage_warnings
from trimtab.studio.state import Studio
from trimtab.studio.views.elements import (
    box,
    button,
    card,
    dialog,
    dropdown,
    empty_state,
    icon_button,
    key_values,
    labeled,
    link,
    notice,
    page_url,
    pill,
    spinner,
    text,
    text_input,
    with_token,
)
from trimtab.studio.views.frame import draw_no_runs, frame, run_picker

_GROUPS_PER_PAGE = 4
_CARDS_PER_GROUP = 32
_EXCERPT_LENGTH = 900
_MAX_PARTS = 200
_NUMBER_FIELDS: dict[str, tuple[str, Callable[[str], float]]] = {
    "first_step": ("From step", int),
    "last_step": ("To step", int),
    "min_reward": ("Reward from", float),
    "max_reward": ("Reward to", float),
}
_FINISH_REASONS = {"": "any", "stop": "stop", "length": "length", "max_turns": "max_turns", "error": "error"}


def show_samples(studio: Studio, requested: str) -> None:
    with frame("Samples") as heading:
        with heading:
            box("grow")
            name = run_picker(studio, requested, "/samples")
        if not name:
            draw_no_runs("An RL run records some of its groups at each step.")
        elif problem := studio.runs.overview(name).problem:
            notice(problem)
        else:
            _SamplesPage(studio.runs, name)


class _SamplesPage:
    def __init__(self, runs: RunIndex, name: str) -> None:
        self._runs, self._name = runs, name
        self._searches = 0
        self._fields: dict[str, Any] = {}
        with box("card filters"):
            for key, (label, _) in _NUMBER_FIELDS.items():
                with labeled(label):
                    self._fields[key] = text_input(label, placeholder="any").props("debounce=400 inputmode=decimal")
            with labeled("Finish reason"):
                self._fields["finish_reason"] = dropdown("Finish reason", _FINISH_REASONS, "")
            with labeled("Contains"):
                self._fields["text"] = text_input("Contains", placeholder="any text").props("debounce=400")
            self._rewards_differ = ui.checkbox("Rewards differ", on_change=self._start_over).props("dense")
            icon_button("Show the latest", self._start_over, "refresh")
        for field in self._fields.values():
            field.on_value_change(self._start_over)
        self._list = box("stack loose")
        ui.timer(0, self._start_over, once=True)

    async def _start_over(self) -> None:
        await self._load_page([None])

    def _filter(self) -> SampleFilter:
        given = {key: field.value for key, field in self._fields.items() if field.value.strip()}
        for key, (label, kind) in _NUMBER_FIELDS.items():
            try:
                if key in given:
                    given[key] = kind(given[key])
                    int(given[key])  # Refuses nan and inf.
            except (ValueError, OverflowError):
                raise InputError(f"{label} must be {'a whole number' if kind is int else 'a number'}.") from None
        return SampleFilter(**given, rewards_differ=bool(self._rewards_differ.value))

    async def _load_page(self, offsets: list[int | None]) -> None:
        """Show the page that starts at the last of `offsets`. The others are where the pages before it start."""
        self._searches += 1
        this_search = self._searches
        groups: list[list[SampleLine]] = []
        offset = offsets[-1]
        damaged_lines, has_half_line = 0, False
        with self._list.clear(), spinner("Searching") as status:
            progress = text("")
        try:
            conditions = self._filter()
            path = self._runs.file(self._name, "samples.jsonl")
            while len(groups) < _GROUPS_PER_PAGE and offset != 0:
                page = await asyncio.to_thread(search_samples, path, conditions, _GROUPS_PER_PAGE - len(groups), offset)
                if this_search != self._searches or status.is_deleted:
                    return
                groups += page.groups
                offset = page.next_offset
                damaged_lines += page.damaged_lines
                has_half_line |= page.has_half_line
                progress.set_text(f"step {page.step or 0:,}")
        except (InputError, OSError) as error:
            with self._list.clear():
                notice(str(error))
            return
        with self._list.clear():
            for warning in damage_warnings("samples.jsonl", damaged_lines, has_half_line):
                notice(warning, "warning")
            self._draw_page(groups, conditions, offsets, offset)

    def _draw_page(
        self, groups: list[list[SampleLine]], conditions: SampleFilter, offsets: list[int | None], rest: int | None
    ) -> None:
        if not groups and conditions == SampleFilter():
            empty_state("view_column", "No samples", "They appear after the first step, except in `sft` and `dpo`.")
        elif not groups:
            empty_state("search_off", "No sample matches", "Widen a filter.")
        for group in groups:
            _draw_group(self._name, group, conditions)
        if rest or len(offsets) > 1:
            with box("line end"):
                button("Later", partial(self._load_page, offsets[:-1]), "chevron_left").set_enabled(len(offsets) > 1)
                button("Earlier", partial(self._load_page, [*offsets, rest]), "chevron_right").set_enabled(bool(rest))


def _draw_group(run: str, group: list[SampleLine], conditions: SampleFilter) -> None:
    first = group[0]
    rewards = [sample.reward for sample in group if sample.reward is not None]
    mean = f"mean reward {sum(rewards) / len(rewards):.3g}" if rewards else "unscored"
    note = f"task {first.task_id}, {plural(len(group), 'completion')}, {mean}"
    max_advantage = max((abs(s.advantage) for s in group if s.advantage and math.isfinite(s.advantage)), default=1)
    ranked = sorted(group, key=lambda s: (not conditions.matches(s), s.reward is None, -(s.reward or 0)))

    def draw(samples: list[SampleLine]) -> None:
        with grid:
            for sample in samples:
                _draw_sample(run, sample, max_advantage, conditions.matches(sample))

    with card(f"Step {first.step:,}, group {first.group + 1}", note):
        with box("prompt stack tight"):
            prompt = first.prompt if isinstance(first.prompt, list) else [{"role": "prompt", "content": first.prompt}]
            if called := next((sample for sample in group if sample.calls), None):  # The agent wrote the prompt.
                prompt = (called.messages or [])[: called.calls[0].message]
            _draw_conversation(run, prompt, _EXCERPT_LENGTH)
        grid = box("samples")
        draw(ranked[:_CARDS_PER_GROUP])
        if rest := ranked[_CARDS_PER_GROUP:]:
            more = button(f"Show {len(rest):,} more", lambda: draw(rest), kind="quiet")
            more.on_click(lambda: more.set_visibility(False))


def _draw_sample(run: str, sample: SampleLine, max_advantage: float, matches: bool) -> None:
    advantage = sample.advantage or 0
    tone = "good" if advantage > 0 else "error" if advantage < 0 else ""
    with box("sample" if matches else "sample faint").props("role=button tabindex=0") as element:
        with box("line"):
            text("unscored" if sample.reward is None else f"reward {sample.reward:.3g}", "reward")
            if (reason := "error" if sample.error else sample.finish_reason) not in ("stop", None):
                pill(str(reason))
            shown = format_number(sample.advantage, "+.2f" if advantage else ".0f")
            text(f"advantage {shown}", f"grow advantage {tone}")
        with box(f"meter {tone}"):
            half = min(1, abs(advantage) / max_advantage) / 2
            box().style(f"margin-left: {0.5 - half if advantage < 0 else 0.5:.1%}; width: {half:.1%}")
        with box("completion mono"):
            _draw_content(run, sample.completion, _EXCERPT_LENGTH)
        parts = [f"{name} {_format_reward(value)}" for name, value in (sample.rewards or {}).items()]
        calls = sum(len(_tool_calls(message)) for message in sample.messages or [])
        footer = parts if len(parts) > 1 else []  # A single reward is already shown above.
        if sample.calls:
            footer.append(plural(len(sample.calls), "model call"))
        if calls:
            footer.append(plural(calls, "tool call"))
        if footer:
            text(" · ".join(footer), "muted", 200)
    for event in ("click", "keydown.enter"):
        element.on(event, partial(_open_sample, run, sample))


def _open_sample(run: str, sample: SampleLine) -> None:
    with dialog(printable(f"Step {sample.step:,}, task {sample.task_id}"), "wide"):
        numbers = {"Reward": format_number(sample.reward, ".4g"), "Advantage": format_number(sample.advantage, "+.3f")}
        parts = {f"reward/{name}": _format_reward(value) for name, value in (sample.rewards or {}).items()}
        key_values(numbers | parts | {"Finish reason": sample.finish_reason})
        if sample.error:
            notice(sample.error)
        fallback = [{"role": "user", "content": sample.prompt}, {"role": "assistant", "content": sample.completion}]
        if not sample.calls:
            _draw_conversation(run, sample.messages or fallback)
        start = 0
        for call, description in zip(sample.calls[:_MAX_PARTS], describe_calls(sample.calls), strict=False):
            text(description, "label")
            _draw_conversation(run, (sample.messages or [])[start : call.message + 1])
            start = max(start, call.message + 1)


def _format_reward(value: Any) -> str:
    return f"{value:.3g}" if isinstance(value, float) else str(value)


def _draw_conversation(run: str, messages: list[Any], max_length: int = 20_000) -> None:
    for message in messages[: _MAX_PARTS * 2]:
        message = message if isinstance(message, Mapping) else {"content": message}
        role = str(message.get("role", "user"))
        with box(f"message {role if role in ('assistant', 'tool') else ''}"):
            text(f"{role} · {message['name']}" if message.get("name") else role, "label", 80)
            with box("stack tight"):
                if message.get("reasoning_content"):
                    text(message["reasoning_content"], "lines muted", max_length)
                _draw_content(run, message.get("content"), max_length)
                for call in _tool_calls(message)[:_MAX_PARTS]:
                    text(_format_call(call), "code call", max_length)


def _draw_content(run: str, value: Any, max_length: int) -> None:
    for part in (value if isinstance(value, list) else [value])[:_MAX_PARTS]:
        if isinstance(part, Mapping) and part.get("type") == "image" and isinstance(part.get("path"), str):
            source = page_url("/image", run=run, path=part["path"])
            with link("", source, "image").props("target=_blank"):
                box(tag="img").props.update(src=with_token(source), alt="An image in the conversation", loading="lazy")
        elif isinstance(part, Mapping):
            text(part.get("text", f"[{part.get('type', 'unknown')}]"), "lines", max_length)
        elif part:
            text(part, "lines", max_length)


def _tool_calls(message: Mapping[str, Any]) -> list[Any]:
    return calls if isinstance(calls := message.get("tool_calls"), list) else []


def _format_call(call: Any) -> str:
    function = call.get("function", call) if isinstance(call, Mapping) else call
    if not isinstance(function, Mapping):
        return str(function)
    arguments = function.get("arguments", {})
    formatted = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
    return f"{function.get('name')}({formatted})"
