"""Each Triton kernel against torch in float64, in Triton's interpreter. bfloat16 gives wrong numbers there."""

import pytest
import torch
from transformers.models.llama.modeling_llama import rotate_half

from trimtab.core.records import SamplingParams
from trimtab.gpu_kernels import attention, layers
from trimtab.gpu_kernels.logits import LogitTransform, TritonLogprobsFunction, sample_with_triton
from trimtab.models.attention import AttentionParams, soft_cap
from trimtab.models.cache_layout import CacheLayout, KVShape
from trimtab.models.lm_head import target_logprobs
from trimtab.sampler.cache_shape import CacheShape
from trimtab.sampler.kv_cache import DecodeAttention, DecodeInputs, KVCache
from trimtab.sampler.sampling import sample_tokens

pytest.importorskip("triton")
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # The interpreter computes masked entries too.

TOLERANCES = {torch.float32: 2e-5, torch.float16: 3e-3}
each_dtype = pytest.mark.parametrize("dtype", TOLERANCES, ids=str)


def random(dtype, *shape):
    """Cut from a larger tensor of NaNs, so that a read past any edge shows."""
    torch.manual_seed(sum(shape))
    return torch.full([size + 2 for size in shape], torch.nan, dtype=dtype)[(slice(1, -1),) * len(shape)].normal_()


def assert_close(actual, expected, dtype):
    assert (actual - expected).abs().max() <= TOLERANCES[dtype] * max(1, expected.abs().max())


def assert_like_float64(kernel, reference, *inputs):
    results = []
    for function, dtype in ((kernel, inputs[0].dtype), (reference, torch.float64)):
        leaves = [tensor.to(dtype).detach().requires_grad_() for tensor in inputs]
        output = function(*leaves)
        grad_output = torch.arange(output.numel()).sin().view(output.shape).to(output.dtype)
        results.append([output, *torch.autograd.grad(output, leaves, grad_output)])
    for actual, expected in zip(*results, strict=True):
        assert_close(actual, expected, inputs[0].dtype)


@each_dtype
@pytest.mark.parametrize("shape", [(3, 5), (1, 7, 3, 70), (1, 2, 2500)])
def test_rms_norm(dtype, shape):
    norm, width = layers.TritonRMSNormFunction.apply, shape[-1:]
    x, weight = random(dtype, *shape), random(dtype, *width).contiguous()
    assert_like_float64(
        lambda x, w: norm(x, w, 1.0, 0.01), lambda x, w: torch.rms_norm(x, width, 1 + w, 0.01), x, weight
    )
    assert_like_float64(lambda x: norm(x, None, 0.0, 0.01), lambda x: torch.rms_norm(x, width, None, 0.01), x)


@each_dtype
def test_rms_norm_with_a_residual(dtype):
    def ours(x, weight, residual=None):
        return torch.cat(layers.TritonResidualNormFunction.apply(x, weight, residual, 0.0, 0.01))

    def stock(x, weight, residual=0):
        return torch.cat([torch.rms_norm(x + residual, [70], weight, 0.01), x + residual])

    x, weight, residual = random(dtype, 1, 5, 70), random(dtype, 70).contiguous(), random(dtype, 2, 5, 70)[1:]
    assert_like_float64(ours, stock, x, weight, residual)
    assert_like_float64(ours, stock, x, weight)


@each_dtype
@pytest.mark.parametrize(("heads", "head_dim", "half"), [(3, 8, 4), (40, 96, 48), (2, 20, 3)])
def test_rope(dtype, heads, head_dim, half):
    cos, sin = random(dtype, 2, 4, half)

    def stock(*tensors):
        x, tables = torch.cat(tensors, 1), [torch.cat([table, table], -1)[:, None] for table in (cos, sin)]
        rotated, kept = x.tensor_split([2 * half], -1)
        return torch.cat([rotated * tables[0] + rotate_half(rotated) * tables[1], kept], -1)

    rope, query, key = layers.TritonRopeFunction.apply, random(dtype, 4, heads, head_dim), random(dtype, 4, 1, head_dim)
    assert_like_float64(lambda query, key: torch.cat(rope(query, key, cos, sin), 1), stock, query, key)
    assert_like_float64(lambda query: rope(query, None, cos, sin)[0], stock, query)


@each_dtype
@pytest.mark.parametrize(("is_gelu", "width", "rank"), [(False, 1100, 8), (True, 7, 40)])
def test_gated_activations(dtype, is_gelu, width, rank):
    def stock(gate, up):
        return (torch.nn.functional.gelu(gate, approximate="tanh") if is_gelu else gate * gate.sigmoid()) * up

    gate, both = layers.TritonGateFunction.apply, random(dtype, 3, 2 * width).mul_(torch.tensor([[0.1], [1], [30]]))
    assert_like_float64(lambda x, y: gate(x, y, is_gelu), stock, *both.chunk(2, 1))
    assert_like_float64(lambda x: gate(x, None, is_gelu), lambda x: stock(*x.chunk(2, 1)), both)

    projected, lora_b = random(dtype, 35, 2 * width + rank).contiguous(), random(dtype, 2 * width, rank) / rank
    frozen, low_rank = projected.double().tensor_split([2 * width], 1)
    expected = stock(*(frozen + low_rank @ lora_b.double().T).chunk(2, 1))
    assert_close(layers.gate_with_lora(projected, lora_b.contiguous(), is_gelu=is_gelu), expected, dtype)


