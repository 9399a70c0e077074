"""The Before and after page, which shows the answers of two evaluations to the same held-out prompts."""

import asyncio
import json
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from operator import attrgetter

from nicegui import ui

from trimtab.core.errors import InputError
from trimtab.core.text import format_number, plural
from trimtab.evaluation.changed_rows import RowChange, change_labels
from trimtab.evaluation.format import describe_comparison, score_label, score_spec
from trimtab.studio.run_index import RunIndex
from trimtab.studio.run_reader.held_out import HeldOutAnswers, StepPair
from trimtab.studio.run_reader.sample_line import SampleLine
from trimtab.studio.state import Studio
from trimtab.studio.views.conversation import ConversationView, draw_first
from trimtab.studio.views.elements import (
    box,
    button,
    card,
    dropdown,
    empty_state,
    labeled,
    notice,
    page_url,
    spinner,
    stat,
    text,
)
from trimtab.studio.views.episode import (
    EXCERPT_LENGTH,
    draw_answer,
    draw_ending,
    draw_opening,
    episode_card,
    format_reward,
)
from trimtab.studio.views.samples_frame import show_in_samples_frame

_PAGE = "/before-after"
_ROWS_PER_PAGE = 10
_DIRECTIONS = {"changed": (1, -1), "mended": (1,), "broken": (-1,), "unchanged": (0,), "all": (1, -1, 0)}
_VERDICT_TONES = {"better": "good", "worse": "warning", "inconclusive": "info", None: "warning"}
_NO_ANSWERS = "A run has them if it holds out rows with `data.eval`. Under `sft` and `dpo` it also needs a `reward`."


def show_before_after(studio: Studio, query: Mapping[str, str]) -> None:
    """`query` has the `run`, and may have `before`, `after`, `show` and `source`."""
    show_in_samples_frame(studio, query.get("run", ""), _PAGE, partial(_BeforeAfterPage, studio.runs, query))


