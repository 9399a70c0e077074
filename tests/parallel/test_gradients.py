"""Every layout against one process, which other tests compare with the stock forward."""

from dataclasses import replace
from functools import partial

import numpy as np
import peft
import pytest
import torch
from transformers import AutoModelForCausalLM

from benchmarks.random_models import FAST, PLAIN, VISION
from tests.algorithms.reference import batch_of_episodes, numbers_of, on_whole_episodes
from tests.model_support import assert_same_gradients, group_samples, prompt_with_images
from tests.parallel.ranks_support import ALONE, Job, layout, whole_weights
from trimtab.algorithms.grpo import Grpo
from trimtab.core.errors import TrimtabError
from trimtab.core.protocols import Learners
from trimtab.core.records import LearnerConfig, Sample
from trimtab.learner.distributed import DistributedLearner
from trimtab.models.families import FAMILIES
from trimtab.recipe.algorithm import AlgorithmConfig

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("ranks")]

FULL, LORA = {"method": "full"}, {"rank": 3}
EVERYTHING = ("activations", "optimizer", "weights")
LAYOUTS = {
    "data": layout(2),
    "sharded": layout(2, sharding=True),
    "sharded by three, offloaded": layout(3, sharding=True, offload=EVERYTHING, checkpointing=True),
    "one worker, sharded": layout(sharding=True),
    "sequence": layout(sequence=2),
    "sequence past the key heads": layout(sequence=4, checkpointing=True),
    "tensor": layout(tensor=2),
    "data and tensor": layout(2, tensor=2, offload=EVERYTHING),
    "sharded and sequence": layout(2, sequence=2, sharding=True),
    "sharded and tensor": layout(2, tensor=2, sharding=True, checkpointing=True),
    "sharded, sequence and tensor": layout(sequence=2, tensor=2, sharding=True),
}
MIXED = layout(sequence=2, tensor=2, sharding=True, budget=64)


def uneven_then_one():
    """The second update leaves every rank but one with nothing to learn, and has fewer tokens than ranks."""
    unlearned = Sample(np.arange(3, 9), np.zeros(6, dtype=bool))
    return [[*group_samples(completions=(12, 1)), unlearned], [unlearned, Sample(np.arange(5, 7), np.arange(2) > 0)]]


def curved(outputs, inputs):
    entropy = 0 if inputs.entropy is None else inputs.entropy
    return ((outputs + 1).square() + entropy).sum() / 60, {"outputs": outputs}


def preferred(outputs, inputs):
    sums = outputs.new_zeros(int(inputs.sequence_ids[-1]) + 1).index_add(0, inputs.sequence_ids, outputs)
    return -torch.nn.functional.logsigmoid(0.02 * (sums[::2] - sums[1::2])).sum(), {"outputs": outputs}


def learn(settings, job, batches, loss):
    """Each update starts from seeded weights, since Adam would magnify the rounding of the one before.

    The first batch is scored by the reference, and the second by the policy.
    """
    learner, found = job.build(settings), []
    step, start = learner.optimizer.step, whole_weights(learner)

    def record(rate):
        own = learner.optimizer.gradients
        is_split = isinstance(learner, DistributedLearner)
        buckets = learner.model.gather(start, own.__getitem__, torch.float32) if is_split else [own]
        found[-1]["gradients"] = {name: tensor.clone() for bucket in buckets for name, tensor in bucket.items()}
        step(rate)

    learner.optimizer.step, generator = record, torch.Generator().manual_seed(0)
    for samples in batches:
        moved = {name: w + 0.03 * torch.randn(w.shape, generator=generator) for name, w in start.items()}
        learner.set_weights({name: weight.detach for name, weight in moved.items()})
        found.append({"scores": learner.score(samples, reference=not found)})
        found[-1]["update"] = learner.step(samples, loss)
    return found


def assert_as_one_process(pool, settings, job, batches=None, loss=curved, tolerance=1e-5):
    arguments = job, batches or uneven_then_one(), loss
    expected = learn(ALONE, *arguments)
    for rank in pool.run(settings, learn, *arguments):
        for actual, reference in zip(rank, expected, strict=True):
            assert_same_gradients(actual["gradients"], reference["gradients"], tolerance)
            torch.testing.assert_close(actual["scores"], reference["scores"], atol=2 * tolerance, rtol=tolerance)
            first, second = actual["update"], reference["update"]
            assert (first.loss, first.grad_norm) == pytest.approx((second.loss, second.grad_norm), rel=tolerance)
            outputs = [np.sort(update.statistics["outputs"]) for update in (first, second)]
            np.testing.assert_allclose(*outputs, atol=2 * tolerance, rtol=tolerance)


