"""Whole models on the GPU's code path, with the Triton kernels in the interpreter."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from benchmarks.random_models import FAST, VISION
from tests.model_support import (
    assert_same_gradients,
    assert_stock_agrees,
    generate,
    gradients,
    group_samples,
    make_policy,
    make_sampler,
    prompt_with_images,
    stock_logprobs,
    stock_twin,
)
from tests.sampler.test_cuda_graphs import Recording, captured  # noqa: F401
from tests.sampler.test_turns import ENDS, play, play_all, text
from tests.selfcheck import faults
from tests.selfcheck.test_diagnosis import case_of, failures_of
from trimtab.core.fast_paths import PATHS
from trimtab.core.records import GenerationRequest, SamplingParams
from trimtab.gpu_kernels import attention, experts, layers, logits, recurrence
from trimtab.models.cache_layout import KVShape
from trimtab.models.experts import find_experts
from trimtab.models.kernels import KernelConfig
from trimtab.selfcheck import trials
from trimtab.selfcheck.timing import KernelTimer, TimingSizes

pytest.importorskip("triton")
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
slow = pytest.mark.slow

TRITON_PATHS = [name for name, path in PATHS.items() if path.is_triton]
MIXTURES = ["qwen3_moe", "gpt_oss", "lfm2_moe", "qwen3_next", "nemotron_h", "granitemoehybrid", "deepseek_v3"]


@pytest.fixture(autouse=True)
def launched(monkeypatch):
    """Give the CPU a GPU's kernels, and collect the names of those that run."""
    names = set()
    monkeypatch.setattr(KernelConfig, "of", classmethod(lambda kind, _: kind("cuda", triton=True)))
    monkeypatch.setattr(attention, "_MAX_SPLITS", 1)  # The interpreter takes milliseconds for each program.

    def launch(real, name, *arguments, **constants):
        names.add(name.partition(".")[2])
        Recording.launch(lambda: real(name, *arguments, **constants))

    for module in (attention, experts, layers, logits, recurrence):
        faults.wrap(monkeypatch, module, "launch_kernel", launch)
    return names


def requests(first, new_tokens=3):
    return [GenerationRequest(first.ids, SamplingParams(new_tokens, 0.8), (0, n), first.images) for n in range(2)]


@pytest.mark.parametrize(
    ("family", "method"),
    [
        ("qwen2", "lora"),
        *(pytest.param(family, "lora", marks=slow) for family in FAST if family != "qwen2"),
        *(pytest.param(family, "full", marks=slow) for family in ("qwen3", "gemma2", "gemma4_text")),
    ],
)
def test_a_family_learns_and_samples_as_stock(tiny, launched, family, method):
    policy = make_policy(tiny(family), method=method)
    stock, samples = stock_twin(tiny(family), policy), group_samples(prompts=(4,), completions=(3, 2))
    expected = torch.cat([stock_logprobs(stock, sample) for sample in samples])
    expected.cos().sum().backward()
    assert not launched, "The stock model shares its RoPE function with the policy, and must not take the kernel."
    actual = policy(samples, 1.0)
    actual.cos().sum().backward()
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)
    assert_same_gradients(gradients(policy.tuned), gradients(stock))

    asked = requests(prompt_with_images(family, 0) if family in VISION else text(0, 9), new_tokens=2)
    assert_stock_agrees(stock, asked, generate(make_sampler(policy, copy=False, end_ids=range(260, 320)), asked))
    assert launched >= {"logprobs", "logprobs_backward", "attend_part", "merge_parts", "sample"}
    if family in ("qwen2", "gemma3_text", "gemma4_text", "qwen3_5_text", "olmo3", "qwen3_vl") and method == "lora":
        assert launched >= {"rms_norm", "rope", "gate", "lora_gate"}


