import pytest

from benchmarks.gpu_workloads import QWEN25_1_5B
from benchmarks.operator_counts import count_steps


@pytest.mark.slow
def test_a_gpu_step_stays_within_its_budget_of_calls_and_bytes():
    decoding, learning = count_steps(QWEN25_1_5B)
    weights = 3.087e9
    assert 28 * 10 < decoding.calls.total() <= 500
    assert weights + 0.9e9 < decoding.bytes.total() <= 4.6e9
    assert 8 * 28 * 40 < learning.calls.total() <= 15_000
    assert 1e12 < learning.bytes.total() <= 1.6e12