@pytest.mark.parametrize("name", LAYOUTS)
def test_a_layout_gives_the_gradient_of_one_process(pool, tiny, name):
    for tuning in (LORA, FULL):
        assert_as_one_process(pool, LAYOUTS[name], Job(tiny(intermediate_size=49), tuning))


def sequence_level_gradient(settings, job, *, split):
    learner, found = job.build(settings), {}
    start = whole_weights(learner)

    def record(rate):
        own = learner.optimizer.gradients
        is_split = isinstance(learner, DistributedLearner)
        buckets = learner.model.gather(start, own.__getitem__, torch.float32) if is_split else [own]
        found.update({name: tensor.clone() for bucket in buckets for name, tensor in bucket.items()})

    learner.optimizer.step = record
    algorithm = Grpo(AlgorithmConfig(loss=on_whole_episodes), 12)
    return algorithm.update(batch_of_episodes(split=split), Learners(learner)).metrics, found


@pytest.mark.parametrize("name", ["data", "sharded, sequence and tensor"])
def test_a_users_loss_on_whole_episodes_has_the_gradient_of_one_process(pool, tiny, name):
    job = Job(tiny(intermediate_size=49), LORA, config=LearnerConfig(entropy=True))
    expected_metrics, expected = sequence_level_gradient(ALONE, job, split=False)
    for split in (False, True):
        for metrics, found in pool.run(LAYOUTS[name], partial(sequence_level_gradient, split=split), job):
            assert_same_gradients(found, expected)
            assert numbers_of(metrics) == pytest.approx(numbers_of(expected_metrics), rel=1e-4)


@pytest.mark.parametrize("family", [f for f in FAST if f != "llama" and FAMILIES[f].capabilities.tensor_parallel])
def test_each_family_of_the_fast_path_can_have_its_matrices_split(pool, tiny, family):
    """Of the two data-parallel groups, one has nothing to learn in the second update."""
    for tuning in (FULL, LORA) if family in ("gpt2", "phi3", "olmo3", "qwen3_5_text") else (FULL,):
        assert_as_one_process(pool, layout(2, tensor=2, budget=64), Job(tiny(family), tuning))


def test_gathered_projections_combine_with_the_other_layouts_and_with_whole_modules(pool, tiny):
    tuning = LORA | {"train_modules": ["mlp", "k_proj"]}
    assert_as_one_process(pool, MIXED, Job(tiny("olmo3"), tuning), uneven_then_one()[:1])


@pytest.mark.parametrize("family", ["olmo3", "qwen3_moe", "gpt_oss", "gemma4_text", "deepseek_v3", "glm4_moe_lite"])
def test_sinks_experts_and_latent_attention_can_have_their_tokens_split(pool, tiny, family):
    assert_as_one_process(pool, layout(sequence=2, budget=64), Job(tiny(family), FULL), uneven_then_one()[:1])


@pytest.mark.parametrize("family", ["lfm2_moe", "qwen3_next", "nemotron_h", "gpt_oss", "gemma4_text", "deepseek_v3"])
def test_hybrids_and_mixtures_can_be_sharded(pool, tiny, family):
    assert_as_one_process(pool, layout(2, sharding=True, budget=64), Job(tiny(family), FULL))


@pytest.mark.parametrize("family", PLAIN)
def test_models_of_the_slow_path_can_be_sharded(pool, tiny, family):
    assert_as_one_process(pool, layout(2, sharding=True, budget=64), Job(tiny(family), FULL))


@pytest.mark.parametrize("family", VISION)
def test_a_vision_encoder_is_trained_though_only_some_ranks_have_an_image(pool, tiny, family):
    def sample(prompt, *reply):
        ids = np.append(prompt.ids, reply)
        return Sample(ids, np.arange(len(ids)) >= len(prompt.ids), images=prompt.images)

    first, second = prompt_with_images(family, 1), prompt_with_images(family, 2, 1)
    text = group_samples(prompts=(40,), completions=(9,))
    batches = [[sample(first, 7, 8), sample(first, 9), sample(second, 7), *text], [sample(first, 7, 8)]]
    vision_encoder = "vision_tower" if "gemma" in family else "visual" if "qwen" in family else "vision_model"
    tuning = (LORA if family in ("smolvlm", "qwen3_vl") else FULL) | {"train_modules": [vision_encoder]}
    settings = {"qwen2_5_vl": MIXED, "smolvlm": layout(2), "idefics3": layout(2, sharding=True)}.get(
        family, layout(2, sharding=True) if FAMILIES[family].state_shape else layout(sequence=2, sharding=True)
    )
    assert_as_one_process(pool, settings.with_changes(micro_batch_tokens=64), Job(tiny(family), tuning), batches)


