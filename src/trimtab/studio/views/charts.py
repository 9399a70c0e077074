"""The studio's charts: live curves of the metrics and scores of one or more runs, and a plan's memory."""

import asyncio
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from nicegui import ui

from trimtab.core.errors import InputError
from trimtab.core.plan import PhaseMemory, bytes_by_part
from trimtab.core.text import format_bytes, printable
from trimtab.studio.run_index import RunIndex
from trimtab.studio.run_reader.metric_names import metric_meaning, metric_title
from trimtab.studio.run_reader.scores import ScoreView
from trimtab.studio.run_reader.tail import Curve, EvalsTail, MetricsTail
from trimtab.studio.views.elements import Region, box, card, dropdown, spinner, text

COLORS = ("#12a0ad", "#e8833a", "#8b6fe0", "#d6558e", "#5aa84f", "#4a86e8", "#c2a019", "#8a94a0")
_DEFAULT_METRICS = (
    *("value_loss", "accuracy", "margin", "entropy", "truncated_share", "kl", "grad_norm", "completion_tokens"),
    *("signal_share", "seconds", "lr"),
)
_SMALL_CHARTS = 6
_MAX_SOURCE_CHARTS = 9
_MAX_POINTS = 300
_MAX_CAPACITY_RATIO = 3
"""A capacity of more than this many times the peak is left off the scale, because it would squeeze the bars."""
_LABEL_COLOR, _GRID_COLOR = "#7f8b98", "rgba(127, 139, 152, 0.2)"
# Ticks are round numbers, so they get every digit that they have. Rounding them further would make them look equal.
_FORMAT_TICK = (
    "(v) => Math.abs(v) >= 1e4 ? v.toLocaleString('en', {notation: 'compact', maximumSignificantDigits: 12})"
    " : String(+(+v).toPrecision(12))"
)
_FORMAT_VALUE = "(v) => Math.abs(v) >= 1e4 ? Math.round(v).toLocaleString('en') : String(+(+v).toPrecision(6))"


@dataclass(frozen=True)
class _ScoreChart:
    """The chart of a held-out score, over all the rows or over those of one named source."""

    label: str
    direction: str
    source: str | None = None


_Chart = str | _ScoreChart  # A text is the name of a metric.


