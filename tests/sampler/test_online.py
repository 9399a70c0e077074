"""The sampler of a server. The reference is the training sampler, given one request at a time."""

import asyncio
import threading
from collections import deque
from contextlib import aclosing, contextmanager

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks.random_models import FAST
from tests.model_support import generate, make_policy, make_sampler, prompt_with_images
from tests.sampler.test_cuda_graphs import captured as captured
from trimtab.core.errors import DoesNotFitError, TrimtabError
from trimtab.core.records import GenerationRequest, SamplingParams
from trimtab.core.settings import SamplerSettings
from trimtab.sampler.kv_cache import KVCache
from trimtab.sampler.online import OnlineSampler, SamplerStoppedError
from trimtab.sampler.online_engines import OnlineEngine
from trimtab.sampler.sequence import SequenceState, StopCriteria

MIXED = [
    {"temperature": 0.0},
    {},
    {"temperature": 0.6, "top_p": 0.8},
    {"top_k": 20},
    {"temperature": 1.5, "min_p": 0.1},
]


def request(number, prompt_tokens, new_tokens, **params):
    prompt = np.random.default_rng(prompt_tokens).integers(10, 260, prompt_tokens)
    return GenerationRequest(prompt, SamplingParams(new_tokens, **params), (number,))


def unlike_requests(new_tokens=12):
    return [request(n, size, new_tokens + 3 * n, **MIXED[n % 5]) for n, size in enumerate([5, 1, 30, 30, 70, 9, 30])]


def online(policy, rows=64, cache=None, graphs=False, end_ids=(), prefill=64):
    limits = SamplerSettings(
        micro_batch_tokens=prefill, parallel_episodes=rows, cache_tokens=cache, sampling_copy=not graphs
    )
    return OnlineSampler(policy, StopCriteria(end_ids, str), limits, graphs=graphs)


@contextmanager
def running(sampler):
    thread = threading.Thread(target=sampler.run)
    thread.start()
    try:
        yield
    finally:
        sampler.stop()
        thread.join()


def answer(sampler, asked, *, staggered=False):
    """Each request's tokens, or its error. If `staggered`, one is sent when the one before it has two tokens."""

    async def one(request, go, next_go):
        await go.wait()
        tokens = []
        async for token in sampler.stream(request):
            tokens.append(token)
            if len(tokens) == 2 or token.finish_reason:
                next_go.set()
        return tokens

    async def everything():
        events = [asyncio.Event() for _ in range(len(asked) + 1)]
        for event in events[: 1 if staggered else None]:
            event.set()
        answers = asyncio.gather(*map(one, asked, events, events[1:]), return_exceptions=True)
        await asyncio.sleep(0)  # Those that are not staggered are all there at the first step.
        with running(sampler):
            return await asyncio.wait_for(answers, 100)

    return asyncio.run(everything())


def assert_as_alone(policy, asked, answers, end_ids=()):
    alone = make_sampler(policy, rows=1, end_ids=end_ids)
    for tokens, expected in zip(answers, generate(alone, asked), strict=True):
        assert [token.id for token in tokens] == expected.ids.tolist()
        assert [token.finish_reason for token in tokens] == [None] * (len(tokens) - 1) + [expected.finish_reason]
        np.testing.assert_allclose([token.logprob for token in tokens], expected.logprobs, atol=3e-4)


def watch_inputs(policy, action):
    policy.model.get_input_embeddings().register_forward_pre_hook(lambda _, ids: action(ids[0]))


@pytest.mark.parametrize("family", ["mistral", "cohere"])
def test_requests_that_come_late_and_differ_get_what_they_would_get_alone(tiny, family):
    policy, asked, ends = make_policy(tiny(family)), unlike_requests(), range(2, 8)
    assert_as_alone(policy, asked, answer(online(policy, 4, end_ids=ends), asked, staggered=True), ends)