class _BeforeAfterPage:
    def __init__(self, runs: RunIndex, query: Mapping[str, str], name: str) -> None:
        self._runs, self._query, self._name = runs, query, name
        self._view = ConversationView(name)
        self._lock = asyncio.Lock()
        with box("stack loose") as self._body:
            spinner("Reading the evaluations")
        ui.timer(0, self._open, once=True)

    async def _open(self) -> None:
        try:
            self._answers = answers = await asyncio.to_thread(HeldOutAnswers, self._runs, self._name)
        except (InputError, OSError) as error:
            with self._body.clear():
                notice(str(error))
            return
        with self._body.clear():
            if not answers.steps_with_samples or len(answers.scores) < 2:
                for warning in answers.warnings:
                    notice(warning, "warning")
                if answers.steps_with_samples:
                    empty_state("compare", "Only one evaluation so far", "Come back after the next one.")
                else:
                    empty_state("compare", "No held-out answers", _NO_ANSWERS)
                return
            self._draw_filters()
            self._list = box("stack loose")
        await self._show_page(0)

    def _draw_filters(self) -> None:
        scores = self._answers.scores
        best = self._runs.overview(self._name).summary.best_step
        steps = {str(step): f"step {step:,}{' (best)' if step == best else ''}" for step in scores}
        self._fields: dict[str, ui.select] = {}

        def draw(key: str, label: str, options: Mapping[str, str], default: object) -> None:
            if (value := self._query.get(key, str(default))) not in options:
                with problems:
                    notice(f"{label} cannot be {value} in this run, so it is {options[str(default)]}.", "warning")
                value = str(default)
            with labeled(label):
                self._fields[key] = dropdown(label, options, value, on_change=partial(self._show_page, 0))

        problems = box("stack")
        with box("card filters"):
            draw("before", "Before", steps, min(scores))
            draw("after", "After", steps, max(scores))
            draw("show", "Show", {name: name for name in _DIRECTIONS}, "changed")
            if sources := scores[max(scores)].by_source:
                draw("source", "Source", {"": "any"} | {source: source for source in sources}, "")

    async def _show_page(self, start: int) -> None:
        async with self._lock:
            given = {key: field.value for key, field in self._fields.items() if field.value}
            try:
                pair = await asyncio.to_thread(self._answers.pair, int(given["before"]), int(given["after"]))
            except (InputError, OSError) as error:
                with self._list.clear():
                    notice(str(error))
                return
            with self._list.clear():
                ui.navigate.history.replace(page_url(_PAGE, run=self._name, **given))
                self._draw_pair(pair, given["show"], given.get("source"), start)

    def _draw_pair(self, pair: StepPair, show: str, source: str | None, start: int) -> None:
        rows = [row for row in pair.rows if source in (None, pair.source_of(row.row))]
        by_filter = {name: [row for row in rows if row.direction in signs] for name, signs in _DIRECTIONS.items()}
        better, worse = change_labels(pair.before.score, pair.after.score)
        names = {"changed": f"{better} or {worse.lower()}", "mended": better, "broken": worse}
        options = {name: f"{names.get(name, name.title())} ({len(some):,})" for name, some in by_filter.items()}
        self._fields["show"].set_options(options)

        for warning in self._answers.warnings:
            notice(warning, "warning")
        with box("figures"):
            _draw_scores(pair, source)
            for label, name in ((better, "mended"), (worse, "broken")):
                stat(label, f"{len(by_filter[name]):,}", f"of {plural(len(rows), 'row')}")
        comparison = pair.comparison.by_source.get(source or "", pair.comparison)
        notice(describe_comparison(comparison), _VERDICT_TONES[comparison.verdict])
        for side in (pair.before, pair.after):
            if not side.samples:
                kept = "A run keeps those of its first, best and latest evaluation, and its checkpoints have copies."
                notice(f"Step {side.step:,} has its scores, but no answers. {kept}", "warning")

        if not (shown := by_filter[show]):
            empty_state("search_off", "No such row", "Under Show, choose All.")
        for row in shown[start : (end := start + _ROWS_PER_PAGE)]:
            self._draw_row(pair, row, {1: better, -1: worse}.get(row.direction))
        if len(shown) > _ROWS_PER_PAGE:
            with box("line end"):
                text(f"{start + 1:,} to {min(end, len(shown)):,} of {len(shown):,}", "muted")
                earlier = partial(self._turn_page, start - _ROWS_PER_PAGE)
                button("Previous", earlier, "chevron_left").set_enabled(start > 0)
                button("Next", partial(self._turn_page, end), "chevron_right").set_enabled(end < len(shown))

    async def _turn_page(self, start: int) -> None:
        ui.run_javascript("window.scrollTo(0, 0)")
        await self._show_page(start)

    def _draw_row(self, pair: StepPair, row: RowChange, label: str | None) -> None:
        old, new = (side.samples.get(row.row, []) for side in (pair.before, pair.after))
        telling = row.telling_samples(old, new, attrgetter("reward"))
        known = [sample for sample in telling if sample]
        with card(f"Row {row.row + 1:,}", f"task {known[0].task_id}" if known else "", "held-out-row") as (_, head):
            with head:
                if source := pair.source_of(row.row):
                    text(f"source {source}", "pill", 60)
                if label:
                    text(label, f"pill {'good' if row.direction > 0 else 'error'}")
            draw_opening(self._view, known)
            if known and (answer := known[0].answer) not in (None, ""):
                wanted = answer if isinstance(answer, str) else json.dumps(answer, ensure_ascii=False)
                replace(self._view, max_length=EXCERPT_LENGTH).draw_message({"role": "wanted", "content": wanted})
            metric, values = pair.after.score.metric, (row.before, row.after)
            titles = (f"Before, step {pair.before.step:,}", f"After, step {pair.after.step:,}")
            with box("halves"):
                for title, value, samples, first in zip(titles, values, (old, new), telling, strict=True):
                    score = "unscored" if value is None else f"{metric} {format_reward(value, values)}"
                    with box("stack tight"):
                        self._draw_side(title, score, first, samples)

    def _draw_side(self, title: str, score: str, first: SampleLine | None, samples: list[SampleLine]) -> None:
        """Draw the row's score at one step, and the completion that shows the change. Any others come on request."""

        def draw(sample: SampleLine) -> None:
            with episode_card(self._view, sample):
                with box("line") as line:
                    if len(samples) > 1:
                        text(f"This completion's reward: {format_reward(sample.reward)}", "muted")
                    draw_ending(sample)
                line.set_visibility(any(line))
                draw_answer(self._view, sample)

        with box("line"):
            text(title, "label grow")
            text(score if len(samples) < 2 else f"{score}, over {len(samples):,} completions", "strong row-score")
        if first:
            draw_first(sorted(samples, key=lambda sample: sample is not first), draw, 1, "completion")
        else:
            text("The answer was not kept.", "muted")


def _draw_scores(pair: StepPair, source: str | None) -> None:
    sides = (pair.before, pair.after)
    scores = [side.score.by_source.get(source or "", side.score) for side in sides]
    for side, score in zip(sides, scores, strict=True):
        label = f"{score_label(side.score, score.metric)}{f' on {source}' if source else ''}, step {side.step:,}"
        spec = score_spec(score)
        interval = f"95% interval {score.interval[0]:{spec}} to {score.interval[1]:{spec}}" if score.interval else ""
        stat(label, format_number(score.mean, spec), interval)