class RunCharts:
    """Charts of the main metric, the held-out scores and other chosen metrics, with a line for each run."""

    def __init__(self, runs: RunIndex, names: Sequence[str]) -> None:
        self._runs, self._names = runs, names
        self.tails: dict[str, tuple[MetricsTail, EvalsTail]] = {}
        self.warnings: dict[str, list[str]] = {}
        self._scores: dict[str, ScoreView] = {}
        self._drawn: object = None
        self._defaults: list[str] = []
        self._charts: dict[_Chart, tuple[ui.echart, ui.label]] = {}
        self._spinner = spinner("Reading the metrics")
        ui.echart({}, renderer="svg").set_visibility(False)  # The browser loads the charts' library meanwhile.
        self._main = Region(self._draw_charts, "charts large")
        self.below_main = box("contents")
        """Where a page may put more about the scores."""
        self._by_source = Region(self._draw_charts, "charts")
        with box("line") as self._more:
            text("More metrics", "card-title grow")
            self._picker = dropdown("Metrics", [], [], multiple=True).classes("picker")
            self._picker.props("display-value=Choose").on_value_change(self._draw)
        self._more.set_visibility(False)
        self._others = Region(self._draw_charts, "charts")
        # The files are read while the browser is still loading the page.
        self._reading: asyncio.Future[None] | None = asyncio.get_running_loop().run_in_executor(None, self._read)

    async def refresh(self) -> None:
        reading, self._reading = self._reading, None
        await (reading or asyncio.to_thread(self._read))
        state = [(tail, tail.revision) for pair in self.tails.values() for tail in pair], self._scores
        if state != self._drawn:
            self._drawn = state
            self._spinner.set_visibility(False)
            self._offer_metrics()
            self._draw()

    def _read(self) -> None:
        tails, scores = {}, {}
        for name in self._names:
            try:
                metrics, evals, self.warnings[name] = self._runs.tail(name)
            except InputError as error:
                self.warnings[name] = [str(error)]
                continue
            tails[name] = metrics, evals
            if view := self._runs.scores(name, self._runs.overview(name).summary):
                scores[name] = view
        self.tails, self._scores = tails, scores

    def _main_metrics(self) -> list[str]:
        return list(dict.fromkeys(filter(None, (metrics.main_metric() for metrics, _ in self.tails.values()))))

    def _offer_metrics(self) -> None:
        """List the logged metrics. Until the user chooses, those of each source and each reward are shown first."""
        mains = self._main_metrics()
        known = sorted({name for metrics, _ in self.tails.values() for name in metrics.names()}.difference(mains))
        if known != list(self._picker.options):
            by_source = [name for name in known if name.startswith("source/") and name.split("/", 2)[-1] in mains]
            rewards = [name for name in known if name.startswith("reward/")]
            # A single source or reward is the main metric.
            defaults = [name for names in (by_source, rewards) if len(names) > 1 for name in names[:_MAX_SOURCE_CHARTS]]
            defaults += [name for name in _DEFAULT_METRICS if name in known][:_SMALL_CHARTS]
            has_chosen = self._picker.value != self._defaults
            selected = [name for name in self._picker.value if name in known] if has_chosen else defaults
            self._defaults = list(defaults)
            self._picker.set_options({name: printable(name) for name in known}, value=selected)
        self._more.set_visibility(bool(known))

    def _score_charts(self) -> list[_ScoreChart]:
        """Return a chart for each kind of score, so that one run's loss never shares an axis with another's reward."""
        charts = (
            _ScoreChart(view.label, view.direction, source)
            for name, (_, evals) in self.tails.items()
            if (view := self._scores.get(name)) and evals.lines()
            for source in (None, *evals.sources())
        )
        return list(dict.fromkeys(charts))

    def _draw(self) -> None:
        scores = self._score_charts()
        main: list[_Chart] = [*self._main_metrics(), *(chart for chart in scores if chart.source is None)]
        by_source = [chart for chart in scores if chart.source is not None][:_MAX_SOURCE_CHARTS]
        self._main.show(*main)
        self._by_source.show(*by_source)
        self._others.show(*self._picker.value)
        for chart in [*main, *by_source, *self._picker.value]:
            series = []
            for name, (metrics, evals) in self.tails.items():
                identity = {"name": printable(name), "color": COLORS[self._names.index(name) % len(COLORS)]}
                if isinstance(chart, str):
                    series += _metric_series(_in_shown_unit(chart, metrics.curve(chart, _MAX_POINTS)), identity)
                elif name in self._scores and self._scores[name].label == chart.label:
                    series += _score_series(evals.lines(chart.source), identity)
            echart, latest = self._charts[chart]
            echart.options["series"] = series
            latest.set_text(self._describe_latest(chart))

    def _describe_latest(self, chart: _Chart) -> str:
        """Return the last value of a single run's metric, with its step."""
        if len(self._names) > 1 or not self.tails or not isinstance(chart, str):
            return ""
        metrics, _ = self.tails[self._names[0]]
        if not (values := metrics.latest(chart, 1)):
            return ""
        value = values[0] / _unit(chart)
        return f"{value:{',.0f' if 1e3 <= abs(value) < 1e12 else '.4g'}} at step {metrics.last_step(chart):,}"

    def _draw_charts(self, *charts: _Chart) -> None:
        for chart in charts:
            if isinstance(chart, str):
                title, note = metric_title(chart), metric_meaning(chart)
            else:
                title = chart.label if chart.source is None else f"{chart.label} on {chart.source}"
                note = f"{chart.direction}, with its 95% interval"
            with card(title, note, "chart") as (_, head):
                with head:
                    latest = text("", "muted latest")
                self._charts[chart] = ui.echart(_axes(), renderer="svg"), latest


def _unit(metric: str) -> int:
    return 2**30 if metric.endswith("_bytes") else 1


def _in_shown_unit(metric: str, curve: Curve) -> Curve:
    means, lows, highs = ([value / _unit(metric) for value in part] for part in (curve.means, curve.lows, curve.highs))
    return Curve(curve.steps, means, lows, highs)


