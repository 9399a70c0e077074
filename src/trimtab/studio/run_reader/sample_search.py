"""Searches `samples.jsonl` for groups, newest first. The file is ordered by step, so it needs no index."""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import BinaryIO

from trimtab.studio.run_reader.sample_line import SampleLine, SearchScope
from trimtab.studio.run_reader.tail import parse_line

_BLOCK_BYTES = 2**18
_MAX_BYTES_PER_CALL = 2**23
_MAX_GROUP_SIZE = 1024


@dataclass(frozen=True, kw_only=True)
class SampleFilter:
    """The conditions of a search. A group matches if any of its completions does."""

    first_step: int | None = None
    last_step: int | None = None
    min_reward: float | None = None
    max_reward: float | None = None
    finish_reason: str | None = None  # Also `error`, for an episode that its environment could not finish.
    source: str | None = None
    text: str = ""
    scope: SearchScope = "anywhere"
    rewards_differ: bool = False  # Among the completions that were scored.

    @cached_property
    def pattern(self) -> re.Pattern[str] | None:
        """Finds `text` in any case, as its one group."""
        return re.compile(f"({re.escape(self.text)})", re.IGNORECASE) if self.text else None

    def matches(self, sample: SampleLine) -> bool:
        reward, pattern = sample.reward, self.pattern
        return (
            (self.min_reward is None or (reward is not None and reward >= self.min_reward))
            and (self.max_reward is None or (reward is not None and reward <= self.max_reward))
            and self.finish_reason in (None, "error" if sample.error else sample.finish_reason)
            and self.source in (None, sample.source)
            and (not pattern or any(pattern.search(text) for _, text in sample.texts(self.scope)))
        )


@dataclass
class SearchPage:
    """The groups that one call of `search_samples` found, and where the next call continues."""

    groups: list[list[SampleLine]] = field(default_factory=list)
    next_offset: int = 0  # It is 0 if nothing earlier is left.
    step: int | None = None  # The earliest step that has been read.
    damaged_lines: int = 0
    has_half_line: bool = False


def search_samples(path: Path, conditions: SampleFilter, count: int, before: int | None = None) -> SearchPage:
    """Return up to `count` groups that end before the offset `before`. One call reads only a few MiB."""
    page = SearchPage()
    group: list[SampleLine] = []
    if not path.is_file():
        return page
    with path.open("rb") as file:
        size = file.seek(0, os.SEEK_END)
        end = size if before is None else min(size, before)
        if before is None and conditions.last_step is not None:
            end = _end_of_step(file, size, conditions.last_step)
        for start, line in _lines_backwards(file, end):
            if not line.endswith(b"\n"):
                page.has_half_line = True
            elif not (sample := SampleLine.parse(line)):
                page.damaged_lines += not line.isspace()
            elif sample.step < (conditions.first_step or 0):
                break
            else:
                starts_a_group = group and (sample.step, sample.group) != (group[0].step, group[0].group)
                if starts_a_group or len(group) == _MAX_GROUP_SIZE:
                    _finish_group(group, conditions, page)
                    if len(page.groups) == count or end - start > _MAX_BYTES_PER_CALL:
                        page.next_offset = start + len(line)
                        return page
                group.append(sample)
                page.step = sample.step
    _finish_group(group, conditions, page)
    return page


def _finish_group(group: list[SampleLine], conditions: SampleFilter, page: SearchPage) -> None:
    rewards_differ = len({f"{sample.reward + 0.0:.12g}" for sample in group if sample.reward is not None}) > 1
    if any(map(conditions.matches, group)) and (rewards_differ or not conditions.rewards_differ):
        page.groups.append(group[::-1])
    group.clear()


def _end_of_step(file: BinaryIO, size: int, step: int) -> int:
    """Return the offset of the first line of a later step, by binary search."""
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
    """Yield the lines before the offset `end`, last first, each after its own offset."""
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
