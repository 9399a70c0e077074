"""Every published config is traced, on the fast path, and none falls back on the rough formula."""

from pathlib import Path

import pytest

import trimtab
from tests.runs_support import small_recipe

DATA = Path(__file__).parents[3] / "shared/data"
CONFIGS = sorted(path.parent for path in DATA.glob("*models/*/config.json"))


@pytest.mark.slow
@pytest.mark.parametrize("folder", CONFIGS, ids=lambda folder: folder.name)
def test_a_published_config_is_traced(folder):
    pinned = {"device": None, "workers": 1, "micro_batch_tokens": 512, "checkpointing": True, "offload": False}
    plan = trimtab.plan(small_recipe(folder, resources=pinned), machine="h200")
    assert plan.fast_path
    assert not plan.rough
