import itertools

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from trimtab.core.records import ModelInput
from trimtab.models.packing import ImageRules, pack_sequences, split_by_token_budget, to_packed

sequences = st.lists(st.lists(st.sampled_from([1, 2, 256, 70000]), min_size=1, max_size=8), min_size=1, max_size=8)


def distinct_prefixes(batch):
    return len({tuple(sequence[:end]) for sequence in batch for end in range(1, len(sequence) + 1)})


@given(sequences)
def test_each_distinct_prefix_is_packed_once(batch):
    tree, packed = pack_sequences([to_packed(ModelInput(np.array(sequence)), ImageRules()) for sequence in batch])
    assert len(tree.ids) == distinct_prefixes(batch)
    for sequence, path in zip(batch, tree.paths, strict=True):
        assert tree.ids[path].tolist() == sequence
        assert packed.positions[path].tolist() == list(range(len(sequence)))


@given(sequences, st.integers(1, 30))
def test_every_sequence_is_in_one_part_and_every_part_fits(batch, budget):
    parts = split_by_token_budget([np.array(sequence) for sequence in batch], budget)
    assert sorted(itertools.chain(*parts)) == list(range(len(batch)))
    assert all(len(part) == 1 or distinct_prefixes([batch[n] for n in part]) <= budget for part in parts)


def test_cuts_fall_between_groups():
    groups = [np.array([prompt] * 50 + [member] * 10) for member in range(3) for prompt in (7, 8)]
    assert sorted(map(sorted, split_by_token_budget(groups, 140))) == [[0, 2, 4], [1, 3, 5]]
