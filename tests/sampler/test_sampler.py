import asyncio
import json
import shutil

import numpy as np
import pytest
import torch

from benchmarks.random_models import FAST, PLAIN, tiny_tokenizer
from tests.model_support import (
    assert_stock_agrees,
    generate,
    group_samples,
    make_learner,
    make_policy,
    make_sampler,
    stock_twin,
)
from trimtab import TrimtabError
from trimtab.core.protocols import Learners
from trimtab.core.records import GenerationRequest, SamplingParams
from trimtab.training.placement import LocalPlacement

ENDS = tuple(range(2, 20))


def requests(sampling_params, sizes=(14, 9, 1, 30), members=3):
    draw = np.random.default_rng(0).integers
    prompts = [np.concatenate([[5, 6, 7], draw(3, 260, size)])[-size:] for size in sizes]
    return [
        GenerationRequest(p, sampling_params, (0, slot, member))
        for slot, p in enumerate(prompts)
        for member in range(members)
    ]


def tokens(completions):
    return [completion.ids.tolist() for completion in completions]


@pytest.mark.parametrize("family", [*FAST, *PLAIN])
def test_logprobs_are_the_stock_ones_after_temperature_and_before_truncation(tiny, family):
    policy, asked = make_policy(tiny(family)), requests(SamplingParams(16, 0.6, top_k=100, top_p=0.9))
    completions = generate(make_sampler(policy, rows=5, end_ids=ENDS), asked)
    assert len({len(completion.ids) for completion in completions}) > 1, "Sequences must come and go."
    assert_stock_agrees(stock_twin(tiny(family), policy), asked, completions)


@pytest.mark.parametrize("family", ["mistral", "cohere"])
@pytest.mark.parametrize("plan", [{"rows": 1}, {"rows": 4, "budget": 10}, {"rows": 11, "graphs": True}])
def test_samples_do_not_depend_on_batching(tiny, family, plan):
    policy, asked = make_policy(tiny(family)), requests(SamplingParams(20))
    expected = tokens(generate(make_sampler(policy, end_ids=ENDS), asked))
    assert tokens(generate(make_sampler(policy, end_ids=ENDS, **plan), asked[::-1]))[::-1] == expected
    assert len(set(map(tuple, expected))) == len(expected)


def test_a_shared_prefix_is_computed_once_and_a_finished_sequence_no_more(tiny):
    policy, seen = make_policy(tiny()), []
    policy.model.get_input_embeddings().register_forward_pre_hook(lambda _, ids: seen.append(ids[0].numel()))
    lead = np.arange(30, 60)
    prompts = [np.concatenate([lead, [n] * 5]) for n in (70, 80)]
    asked = [
        GenerationRequest(p, SamplingParams(20), (0, slot, member))
        for slot, p in enumerate(prompts)
        for member in range(4)
    ]
    completions = generate(make_sampler(policy, end_ids=ENDS), asked)
    assert seen[0] == 30 + 4 + 4
    assert sum(seen[1:]) == sum(len(completion.ids) for completion in completions)


def test_a_waiting_sequence_takes_a_finished_ones_place_at_once(tiny):
    policy, seen = make_policy(tiny()), []
    policy.model.get_input_embeddings().register_forward_pre_hook(lambda _, ids: seen.append(ids[0].numel()))
    asked = [GenerationRequest(np.array([9]), SamplingParams(length), (0, n)) for n, length in enumerate([6, 2, 2, 2])]
    generate(make_sampler(policy, rows=2, end_ids=()), asked)
    assert seen == [2] * 6


def test_requests_may_come_late_and_differ(tiny):
    policy = make_policy(tiny("mistral"))
    asked = (
        requests(SamplingParams(6), (4,))
        + requests(SamplingParams(12), (40, 4))
        + requests(SamplingParams(9, 0.5), (4, 7))
    )
    sampler = make_sampler(policy)

    async def after(turns, request):
        for _ in range(turns):
            await asyncio.sleep(0)
        return await sampler.generate(request)

    async def staggered():
        return await asyncio.gather(*(after(n, request) for n, request in enumerate(asked)))

    assert_stock_agrees(stock_twin(tiny("mistral"), policy), asked, asyncio.run(staggered()))


