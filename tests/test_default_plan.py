import pytest
from transformers import AutoConfig

from benchmarks.gpu_workloads import QWEN25_1_5B
from trimtab.core.records import Plan
from trimtab.models.architecture import Architecture
from trimtab.planner import defaults
from trimtab.recipe.schema import Resources, Tuning


@pytest.fixture
def plan_for(monkeypatch):
    def plan(gib, **pinned):
        monkeypatch.setattr(defaults, "total_memory", lambda device: gib * 2**30)
        model = Architecture(AutoConfig.for_model("qwen2", **QWEN25_1_5B), False, True, 1_543_714_304)
        return defaults.default_plan(Resources(**pinned), "cuda", model, Tuning(dtype="bfloat16"), 256, 512)

    return plan


def test_a_smaller_card_gets_smaller_batches_and_then_checkpointing(plan_for):
    large, middling, small = map(plan_for, (80, 16, 5))
    assert large == Plan("cuda", 4096, False, 256)
    assert (middling.checkpointing, small.checkpointing) == (False, True)
    assert 768 <= middling.micro_batch_tokens < 4096
    assert small.parallel_episodes < middling.parallel_episodes < 256


def test_what_the_recipe_pins_stays_pinned(plan_for):
    pinned = {"micro_batch_tokens": 9999, "checkpointing": False, "parallel_episodes": 500}
    assert plan_for(5, **pinned) == Plan("cuda", **pinned)
