"""Draws a run's curves as inline SVG for a notebook. There is no script, and the text takes the page's own color."""

import math
from collections.abc import Iterable, Mapping, Sequence
from html import escape
from statistics import fmean
from typing import Any, NamedTuple

from trimtab.core.text import printable

TRAINING_COLOR, HELD_OUT_COLOR = "#3b82d6", "#d9731a"
"""Both have a contrast of at least 3:1 on a white page and on a dark one."""
_WIDTH, _HEIGHT = 320, 170
_LEFT, _RIGHT, _TOP, _BOTTOM = 50, 304, 10, 136
_MAX_POINTS = 250
_MAX_MARKED_POINTS = 30
_LARGEST_VALUE = 1e300


class CurvePoint(NamedTuple):
    """A value at a step, with the ends of its confidence interval. Without an interval, they equal the value."""

    step: float
    value: float
    low: float
    high: float


def curve_of(lines: Iterable[Mapping[str, Any]], key: str) -> list[CurvePoint]:
    """Return the points of one key in a step log, each with its line's `interval`. Only finite numbers are kept."""
    points = []
    for line in lines:
        if _is_drawable(value := line.get(key)) and _is_drawable(line["step"]):
            ends = line.get("interval")
            if not (isinstance(ends, list) and len(ends) == 2 and all(map(_is_drawable, ends))):
                ends = [value, value]
            points.append(CurvePoint(line["step"], line[key], *ends))
    return points


def html_text(value: object) -> str:
    """Return any value as HTML that shows only its text. MathJax pairs no dollar signs across tags."""
    return escape(printable(str(value))).replace("$", "<span>$</span>")


def html_block(*parts: str) -> str:
    """Join HTML into one output, in which Jupyter typesets no formulas."""
    return f'<div class="tex2jax_ignore mathjax_ignore" style="line-height:1.5">{"".join(parts)}</div>'


def html_warnings(warnings: Iterable[str]) -> str:
    style = f"border-left:3px solid {HELD_OUT_COLOR};padding-left:8px;margin:4px 0;white-space:pre-wrap"
    return "".join(f'<div style="{style}">{html_text(warning)}</div>' for warning in warnings)


def line_chart(title: str, points: Sequence[CurvePoint], last_step: int, color: str) -> str:
    """Return a titled chart from step 0 to `last_step`, or nothing if there are no points."""
    if not points:
        return ""
    last_step = max(1, last_step, *(int(point.step) for point in points))
    points = _averaged(points)
    low, high = min(min(point[1:]) for point in points), max(max(point[1:]) for point in points)
    margin = 0.05 * (high - low) if high - low > 1e-6 * max(abs(high), 1e-6) else 0.5 * max(abs(high), 1)
    low, high = low - margin, high + margin

    def x(step: float) -> str:
        return f"{_LEFT + (_RIGHT - _LEFT) * step / last_step:.1f}"

    def y(value: float) -> str:
        return f"{_BOTTOM - (_BOTTOM - _TOP) * (value - low) / (high - low):.1f}"

    shapes = []
    for value in _ticks(low, high):
        shapes.append(f'<path d="M{_LEFT} {y(value)}H{_RIGHT}" stroke="currentColor" opacity="0.15"/>')
        shapes.append(f'<text x="{_LEFT - 8}" y="{y(value)}" dy="4" text-anchor="end">{value:.6g}</text>')
    for step in filter(float.is_integer, _ticks(0, last_step)):
        shapes.append(f'<text x="{x(step)}" y="{_BOTTOM + 16}" text-anchor="middle">{step:,.0f}</text>')
    shapes.append(f'<text x="{x(last_step / 2)}" y="{_HEIGHT - 4}" text-anchor="middle">step</text>')
    corners = " ".join(f"{x(point.step)},{y(point.value)}" for point in points)
    shapes.append(f'<polyline points="{corners}" fill="none" stroke="{color}" stroke-width="2"/>')
    for point in points:
        if point.low != point.high:
            bar = f"M{x(point.step)} {y(point.low)}V{y(point.high)}"
            shapes.append(f'<path d="{bar}" stroke="{color}" stroke-width="5" opacity="0.4"/>')
        if len(points) <= _MAX_MARKED_POINTS:
            shapes.append(f'<circle cx="{x(point.step)}" cy="{y(point.value)}" r="3" fill="{color}"/>')
    return (
        f'<div style="display:inline-block;margin:8px 12px 0 0;vertical-align:top;max-width:{_WIDTH}px">'
        f'<div style="padding-left:{_LEFT}px">{html_text(title)}</div>'
        f'<svg width="{_WIDTH}" height="{_HEIGHT}" role="img" aria-label="{escape(printable(title))}" font-size="11" '
        f'fill="currentColor">{"".join(shapes)}</svg></div>'
    )


def _is_drawable(value: Any) -> bool:
    return isinstance(value, int | float) and abs(value) < _LARGEST_VALUE


def _averaged(points: Sequence[CurvePoint]) -> Sequence[CurvePoint]:
    """Average neighbors, so that a long run does not make its notebook large."""
    size = math.ceil(len(points) / _MAX_POINTS)
    groups = (points[start : start + size] for start in range(0, len(points), size))
    return [CurvePoint(*map(fmean, zip(*group, strict=True))) for group in groups]


def _ticks(low: float, high: float) -> list[float]:
    """Return up to six round numbers from `low` to `high`."""
    power = 10.0 ** math.floor(math.log10((high - low) / 5))
    gap = next(power * factor for factor in (1, 2, 5, 10) if (high - low) / (power * factor) <= 5)
    return [number * gap for number in range(math.ceil(low / gap), math.floor(high / gap) + 1)]