@each_dtype
@pytest.mark.parametrize(("vocab_size", "scale", "softcap"), [(5, 1.0, None), (333, 0.5, 3.0), (20000, 4.0, None)])
def test_logprobs_and_entropies(dtype, vocab_size, scale, softcap):
    raw, targets = random(dtype, 3, vocab_size).contiguous(), torch.tensor([0, 2, vocab_size - 1])
    transform = LogitTransform(scale, softcap, 0.7)

    def stock(raw):
        return target_logprobs(soft_cap(scale * raw, softcap), targets, 0.7, entropy=True)

    assert_like_float64(lambda raw: TritonLogprobsFunction.apply(raw, targets, transform), stock, raw)
    expected = torch.func.grad(lambda raw: stock(raw)[:, 0].sum())(raw.double())
    assert_close(transform.gradient(raw, targets, transform.statistics(raw, targets), out=raw), expected, dtype)


@each_dtype
@pytest.mark.parametrize(
    "options",
    [
        *({}, {"temperature": 0}, {"min_p": 0.2}, {"top_k": 1}, {"top_k": 1000}, {"top_p": 0.8}, {"top_p": 1e-6}),
        {"top_k": 20, "top_p": 0.9, "min_p": 0.01},
    ],
    ids=str,
)
def test_sampling_draws_the_tokens_that_torch_does(dtype, options):
    rows = 4 if {"top_k", "top_p"} & options.keys() else 24
    logits, uniforms = 2 * random(dtype, rows, 203), torch.linspace(0, 0.999, rows, dtype=torch.float64)
    logits[:, 0] = -torch.inf
    params = SamplingParams(1, **{"temperature": 0.7} | options)
    expected = sample_tokens(logits, uniforms, params)
    torch.testing.assert_close(sample_with_triton(logits, uniforms, params), expected, atol=2e-5, rtol=0)


@pytest.mark.parametrize("options", [{}, {"temperature": 0}, {"top_p": 0.5}], ids=str)
def test_sampling_stays_in_the_vocabulary_and_reports_nan(options):
    logits = torch.zeros(4, 70)
    logits[0, 5], logits[1, 5], logits[2], logits[3, 60:] = torch.nan, torch.inf, torch.nan, -torch.inf
    samples = sample_with_triton(
        logits, torch.full((4,), 1 - 2**-53, dtype=torch.float64), SamplingParams(1, **options)
    )
    assert samples[:, 1].isnan().tolist() == [True, True, True, False]
    assert ((samples[:, 0] >= 0) & (samples[:, 0] < torch.tensor([70, 70, 70, 60]))).all()


@pytest.mark.parametrize(
    ("dtype", "heads", "kv", "value_width", "window", "softcap", "has_sinks"),
    [
        (torch.float32, 4, KVShape(2, 10), 10, None, None, False),
        (torch.float16, 2, KVShape(2, 64), 64, 150, 2.0, False),
        (torch.float32, 3, KVShape(1, 16), 16, 5, None, True),
        (torch.float32, 18, KVShape(1, 200, tensors=1), 192, None, None, False),
    ],
)
def test_decoding_attention(monkeypatch, dtype, heads, kv, value_width, window, softcap, has_sinks):
    """Three sequences of two prompts, one of which is empty, and a row of padding. The cache is NaN where unused."""
    monkeypatch.setattr(attention, "_MAX_SPLITS", 2)
    shape = CacheShape(prefixes=3, prefix_tokens=300, sequences=4, sequence_tokens=280, max_seqs_per_prefix=2)
    fields = [0] * 4, [290, 0, 290, 0], [270, 3, 0, 7], [4, 0, 5, 0], [0] * 4, [1, 0, 0, 0, 0, 2], [3]
    inputs = DecodeInputs(*map(torch.tensor, fields))
    ours, stock = (KVCache(CacheLayout({0: kv}, {}, {}), shape, kind, "cpu") for kind in (dtype, torch.float32))
    for part, expected, used in zip(ours.layer(0), stock.layer(0), ({2: 290}, {0: 270, 1: 3, 3: 7}), strict=True):
        part.fill_(torch.nan)
        for slot, length in used.items():
            expected[:, slot, :, :length] = part[:, slot, :, :length].normal_()
    query, key = random(dtype, 4, heads, kv.head_dim), random(dtype, 4, kv.heads, kv.head_dim).mul_(0.5)
    value = key if kv.tensors == 1 else -key.flip(0)
    options = {"scale": 0.2, "window": window, "softcap": softcap, "sinks": torch.randn(heads) if has_sinks else None}

    batch = attention.DecodeBatch(inputs.grid.view(3, 2), inputs.grid_indices, *inputs[1:3], inputs.num_running)
    stores = torch.from_numpy(ours.stores[0])
    actual = attention.attend_decoding(query, key, value[..., :value_width], stores, batch, **options)
    floats = (tensor.float().contiguous() for tensor in (query, key, value))
    expected = DecodeAttention(stock, shape, inputs).attend(AttentionParams(0, **options), *floats)
    assert_close(actual[:3], expected[:3, :, :value_width], dtype)
    assert actual[3].isfinite().all()
    assert torch.equal(ours.layer(0)[1][:, :3].nan_to_num().float(), stock.layer(0)[1][:, :3])
    assert ours.layer(0)[1][:, 3, :, 7:].isnan().all()
