"""The rewards of rewards.json, in a Trinity-RFT workflow. Its own simple one takes only a prompt of plain text."""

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
            ExternalCompletion(each.response_text, each.tokens[each.prompt_length :].tolist()) for each in experiences
        ]
        scores = await REWARDS.score(row["task"], answers)
        known = [score.total for score in scores if score.total is not None]
        for number, (each, answer, score) in enumerate(zip(experiences, answers, scores, strict=True)):
            each.eid.run = self.run_id_base + number
            each.metrics = (each.metrics or {}) | score.parts
            # A batch must stay full. So what nothing scored is masked, and takes a value that leaves the mean alone.
            each.reward = sum(known) / max(1, len(known)) if score.total is None else score.total
            if score.total is None or (settings["mask_truncated"] and len(answer.ids) >= sampling["max_tokens"]):
                each.action_mask = each.action_mask.new_zeros(each.action_mask.shape)
        return list(experiences)
