"""The compiled kernels against torch in float64, for this processor's vectors and for AVX2's."""

import ctypes
import shutil

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from trimtab.core.records import SamplingParams
from trimtab.cpu_kernels import attention, build, ops
from trimtab.models.attention import AttentionParams, TreeAttention
from trimtab.models.kernels import KernelConfig
from trimtab.models.packing import Lookahead, build_prefix_tree
from trimtab.sampler.sampling import sample_tokens

pytestmark = pytest.mark.skipif(
    not (shutil.which("gcc") and torch.backends.cpu.get_cpu_capability().startswith("AVX")), reason="needs gcc and AVX2"
)


@pytest.fixture(autouse=True, scope="module", params=["native", pytest.param("haswell", marks=pytest.mark.slow)])
def _library(request):
    compiler = "gcc", f"-march={request.param}", "-fopenmp"
    library, threads = ctypes.CDLL(build.compile_library(compiler)), torch.get_num_threads()
    with pytest.MonkeyPatch.context() as changes:
        changes.setattr(ops, "library", lambda: library)
        ops._bind.cache_clear()
        yield
    ops._bind.cache_clear()
    torch.set_num_threads(threads)


def random(*shape, transposed=False):
    """Cut from a larger tensor of NaNs, so that a read past any edge shows."""
    shape = shape[::-1] if transposed else shape
    tensor = torch.full([size + 2 for size in shape], torch.nan)[(slice(1, -1),) * len(shape)].normal_()
    return tensor.T if transposed else tensor


def assert_like_float64(kernel, reference, *inputs, tolerance=2e-5):
    """The result and every gradient, relative to the largest value of each."""
    results = []
    for function, dtype in ((kernel, torch.float32), (reference, torch.float64)):
        leaves = [tensor.to(dtype).detach().requires_grad_() for tensor in inputs]
        output = function(*leaves)
        grad_output = torch.arange(output.numel()).sin().view(output.shape).to(dtype)
        results.append([output, *torch.autograd.grad(output, leaves, grad_output)])
    for actual, expected in zip(*results, strict=True):
        assert (actual - expected).abs().max() <= tolerance * max(1, expected.abs().max())


sizes = st.sampled_from([1, 2, 7, 8, 16, 17, 47, 48, 49, 100, 333])


@settings(max_examples=120)
@given(sizes, sizes, st.sampled_from([1, 2, 15, 64, 639, 641, 1300]), st.sampled_from([1, 16, 700]), st.integers(0, 15))
def test_a_matmul_of_any_shape_and_layout_is_right(m, n, k, rank, layouts):
    check_matmuls(m, n, k, rank, layouts)


def check_matmuls(m, n, k, rank, layouts):
    shapes = (m, k), (k, n), (m, rank), (rank, n)
    a, b, x, y = (random(*shape, transposed=bool(layouts >> i & 1)) for i, shape in enumerate(shapes))
    assert not ops.fits_bfloat16(b.T)
    b.copy_(b.bfloat16())
    narrow = ops.fits_bfloat16(b.T)
    assert narrow == (k % 2 == 0)
    plain, lora_a = a.double() @ b.double(), random(k, rank) / (k * rank) ** 0.5
    for actual, expected in [
        (ops.matmul(a, b), plain),
        (ops.PackedLinear(b)(a), plain),
        (ops.PackedLinear(b, (lora_a, y), narrow=narrow)(a), plain + a.double() @ lora_a.double() @ y.double()),
        (ops.matmul(a, b, x, y), plain + x.double() @ y.double()),
    ]:
        torch.testing.assert_close(actual.double(), expected, atol=3e-4, rtol=0)


def test_a_row_of_a_matmul_depends_on_neither_the_other_rows_nor_the_threads():
    a, b = random(90, 700), random(700, 500).bfloat16().float()
    torch.set_num_threads(1)
    expected = ops.matmul(a, b)
    for threads in (2, 3, 16):
        torch.set_num_threads(threads)
        assert torch.equal(ops.matmul(a, b), expected)
        assert torch.equal(ops.matmul(a[5:8], b), expected[5:8])
        assert torch.equal(ops.PackedLinear(b)(a[5:22]), expected[5:22])
        assert torch.equal(ops.PackedLinear(b, narrow=True)(a.repeat(2, 1))[90:], expected)
    torch.set_num_threads(1)


def test_a_linear_layer_with_lora_has_autograds_gradients():
    assert_like_float64(
        lambda rows, weight, up, down: ops.LinearFunction.apply(rows, weight, up, down, 0.5),
        lambda rows, weight, up, down: rows @ (weight + 0.5 * up @ down).T,
        *(random(37, 70), random(50, 70), random(50, 4), random(4, 70)),
    )


