"""Finding groups in `samples.jsonl`, newest first. It is in the order of steps, so it needs no index."""

import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO

from pydantic import BaseModel, ValidationError

from trimtab.studio.run_reader.tail import parse_line

_BLOCK_BYTES = 2**18
_SLICE_BYTES = 2**23
_LARGEST_GROUP = 1024


class Recorded(BaseModel):
    """A line of the file."""

    step: int
    group: int = 0
    task_id: Any = None
    prompt: Any = None
    completion: str = ""
    messages: list[dict[str, Any]] | None = None
    reward: float | None = None
    rewards: dict[str, Any] | None = None
    advantage: float | None = None
    finish_reason: str | None = None
    error: str | None = None


@dataclass(frozen=True, kw_only=True)
class Filter:
    first_step: int | None = None
    last_step: int | None = None
    least_reward: float | None = None
    most_reward: float | None = None
    finish_reason: str | None = None
    """Or `error`, for an episode that its environment could not finish."""
    text: str = ""
    """In the completion, in any letter case."""
    is_varied: bool = False
    """Only groups whose rewards differ."""

    def admits(self, sample: Recorded) -> bool:
        reward, least, most = sample.reward, self.least_reward, self.most_reward
        return (
            (least is None or (reward is not None and reward >= least))
            and (most is None or (reward is not None and reward <= most))
            and self.finish_reason in (None, "error" if sample.error else sample.finish_reason)
            and (not self.text or self.text.casefold() in sample.completion.casefold())
        )


@dataclass
class Found:
    groups: list[list[Recorded]] = field(default_factory=list)
    """Whole groups, each with a sample that the filter admits."""
    rest: int = 0
    """The place to go on from. 0 if nothing earlier is left."""
    step: int | None = None
    """How far back the search has come."""
    damaged: int = 0
    has_half_line: bool = False


def search(path: Path, wanted: Filter, count: int, before: int | None = None) -> Found:
    """Up to `count` groups that end before a place in the file. It gives up after a few MiB, to be called again."""
    found, group = Found(), list[Recorded]()
    if not path.is_file():
        return found
    with path.open("rb") as file:
        end = min(size := file.seek(0, os.SEEK_END), size if before is None else before)
        if before is None and wanted.last_step is not None:
            end = _end_of_step(file, size, wanted.last_step)
        for start, line in _lines_backwards(file, end):
            if not line.endswith(b"\n"):
                found.has_half_line = True
            elif not (sample := _recorded(line)):
                found.damaged += not line.isspace()
            elif sample.step < (wanted.first_step or 0):
                break
            else:
                if group and (_name(sample) != _name(group[0]) or len(group) == _LARGEST_GROUP):
                    _close(group, wanted, found)
                    if len(found.groups) == count or end - start > _SLICE_BYTES:
                        found.rest = start + len(line)
                        return found
                group.append(sample)
                found.step = sample.step
    _close(group, wanted, found)
    return found


def _name(sample: Recorded) -> tuple[int, int]:
    return sample.step, sample.group


def _close(group: list[Recorded], wanted: Filter, found: Found) -> None:
    if any(map(wanted.admits, group)) and len({sample.reward for sample in group}) > wanted.is_varied:
        found.groups.append(group[::-1])
    group.clear()


def _recorded(line: bytes) -> Recorded | None:
    try:
        return Recorded.model_validate(parse_line(line))
    except ValidationError:
        return None


def _end_of_step(file: BinaryIO, size: int, step: int) -> int:
    """Where the first line of a later step begins."""
    low, high = 0, size
    while low < high:
        file.seek(middle := (low + high) // 2)
        if middle:
            file.seek(middle - 1)
            file.readline()
        record = next(filter(None, map(parse_line, iter(file.readline, b""))), None)
        if record and record["step"] <= step:
            low = file.tell()
        else:
            high = middle
    return low


def _lines_backwards(file: BinaryIO, end: int) -> Iterator[tuple[int, bytes]]:
    """Each with the place where it begins."""
    size = _BLOCK_BYTES
    while end:
        file.seek(start := max(0, end - size))
        block = file.read(end - start)
        stop = len(block)
        while stop and ((begin := block.rfind(b"\n", 0, stop - 1) + 1) or not start):
            yield start + begin, block[begin:stop]
            stop = begin
        size = 2 * size if start + stop == end else _BLOCK_BYTES  # A line may be longer than a block.
        end = start + stop
