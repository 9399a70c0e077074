"""The rewards of rewards.json, as verl calls them."""

import sys
from pathlib import Path
from typing import Any

HERE = Path(__file__).resolve().parent
sys.path.insert(0, str(HERE / "trimtab.zip"))

from trimtab.export.trainers.scoring import ExportedRewards, ExternalCompletion  # noqa: E402

REWARDS = ExportedRewards(HERE)


async def compute_score(
    data_source: str, solution_str: str, ground_truth: str, extra_info: dict[str, Any], **_: Any
) -> dict[str, float]:
    answer = ExternalCompletion(solution_str, extra_info.get("completion_ids", ()))
    (score,) = await REWARDS.score(extra_info["task"], [answer])
    return score.parts | {"score": score.total or 0.0}


def __getattr__(name: str) -> Any:
    """Define `Manager` only when verl asks for it, so that `compute_score` can be tried without verl."""
    if name != "Manager":
        raise AttributeError(name)
    from verl.experimental.reward_loop.reward_manager.naive import NaiveRewardManager

    class Manager(NaiveRewardManager):  # type: ignore[misc]
        """Passes on the completion's token ids, which length rewards need."""

        async def run_single(self, data: Any) -> Any:
            ids, mask = data.batch["responses"][-1], data.batch["attention_mask"][-1]
            infos = data.non_tensor_batch["extra_info"]
            infos[-1] = {**infos[-1], "completion_ids": ids[: int(mask[-len(ids) :].sum())].tolist()}
            return await super().run_single(data)

    return Manager
