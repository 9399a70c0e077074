"""Each way to multiply groups of rows gives what one matmul per group gives."""

from itertools import pairwise

import pytest
import torch

from trimtab.models.grouped_matmul import RowGroups
from trimtab.models.kernels import KernelConfig

SIZES = [0, 1, 2, 3, 5, 0, 9, 25, 70, 0]
"""Groups without rows, and groups on both sides of each size at which the kernel changes its method."""
WAYS = {
    "compiled": (KernelConfig("cpu"), torch.float32),
    "loop": (KernelConfig("mps"), torch.float32),
    "grouped_mm": (KernelConfig("cuda", flash=True), torch.bfloat16),
}


@pytest.mark.parametrize(("k", "n", "rank"), [(7, 5, 1), (48, 64, 8), (700, 531, 2), (40, 608, 40)])
@pytest.mark.parametrize("way", WAYS)
def test_the_products_equal_those_of_each_group_alone(way, k, n, rank):
    kernels, dtype = WAYS[way]
    torch.manual_seed(0)
    ends = torch.tensor(SIZES).cumsum(0)
    spans = [slice(*span) for span in pairwise([0, *ends.tolist()])]
    groups, tolerance = RowGroups(ends, sum(SIZES), kernels), 1e-5 if dtype == torch.float32 else 1e-2
    a, x, c = (torch.randn(sum(SIZES), width).to(dtype) for width in (k, rank, n))
    b, y = (torch.randn(len(SIZES), depth, n).to(dtype) for depth in (k, rank))

    def assert_close(actual, expected):
        assert (actual - expected).abs().max() <= tolerance * expected.abs().max()

    main, extra = (torch.cat([p[s].double() @ q[g].double() for g, s in enumerate(spans)]) for p, q in ((a, b), (x, y)))
    for stack in (b, b.mT.contiguous().mT):
        assert_close(groups.matmul(a, stack), main)
        assert_close(groups.matmul(a, stack, x, y), main + extra)
    for left in (a, x):
        assert_close(groups.outer(left, c), torch.stack([left[s].double().T @ c[s].double() for s in spans]))