@pytest.mark.parametrize("family", ["llama", "cohere"])
def test_the_models_own_generation_settings_do_not_apply(tiny, family, tmp_path):
    folder = shutil.copytree(tiny(family), tmp_path / "model")
    own = {"do_sample": True, "temperature": 0.1, "top_k": 1, "repetition_penalty": 5.0, "suppress_tokens": [30]}
    (folder / "generation_config.json").write_text(json.dumps(own))
    asked = requests(SamplingParams(12))
    found, expected = (generate(make_sampler(make_policy(f)), asked) for f in (folder, tiny(family)))
    assert tokens(found) == tokens(expected)


@pytest.mark.parametrize("family", ["llama", "cohere"])
def test_a_completion_ends_with_its_end_token_or_stop_string_or_is_cut_off(tiny, family):
    policy, decode = make_policy(tiny(family)), tiny_tokenizer().decode
    free = generate(make_sampler(policy, end_ids=()), requests(SamplingParams(40)))
    assert {(len(c.ids), c.finish_reason) for c in free} == {(40, "length")}

    for whole, ended in zip(
        free, generate(make_sampler(policy, end_ids=ENDS), requests(SamplingParams(40))), strict=True
    ):
        length = next((n + 1 for n, token in enumerate(whole.ids) if token in ENDS), 40)
        assert ended.ids.tolist() == whole.ids[:length].tolist()
        assert (ended.finish_reason == "stop") == (ended.ids[-1] in ENDS)

    ids = free[0].ids.tolist()
    end = next(n for n in range(5, 40) if all(3 <= t < 97 for t in ids[n - 2 : n]))
    asked = requests(SamplingParams(40, stop=(decode(ids[end - 2 : end]),)))
    stopped = generate(make_sampler(policy, end_ids=(), decode=decode), asked)[0]
    assert (stopped.ids.tolist(), stopped.finish_reason) == (ids[:end], "stop")


def test_after_sleep_and_wake_the_sampler_has_the_current_weights(tiny):
    policy, asked = make_policy(tiny()), requests(SamplingParams(8))
    placement = LocalPlacement(Learners(make_learner(policy, lr=0.1)), make_sampler(policy))
    with placement.sampling() as sampler:
        placement.sync_weights()
        before = generate(sampler, asked)
    placement.learners.policy.step(group_samples(), lambda logprobs, _: (logprobs.sum(), {}))
    with placement.sampling() as sampler:
        placement.sync_weights()
        after = generate(sampler, asked)
    assert tokens(after) != tokens(before)
    assert_stock_agrees(stock_twin(tiny(), policy), asked, after)


def test_a_sampler_with_its_own_policy_takes_the_learners_weights(tiny):
    theirs, asked = make_policy(tiny()), requests(SamplingParams(8))
    sampler = make_sampler(make_policy(tiny(), trained=False))
    generate(sampler, asked)
    sampler.load_weights(theirs.trainable())
    assert_stock_agrees(stock_twin(tiny(), theirs), asked, generate(sampler, asked))


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_a_hundred_weight_syncs_leave_the_frozen_base_bit_identical(tiny, dtype):
    policy = make_policy(tiny(), dtype=dtype)
    placement = LocalPlacement(Learners(make_learner(policy)), make_sampler(policy))
    frozen = {name: p.clone() for name, p in policy.named_parameters() if not p.requires_grad}
    for _ in range(100):
        with placement.sampling() as sampler:
            placement.sync_weights()
            generate(sampler, requests(SamplingParams(1), (1,), 1))
    assert all(torch.equal(policy.get_parameter(name), value) for name, value in frozen.items())


def test_a_model_that_gives_nan_is_reported(tiny):
    policy = make_policy(tiny())
    policy.model.model.norm.weight.data[0] = torch.nan
    with pytest.raises(TrimtabError, match="not a number"):
        generate(make_sampler(policy), requests(SamplingParams(4)))
