"""What the model wrote and what it was paid for, a group at a time."""

import asyncio
import json
import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from nicegui import ui

from trimtab.core.errors import InputError
from trimtab.core.text import format_number, plural, printable
from trimtab.studio.run_index import Shelf, record_faults
from trimtab.studio.run_reader.sample_search import Filter, Recorded, search
from trimtab.studio.state import Studio
from trimtab.studio.views.elements import (
    address,
    box,
    button,
    card,
    choice,
    dialog,
    empty,
    entry,
    facts,
    icon_button,
    labelled,
    link,
    notice,
    pill,
    text,
    waiting,
)
from trimtab.studio.views.frame import chosen_run, frame, no_runs

_GROUPS = 4
_CARDS = 32
_EXCERPT = 900
_RANGES: dict[str, tuple[str, Callable[[str], float]]] = {
    "first_step": ("From step", int),
    "last_step": ("To step", int),
    "least_reward": ("Reward from", float),
    "most_reward": ("Reward to", float),
}
_ENDINGS = {"": "any", "stop": "stop", "length": "length", "max_turns": "max_turns", "error": "error"}


def show(studio: Studio, asked: str) -> None:
    with frame("Samples") as heading:
        with heading:
            box("grow")
            name = chosen_run(studio, asked, "/samples")
        if not name:
            no_runs("A run that samples records some of its groups at each step.")
        elif problem := studio.shelf.overview(name).problem:
            notice(problem)
        else:
            _SamplesPage(studio.shelf, name)


class _SamplesPage:
    def __init__(self, shelf: Shelf, name: str) -> None:
        self._shelf, self._name = shelf, name
        self._searches = 0
        self._places: list[int | None] = [None]
        """Where each page so far begins."""
        self._fields: dict[str, Any] = {}
        with box("card filters"):
            for key, (label, _) in _RANGES.items():
                with labelled(label):
                    self._fields[key] = entry(label, hint="any").props("debounce=400 inputmode=decimal")
            with labelled("Finish reason"):
                self._fields["finish_reason"] = choice("Finish reason", _ENDINGS, "")
            with labelled("Contains"):
                self._fields["text"] = entry("Contains", hint="any text").props("debounce=400")
            self._varied = ui.checkbox("Rewards differ", on_change=self._start_over).props("dense")
            icon_button("Show the latest", self._start_over, "refresh")
        for field in self._fields.values():
            field.on_value_change(self._start_over)
        self._list = box("stack loose")
        ui.timer(0, self._start_over, once=True)

    async def _start_over(self) -> None:
        await self._turn_to([None])

    def _filter(self) -> Filter:
        given = {key: field.value for key, field in self._fields.items() if field.value.strip()}
        for key, (label, kind) in _RANGES.items():
            try:
                if key in given:
                    given[key] = kind(given[key])
                    int(given[key])  # Refuses nan and inf.
            except (ValueError, OverflowError):
                raise InputError(f"{label}: give a {'whole ' * (kind is int)}number.") from None
        return Filter(**given, is_varied=bool(self._varied.value))

    async def _turn_to(self, places: list[int | None]) -> None:
        self._searches += 1
        mine, groups, place, damaged, has_half_line = self._searches, list[list[Recorded]](), places[-1], 0, False
        with self._list.clear(), waiting("Searching") as status:
            progress = text("")
        try:
            wanted, path = self._filter(), self._shelf.inside(self._shelf.folder(self._name) / "samples.jsonl")
            while len(groups) < _GROUPS and place != 0:
                found = await asyncio.to_thread(search, path, wanted, _GROUPS - len(groups), place)
                if mine != self._searches or status.is_deleted:
                    return
                groups, place, damaged = groups + found.groups, found.rest, damaged + found.damaged
                has_half_line |= found.has_half_line
                progress.set_text(f"step {found.step or 0:,}")
        except (InputError, OSError) as error:
            with self._list.clear():
                notice(str(error))
            return
        with self._list.clear():
            for fault in record_faults("samples.jsonl", damaged, has_half_line):
                notice(fault, "warning")
            self._draw_page(groups, wanted, places, place)

    def _draw_page(
        self, groups: list[list[Recorded]], wanted: Filter, places: list[int | None], rest: int | None
    ) -> None:
        if not groups and wanted == Filter():
            empty("view_column", "No samples", "They appear after a run's first step. `sft` and `dpo` sample nothing.")
        elif not groups:
            empty("search_off", "No sample matches", "Widen a filter.")
        for group in groups:
            _draw_group(self._name, group, wanted)
        if rest or len(places) > 1:
            with box("line end"):
                button("Later", partial(self._turn_to, places[:-1]), "chevron_left").set_enabled(len(places) > 1)
                button("Earlier", partial(self._turn_to, [*places, rest]), "chevron_right").set_enabled(bool(rest))