@pytest.mark.parametrize("family", ["llama", "cohere"])
def test_requests_with_other_parameters_share_every_step(tiny, family):
    policy, asked, steps = make_policy(tiny(family)), [request(n, 1, 9, **p) for n, p in enumerate(MIXED)], []
    watch_inputs(policy, lambda ids: steps.append(ids.numel()))
    answer(online(policy), asked)
    assert steps == [5] * 9


@pytest.mark.parametrize("family", ["llama", "cohere"])
def test_a_short_request_does_not_wait_for_a_long_one_that_began_before(tiny, family):
    sampler = online(make_policy(tiny(family)))

    async def overtake():
        async with aclosing(sampler.stream(request(0, 3, 10**6))) as endless:
            await anext(endless)
            return [token async for token in sampler.stream(request(1, 80, 3, temperature=0.3))]

    with running(sampler):
        assert len(asyncio.run(asyncio.wait_for(overtake(), 60))) == 3


@pytest.mark.parametrize(("family", "graphs"), [("llama", True), pytest.param("lfm2", False, marks=pytest.mark.slow)])
def test_a_full_cache_preempts_the_newest_and_changes_no_token(tiny, monkeypatch, family, graphs):
    monkeypatch.setattr("trimtab.sampler.online_engines._HEADROOM_TOKENS", 2)
    policy, asked = make_policy(tiny(family)), [request(n, 4 + n, 40, **MIXED[n]) for n in range(4)]
    sizes, preempted, resize, preempt = [], [], KVCache.resize, SequenceState.preempt
    monkeypatch.setattr(KVCache, "resize", lambda cache, shape: sizes.append(shape.tokens) or resize(cache, shape))
    monkeypatch.setattr(SequenceState, "preempt", lambda s: preempted.append(s.request.rng_key) or preempt(s))
    answers = answer(online(policy, cache=90, graphs=graphs), asked)
    assert max(sizes) <= 90
    assert preempted[0] == (3,) and (0,) not in preempted
    assert_as_alone(policy, asked, answers)


def test_a_long_prompt_is_prefilled_in_chunks_between_the_steps_of_others(tiny):
    policy, asked, passes = make_policy(tiny()), [request(0, 1, 9), request(1, 41, 2), request(2, 41, 2)], []
    watch_inputs(policy, lambda ids: passes.append(ids.numel()))
    answer(online(policy), asked)
    assert passes[:7] == [16, 1, 16, 1, 8, 3, 3]


def stepped(policy, prefill, graphs):
    limits = SamplerSettings(micro_batch_tokens=prefill, parallel_episodes=8, sampling_copy=not graphs)
    engine = OnlineEngine(policy, limits, graphs=graphs)
    engine.refresh()
    return engine


@pytest.mark.parametrize(("family", "graphs"), [("llama", False), pytest.param("lfm2", True, marks=pytest.mark.slow)])
def test_shorter_prompts_overtake_a_long_one_and_change_no_token(tiny, family, graphs):
    policy = make_policy(tiny(family))
    asked = [request(n, size, 2) for n, size in enumerate([200, 200, 190, 40, 5])]
    sequences = [SequenceState(each, StopCriteria((), str)) for each in asked]
    engine, waiting = stepped(policy, 16, graphs), deque(sequences[:3])
    finished = engine.step(waiting)
    waiting += sequences[3:]
    while waiting or engine.is_running:
        finished += engine.step(waiting)
    order = [sequences.index(sequence) for sequence in finished]
    assert (order[:2], order[-1]) == ([4, 3], 2)
    assert_as_alone(policy, asked, [sequence.tokens_from(0) for sequence in sequences])


def test_on_a_cpu_a_chunk_is_short_and_a_cancelled_prompt_gets_no_other(tiny):
    policy, passes = make_policy(tiny()), []
    long, short = (SequenceState(request(0, size, 1), StopCriteria((), str)) for size in (6000, 5))
    engine = stepped(policy, 2048, False)
    watch_inputs(policy, lambda ids: passes.append(ids.numel()))
    engine.step(deque([long]))
    long.abort()
    assert engine.step(deque([short])) == [short]
    assert passes == [128, 4, 1]


