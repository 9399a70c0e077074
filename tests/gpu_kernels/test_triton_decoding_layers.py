"""The sampling kernels for experts and recurrent layers against plain torch, in Triton's interpreter."""

import pytest
import torch

from tests.gpu_kernels.test_triton_numbers import assert_close, each_dtype, random
from trimtab.gpu_kernels.experts import ExpertFactors, expert_linear
from trimtab.gpu_kernels.recurrence import convolve_step
from trimtab.models.quantized_experts import Mxfp4Stack, Nf4Stack
from trimtab.models.scan_rules import GatedDeltaRule, Mamba2Rule

pytest.importorskip("triton")
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # The interpreter computes masked entries too.

CPU = torch.device("cpu")


def by_row(rows, counts, weight):
    experts = torch.repeat_interleave(torch.tensor(counts))
    return torch.einsum("ri,roi->ro", rows.double(), weight.double()[experts])


@each_dtype
@pytest.mark.parametrize("counts", [(0, 2, 0, 19), (150, 0, 1)], ids=["few rows", "many rows"])
@pytest.mark.parametrize("is_transposed", [False, True])
def test_experts_with_lora_and_bias(dtype, counts, is_transposed):
    experts, outputs, inputs = len(counts), 70, 140
    weight = random(dtype, experts, inputs, outputs).mT if is_transposed else random(dtype, experts, outputs, inputs)
    a, b = 0.1 * random(dtype, experts, 3, inputs), random(dtype, outputs, 3, experts).permute(2, 1, 0)
    x, bias = random(dtype, 9, inputs), random(dtype, experts, outputs).contiguous()
    token_of_row, ends = torch.arange(sum(counts)) * 4 % 9, torch.tensor(counts).cumsum(0)

    actual = expert_linear(x, token_of_row, ends, weight, bias=bias, lora=ExpertFactors(a, b, 2.0))
    expected = by_row(x[token_of_row], counts, weight.double() + 2 * b.double().mT @ a.double())
    assert_close(actual, expected + bias.repeat_interleave(torch.tensor(counts), 0), dtype)


@each_dtype
@pytest.mark.parametrize(("outputs", "inputs"), [(90, 192), (7, 24)], ids=["whole blocks", "blocks across rows"])
def test_nf4_experts(dtype, outputs, inputs):
    pytest.importorskip("bitsandbytes")
    counts, stack = (3, 0, 2), Nf4Stack((3, outputs, inputs), dtype, CPU)
    packed = stack.empty_packed(CPU)
    for expert, weight in enumerate(random(dtype, *stack.shape)):
        stack.quantize(packed, expert, weight * torch.linspace(0.1, 1 + expert, outputs)[:, None])
    x = random(dtype, 5, inputs)
    actual = expert_linear(x, None, torch.tensor(counts).cumsum(0), packed, tables=stack.tables())
    assert_close(actual, by_row(x, counts, stack.dequantize(packed, slice(None))), dtype)


@each_dtype
def test_mxfp4_experts(dtype):
    counts, stack = (3, 0, 2), Mxfp4Stack((3, 70, 160), dtype, CPU)
    x, packed = random(dtype, 5, 160), stack.empty_packed(CPU).random_(256)
    stack.exponents.random_(120, 129)
    actual = expert_linear(x, None, torch.tensor(counts).cumsum(0), packed, tables=stack.tables())
    assert_close(actual, by_row(x, counts, stack.dequantize(packed, slice(None))), dtype)


@each_dtype
@pytest.mark.parametrize(("taps", "has_bias"), [(4, False), (2, True)])
def test_a_convolution_moves_the_windows_of_running_sequences(dtype, taps, has_bias):
    before, inputs = random(dtype, 3, taps - 1, 600).contiguous(), random(dtype, 3, 600)
    weight, bias = random(dtype, 600, 1, taps), random(dtype, 600).contiguous() if has_bias else None
    windows, whole = before.clone(), torch.cat([before, inputs[:, None]], dim=1)

    actual = convolve_step(windows, inputs, weight, bias, torch.tensor([2]))
    expected = torch.conv1d(whole.mT.double(), weight.double(), bias.double() if has_bias else None, groups=600)
    assert_close(actual, expected.squeeze(-1), dtype)
    assert torch.equal(windows, torch.cat([whole[:2, 1:], before[2:]]))


def delta_rule_case(dtype):
    query, key = random(dtype, 2, 3, 2, 70).contiguous()
    gates = random(torch.float32, 3, 4).sigmoid()
    return GatedDeltaRule(None), (4, 70, 40), (query, key, random(dtype, 3, 4, 40), gates.log(), gates.flip(1))


def mamba2_case(dtype):
    write, read = random(dtype, 2, 3, 2, 70)
    rule = Mamba2Rule(None, -torch.arange(1.0, 5), random(dtype, 4).contiguous())
    return rule, (4, 40, 70), (random(dtype, 3, 4, 40), random(torch.float32, 3, 4).sigmoid(), write, read)


@each_dtype
@pytest.mark.parametrize("case", [delta_rule_case, mamba2_case])
def test_a_scan_advances_the_states_of_running_sequences(dtype, case):
    rule, shape, inputs = case(dtype)
    before = random(torch.float32, 3, *shape).contiguous()
    actual_state, expected_state = before.clone(), before.clone()

    actual = rule.step_with_triton(actual_state, torch.tensor([2]), *inputs)
    assert_close(actual[:2], rule.step(expected_state, *inputs)[:2], dtype)
    assert_close(actual_state[:2], expected_state[:2], torch.float32)
    assert torch.equal(actual_state[2], before[2]) and actual.isfinite().all()