@slow
def test_graphs_outlast_the_kv_cache_and_a_weight_sync_but_not_the_weights(tiny, captured):  # noqa: F811
    policy = make_policy(tiny("qwen2"))
    sampler, kept_apart = make_sampler(policy, graphs=True, copy=False, end_ids=()), []

    def sample(first, new_tokens):
        sampler.load_weights(policy.trainable())
        asked = requests(first, new_tokens)
        completions = generate(sampler, asked)
        sampler.sleep()
        kept_apart.append(torch.full((2, 2, 2, new_tokens, 8), torch.nan))  # It may take the freed cache's place.
        assert_stock_agrees(stock_twin(tiny("qwen2"), policy), asked, completions)

    sample(text(0, 5), 2)
    with torch.no_grad():
        for weight in policy.trainable().values():
            weight *= 2
    sample(text(1, 11), 3)
    assert len(captured) == 1
    for weight in policy.parameters():
        weight.data = weight.data * 1.1
    sample(text(0, 5), 2)
    assert len(captured) == 2


@slow
@pytest.mark.parametrize("family", ["qwen2", "qwen3_5_text"])
def test_graphs_follow_a_cache_that_grows(tiny, captured, family):  # noqa: F811
    policy = make_policy(tiny(family))
    sampler = make_sampler(policy, graphs=True, copy=False, end_ids=ENDS)
    played = play_all(*(play(sampler, n, text(0, 4), [text(n, 3)], pause=3 * n) for n in range(2)))
    assert_stock_agrees(stock_twin(tiny(family), policy), *played)


@slow
@pytest.mark.parametrize(
    ("family", "method"),
    [*((family, "lora") for family in MIXTURES), ("qwen3_moe", "qlora")],
)
def test_a_mixture_is_captured_with_the_experts_that_it_chose(tiny, captured, launched, family, method):  # noqa: F811
    policy, asked = make_policy(tiny(family), method=method), requests(text(0, 5))
    policy.routing.replays = True
    completions = generate(make_sampler(policy, graphs=True, copy=False, end_ids=()), asked)
    assert len(captured) == 1 and "expert_linear" in launched

    for module in find_experts(policy).values():
        module.has_sampling_kernel = False
    for actual, eager in zip(completions, generate(make_sampler(policy, copy=False, end_ids=()), asked), strict=True):
        np.testing.assert_array_equal(actual.ids, eager.ids)
        np.testing.assert_array_equal(actual.experts, eager.experts)
        np.testing.assert_allclose(actual.logprobs, eager.logprobs, atol=1e-4)
        assert len(actual.experts) == len(actual.ids)


@slow
def test_the_self_check_passes_the_kernels(tiny, launched):
    case = case_of(tiny(num_hidden_layers=1))
    assert failures_of(case, also=[*TRITON_PATHS, "joined_projections"]) == {}
    assert len(launched) == 9


def test_without_triton_its_kernels_are_turned_off_with_the_reason(tiny, monkeypatch, launched):
    monkeypatch.setattr(trials, "why_triton_cannot_run", lambda: "Triton is not installed")
    case = case_of(tiny())
    found = failures_of(replace(case, usage=replace(case.usage, samples=False)), also=TRITON_PATHS)
    assert {path: failure.reason for path, failure in found.items()} == dict.fromkeys(
        TRITON_PATHS, "Triton is not installed"
    )
    assert not launched


@slow
def test_the_timer_finds_that_interpreted_kernels_are_slower(tiny, monkeypatch):
    monkeypatch.setattr("trimtab.selfcheck.timing._ROUNDS", 1)
    monkeypatch.setattr("trimtab.selfcheck.timing._CALLS_PER_ROUND", 1)
    sizes = TimingSizes(64, 64, 2, KVShape(1, 16), 40, tokens=16, batch_size=8)
    assert list(trials.Trials([case_of(tiny())], None).time_here(TRITON_PATHS, sizes)) == TRITON_PATHS
    timer = KernelTimer(sizes, torch.float32, torch.device("cpu"))
    assert all(np.isfinite(timer.slowdown(name)) for name, path in PATHS.items() if path.is_timed)