def test_prompts_of_a_few_hundred_tokens_compute_their_common_start_once(tiny):
    policy, passes, start = make_policy(tiny()), [], request(0, 300, 1).prompt
    asked = [GenerationRequest(np.append(start, [n, n]), SamplingParams(1), (n,)) for n in (20, 21, 22)]
    engine = stepped(policy, 2048, False)
    watch_inputs(policy, lambda ids: passes.append(ids.numel()))
    engine.step(deque(SequenceState(each, StopCriteria((), str)) for each in asked))
    assert passes == [303, 3]


@pytest.mark.slow
@pytest.mark.parametrize("family", FAST)
def test_every_family_can_be_prefilled_in_chunks(tiny, family):
    policy, asked = make_policy(tiny(family)), [request(n, 28 - n, 3, **MIXED[n]) for n in range(3)]
    assert_as_alone(policy, asked, answer(online(policy, rows=2, prefill=9), asked))


@pytest.fixture(scope="module")
def hybrid(tiny):
    return make_policy(tiny("lfm2"))


@pytest.mark.slow
@settings(max_examples=10, deadline=None, derandomize=True)
@given(
    plans=st.lists(
        st.tuples(st.sampled_from([1, 4, 12, 20, 45]), st.integers(1, 30), st.integers(0, 20), st.integers(1, 80)),
        min_size=2,
        max_size=6,
    ),
    rows=st.integers(1, 4),
    cache=st.sampled_from([None, 40, 90, 150]),
    graphs=st.booleans(),
)
def test_any_arrivals_and_aborts_under_any_limits_change_no_token(hybrid, plans, rows, cache, graphs):
    """A plan has a prompt's length, its limit, the step at which it comes, and the steps after which it is aborted."""
    asked = [request(n, size, limit, **MIXED[n % 5]) for n, (size, limit, _, _) in enumerate(plans)]
    sequences, waiting = [SequenceState(each, StopCriteria(range(2, 6), str)) for each in asked], deque()
    limits = SamplerSettings(micro_batch_tokens=24, parallel_episodes=rows, cache_tokens=cache)
    engine = OnlineEngine(hybrid, limits, graphs=graphs)
    engine.refresh()
    aborted = set()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("trimtab.sampler.online_engines._HEADROOM_TOKENS", 2)
        for step in range(101):
            for sequence, (_, _, arrival, patience) in zip(sequences, plans, strict=True):
                if step == arrival:
                    waiting.append(sequence)
                if step == arrival + patience and not sequence.finish_reason:
                    sequence.abort()
                    aborted.add(sequence)
            waiting = deque(sequence for sequence in waiting if sequence not in aborted)
            if waiting or engine.is_running:
                engine.step(waiting)
    for sequence, alone in zip(sequences, generate(make_sampler(hybrid, end_ids=range(2, 6)), asked), strict=True):
        assert sequence.ids == alone.ids.tolist()[: len(sequence.ids) if sequence in aborted else None]
        np.testing.assert_allclose(
            [t.logprob for t in sequence.tokens_from(0)], alone.logprobs[: len(sequence.ids)], atol=3e-4
        )


@pytest.mark.slow
def test_a_preempted_sequence_keeps_its_images(tiny, monkeypatch):
    monkeypatch.setattr("trimtab.sampler.online_engines._HEADROOM_TOKENS", 2)
    policy, prompts = make_policy(tiny("qwen2_5_vl")), [prompt_with_images("qwen2_5_vl", n) for n in range(2)]
    asked = [GenerationRequest(p.ids, SamplingParams(20), (n,), p.images) for n, p in enumerate(prompts)]
    preempted, preempt = [], SequenceState.preempt
    monkeypatch.setattr(SequenceState, "preempt", lambda sequence: preempted.append(sequence) or preempt(sequence))
    answers = answer(online(policy, cache=2 * max(len(p.ids) for p in prompts) + 10), asked)
    assert preempted
    assert_as_alone(policy, asked, answers)