def _axes() -> dict[str, Any]:
    axis = {"type": "value", "axisTick": {"show": False}, "axisLine": {"show": False}, "splitNumber": 4}
    labels = {"color": _LABEL_COLOR, "fontSize": 11, ":formatter": _FORMAT_TICK, "hideOverlap": True}
    step_pointer = {"label": {":formatter": "(p) => 'Step ' + p.value.toLocaleString('en')"}}
    x_axis = {"max": "dataMax", "minInterval": 1, "axisLabel": labels, "axisPointer": step_pointer}
    y_axis = {"scale": True, "axisLabel": labels}
    return {
        "animation": False,
        "textStyle": {"fontFamily": "inherit"},
        "grid": {"left": 4, "right": 14, "top": 10, "bottom": 4, "containLabel": True},
        "tooltip": {"trigger": "axis", "className": "tip", "confine": True, ":valueFormatter": _FORMAT_VALUE},
        "xAxis": axis | x_axis | {"splitLine": {"show": False}},
        "yAxis": axis | y_axis | {"splitLine": {"lineStyle": {"color": _GRID_COLOR}}},
        "series": [],
    }


def _metric_series(curve: Curve, identity: dict[str, str]) -> list[dict[str, Any]]:
    """Return a metric's line, and a band for the range of the steps in each point, so that no spike is lost."""
    line = _line(curve.steps, curve.means, identity) | {"showSymbol": len(curve.steps) == 1}
    return [line, *_band(curve.steps, curve.lows, curve.highs, identity)]


def _score_series(lines: list[dict[str, Any]], identity: dict[str, str]) -> list[dict[str, Any]]:
    steps, scores, lows, highs = ([line[key] for line in lines] for key in ("step", "score", "low", "high"))
    line = _line(steps, scores, identity) | {"showSymbol": len(steps) < 50, "symbolSize": 7}
    return [line, *_band(steps, lows, highs, identity)]


def _line(steps: list[int], values: list[float], identity: dict[str, str]) -> dict[str, Any]:
    return {"type": "line", "data": list(map(list, zip(steps, values, strict=True))), "symbol": "circle", **identity}


def _band(steps: list[int], lows: list[float], highs: list[float], identity: dict[str, str]) -> list[dict[str, Any]]:
    """Return a filled outline that runs along the lows and back along the highs."""
    points = ([*steps, *steps[::-1]], [*lows, *highs[::-1]]) if lows != highs else ([], [])
    style = {"lineStyle": {"width": 8 if len(steps) == 1 else 0, "opacity": 0.16}, "areaStyle": {"opacity": 0.16}}
    return [_line(*points, identity) | style | {"symbol": "none", "silent": True, "tooltip": {"show": False}}]


def memory_chart(phases: Mapping[str, PhaseMemory], capacity: int, measured: int | None = None) -> None:
    """Draw a stacked bar for each phase of a plan, and one for the measured peak."""
    peak_phase = max(phases, key=lambda name: phases[name]["peak_bytes"])
    peak = max(phases[peak_phase]["peak_bytes"], measured or 0)
    shows_limit = capacity <= _MAX_CAPACITY_RATIO * peak
    scale = max(peak, capacity) if shows_limit else peak
    with box("phases"):
        for name, phase in phases.items():
            text(name, "strong" if name == peak_phase else "")
            with box("bar"):
                for part, size in bytes_by_part(phase).items():
                    segment = box(part).style(f"width: {size / scale:.2%}")
                    segment.props["title"] = f"{part}: {format_bytes(size)}"
                if shows_limit:
                    box("edge").style(f"left: {capacity / scale:.2%}")
            text(format_bytes(phase["peak_bytes"]), "number error" if phase["peak_bytes"] > capacity else "number")
        if measured:
            text("measured", "strong")
            with box("bar"):
                box("measured").style(f"width: {measured / scale:.2%}")
            text(format_bytes(measured), "number strong")
    with box("legend"):
        for part, size in bytes_by_part(phases[peak_phase]).items():
            if any(bytes_by_part(phase)[part] for phase in phases.values()):
                text(f"{part} {format_bytes(size)}" if size else part, f"key {part}")
        text(f"limit {format_bytes(capacity)}", "key limit").set_visibility(shows_limit)
