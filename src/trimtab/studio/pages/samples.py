"""The Samples page, which shows the completions of each group side by side, with their rewards."""

import asyncio
import math
import re
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from typing import Any

from nicegui import ui

from trimtab.core.errors import InputError
from trimtab.core.nested import get_nested
from trimtab.core.text import format_number, plural
from trimtab.evaluation.samples import RECORDED_GROUPS_PER_STEP
from trimtab.recipe.algorithm_specs import ALGORITHMS, RowFormat
from trimtab.recipe.fields import as_list
from trimtab.studio.run_index import RunIndex
from trimtab.studio.run_reader.sample_line import SampleLine
from trimtab.studio.run_reader.sample_search import SampleFilter, search_samples
from trimtab.studio.run_reader.tail import damage_warnings
from trimtab.studio.state import Studio
from trimtab.studio.views.conversation import ConversationView, draw_first
from trimtab.studio.views.elements import (
    box,
    button,
    card,
    dropdown,
    empty_state,
    icon_button,
    labeled,
    link,
    notice,
    page_url,
    spinner,
    text,
    text_input,
)
from trimtab.studio.views.episode import draw_answer, draw_ending, draw_opening, episode_card, format_reward
from trimtab.studio.views.samples_frame import show_in_samples_frame

_GROUPS_PER_PAGE = 4
_CARDS_PER_GROUP = 32
_NUMBER_FIELDS = {
    "first_step": "From step",
    "last_step": "To step",
    "min_reward": "Reward from",
    "max_reward": "Reward to",
}
_FINISH_REASONS = {"": "any", "stop": "stop", "length": "length", "max_turns": "max_turns", "error": "error"}
_SCOPES = {"": "everything", "model": "the model's turns", "prompt": "the prompt"}
_WITH_SEPARATORS = re.compile(r"[-+]?[1-9]\d{0,2}(,\d{3})+(\.\d*)?")
_RECORDED = (
    f"A run records only the first {RECORDED_GROUPS_PER_STEP} groups of each step, so the filters search only those."
)


def show_samples(studio: Studio, query: Mapping[str, str]) -> None:
    """`query` has the `run`, and any filters under the names of `SampleFilter`."""
    show_in_samples_frame(studio, query.get("run", ""), "/samples", partial(_draw_run, studio.runs, query))


def _draw_run(runs: RunIndex, query: Mapping[str, str], name: str) -> None:
    algorithm = ""
    with suppress(InputError):
        algorithm = str(get_nested(runs.stored_recipe(name), "algorithm", "name"))
    if algorithm in ALGORITHMS and ALGORITHMS[algorithm].rows != RowFormat.PROMPTS:
        advice = f"`{algorithm}` learns from its rows. It generates answers only for the held-out rows, with a reward."
        with empty_state("view_column", "No training groups", advice):
            link("Read the held-out answers", page_url("/before-after", run=name), "button primary")
    else:
        _SamplesPage(runs, query, name)


