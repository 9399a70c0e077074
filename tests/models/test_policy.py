import functools

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks.random_models import FAST, PLAIN, VOCABULARY, save_tiny
from tests.model_support import (
    assert_same_gradients,
    gradients,
    group_samples,
    make_policy,
    stock_logprobs,
    stock_twin,
)
from trimtab.core.records import Sample
from trimtab.models import kernels


def assert_matches_stock(policy, stock, samples, **options):
    policy.zero_grad()
    stock.zero_grad()
    actual = policy(samples, 0.6, **options)
    expected = torch.cat([stock_logprobs(stock, sample, 0.6) for sample in samples])
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)
    weights = torch.linspace(-1, 2, len(actual))
    (actual @ weights).backward()
    (expected @ weights).backward()
    assert_same_gradients(gradients(policy.tuned), gradients(stock))


@pytest.mark.parametrize("method", ["lora", "full"])
@pytest.mark.parametrize("family", [*FAST, *PLAIN])
def test_logprobs_and_gradients_equal_the_stock_forward(tiny, family, method):
    policy = make_policy(tiny(family), method=method)
    assert policy.capabilities.prefix_tree == (family in FAST)
    assert_matches_stock(policy, stock_twin(tiny(family), policy), group_samples(), checkpointing=method == "full")


@pytest.mark.parametrize("tuning", [{"train_modules": ["lm_head"]}, {"targets": ["lm_head", "embed_tokens", "q_proj"]}])
def test_a_trained_lm_head_gets_its_gradient(tiny, tuning):
    policy = make_policy(tiny("mistral"), **tuning)
    assert_matches_stock(policy, stock_twin(tiny("mistral"), policy), group_samples())
    assert any("lm_head" in name for name in gradients(policy.tuned))


@functools.cache
def pair(folder):
    policy = make_policy(folder)
    return policy, stock_twin(folder, policy)


@st.composite
def trees(draw):
    """Few distinct tokens, so sequences share prefixes at every depth, repeat, and contain one another."""
    sequences = [[]]
    for _ in range(draw(st.integers(1, 7))):
        parent = draw(st.sampled_from(sequences))
        stem = parent[: draw(st.integers(0, len(parent)))]
        sequences.append(stem + draw(st.lists(st.integers(3, 5), min_size=max(0, 2 - len(stem)), max_size=12)))
    masks = [
        [False, *draw(st.lists(st.booleans(), min_size=len(s) - 2, max_size=len(s) - 2)), True] for s in sequences[1:]
    ]
    return [Sample(np.array(ids), np.array(mask)) for ids, mask in zip(sequences[1:], masks, strict=True)]


@pytest.mark.parametrize("family", ["qwen3", "gemma2", "gpt2"])
@settings(max_examples=30)
@given(samples=trees())
def test_any_tree_gives_the_stock_numbers(tiny, family, samples):
    assert_matches_stock(*pair(tiny(family)), samples)


@pytest.mark.parametrize("family", ["llama", "gemma3_text"])
def test_the_varlen_call_equals_attention_per_branch(tiny, family, monkeypatch):
    """The CUDA kernel cannot run here, so a stand-in follows FlashAttention's documented meaning of each argument."""
    calls = []

    def kernel(query, key, value, starts_q, starts_k, max_q, max_k, causal, scale, window, *_):
        calls.append((max_q, max_k))
        assert starts_q.dtype == starts_k.dtype == torch.int32
        assert (max_q, max_k) == (starts_q.diff().max(), starts_k.diff().max())
        key, value = (tensor.repeat_interleave(query.shape[1] // key.shape[1], 1) for tensor in (key, value))
        outputs = []
        for n in range(len(starts_q) - 1):
            q, keys = query[starts_q[n] : starts_q[n + 1]], slice(starts_k[n], starts_k[n + 1])
            size = len(key[keys])
            diagonal, j = torch.arange(len(q))[:, None] + size - len(q), torch.arange(size)
            seen = (j <= diagonal + window[1]) & ((j >= diagonal - window[0]) | (window[0] < 0))
            scores = (torch.einsum("qhd,khd->hqk", q, key[keys]) * scale).masked_fill(~seen, -torch.inf)
            outputs.append(torch.einsum("hqk,khd->qhd", scores.softmax(-1), value[keys]))
        return torch.cat(outputs), None, None

    monkeypatch.setattr("trimtab.models.kernels.KernelConfig.has_varlen", lambda self, query: True)
    monkeypatch.setattr(torch.ops.torch_attn, "_varlen_attn", kernel)
    assert_matches_stock(*pair(tiny(family)), group_samples())
    assert len(calls) == 2


class LargestLogits(TorchDispatchMode):
    rows = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if isinstance(result, torch.Tensor) and result.ndim > 1 and result.shape[-1] == VOCABULARY:
            self.rows = max(self.rows, result.numel() // VOCABULARY)
        return result


@pytest.mark.parametrize(
    ("family", "method"), [("llama", "lora"), ("llama", "full"), ("gemma2", "lora"), ("cohere", "lora")]
)
def test_all_the_logits_never_exist_at_once(tiny, family, method, monkeypatch):
    monkeypatch.setitem(kernels._CHUNK_LOGITS, "cpu", 1)
    policy, samples = make_policy(tiny(family), method=method), group_samples(completions=(100, 90, 80))
    with LargestLogits() as largest:
        policy(samples, 1.0).sum().backward()
    assert largest.rows == 128
    assert_matches_stock(policy, stock_twin(tiny(family), policy), samples)


def test_checkpointing_keeps_fewer_activations(tiny):
    def kept(checkpointing):
        sizes = []
        with torch.autograd.graph.saved_tensors_hooks(lambda t: sizes.append(t.numel()) or t, lambda t: t):
            make_policy(tiny())(group_samples(), 1.0, checkpointing=checkpointing)
        return sum(sizes)

    assert kept(True) < kept(False) / 4


def test_forward_and_backward_read_no_computed_value(tiny):
    """A memory planner traces them on tensors that have none."""
    policy, mode = make_policy(tiny()), FakeTensorMode(allow_non_fake_inputs=True)
    for module in policy.modules():
        module._parameters |= {n: mode.from_tensor(p) for n, p in module._parameters.items() if p is not None}
    with mode:
        policy(group_samples(), 1.0).sum().backward()
    assert all(parameter.grad.shape == parameter.shape for parameter in policy.trainable().values())


@pytest.mark.parametrize("longest", [16, 200])
def test_longrope_keeps_one_table_for_the_whole_run(tmp_path, longest):
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 4, "long_factor": [9.0] * 4}
    folder = save_tiny(tmp_path, "phi3", rope_parameters=rope, original_max_position_embeddings=20)
    policy = make_policy(folder, longest=longest)
    short, long = (Sample(np.arange(3, 3 + size), np.arange(size) >= 4) for size in (12, 40))
    alone, beside_a_long_one = policy([short], 1.0), policy([short, long], 1.0)[:8]
    torch.testing.assert_close(alone, beside_a_long_one)
    # `short` is the start of `long`, and the stock model picks its table by the length that it is given.
    expected = stock_logprobs(stock_twin(folder, policy), long if longest > 20 else short)[:8]
    torch.testing.assert_close(alone, expected, atol=1e-4, rtol=0)
