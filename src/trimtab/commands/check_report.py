"""What `check` finds for SFT and DPO. It needs no weights."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import TYPE_CHECKING

import numpy as np

from trimtab.core.records import Episode, Sample
from trimtab.core.text import plural

if TYPE_CHECKING:
    from trimtab.preprocess.dataset import Examples
    from trimtab.tokenization.chat_tokenizer import ChatTokenizer

_MEASURED = 256
_SIDES = ("Chosen", "Rejected")


def inspect_rows(examples: Examples, tokenizer: ChatTokenizer, *, pairs: bool) -> CheckReport:
    count = min(len(examples), _MEASURED)
    rows = [examples.without_pixels(number * len(examples) // count).samples for number in range(count)]
    learned = [[int(sample.loss_mask.sum()) for sample in row] for row in rows]
    if pairs:
        lengths = {"Prompts": [int(row[0].loss_mask.argmax()) for row in rows]}
        lengths |= {name: [row[side] for row in learned] for side, name in enumerate(_SIDES)}
        longer = sum(chosen > rejected for chosen, rejected in learned) / count
        promise = f"{plural(len(examples), 'pair')}; the chosen answer is the longer in {longer:.0%}"
    else:
        lengths = {"Rows": [sum(len(sample.ids) for sample in row) for row in rows], "Learned": list(map(sum, learned))}
        share = sum(lengths["Learned"]) / sum(lengths["Rows"])
        promise = f"{plural(len(examples), 'row')}, with {share:.0%} of their tokens learned"
    return CheckReport(
        row=sequences(rows[0], tokenizer, pairs=pairs),
        lengths=lengths,
        remark=f"Measured on {count} rows, evenly spread." if count < len(examples) else "",
        promise=promise,
    )


def sequences(row: Sequence[Sample], tokenizer: ChatTokenizer, *, pairs: bool) -> dict[str, list[tuple[str, bool]]]:
    names = _SIDES if pairs else [f"Sequence {number + 1}" * (len(row) > 1) for number in range(len(row))]
    return {name: stretches(sample, tokenizer) for name, sample in zip(names, row, strict=True)}


def stretches(sample: Sample, tokenizer: ChatTokenizer) -> list[tuple[str, bool]]:
    """Each is cut from the whole text, because a token decoded without those before it may lose its space."""
    ids, mask = sample.ids.tolist(), sample.loss_mask
    starts = [0, *(np.flatnonzero(mask[1:] != mask[:-1]) + 1).tolist()]
    text = tokenizer.display(ids)
    places = pairwise([*(len(tokenizer.display(ids[:start])) for start in starts), len(text)])
    return [(text[first:end], bool(mask[start])) for start, (first, end) in zip(starts, places, strict=True)]


@dataclass(frozen=True, kw_only=True)
class CheckReport:
    """A dry run."""

    row: Mapping[str, Sequence[tuple[str, bool]]]
    """The sequences of one row by name, each in stretches of text that are learned or not."""
    lengths: Mapping[str, Sequence[int]]
    """In tokens, by what was measured."""
    remark: str
    """On the lengths."""
    groups: Sequence[Sequence[tuple[Episode, float | None]]] = ()
    """Sampled episodes with their measures, the best first."""
    measure: str = "rewards"
    promise: str | None
    """What there is to learn from, if anything."""
    concerns: Sequence[str] = ()
