"""Rewards in the forms that other trainers call."""

from pathlib import Path

import numpy as np
import pytest

from tests.rewards_support import score
from trimtab import InputError, TrimtabError

ROW = {"prompt": "Q", "answer": "yy", "data_source": "quiz", "extra_info": {"bonus": 10}, "metadata": {"bonus": 10}}
CHAT = ROW | {"prompt": [{"role": "user", "content": "Q"}]}


def rewards(use, row=ROW, **settings):
    return [episode.reward for episode in score({"use": use, "isolate": False} | settings, row=row)[0]]


def test_verls_batch_signature_and_its_count_of_turns():
    def batch(data_sources, solution_strs, ground_truths, extra_infos, factor):
        assert data_sources == ["quiz"] * 2
        rows = zip(solution_strs, ground_truths, extra_infos, strict=True)
        return [{"score": factor * (text == truth) + info["bonus"] + info["num_turns"]} for text, truth, info in rows]

    assert rewards(batch, args={"factor": 100}) == [12, 112]
    assert rewards(lambda solution_str, extra_info: extra_info["num_turns"]) == [2, 2]


def test_other_names_for_the_completion_and_the_answer():
    assert rewards(lambda predict_str, ground_truth: predict_str == ground_truth) == [0, 1]
    assert rewards(lambda response, label, metadata=None: (response == label) + metadata["bonus"]) == [10, 11]
    assert rewards(lambda completion, response: response, row=ROW | {"response": 5}) == [5, 5]


@pytest.mark.parametrize("row", [ROW, CHAT])
def test_openrlhfs_queries_and_its_dict_of_arrays(row):
    def reward_func(queries, prompts, labels, **kwargs):
        right = np.array([q[len(p) :] == label for q, p, label in zip(queries, prompts, labels, strict=True)])
        return {"rewards": right * 2.0, "scores": right, "extra_logs": {"each": right, "mean": right.mean()}}

    episodes, _ = score({"use": reward_func, "name": "r", "isolate": False}, row=row)
    assert [episode.rewards for episode in episodes] == [{"r": 2 * n, "r/each": n, "r/mean": 0.5} for n in (0, 1)]


def test_slimes_samples():
    async def one(args, sample, **kwargs):
        return args.factor * (sample.response == sample.label) + sample.metadata["bonus"]

    async def group(args, samples, **kwargs):
        return [sample.response_length for sample in samples]

    assert (rewards(one, args={"factor": 5}), rewards(group)) == ([10, 15], [1, 2])


FACTORIES = """
import threading
class ORM:
    def __init__(self, args=None):
        self.factor, self.lock = args.factor, threading.Lock()
class Length(ORM):
    def __call__(self, completions, solution, **kwargs):
        return [self.factor * (text == answer) for text, answer in zip(completions, solution)]
def get_length_reward(factor):
    return lambda completion_ids, **kwargs: [factor * (len(ids) - 1) for ids in completion_ids]
"""


@pytest.mark.parametrize("name", ["Length", "get_length_reward"])
def test_a_class_or_a_factory_is_given_the_args_and_makes_the_reward(name):
    Path("factories.py").write_text(FACTORIES)
    assert rewards(f"factories.py:{name}", CHAT, args={"factor": 3}, isolate=True) == [0, 3]
    with pytest.raises(InputError, match=f"(?s){name} failed on the reward's args.*factor"):
        rewards(f"factories.py:{name}")


def test_a_trl_reward_that_expects_the_other_kind_of_prompt_is_told_what_to_change():
    with pytest.raises(TrimtabError, match=r'Write the prompt as \[\{"role": "user".*data\.map'):
        rewards(lambda completions: [len(completion[0]["content"]) for completion in completions])
    with pytest.raises(TrimtabError, match="make the prompt plain text"):
        rewards(lambda completions: [completion.strip() for completion in completions], CHAT)
