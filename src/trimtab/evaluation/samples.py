"""Turns a scored episode into a line of `samples.jsonl`, of `eval_samples.jsonl` or of `trimtab eval --out`."""

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from trimtab.core.agent_calls import call_records
from trimtab.core.records import Episode
from trimtab.data.errors import RowError
from trimtab.data.images import preview_png
from trimtab.data.messages import ContentPart, map_image_parts
from trimtab.runs.files import ImageStore

RECORDED_GROUPS_PER_STEP = 4
"""How many of a step's groups go into `samples.jsonl`."""

SampleLine = dict[str, Any]


def sample_line(step: int, group: int, episode: Episode, advantage: float | None = None) -> SampleLine:
    """Return an episode's line. Its images are still bytes, which `with_stored_images` replaces."""
    return {
        "step": step,
        "task_id": episode.task.id,
        **({"source": episode.task.source} if episode.task.source else {}),
        "group": group,
        "prompt": episode.task.prompt,
        "completion": episode.text,
        "messages": episode.messages,
        "reward": episode.reward,
        "rewards": episode.rewards,
        "advantage": advantage,
        "finish_reason": episode.finish_reason,
        **({"calls": list(map(asdict, calls))} if (calls := call_records(episode)) else {}),
        **({"error": episode.error} if episode.error else {}),
    }


def held_out_line(step: int, row: int, episode: Episode) -> SampleLine:
    """Return the line of a held-out episode, whose `group` is its row's position. It also has the row's answer."""
    return sample_line(step, row, episode) | {"answer": episode.task.roles.get("answer")}


def with_stored_images(line: Mapping[str, Any], images: ImageStore | None) -> SampleLine:
    """Replace each image by its path in the store. Without a store, only the fact that there was one is left."""

    def store(part: ContentPart) -> ContentPart:
        try:
            return {"type": "image", "path": images.add(part["image"], preview_png)} if images else {"type": "image"}
        except RowError as error:  # The image has failed its episode already, and must not also stop the run.
            return {"type": "text", "text": f"[{error}]"}

    return {**line, **{key: map_image_parts(line[key], store) for key in ("prompt", "messages")}}
