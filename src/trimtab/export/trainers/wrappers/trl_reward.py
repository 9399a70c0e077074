"""The rewards of rewards.json, as TRL calls them."""

import asyncio
import sys
from itertools import groupby
from pathlib import Path
from statistics import fmean
from typing import Any

HERE = Path(__file__).resolve().parent
sys.path.insert(0, str(HERE / "trimtab.zip"))

from trimtab.export.trainers.scoring import ExportedRewards, ExternalCompletion  # noqa: E402

REWARDS = ExportedRewards(HERE)


async def reward(
    completions: list[Any],
    completion_ids: list[list[int]],
    task: list[str],
    trainer_state: Any = None,
    log_metric: Any = None,
    **_: Any,
) -> list[float | None]:
    texts = [completion if isinstance(completion, str) else completion[-1]["content"] for completion in completions]
    answers = zip(task, map(ExternalCompletion, texts, completion_ids), strict=True)
    groups = [(row, [answer for _, answer in group]) for row, group in groupby(answers, key=lambda pair: pair[0])]
    step = trainer_state.global_step if trainer_state else 0
    scored = await asyncio.gather(*(REWARDS.score(row, group, step) for row, group in groups))
    scores = [score for group in scored for score in group]
    for name in scores[0].parts if log_metric else ():
        log_metric(f"rewards/{name}", fmean(score.parts[name] for score in scores))
    return [score.total for score in scores]
