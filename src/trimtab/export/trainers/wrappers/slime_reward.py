"""The rewards of rewards.json, as slime calls them."""

import sys
from pathlib import Path
from typing import Any

HERE = Path(__file__).resolve().parent
sys.path.insert(0, str(HERE / "trimtab.zip"))

from trimtab.export.trainers.scoring import ExportedRewards, ExternalCompletion  # noqa: E402

REWARDS = ExportedRewards(HERE)


async def reward(args: Any, sample: Any, **_: Any) -> float:
    is_cut_off = sample.status.name == "TRUNCATED"
    ids = sample.tokens[len(sample.tokens) - sample.response_length :]
    (score,) = await REWARDS.score(sample.metadata["task"], [ExternalCompletion(sample.response, ids, is_cut_off)])
    sample.remove_sample = score.total is None or (is_cut_off and args.mask_truncated)
    sample.metadata = sample.metadata | {"rewards": score.parts}
    return score.total or 0.0


def has_signal(args: Any, samples: list[Any], **_: Any) -> bool:
    """Whether a group's rewards differ, before any penalty for length."""
    return len({sample.metadata["rewards"]["unshaped"] for sample in samples}) > 1
