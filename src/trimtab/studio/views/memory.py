"""A plan's memory, as a bar for each phase."""

from collections.abc import Mapping

from trimtab.core.plan import PhaseMemory, bytes_by_part
from trimtab.core.text import format_bytes
from trimtab.studio.views.elements import box, text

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
