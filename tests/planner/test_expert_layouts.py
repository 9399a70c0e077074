"""How the planner divides a mixture's experts."""

import re
from pathlib import Path

import pytest
from transformers import AutoConfig

import trimtab
from tests.planner.test_layouts import FULL_SFT, chosen
from tests.runs_support import write_rows
from trimtab.core.settings import ParallelDims
from trimtab.planner.prediction import Predictor
from trimtab.training.resolve import job_to_plan

QWEN3_30B = {"num_hidden_layers": 48, "num_experts": 128, "moe_intermediate_size": 768, "head_dim": 128}


@pytest.fixture
def mixture():
    """A recipe for a mixture of 30B, of which there is only config.json."""

    def load(*overrides, **shape):
        AutoConfig.for_model("qwen3_moe", **QWEN3_30B | shape).save_pretrained("model")
        return trimtab.Recipe.load("job.yaml", [*FULL_SFT, *overrides])

    write_rows("rows.jsonl", [{"question": "word " * 100, "answer": "word " * 200}] * 100)
    Path("job.yaml").write_text("{model: model, data: {train: rows.jsonl}}")
    return load


@pytest.mark.slow
def test_a_large_mixture_has_its_experts_divided_unless_the_recipe_forbids_it(mixture):
    layout, fits, why = chosen(mixture(), "8xh200")
    assert fits and layout.expert_parallel == layout.workers == 8
    assert "16 of each layer's 128 experts" in why
    layout, fits, why = chosen(mixture("resources.expert_parallel=1"), "8xh200")
    assert (fits, layout.sharding, layout.expert_parallel) == (True, True, 1)


def test_a_rank_is_charged_for_its_own_experts_and_for_all_the_rest(mixture):
    stats = Predictor.of(job_to_plan(mixture(num_hidden_layers=1), "8xh100")).stats
    experts = 128 * 3 * 768 * stats.hidden_size
    assert stats.trainable - stats.trainable_per_rank(ParallelDims(8, expert_parallel=4)) == experts * 3 // 4
    assert stats.exchanged_bytes_per_token == 2 * 8 * stats.hidden_size * 2


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        ("expert_parallel=3", "3 does not divide the 128 experts"),
        ("expert_parallel=4 workers=6", "6 is not a multiple of expert_parallel"),
        ("expert_parallel=2 workers=1", "1 is not a multiple of expert_parallel"),
        ("expert_parallel=16", "16 workers need 16 GPUs"),
        ("expert_parallel=2 fast_path=false", "needs the path routed_experts"),
    ],
)
def test_a_layout_that_cannot_run_is_refused(mixture, overrides, words):
    recipe = mixture(*(f"resources.{each}" for each in overrides.split()), num_hidden_layers=1)
    with pytest.raises(trimtab.InputError, match=re.escape(words)):
        trimtab.plan(recipe, "8xh100")
