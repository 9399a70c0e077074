from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

import trimtab
from benchmarks.random_models import FAST, save_tiny
from tests.images_support import noise, saved
from tests.model_support import make_policy
from tests.planner.test_tracing import allocator_peak, dry_run
from tests.runs_support import write_rows
from trimtab.models.dummy_images import dummy_image, embeddings_shape
from trimtab.planner.plan import make_plan
from trimtab.planner.trace import queries as q
from trimtab.training.resolve import job_to_plan

MIB = 2**20


def add(a: int, b: int) -> int:
    """The sum."""
    return a + b


def test_an_episode_is_planned_at_its_limit_with_its_servers(recipe):
    env = {"tools": [add, {"command": "server"}], "max_tokens": 200}
    planned = make_plan(job_to_plan(trimtab.Recipe(**recipe(env=env)), "cpu-16gb"))
    settings, phases = planned.settings, planned.plan.phases
    assert (planned.longest, settings.learner.micro_batch_tokens >= 200, settings.sampler.parallel_episodes) == (
        200,
        True,
        8,
    )
    assert 8 * 170 < settings.sampler.cache_tokens <= 8 * 200
    assert phases["sample"]["overheads"]["MCP servers"] == 8 * 80 * MIB
    assert phases["learn"]["overheads"].keys() & {"MCP servers", "tool workers"} == {"tool workers"}
    assert "Each episode is counted at 200 tokens" in " ".join(planned.plan.reasons)


@pytest.mark.slow
def test_fewer_servers_run_at_once_where_memory_is_short(recipe):
    env = {"tools": [{"command": "server"}], "max_tokens": 200}
    plan = trimtab.plan(recipe(env=env, resources={"memory_limit": "900MiB"}), "cpu-16gb")
    assert (plan.fits, 1 < plan.resources["parallel_episodes"] < 8) == (True, True)


@pytest.mark.slow
def test_shorter_episodes_are_suggested(recipe, tiny):
    def plan(tokens):
        model, env = tiny(max_position_embeddings=2**20), {"tools": [add], "max_tokens": tokens}
        return trimtab.plan(
            recipe(model=str(model), env=env, resources={"device": None, "memory_limit": "1210MiB"}), "h100"
        )

    (tokens,) = (int(o[15:]) for each in plan(2**17).suggestions for o in each["overrides"] if o.startswith("env."))
    assert plan(tokens).fits


@pytest.mark.parametrize(
    "family",
    ["qwen2_5_vl", *(pytest.param(name, marks=pytest.mark.slow) for name in ("qwen3_vl", "idefics3", "gemma4"))],
)
def test_a_vision_encoders_trace_gives_the_real_allocators_peak(tiny, family):
    policy = make_policy(folder := tiny(family))
    config = policy.model.config
    tokens = 1024  # So many that attention's scratch space, which no trace sees, is small beside them.
    image = dummy_image(config, tokens, "real")
    image = replace(image, inputs={name: np.array(array) for name, array in image.inputs.items()})
    found = []
    with torch.no_grad():
        real = allocator_peak(lambda: found.append(policy.vision_encoder.embeddings(image, policy.device)))
    assert found[0].shape == embeddings_shape(config, tokens)
    assert dry_run(folder).vision_memory(q.VisionQuery(tokens)).peak == pytest.approx(real, rel=0.1)


@pytest.mark.slow
def test_images_cost_what_max_pixels_allows_with_or_without_a_tokenizer(recipe, tiny):
    Path("a.png").write_bytes(saved(noise(64, 64)))
    rows = write_rows("seen.jsonl", [{"prompt": "What?", "image": "a.png", "answer": "1"}] * 4)
    Path("bare").mkdir()
    Path("bare/config.json").write_bytes(((whole := tiny("qwen2_5_vl")) / "config.json").read_bytes())
    side = FAST["qwen2_5_vl"]["vision_config"]["patch_size"] * 2

    def plan(model, tokens):
        return trimtab.plan(recipe(model=str(model), data={"train": rows}, chat={"max_pixels": tokens * side**2}))

    for model in (whole, "bare"):
        small, large = plan(model, 16), plan(model, 64)
        assert "Each image is counted at 64 tokens" in " ".join(large.reasons)
        assert not large.rough
        assert large.resources["cache_tokens"] == small.resources["cache_tokens"] + 2 * 48
        lines = [each.phases["learn"]["overheads"]["pictures' embeddings"] for each in (small, large)]
        assert lines == [4 * tokens * 32 * 4 for tokens in (16, 64)]


def test_one_question_about_different_images_is_shared_only_up_to_the_image(recipe, tiny):
    for side in (64, 65):
        Path(f"{side}.png").write_bytes(saved(noise(side, side)))
    rows = write_rows("seen.jsonl", [{"prompt": "What?", "image": f"{side}.png", "answer": "1"} for side in (64, 65)])
    found = job_to_plan(
        trimtab.Recipe(**recipe(model=str(tiny("idefics3")), data={"train": rows})), "cpu-16gb"
    ).row_stats
    assert 0 < found.shared_prefix <= min(found.prompts) - found.image_tokens


def test_a_large_image_is_traced_in_a_deep_vision_encoder(tmp_path):
    folder = save_tiny(tmp_path / "deep", "qwen3_vl", vision_config=FAST["qwen3_vl"]["vision_config"] | {"depth": 4})
    memory = dry_run(folder).vision_memory(q.VisionQuery(4096))
    assert memory.peak > memory.pixels > 4 * MIB


@pytest.mark.parametrize(
    ("key", "name"), [("algorithm.teacher", "distill"), ("algorithm.critic.model", "ppo")], ids=["teacher", "critic"]
)
def test_a_plan_refuses_images_for_a_second_model_that_takes_none(recipe, tiny, key, name):
    Path("a.png").write_bytes(saved(noise(64, 64)))
    rows = write_rows("seen.jsonl", [{"prompt": "What?", "image": "a.png", "answer": "1"}] * 4)
    other = str(tiny("qwen3"))
    algorithm = {"name": name} | ({"teacher": other} if name == "distill" else {"critic": {"model": other}})
    with pytest.raises(trimtab.InputError, match="the rows have images") as caught:
        trimtab.plan(recipe(model=str(tiny("qwen3_vl")), data={"train": rows}, algorithm=algorithm))
    assert caught.value.key == key


@pytest.mark.slow
def test_a_teacher_that_takes_no_images_is_traced_on_text_when_only_tools_could_return_one(recipe, tiny):
    algorithm = {"name": "distill", "teacher": str(tiny("qwen3"))}
    env = {"tools": [add], "max_tokens": 200}
    assert not trimtab.plan(recipe(model=str(tiny("qwen3_vl")), algorithm=algorithm, env=env)).rough
