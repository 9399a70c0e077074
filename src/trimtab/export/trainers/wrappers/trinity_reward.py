"""The rewards of rewards.json, in a Trinity-RFT workflow. Its built-in one takes only plain-text prompts."""

import json
import sys
from dataclasses import asdict
from pathlib import Path
from typing import Any

from trinity.common.workflows.workflow import Workflow as BaseWorkflow

HERE = Path(__file__).resolve().parent
sys.path.insert(0, str(HERE / "trimtab.zip"))

from trimtab.export.trainers.scoring import ExportedRewards, ExternalCompletion  # noqa: E402

REWARDS = ExportedRewards(HERE)


class Workflow(BaseWorkflow):  # type: ignore[misc]
    """Samples a group of completions for one row, and scores them."""

    is_async = True
    can_repeat = True

    def set_repeat_times(self, repeat_times: int, run_id_base: int) -> None:
        self.repeat_times = self.task.rollout_args.n = repeat_times
        self.run_id_base = run_id_base

    async def run_async(self) -> list[Any]:
        row, settings = self.task.raw_task, self.task.workflow_args
        messages, sampling = json.loads(row["messages"]), asdict(self.task.rollout_args) | settings["sampling"]
        sampling["include_stop_str_in_output"] = True
        if settings["raw"]:
            experiences = await self.model.generate_async([messages[0]["content"]], **sampling)
        else:
            experiences = await self.model.chat_async(messages, **sampling)
        answers = [
            ExternalCompletion(experience.response_text, experience.tokens[experience.prompt_length :].tolist())
            for experience in experiences
        ]
        scores = await REWARDS.score(row["task"], answers)
        known = [score.total for score in scores if score.total is not None]
        for number, (experience, answer, score) in enumerate(zip(experiences, answers, scores, strict=True)):
            experience.eid.run = self.run_id_base + number
            experience.metrics = (experience.metrics or {}) | score.parts
            # A batch must stay full, so an unscored completion is masked, and gets the mean of the others.
            experience.reward = sum(known) / max(1, len(known)) if score.total is None else score.total
            if score.total is None or (settings["mask_truncated"] and len(answer.ids) >= sampling["max_tokens"]):
                experience.action_mask = experience.action_mask.new_zeros(experience.action_mask.shape)
        return list(experiences)
