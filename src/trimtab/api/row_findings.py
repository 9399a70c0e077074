"""What `check` finds for SFT and DPO. It needs no weights."""

from itertools import pairwise

import numpy as np

from trimtab.api.results import Findings
from trimtab.core.records import Sample
from trimtab.core.text import plural
from trimtab.models.codec import Codec
from trimtab.rollout.examples import Examples

_MEASURED = 256


def inspect_rows(examples: Examples, codec: Codec, *, pairs: bool) -> Findings:
    count = min(len(examples), _MEASURED)
    rows = [examples.outline(number * len(examples) // count).samples for number in range(count)]
    learned = [[int(sample.loss_mask.sum()) for sample in row] for row in rows]
    if pairs:
        names = ["Chosen", "Rejected"]
        lengths = {"Prompts": [int(row[0].loss_mask.argmax()) for row in rows]}
        lengths |= {name: [row[side] for row in learned] for side, name in enumerate(names)}
        longer = sum(chosen > rejected for chosen, rejected in learned) / count
        promise = f"{plural(len(examples), 'pair')}; the chosen answer is the longer in {longer:.0%}"
    else:
        names = [f"Sequence {number + 1}" for number in range(len(rows[0]))] if len(rows[0]) > 1 else [""]
        lengths = {"Rows": [sum(len(sample.ids) for sample in row) for row in rows], "Learned": list(map(sum, learned))}
        share = sum(lengths["Learned"]) / sum(lengths["Rows"])
        promise = f"{plural(len(examples), 'row')}, with {share:.0%} of their tokens learned"
    return Findings(
        row={name: stretches(sample, codec) for name, sample in zip(names, rows[0], strict=True)},
        lengths=lengths,
        remark=f"Measured on {count} rows, evenly spread." if count < len(examples) else "",
        promise=promise,
    )


def stretches(sample: Sample, codec: Codec) -> list[tuple[str, bool]]:
    """Each is cut from the whole text, because a token decoded without those before it may lose its space."""
    ids, mask = sample.ids.tolist(), sample.loss_mask
    starts = [0, *(np.flatnonzero(mask[1:] != mask[:-1]) + 1).tolist()]
    text = codec.display(ids)
    places = pairwise([*(len(codec.display(ids[:start])) for start in starts), len(text)])
    return [(text[first:end], bool(mask[start])) for start, (first, end) in zip(starts, places, strict=True)]
