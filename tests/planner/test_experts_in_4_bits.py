"""QLoRA's plan for a mixture is near the size of its weights in 4 bits."""

from pathlib import Path

import pytest
from transformers import AutoConfig

import trimtab
from tests.runs_support import write_rows

CONFIGS = Path(__file__).parents[3] / "shared/data/models"
GIB = 2**30
pytestmark = pytest.mark.slow


def sft_plan(model):
    rows = write_rows("rows.jsonl", [{"prompt": "word " * 200, "answer": str(n)} for n in range(16)])
    resources = {"micro_batch_tokens": 1024, "checkpointing": True, "offload": False}
    recipe = {"model": str(model), "data": {"train": rows}, "algorithm": {"name": "sft"}, "resources": resources}
    return trimtab.plan(recipe | {"tuning": {"method": "qlora"}}, machine="rtx4090")


@pytest.mark.skipif(not CONFIGS.is_dir(), reason="needs the published configs")
@pytest.mark.parametrize(("name", "limit"), [("Qwen--Qwen3-30B-A3B", 19 * GIB), ("openai--gpt-oss-20b", 15 * GIB)])
def test_a_published_mixture_fits_on_one_consumer_gpu(name, limit):
    plan = sft_plan(CONFIGS / name)
    assert plan.fits and not plan.rough
    assert plan.peak_bytes < limit


def test_a_mixture_that_is_not_listed_takes_little_more_than_4_bits_per_weight(tmp_path):
    AutoConfig.for_model("mixtral").save_pretrained(tmp_path / "mixtral")  # Mixtral 8x7B, with 46.7B parameters.
    plan = sft_plan(tmp_path / "mixtral")
    assert not (plan.fast_path or plan.rough)
    assert 0.5 * 46.7e9 < plan.peak_bytes < 0.65 * 46.7e9
