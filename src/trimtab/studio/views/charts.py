"""The metrics and held-out scores of one run or several, as charts that follow the files."""

import asyncio
import re
from collections.abc import Mapping, Sequence
from typing import Any

from nicegui import ui

from trimtab.core.errors import InputError
from trimtab.core.plan import PhaseMemory, bytes_by_part
from trimtab.core.text import format_bytes, printable
from trimtab.studio.run_index import Shelf
from trimtab.studio.run_reader.tail import Curve, Evals, Metrics
from trimtab.studio.views.elements import Region, box, card, choice, text, waiting

COLOURS = ("#12a0ad", "#e8833a", "#8b6fe0", "#d6558e", "#5aa84f", "#4a86e8", "#c2a019", "#8a94a0")
GOALS = ("teacher_kl", "reward", "loss")
"""A run trains for the first of these that it has."""
_USUAL = ("value_loss", "accuracy", "margin", "entropy", "truncated_share", "kl", "grad_norm", "completion_tokens")
_USUAL_LAST = ("signal_share", "seconds", "lr")
_SMALL_CHARTS = 6
_POINTS = 300
_INK, _GRID = "#7f8b98", "rgba(127, 139, 152, 0.2)"
_NUMBER = "(v) => Math.abs(v) >= 1e4 ? v.toLocaleString('en', {notation: 'compact'}) : String(+(+v).toPrecision(4))"
_SIZE = "(v) => (v / 2 ** 30).toPrecision(3) + ' GiB'"


class Curves:
    def __init__(self, shelf: Shelf, names: Sequence[str]) -> None:
        self._shelf, self._names = shelf, names
        self.records: dict[str, tuple[Metrics, Evals]] = {}
        self.faults: dict[str, list[str]] = {}
        self._revisions: list[int] | None = None
        self._charts: dict[str, ui.echart] = {}
        self._waiting = waiting("Reading the metrics")
        ui.echart({}, renderer="svg").set_visibility(False)  # The browser loads the charts' library meanwhile.
        self._main = Region(self._draw_charts, "charts large")
        with box("line") as self._more:
            text("More metrics", "card-title grow")
            self._picker = choice("Metrics", [], [], multiple=True).classes("picker")
            self._picker.props("display-value=Choose").on_value_change(self._draw)
        self._more.set_visibility(False)
        self._others = Region(self._draw_charts, "charts")
        # The files are read while the browser is still loading the page.
        self._reading: asyncio.Future[None] | None = asyncio.get_running_loop().run_in_executor(None, self._read)

    async def refresh(self) -> None:
        reading, self._reading = self._reading, None
        await (reading or asyncio.to_thread(self._read))
        revisions = [each.revision for pair in self.records.values() for each in pair]
        if revisions != self._revisions:
            self._revisions = revisions
            self._waiting.set_visibility(False)
            self._offer_metrics()
            self._draw()

    def _read(self) -> None:
        for name in self._names:
            try:
                metrics, evals, self.faults[name] = self._shelf.follow(name)
                self.records = self.records | {name: (metrics, evals)}
            except InputError as error:
                self.faults[name] = [str(error)]

    def _goals(self) -> list[str]:
        goals = (next((g for g in GOALS if g in metrics.names()), "") for metrics, _ in self.records.values())
        return list(dict.fromkeys(filter(None, goals)))

    def _offer_metrics(self) -> None:
        known = sorted({name for metrics, _ in self.records.values() for name in metrics.names()} - {*self._goals()})
        if known != list(self._picker.options):
            rewards = [name for name in known if name.startswith("reward/")]
            usual = [name for name in (*rewards * (len(rewards) > 1), *_USUAL, *_USUAL_LAST) if name in known]
            kept = [name for name in self._picker.value if name in known]
            self._picker.set_options({name: printable(name) for name in known}, value=kept or usual[:_SMALL_CHARTS])
        self._more.set_visibility(bool(known))

    def _draw(self) -> None:
        has_scores = any(evals.lines() for _, evals in self.records.values())
        main = [*self._goals(), *[""] * has_scores]
        self._main.show(*main)
        self._others.show(*self._picker.value)
        for metric in [*main, *self._picker.value]:
            series = []
            for name, (metrics, evals) in self.records.items():
                colour = COLOURS[self._names.index(name) % len(COLOURS)]
                look = {"name": printable(name), "color": colour}
                series += _metric(metrics.curve(metric, _POINTS), look) if metric else _scores(evals.lines(), look)
            self._charts[metric].options["series"] = series

    def _draw_charts(self, *metrics: str) -> None:
        """The held-out score has no name."""
        for metric in metrics:
            title = re.sub(r"\bkl\b", "KL", metric.replace("_", " ")) if metric else "Held-out score"
            with card(title[:1].upper() + title[1:], "" if metric else "with its 95% interval", "chart"):
                self._charts[metric] = ui.echart(_axes(_SIZE if metric.endswith("_bytes") else _NUMBER), renderer="svg")