@pytest.mark.parametrize(("name", "tuning"), [("data", LORA), ("sharded", LORA), ("tensor", FULL)])
def test_a_critic_learns_as_in_one_process(pool, tiny, name, tuning):
    assert_as_one_process(pool, LAYOUTS[name], Job(tiny("qwen2"), tuning, "critic"))


def test_a_pair_is_never_split(pool, tiny):
    samples, job = group_samples(prompts=(14, 9, 3), completions=(12, 5)), Job(tiny(), LORA)
    job = job.but(config=replace(job.config, pairs=True))
    assert_as_one_process(pool, LAYOUTS["sharded"], job, [samples, samples[:2]], preferred)


def test_entropy_and_whole_modules_beside_an_adapter_get_their_gradients(pool, tiny):
    tuning = LORA | {"train_modules": ["lm_head", "norm", "o_proj"]}
    job = Job(tiny("qwen2"), tuning, config=LearnerConfig(entropy=True, keep_reference=True))
    assert_as_one_process(pool, MIXED, job, uneven_then_one()[:1])


@pytest.mark.parametrize("family", ["gpt_oss", "phimoe"])
def test_four_bit_experts_can_be_sharded(pool, tiny, family):
    pytest.importorskip("bitsandbytes")
    assert_as_one_process(pool, layout(2, sharding=True), Job(tiny(family), LORA | {"method": "qlora"}))


def test_a_four_bit_base_can_be_sharded(pool, tiny):
    pytest.importorskip("bitsandbytes")
    folder = tiny(hidden_size=64, intermediate_size=64)
    assert_as_one_process(pool, layout(2, sharding=True), Job(folder, LORA | {"method": "qlora"}))


@pytest.mark.parametrize(
    ("family", "settings", "method", "lora_options"),
    [
        ("gpt2", MIXED, "full", {"fan_in_fan_out": True}),
        ("llama", LAYOUTS["tensor"], "lora", {}),
        ("llama", LAYOUTS["sharded"], "lora", {"use_dora": True}),
    ],
)
def test_an_adapter_is_trained_on_or_merged_into_split_weights(
    pool, tiny, tmp_path, family, settings, method, lora_options
):
    config = peft.LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False, **lora_options)
    peft.get_peft_model(AutoModelForCausalLM.from_pretrained(tiny(family)), config).save_pretrained(
        tmp_path / "adapter"
    )
    assert_as_one_process(pool, settings, Job(tmp_path / "adapter", {"method": method}), uneven_then_one()[:1])


@pytest.mark.parametrize(("name", "dtype", "tuning"), [("sharded", "bfloat16", LORA), ("tensor", "float16", FULL)])
def test_sixteen_bits_agree_to_their_rounding(pool, tiny, name, dtype, tuning):
    job = Job(tiny(), tuning | {"dtype": dtype}, "critic" if dtype == "bfloat16" else "policy")
    assert_as_one_process(
        pool, LAYOUTS[name], job, uneven_then_one()[:1], lambda o, v: curved(o / 8, v), tolerance=0.05
    )


@pytest.mark.parametrize("name", ["sharded by three, offloaded", "data and tensor"])
def test_a_teacher_scores_as_in_one_process(pool, tiny, name):
    def scores(settings, job):
        teacher = job.build(settings)
        return [teacher.score(samples) for samples in uneven_then_one()]

    job = Job(tiny(), FULL, "teacher")
    for rank in pool.run(LAYOUTS[name], scores, job):
        torch.testing.assert_close(rank, scores(ALONE, job), atol=2e-5, rtol=0)


def error_of_a_cut_graph(settings, job):
    learner = job.build(settings)
    layers = learner.model.policy.model.model.layers
    layers[0].self_attn.q_norm.forward = torch.no_grad()(layers[0].self_attn.q_norm.forward)
    with pytest.raises(TrimtabError) as caught:
        learner.step(uneven_then_one()[1], curved)
    return str(caught.value)


@pytest.mark.parametrize("name", ["data", "sharded", "sharded, sequence and tensor"])
def test_every_rank_reports_a_kernel_without_a_backward_pass(pool, tiny, name):
    [message] = set(pool.run(LAYOUTS[name], error_of_a_cut_graph, Job(tiny("qwen3"), LORA)))
    assert "layers.0.self_attn.q_proj.lora_A" in message and "layers.0.self_attn.q_norm" in message
