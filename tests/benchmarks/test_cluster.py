from pathlib import Path

import pytest

from benchmarks.cluster import CASES, write_recipe
from tests.runs_support import write_rows
from trimtab import Recipe


@pytest.mark.parametrize("case", CASES, ids=str)
def test_the_two_sides_of_a_case_differ_only_in_their_resources(case, tmp_path):
    data = Path(write_rows("problems.jsonl", [{"question": f"{n} + 1?", "answer": str(n + 1)} for n in range(40)]))
    one, two = (Recipe.load(write_recipe(case, "some/model", data, tmp_path, 2, alone=a)) for a in (True, False))
    assert [r.resources.workers + (r.resources.sampler_devices or 0) for r in (one, two)] == [1, 2]
    assert one.model_dump(exclude={"resources"}) == two.model_dump(exclude={"resources"})