def _axes(spelling: str) -> dict[str, Any]:
    axis = {"type": "value", "axisTick": {"show": False}, "axisLine": {"show": False}, "splitNumber": 4}
    labels = {"color": _INK, "fontSize": 11, ":formatter": _NUMBER, "hideOverlap": True}
    return {
        "animation": False,
        "textStyle": {"fontFamily": "inherit"},
        "grid": {"left": 52, "right": 14, "top": 10, "bottom": 24},
        "tooltip": {"trigger": "axis", "className": "tip", "confine": True, ":valueFormatter": spelling},
        "xAxis": axis
        | {"max": "dataMax", "minInterval": 1, "axisLabel": labels, "splitLine": {"show": False}}
        | {"axisPointer": {"label": {":formatter": "(p) => 'Step ' + p.value.toLocaleString('en')"}}},
        "yAxis": axis
        | {"scale": True, "axisLabel": labels | {":formatter": spelling}, "splitLine": {"lineStyle": {"color": _GRID}}},
        "series": [],
    }


def _metric(curve: Curve, look: dict[str, str]) -> list[dict[str, Any]]:
    """Where a point stands for many steps, a band shows their range, so that no spike is lost."""
    line = _line(curve.steps, curve.means, look) | {"showSymbol": len(curve.steps) == 1}
    return [line, *_band(curve.steps, curve.lows, curve.highs, look)]


def _scores(lines: list[dict[str, Any]], look: dict[str, str]) -> list[dict[str, Any]]:
    steps, scores, lows, highs = ([line[key] for line in lines] for key in ("step", "score", "low", "high"))
    line = _line(steps, scores, look) | {"showSymbol": len(steps) < 50, "symbolSize": 7}
    return [line, *_band(steps, lows, highs, look)]


def _line(steps: list[int], values: list[float], look: dict[str, str]) -> dict[str, Any]:
    return {"type": "line", "data": list(map(list, zip(steps, values, strict=True))), "symbol": "circle", **look}


def _band(steps: list[int], lows: list[float], highs: list[float], look: dict[str, str]) -> list[dict[str, Any]]:
    """An outline that runs along the lows and back along the highs."""
    outline = _line([*steps, *steps[::-1]], [*lows, *highs[::-1]], look) if lows != highs else _line([], [], look)
    style = {"lineStyle": {"width": 8 * (len(steps) == 1), "opacity": 0.16}, "areaStyle": {"opacity": 0.16}}
    return [outline | style | {"symbol": "none", "silent": True, "tooltip": {"show": False}}]


_MOST_ROOM = 3
"""A capacity of more than so many peaks is left off the scale, where it would squeeze the bars."""


def memory_chart(phases: Mapping[str, PhaseMemory], capacity: int, measured: int | None = None) -> None:
    fullest = max(phases, key=lambda name: phases[name]["peak_bytes"])
    peak = max(phases[fullest]["peak_bytes"], measured or 0)
    has_edge = capacity <= _MOST_ROOM * peak
    scale = max(peak, capacity * has_edge)
    with box("phases"):
        for name, phase in phases.items():
            text(name, "strong" * (name == fullest))
            with box("bar"):
                for part, size in bytes_by_part(phase).items():
                    piece = box(part).style(f"width: {size / scale:.2%}")
                    piece.props["title"] = f"{part}: {format_bytes(size)}"
                if has_edge:
                    box("edge").style(f"left: {capacity / scale:.2%}")
            text(format_bytes(phase["peak_bytes"]), f"number {'error' * (phase['peak_bytes'] > capacity)}")
        if measured:
            text("measured", "strong")
            with box("bar"):
                box("measured").style(f"width: {measured / scale:.2%}")
            text(format_bytes(measured), "number strong")
    with box("legend"):
        for part, size in bytes_by_part(phases[fullest]).items():
            if any(bytes_by_part(phase)[part] for phase in phases.values()):
                text(f"{part} {format_bytes(size)}" if size else part, f"key {part}")
        text(f"limit {format_bytes(capacity)}", "key limit").set_visibility(has_edge)
