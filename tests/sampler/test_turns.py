import asyncio

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks.random_models import VISION
from tests.model_support import assert_stock_agrees, make_policy, make_sampler, prompt_with_images, stock_twin
from trimtab.core.records import GenerationRequest, ModelInput, SamplingParams
from trimtab.sampler import kv_cache, scheduler

ENDS = tuple(range(2, 40))


async def play(sampler, number, first, replies, pause=0, rewrite=0):
    """An episode. `rewrite` drops so many tokens from the end of the history before each reply."""
    turns, ids, images = [], first.ids, first.images
    for turn, reply in enumerate([*replies, None]):
        request = GenerationRequest(
            ids, SamplingParams(6), (0, number, turn), images, episode=(number,), episode_tokens=200
        )
        turns.append((request, completion := await sampler.generate(request)))
        if reply is not None:
            history = np.concatenate([ids, completion.ids])
            history = history[: max(1, len(history) - rewrite)]
            ids = np.concatenate([history, reply.ids])
            images += tuple(image.shifted(len(history)) for image in reply.images)
            for _ in range(pause):
                await asyncio.sleep(0)
    sampler.end_episode((number,))
    return turns


def play_all(*episodes):
    async def together():
        return await asyncio.gather(*episodes)

    return list(zip(*(turn for turns in asyncio.run(together()) for turn in turns), strict=True))


def text(seed, size):
    return ModelInput(np.random.default_rng(seed).integers(40, 260, size))


def counting(policy):
    seen = []
    policy.model.get_input_embeddings().register_forward_pre_hook(lambda _, ids: seen.append(ids[0].numel()))
    return seen


@pytest.fixture(scope="module")
def windowed(tiny):
    policy = make_policy(tiny("qwen2"))
    return policy, stock_twin(tiny("qwen2"), policy)


@pytest.mark.slow
@settings(max_examples=25)
@given(
    episodes=st.lists(
        st.tuples(
            st.sampled_from([1, 8, 20]),
            st.lists(st.integers(0, 15), max_size=3),
            st.sampled_from([0, 20, 90]),
            st.sampled_from([0, 0, 3, 12]),
        ),
        min_size=2,
        max_size=6,
    ),
    plan=st.fixed_dictionaries(
        {"rows": st.sampled_from([2, 64]), "cache": st.sampled_from([None, 30, 120]), "graphs": st.booleans()}
    ),
    evict_after=st.sampled_from([0, 60]),
)
def test_any_episodes_under_any_plan_give_the_stock_numbers(windowed, episodes, plan, evict_after):
    policy, stock = windowed
    sampler = make_sampler(policy, end_ids=ENDS, budget=20, copy=False, **plan)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(scheduler, "EVICT_AFTER_SECONDS", evict_after)
        played = play_all(
            *(
                play(sampler, n, text(0, first), [text([n, size], size) for size in replies], pause, rewrite)
                for n, (first, replies, pause, rewrite) in enumerate(episodes)
            )
        )
    assert_stock_agrees(stock, *played)


@pytest.mark.parametrize("rows", [2, 64])
def test_each_token_of_an_episode_is_computed_once(tiny, rows, monkeypatch):
    monkeypatch.setattr(scheduler, "EVICT_AFTER_SECONDS", 60)
    policy = make_policy(tiny())
    seen, sampler = counting(policy), make_sampler(policy, end_ids=ENDS, rows=rows)
    replies = [text(turn, 4) for turn in range(19)]
    _, completions = play_all(*(play(sampler, n, text(0, 31), replies, pause=30 * n) for n in range(4)))
    assert sum(seen) <= 30 * (1 if rows == 64 else 3) + 4 * 19 * 4 + sum(len(c.ids) for c in completions)


def test_an_episode_whose_tool_is_slow_gives_up_its_place(tiny, monkeypatch):
    monkeypatch.setattr(scheduler, "EVICT_AFTER_SECONDS", 0.01)
    policy = make_policy(tiny())
    sampler = make_sampler(policy, rows=1)

    async def behind_one_that_never_returns():
        await sampler.generate(GenerationRequest(text(0, 5).ids, SamplingParams(2), (0,), episode=(9,)))
        return await asyncio.wait_for(play(sampler, 1, text(1, 5), [text(2, 5)]), 60)

    assert_stock_agrees(stock_twin(tiny(), policy), *play_all(behind_one_that_never_returns()))


def test_the_cache_grows_only_within_its_limit(tiny, monkeypatch):
    sizes, resize = [], kv_cache.KVCache.resize
    monkeypatch.setattr(kv_cache.KVCache, "resize", lambda self, to: (sizes.append(to.tokens), resize(self, to)))
    sampler = make_sampler(make_policy(tiny()), cache=150)
    play_all(*(play(sampler, n, text(0, 10), [text(n, 12)] * 4) for n in range(6)))
    assert 100 < max(sizes) <= 150


@pytest.mark.parametrize("family", VISION)
def test_images_in_prompts_and_replies_give_the_stock_numbers(tiny, family):
    policy = make_policy(tiny(family))
    sampler = make_sampler(policy, end_ids=(*ENDS, *range(260, 320)))
    first, replies = [prompt_with_images(family, n // 2) for n in range(3)], [prompt_with_images(family, 2), text(0, 3)]
    turns = zip(*play_all(*(play(sampler, n, first[n], replies) for n in range(3))), strict=True)
    # The stock model cannot run a sequence in which the image token was sampled.
    turns = [(r, c) for r, c in turns if [*r.prompt, *c.ids].count(266) == sum(len(i.places) for i in r.images)]
    assert len(turns) >= 6
    assert_stock_agrees(stock_twin(tiny(family), policy), *zip(*turns, strict=True))
