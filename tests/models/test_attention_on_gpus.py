"""What tree attention passes to a GPU's kernels, checked on a CPU against fakes of them."""

import numpy as np
import pytest
import torch
from torch.nn.attention import varlen
from torch.nn.functional import scaled_dot_product_attention

from trimtab.models import attention
from trimtab.models.attention import AttentionParams, TreeAttention
from trimtab.models.kernels import KernelConfig
from trimtab.models.packing import build_prefix_tree

CPU = torch.device("cpu")
FORKED = [[*range(3, 16), *tail] for tail in ([20, 21, 22, 23, 24, 25], [30], [40, 41])]
UNRELATED = [[3, 4, 5], [6, 7, 8, 9, 10]]


def varlen_of_torch_2_11(
    query, key, value, cu_seq_q, cu_seq_k, max_q, max_k, *, return_aux=None, scale=None, window_size=(-1, -1)
):
    """FlashAttention's documented meaning of each argument. Its mask is aligned at the bottom right."""
    assert cu_seq_q.data_ptr() != cu_seq_k.data_ptr(), "cuDNN may be chosen, which aligns the mask at the top left."
    assert (max_q, max_k) == (cu_seq_q.diff().max(), cu_seq_k.diff().max())
    outputs, (left, right) = [], window_size
    for n in range(len(cu_seq_q) - 1):
        q, k, v = query[cu_seq_q[n] : cu_seq_q[n + 1]], *(t[cu_seq_k[n] : cu_seq_k[n + 1]] for t in (key, value))
        distance = torch.arange(len(k) - len(q), len(k))[:, None] - torch.arange(len(k))
        seen = (distance >= -right) & ((distance <= left) | (left < 0))
        q, k, v = (tensor.transpose(0, 1) for tensor in (q, k, v))
        outputs.append(scaled_dot_product_attention(q, k, v, seen, scale=scale, enable_gqa=True).transpose(0, 1))
    return torch.cat(outputs)


def varlen_of_torch_2_13(query, key, *rest, enable_gqa=False, **options):
    if not enable_gqa and query.shape[1] != key.shape[1]:
        raise ValueError("Expect query and key/value to have the same number of heads")
    return varlen_of_torch_2_11(query, key, *rest, **options)


def attend_tree(sequences, kernels, window, dtype, layers=1):
    tree = build_prefix_tree([np.array(sequence) for sequence in sequences])
    generator = torch.Generator().manual_seed(0)
    tensors = [torch.randn(len(tree.ids), heads, 8, generator=generator).to(dtype) for heads in (4, 2, 2)]
    backend = TreeAttention(tree.branches, CPU, kernels)
    return [backend.attend(AttentionParams(index, 0.3, window, None), *tensors) for index in range(layers)][-1]


@pytest.mark.parametrize("kernel", [varlen_of_torch_2_11, varlen_of_torch_2_13])
@pytest.mark.parametrize(("sequences", "window"), [(FORKED, None), (FORKED, 4), (UNRELATED, None)])
def test_grouped_heads_take_one_varlen_call_on_any_torch(monkeypatch, kernel, sequences, window):
    expected = attend_tree(sequences, KernelConfig("cpu"), window, torch.float64)
    monkeypatch.setattr(varlen, "varlen_attn", kernel)
    monkeypatch.setattr(attention, "scaled_dot_product_attention", None)
    actual = attend_tree(sequences, KernelConfig("cuda", flash=True), window, torch.float16)
    torch.testing.assert_close(actual.double(), expected, atol=5e-3, rtol=0)


@pytest.mark.parametrize("window", [None, 4])
def test_sdpa_gets_masks_that_it_need_not_pad_and_all_layers_share_them(monkeypatch, window):
    expected, masks = attend_tree(FORKED, KernelConfig("cpu"), window, torch.float64), []

    def sdpa(query, key, value, mask, **options):
        masks.extend([] if mask is None else [mask])
        return scaled_dot_product_attention(query, key, value, mask, **options)

    monkeypatch.setattr(attention, "scaled_dot_product_attention", sdpa)
    actual = attend_tree(FORKED, KernelConfig("cuda"), window, torch.float32, layers=3)
    torch.testing.assert_close(actual, expected.float())
    assert any(mask.shape[1] % 8 for mask in masks)
    assert all(mask.stride(0) % 8 == 0 and mask.stride(1) == 1 for mask in masks)
    assert len({mask.data_ptr() for mask in masks}) == len(masks) // 3