def _draw_group(run: str, group: list[Recorded], wanted: Filter) -> None:
    first, rewards = group[0], [sample.reward for sample in group if sample.reward is not None]
    mean = f"mean reward {sum(rewards) / len(rewards):.3g}" if rewards else "unscored"
    note = f"task {first.task_id}, {plural(len(group), 'completion')}, {mean}"
    widest = max((abs(s.advantage) for s in group if s.advantage and math.isfinite(s.advantage)), default=1)
    ranked = sorted(group, key=lambda s: (not wanted.admits(s), s.reward is None, -(s.reward or 0)))

    def draw(samples: list[Recorded]) -> None:
        with grid:
            for sample in samples:
                _draw_sample(run, sample, widest, wanted.admits(sample))

    with card(f"Step {first.step:,}, group {first.group + 1}", note):
        with box("prompt stack tight"):
            if isinstance(first.prompt, list):
                conversation(run, first.prompt, _EXCERPT)
            else:
                conversation(run, [{"role": "prompt", "content": first.prompt}], _EXCERPT)
        grid = box("samples")
        draw(ranked[:_CARDS])
        if rest := ranked[_CARDS:]:
            more = button(f"Show {len(rest):,} more", lambda: draw(rest), kind="quiet")
            more.on_click(lambda: more.set_visibility(False))


def _draw_sample(run: str, sample: Recorded, widest: float, matches: bool) -> None:
    advantage, messages = sample.advantage or 0, sample.messages or []
    tone = "good" if advantage > 0 else "error" if advantage < 0 else ""
    with box(f"sample {'faint' * (not matches)}").props("role=button tabindex=0") as made:
        with box("line"):
            text("unscored" if sample.reward is None else f"reward {sample.reward:.3g}", "reward")
            if (ending := "error" if sample.error else sample.finish_reason) not in ("stop", None):
                pill(str(ending))
            text(
                f"advantage {format_number(sample.advantage, '+.2f' if advantage else '.0f')}", f"grow advantage {tone}"
            )
        with box(f"meter {tone}"):
            half = min(1, abs(advantage) / widest) / 2
            box().style(f"margin-left: {0.5 - half * (advantage < 0):.1%}; width: {half:.1%}")
        with box("completion mono"):
            content(run, sample.completion, _EXCERPT)
        parts = [f"{name} {_brief(value)}" for name, value in (sample.rewards or {}).items()]
        calls = sum(len(calls_of(message)) for message in messages)
        if footer := [*parts * (len(parts) > 1), *[plural(calls, "tool call")] * bool(calls)]:
            text(" · ".join(footer), "muted", 200)
    for event in ("click", "keydown.enter"):
        made.on(event, partial(_open, run, sample))


def _open(run: str, sample: Recorded) -> None:
    with dialog(printable(f"Step {sample.step:,}, task {sample.task_id}"), "wide"):
        figures = {"Reward": format_number(sample.reward, ".4g"), "Advantage": format_number(sample.advantage, "+.3f")}
        parts = {f"reward/{name}": _brief(value) for name, value in (sample.rewards or {}).items()}
        facts(figures | parts | {"Finish reason": sample.finish_reason})
        if sample.error:
            notice(sample.error)
        fallback = [{"role": "user", "content": sample.prompt}, {"role": "assistant", "content": sample.completion}]
        conversation(run, sample.messages or fallback)


def _brief(value: Any) -> str:
    return f"{value:.3g}" if isinstance(value, float) else str(value)


_MOST_PARTS = 200


def conversation(run: str, messages: list[Any], most: int = 20_000) -> None:
    for message in messages[: _MOST_PARTS * 2]:
        message = message if isinstance(message, Mapping) else {"content": message}
        role = str(message.get("role", "user"))
        with box(f"message {role if role in ('assistant', 'tool') else ''}"):
            text(f"{role} · {message['name']}" if message.get("name") else role, "label", 80)
            with box("stack tight"):
                if message.get("reasoning_content"):
                    text(message["reasoning_content"], "lines muted", most)
                content(run, message.get("content"), most)
                for call in calls_of(message)[:_MOST_PARTS]:
                    text(_call(call), "code call", most)


def content(run: str, value: Any, most: int) -> None:
    for part in (value if isinstance(value, list) else [value])[:_MOST_PARTS]:
        if isinstance(part, Mapping) and part.get("type") == "image" and isinstance(part.get("path"), str):
            source = address("/image", run=run, path=part["path"])
            with link("", source, "picture").props("target=_blank"):
                box(tag="img").props.update(src=source, alt="An image in the conversation", loading="lazy")
        elif isinstance(part, Mapping):
            text(part.get("text", f"[{part.get('type', 'unknown')}]"), "lines", most)
        elif part:
            text(part, "lines", most)


def calls_of(message: Mapping[str, Any]) -> list[Any]:
    return calls if isinstance(calls := message.get("tool_calls"), list) else []


def _call(call: Any) -> str:
    function = call.get("function", call) if isinstance(call, Mapping) else call
    if not isinstance(function, Mapping):
        return str(function)
    arguments = function.get("arguments", {})
    spelt = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
    return f"{function.get('name')}({spelt})"