class _SamplesPage:
    def __init__(self, runs: RunIndex, query: Mapping[str, str], name: str) -> None:
        self._runs, self._name = runs, name
        self._searches = 0
        self._fields: dict[str, Any] = {}

        def draw_input(key: str, label: str, placeholder: str) -> ui.input:
            with labeled(label):
                self._fields[key] = element = text_input(label, query.get(key, ""), placeholder).props("debounce=400")
            return element

        def draw_choice(key: str, label: str, options: Mapping[str, str]) -> None:
            with labeled(label):
                self._fields[key] = dropdown(label, options, query[key] if query.get(key) in options else "")

        with box("card filters"):
            for key, label in _NUMBER_FIELDS.items():
                draw_input(key, label, "any").classes("number")
            draw_choice("finish_reason", "Finish reason", _FINISH_REASONS)
            if sources := [*self._named_sources(), *filter(None, [query.get("source")])]:
                draw_choice("source", "Source", {"": "any"} | {source: source for source in sources})
            draw_input("text", "Contains", "any text")
            draw_choice("scope", "Search in", _SCOPES)
            differ = ui.checkbox("Rewards differ", value=query.get("rewards_differ") == "True").props("dense")
            self._fields["rewards_differ"] = differ
            icon_button("Show the latest", self._start_over, "refresh")
        for field in self._fields.values():
            field.on_value_change(self._start_over)
        text(_RECORDED, "muted")
        self._list = box("stack loose")
        ui.timer(0, self._start_over, once=True)

    def _named_sources(self) -> list[str]:
        with suppress(InputError):
            sources = as_list(get_nested(self._runs.stored_recipe(self._name), "data", "train"))
            return [str(source["name"]) for source in sources if isinstance(source, Mapping) and source.get("name")]
        return []

    def _given(self) -> dict[str, Any]:
        return {key: field.value for key, field in self._fields.items() if field.value and str(field.value).strip()}

    async def _start_over(self) -> None:
        ui.navigate.history.replace(page_url("/samples", run=self._name, **self._given()))
        await self._load_page([None])

    def _filter(self) -> SampleFilter:
        given = self._given()
        for key in _NUMBER_FIELDS.keys() & given.keys():
            given[key] = _parse_number(given[key].strip(), _NUMBER_FIELDS[key], is_whole=key.endswith("step"))
        return SampleFilter(**given)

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
            empty_state("view_column", "No samples", "They appear after the first step.")
        elif not groups:
            empty_state("search_off", "No sample matches", "Widen a filter.")
        for group in groups:
            _draw_group(ConversationView(self._name, conditions.pattern), group, conditions)
        if rest or len(offsets) > 1:
            with box("line end"):
                button("Later", partial(self._load_page, offsets[:-1]), "chevron_left").set_enabled(len(offsets) > 1)
                button("Earlier", partial(self._load_page, [*offsets, rest]), "chevron_right").set_enabled(bool(rest))


def _parse_number(typed: str, label: str, *, is_whole: bool) -> float:
    """Read a number, also as the pages write it, such as 1,008."""
    with suppress(ValueError, OverflowError):
        number = (int if is_whole else float)(typed.replace(",", "") if _WITH_SEPARATORS.fullmatch(typed) else typed)
        if math.isfinite(number):
            return number
    raise InputError(f"{label} must be {'a whole number' if is_whole else 'a number, such as 0.5'}.")


def _draw_group(view: ConversationView, group: list[SampleLine], conditions: SampleFilter) -> None:
    first = group[0]
    rewards = [sample.reward for sample in group if sample.reward is not None]
    mean = f"mean reward {format_reward(sum(rewards) / len(rewards))}" if rewards else "unscored"
    note = f"task {first.task_id}, {plural(len(group), 'completion')}, {mean}"
    max_advantage = max((abs(sample.advantage) for sample in group if sample.advantage), default=1)
    ranked = sorted(group, key=lambda s: (not conditions.matches(s), s.reward is None, -(s.reward or 0)))

    def draw(sample: SampleLine) -> None:
        advantage = sample.advantage or 0
        tone = "good" if advantage > 0 else "error" if advantage < 0 else ""
        with episode_card(view, sample, "" if conditions.matches(sample) else "faint"):
            with box("line"):
                shown = format_reward(sample.reward, rewards)
                text(shown if sample.reward is None else f"reward {shown}", "reward")
                draw_ending(sample)
                shown = format_number(sample.advantage, "+.3g" if advantage else ".0f")
                text(f"advantage {shown}", f"advantage {tone}")
            with box(f"meter {tone}"):
                half = abs(advantage) / max_advantage / 2
                box().style(f"margin-left: {0.5 - half if advantage < 0 else 0.5:.1%}; width: {half:.1%}")
            draw_answer(view, sample, conditions.scope)

    with card(f"Step {first.step:,}, group {first.group + 1}", note) as (_, head):
        if first.source:
            with head:
                text(f"source {first.source}", "pill", 60)
        draw_opening(view, ranked)
        with box("samples"):
            draw_first(ranked, draw, _CARDS_PER_GROUP, "completion")