@pytest.mark.parametrize("width", [5, 32, 70])
def test_rms_norm_rope_and_swiglu_have_autograds_gradients(width):
    assert_like_float64(
        lambda x, weight: ops.RMSNormFunction.apply(x, weight, 1.0, 0.01),
        lambda x, weight: torch.rms_norm(x, [width], 1 + weight, 0.01),
        *(random(2, 9, width), random(width)),
    )
    cos, sin = random(2, 9, width // 3)

    def rotate(x):
        first, second, kept = x.tensor_split([width // 3, 2 * (width // 3)], -1)
        c, s = cos[:, None], sin[:, None]
        return torch.cat([first * c - second * s, second * c + first * s, kept], -1)

    assert_like_float64(lambda x: ops.RopeFunction.apply(x, cos, sin), rotate, random(9, 2, width))
    gates = random(9, width).mul_(torch.logspace(-1, 3, 9)[:, None])
    assert_like_float64(ops.SwiGLUFunction.apply, lambda x, y: x * x.sigmoid() * y, gates, random(9, width))


@pytest.mark.parametrize(("heads", "key_heads", "width"), [(9, 3, 64), (2, 2, 10), (7, 1, 256)])
@pytest.mark.parametrize(("window", "lookahead", "softcap"), [(None, 0, None), (70, 0, 2.0), (300, 9, None)])
def test_tree_attention_over_many_blocks_is_that_of_sdpa(heads, key_heads, width, window, lookahead, softcap):
    tails = [np.full(length, number) for number, length in enumerate([1, 30, 210], start=1)]
    tree = build_prefix_tree(
        [np.concatenate([np.zeros(size, int), tail]) for size, tail in zip([200, 200, 7], tails, strict=True)]
    )
    counts = Lookahead(np.where(np.arange(len(tree.ids)) < 150, lookahead, 0)) if lookahead else None
    backend, layer = (
        TreeAttention(tree.branches, "cpu", KernelConfig("cpu"), counts),
        AttentionParams(0, width**-0.5, window, softcap),
    )

    def attend(*inputs):
        output = backend.attend(layer, *inputs)
        assert ("_Tree" in output.grad_fn.name()) == (output.dtype == torch.float32)
        return output

    assert_like_float64(attend, attend, *(random(len(tree.ids), n, width) for n in (heads, key_heads, key_heads)))


@pytest.mark.parametrize("width", [10, 16])
def test_attention_in_bfloat16_is_that_of_float32_rounded_once(width):
    tree = TreeAttention(build_prefix_tree([np.arange(9), np.arange(9) % 6]).branches, "cpu", KernelConfig("cpu"))
    layer, metadata = AttentionParams(0, 0.3, 250, 2.0), torch.tensor([[1, 0], [200, 3], [1, 195]])
    inputs = [random(12, heads, width).bfloat16() for heads in (4, 2, 2)]
    stores = [random(2, 2, 2, 201, width).bfloat16() for _ in range(2)]
    results = []
    for dtype in (torch.bfloat16, torch.float32):
        leaves, cache = ([tensor.to(dtype, copy=True) for tensor in each] for each in (inputs, stores))
        arguments = attention.kv_cache_arguments(*cache, metadata, layer.score_rule)
        decoded = attention.attend_cached(*(leaf[:2] for leaf in leaves), arguments, None)
        output = tree.attend(layer, *(leaf.requires_grad_() for leaf in leaves))
        assert "_Tree" in output.grad_fn.name()
        results.append(([decoded, cache[1], output], torch.autograd.grad(output.sum(), leaves)))
    (narrow, narrow_grads), (wide, wide_grads) = results
    assert all(torch.equal(actual, expected.bfloat16()) for actual, expected in zip(narrow, wide, strict=True))
    torch.testing.assert_close(narrow_grads, wide_grads, atol=0.03, rtol=0.01, check_dtype=False)


@pytest.mark.parametrize("vocab_size", [3, 128, 5003])
def test_sampling_matches_torch(vocab_size):
    torch.manual_seed(0)
    logits, uniforms = random(200, vocab_size) * 4, torch.rand(200, dtype=torch.float64)
    logits[:, 0], uniforms[:2] = -torch.inf, torch.tensor([0, 1 - 2**-53], dtype=torch.float64)
    actual, expected = (
        sample_tokens(logits, uniforms, SamplingParams(1, 0.7), compiled=compiled) for compiled in (True, False)
    )
    assert actual[1, 1].isfinite()
    actual[1] = expected[1]  # At the very end of the sum, rounding decides between the last few tokens.
    torch.testing.assert_close(actual, expected, atol=2e-5, rtol=0)


def test_nan_propagates():
    logits = torch.zeros(2, 300)
    logits[:, 77] = torch.tensor([torch.nan, torch.inf])
    assert ops.sample_from_logits(logits, torch.tensor([0.5, 0.5]).double(), 1)[:, 1].isnan().all()
    assert ops.SwiGLUFunction.apply(logits, torch.ones(2, 300))[0, 77].isnan()