def test_the_cache_grows_with_the_tokens_and_not_with_their_limit(tiny, monkeypatch):
    policy, asked, sizes, resize = make_policy(tiny()), [request(n, 5, 10**9) for n in range(2)], [], KVCache.resize
    monkeypatch.setattr(KVCache, "resize", lambda cache, shape: sizes.append(shape.tokens) or resize(cache, shape))
    answers = answer(online(policy, end_ids=range(2, 6)), asked)
    assert max(sizes) <= 3 * (max(map(len, answers)) + 128)


def test_graphs_are_launched_ahead_and_new_parameters_need_no_capture(tiny, captured, monkeypatch):
    policy, in_flight, append = make_policy(tiny("qwen2")), [], SequenceState.append_token
    asked = [request(n, 3 + n, 4 + n % 3, temperature=0.5 + n / 10, top_p=1 - n / 20) for n in range(8)]

    def watch(sequence, *sampled, **options):
        in_flight.append(sequence.num_in_flight)
        append(sequence, *sampled, **options)

    monkeypatch.setattr(SequenceState, "append_token", watch)
    answers = answer(online(policy, rows=2, graphs=True), asked)
    assert len(captured) <= 2
    assert in_flight.count(2) > in_flight.count(1)
    assert_as_alone(policy, asked, answers)


@pytest.mark.parametrize(("family", "graphs"), [("llama", False), ("llama", True), ("cohere", False)])
def test_a_closed_stream_frees_its_place_whether_it_runs_or_waits(tiny, family, graphs):
    policy = make_policy(tiny(family))
    sampler, later = online(policy, rows=1, graphs=graphs), request(2, 7, 5)

    async def give_up():
        async with aclosing(sampler.stream(request(0, 3, 10**6))) as endless:
            await anext(endless)
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(anext(sampler.stream(request(1, 3, 10**6))), 0.02)
        return [token async for token in sampler.stream(later)]

    with running(sampler):
        tokens = asyncio.run(asyncio.wait_for(give_up(), 60))
    assert_as_alone(policy, [later], [tokens])


@pytest.mark.parametrize(("family", "others"), [("llama", 1), ("llama", 6), ("cohere", 6)])
def test_after_an_oom_the_batch_is_halved_and_only_what_cannot_fit_alone_fails(tiny, family, others):
    policy, asked = make_policy(tiny(family)), [request(n, 1, 6) for n in range(others)]
    limited = [True]

    def run_out(ids):
        if limited and ids.numel() > 3:
            raise torch.OutOfMemoryError("CUDA out of memory.")

    watch_inputs(policy, run_out)
    answers = answer(online(policy), [asked[0], request(9, 60, 6), *asked[1:]])
    assert isinstance(answers.pop(1), DoesNotFitError)
    limited.clear()
    assert_as_alone(policy, asked, answers)


def test_a_request_whose_output_is_nan_fails_alone(tiny):
    policy, asked = make_policy(tiny(tie_word_embeddings=False)), [request(n, 4 + n, 6, top_k=3) for n in range(3)]
    policy.model.get_input_embeddings().weight.data[1] = torch.nan
    poisoned = GenerationRequest(np.array([20, 1, 30]), SamplingParams(6), (7,))
    first, error, *others = answer(online(policy), [asked[0], poisoned, *asked[1:]])
    assert isinstance(error, TrimtabError) and "not a number" in str(error)
    assert_as_alone(policy, asked, [first, *others])


def test_stopping_ends_the_open_streams_and_refuses_new_ones(tiny):
    sampler = online(make_policy(tiny()))

    async def outlast():
        async for _ in sampler.stream(request(0, 3, 10**6)):
            sampler.stop()

    with running(sampler), pytest.raises(SamplerStoppedError):
        asyncio.run(outlast())
    with pytest.raises(SamplerStoppedError):
        asyncio.run(outlast())
