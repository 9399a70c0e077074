import itertools

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from trimtab.models.packing import build_prefix_tree, split_by_token_budget

sequences = st.lists(st.lists(st.sampled_from([1, 2, 256, 70000]), min_size=1, max_size=8), min_size=1, max_size=8)


def distinct_prefixes(some):
    return len({tuple(sequence[:end]) for sequence in some for end in range(1, len(sequence) + 1)})


@given(sequences)
def test_each_distinct_prefix_is_packed_once(some):
    tree = build_prefix_tree([np.array(sequence) for sequence in some])
    assert len(tree.ids) == distinct_prefixes(some)
    for sequence, path in zip(some, tree.paths, strict=True):
        assert tree.ids[path].tolist() == sequence
        assert tree.positions[path].tolist() == list(range(len(sequence)))


@given(sequences, st.integers(1, 30))
def test_every_sequence_is_in_one_part_and_every_part_fits(some, budget):
    parts = split_by_token_budget([np.array(sequence) for sequence in some], budget)
    assert sorted(itertools.chain(*parts)) == list(range(len(some)))
    assert all(len(part) == 1 or distinct_prefixes([some[n] for n in part]) <= budget for part in parts)


def test_cuts_fall_between_groups():
    groups = [np.array([prompt] * 50 + [member] * 10) for member in range(3) for prompt in (7, 8)]
    assert sorted(map(sorted, split_by_token_budget(groups, 140))) == [[0, 2, 4], [1, 3, 5]]
