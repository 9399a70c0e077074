import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.model_support import group_samples
from trimtab.core.records import Sample
from trimtab.core.settings import LearnerSettings
from trimtab.learner.batching import micro_batches_for_rank, partition


def unrelated(lengths):
    return [Sample(np.full(size + 1, number), np.arange(size + 1) > 0) for number, size in enumerate(lengths)]


def computed(samples, indices):
    """Each distinct prefix is a token of the packed sequence."""
    return len({tuple(samples[n].ids[:end]) for n in indices for end in range(1, len(samples[n].ids))})


@settings(max_examples=40)
@given(st.lists(st.integers(1, 40), max_size=12), st.integers(1, 5), st.booleans(), st.booleans())
def test_each_sample_is_learned_once_and_sharded_ranks_keep_in_step(lengths, dp_size, packed, pairs):
    samples, learner_settings = unrelated(lengths * 2), LearnerSettings(micro_batch_tokens=50)
    by_rank = [
        micro_batches_for_rank(samples, learner_settings, dp_size, rank, packed=packed, pairs=pairs, sharding=True)
        for rank in range(dp_size)
    ]
    parts = [part for rank_parts in by_rank for part in rank_parts]
    assert sorted(number for part in parts for number in part) == list(range(len(samples)))
    assert len(set(map(len, by_rank))) == 1
    if pairs:
        assert all(
            first % 2 == 0 and part[2 * i + 1] == first + 1 for part in parts for i, first in enumerate(part[::2])
        )


@pytest.mark.parametrize("packed", [True, False])
def test_tokens_are_balanced_rather_than_samples(packed):
    samples = unrelated([10, 10, 10, 60, 10, 10, 10])
    assert [computed(samples, indices) for indices in partition(samples, 2, packed=packed, pairs=False)] == [60, 60]


def test_a_group_stays_with_its_prompt():
    samples = group_samples(prompts=(90, 90), completions=(3, 4, 5, 6))
    assert sorted(partition(samples, 2, packed=True, pairs=False)) == [[0, 1, 2, 3], [4, 5, 6, 7]]


def test_one_group_is_spread_over_all_ranks():
    samples = group_samples(prompts=(5,), completions=(30,) * 8)
    assert list(map(len, partition(samples, 4, packed=True, pairs=False))) == [2] * 4
