"""Says what a run's prompts had in training that a chat with it lacks. It imports no torch."""

from collections.abc import Mapping
from typing import Any

from trimtab.core.nested import get_nested


def describe_prompt_gaps(tree: Mapping[str, Any], summary: Mapping[str, Any]) -> list[str]:
    """Return a sentence for each difference, given the run's stored recipe and its summary."""

    def rows_had(role: str) -> bool:
        return bool(get_nested(summary, "column_roles", role) or get_nested(tree, "data", "columns", role))

    gaps = []
    if any(get_nested(tree, "env", key) for key in ("use", "tools", "agent", "hud")) or rows_had("tools"):
        gaps.append(
            "The run was trained with tools or an environment. Here the model gets neither their prompts nor their "
            "tools, so it may answer differently."
        )
    if rows_had("system"):
        gaps.append("The run's rows had their own system prompts. Here the model gets only chat.system, if it is set.")
    return gaps
