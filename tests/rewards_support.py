"""Scoring made-up completions of one row."""

import asyncio

import numpy as np

from trimtab import Recipe
from trimtab.core.records import Completion, Episode
from trimtab.data.index import RowIndex
from trimtab.rewards.scorer import Scorer

ROW = {"Question": "Q", "Answer": "A", "completion": "from the file"}


def score(reward, texts=("x", "yy"), row=ROW, max_new_tokens=None):
    recipe = Recipe(model="a/b", data={"train": [row]}, reward=reward)
    task = RowIndex(recipe.data.train, recipe.data, "data.train", lambda task: None)[0]
    episodes = [
        Episode(task, [{"role": "assistant", "content": t}], t, None, Completion(np.arange(len(t)), None, None, "stop"))
        for t in texts
    ]
    scorer = Scorer(recipe.reward, max_new_tokens)
    assert scorer.check_columns(task) is None

    async def run():
        try:
            await scorer.start()
            return await scorer.score([episodes], 3, 10)
        finally:
            await scorer.close()

    (scored,), errors = asyncio.run(run())
    return scored, errors
