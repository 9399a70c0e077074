"""Expert parallelism against one process."""

import json
import shutil
from dataclasses import dataclass, replace
from unittest.mock import patch

import numpy as np
import peft
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from benchmarks.random_models import FAST
from tests.experts_support import save_in_mxfp4
from tests.model_support import group_samples, prompt_with_images
from tests.parallel.ranks_support import ALONE, Job, layout, whole_weights
from tests.parallel.test_gradients import EVERYTHING, FULL, assert_as_one_process, curved, learn, uneven_then_one
from trimtab.core.records import Sample
from trimtab.models import pretrained
from trimtab.models.experts import find_experts
from trimtab.models.routing import Routing
from trimtab.models.spec import num_experts
from trimtab.models.submodules import get_decoder

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("ranks")]

LORA = {"rank": 3, "expert_rank": 2}
TWO = layout(2, expert_parallel=2)
LAYOUTS = {
    "two": TWO,
    "one expert each": layout(4, expert_parallel=4, checkpointing=True),
    "with data parallelism": layout(4, expert_parallel=2, offload=EVERYTHING),
    "the rest sharded": layout(2, expert_parallel=2, sharding=True),
    "sharded and offloaded": layout(2, expert_parallel=2, sharding=True, offload=EVERYTHING),
    "the experts sharded too": layout(4, expert_parallel=2, sharding=True, checkpointing=True),
    "across sequence groups": layout(2, sequence=2, expert_parallel=4, sharding=True),
}
MIXTURES = [family for family in FAST if "moe" in family or family.startswith(("gpt_oss", "nemo", "qwen3_n", "deep"))]


@pytest.mark.parametrize("name", LAYOUTS)
def test_a_layout_gives_the_gradient_of_one_process(pool, tiny, name):
    for tuning in (LORA, FULL):
        assert_as_one_process(pool, LAYOUTS[name], Job(tiny("qwen3_moe"), tuning))


@pytest.mark.parametrize("family", [*(family for family in MIXTURES if family != "qwen3_moe"), "gemma4_text"])
def test_each_mixture_of_the_fast_path_can_have_its_experts_divided(pool, tiny, family):
    settings = LAYOUTS["the experts sharded too"] if family in ("gpt_oss", "gemma4_text") else TWO
    for tuning in (LORA, FULL) if family in ("gpt_oss", "nemotron_h") else (FULL,):
        job = Job(tiny(family), tuning)
        assert_as_one_process(pool, settings.with_changes(micro_batch_tokens=64), job, uneven_then_one()[:1])


def routed_to(samples, experts):
    """The samples as if a sampler had drawn every token but the first, and sent each to these experts."""
    samples = [replace(s, loss_mask=np.arange(len(s.ids)) > 0) for s in samples if s.loss_mask.any()]
    return [replace(s, experts=np.tile(np.int16(experts), (len(s.ids) - 1, 2, 1))) for s in samples]


@dataclass(frozen=True)
class Replaying(Job):
    """Routing is replayed only in 16 bits, where nothing agrees to 1e-5."""

    def build(self, settings):
        learner = super().build(settings)
        model = learner._policy.model
        learner._policy.routing = Routing(get_decoder(model), num_experts(model.config), replays=True)
        return learner


@pytest.mark.parametrize(("name", "tuning"), [("two", LORA), ("the experts sharded too", FULL)])
def test_replayed_routing_can_leave_a_rank_without_any_token(pool, tiny, name, tuning):
    job = Replaying(tiny("qwen3_moe"), tuning)
    batches = [routed_to(samples, chosen) for samples, chosen in zip(uneven_then_one(), ([0, 1], [3, 2]), strict=True)]
    assert_as_one_process(pool, LAYOUTS[name], job, batches)
    for first, second in pool.run(LAYOUTS[name], learn, job, batches, curved):
        assert not first["update"].statistics["expert_tokens"][..., 2:].any()
        # The ranks with nothing to learn add no token of their own.
        assert second["update"].statistics["expert_tokens"].sum(0).tolist() == [[0, 0, 1, 1]] * 2


def test_experts_can_be_trained_in_full_beside_an_adapter(pool, tiny):
    job = Job(tiny("qwen3_moe"), {"rank": 3, "train_modules": ["mlp"]})
    assert_as_one_process(pool, LAYOUTS["the rest sharded"], job, uneven_then_one()[:1])


def test_only_the_experts_are_trained(pool, tiny):
    """The first layer's input then needs no gradient."""
    assert_as_one_process(
        pool, LAYOUTS["the experts sharded too"], Job(tiny("qwen3_moe"), LORA | {"targets": ["experts"]})
    )


@pytest.mark.parametrize(("family", "name"), [("qwen3_moe", "two"), ("gpt_oss", "the experts sharded too")])
def test_four_bit_experts_can_be_divided(pool, tiny, family, name):
    pytest.importorskip("bitsandbytes")
    assert_as_one_process(pool, LAYOUTS[name], Job(tiny(family), LORA | {"method": "qlora"}), uneven_then_one()[:1])


def save_in_fp8(source, folder):
    """As DeepSeek V3 is published: each expert's matrices on their own, with a scale for each block."""
    shutil.copytree(source, folder)
    weights = load_file(folder / "model.safetensors")
    for number, name in enumerate([name for name in weights if name.endswith("_proj.weight")]):
        weights[name] = weights[name].to(torch.float8_e4m3fn)
        weights[f"{name}_scale_inv"] = torch.full([size // 16 for size in weights[name].shape], 1 + number / 8)
    save_file(weights, folder / "model.safetensors")
    stored = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [16, 16]}
    config = json.loads((folder / "config.json").read_bytes()) | {"quantization_config": stored}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


@pytest.mark.parametrize(("stored", "method"), [("fp8", "lora"), ("mxfp4", "lora"), ("mxfp4", "qlora")])
def test_experts_that_are_stored_quantized_can_be_divided(pool, tiny, tmp_path, stored, method):
    pytest.importorskip("bitsandbytes")
    if stored == "fp8":
        folder = save_in_fp8(tiny("qwen3_moe", head_dim=16), tmp_path / "model")
    else:
        folder = save_in_mxfp4(tiny("gpt_oss", intermediate_size=64), tmp_path / "model")
    assert_as_one_process(pool, TWO, Job(folder, LORA | {"method": method}), uneven_then_one()[:1])


def elements_read(settings, job):
    sizes, read = [], pretrained._read_weight

    def read_and_count(*arguments):
        sizes.append((weight := read(*arguments)).numel())
        return weight

    with patch.object(pretrained, "_read_weight", read_and_count):
        job.build(settings)
    return sum(sizes)


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
def test_a_rank_reads_only_its_own_experts(pool, tiny, family):
    """The first family stores them one by one, and the second as stacks."""
    sizes = {name: weight.numel() for name, weight in load_file(tiny(family) / "model.safetensors").items()}
    expected = sum(size // 2 if ".experts." in name else size for name, size in sizes.items())
    assert pool.run(TWO, elements_read, Job(tiny(family), FULL)) == [expected] * 2


def test_sixteen_bits_agree_to_their_rounding(pool, tiny):
    job = Job(tiny("qwen3_moe"), LORA | {"dtype": "bfloat16"})
    batches = [routed_to(uneven_then_one()[0], [1, 2])]
    assert_as_one_process(pool, LAYOUTS["the rest sharded"], job, batches, lambda o, v: curved(o / 8, v), 0.05)


def test_only_one_rank_has_an_image(pool, tiny):
    prompt = prompt_with_images("qwen3_vl_moe", 1)
    ids = np.append(prompt.ids, [7, 8])
    batch = [Sample(ids, np.arange(len(ids)) >= len(prompt.ids), images=prompt.images), *group_samples(prompts=(40,))]
    job = Job(tiny("qwen3_vl_moe"), LORA | {"train_modules": ["visual"]})
    assert_as_one_process(pool, TWO.with_changes(micro_batch_tokens=64), job, [batch])


@pytest.mark.parametrize("family", ["qwen3_moe", "llama"])
def test_a_critic_may_be_a_mixture_or_dense(pool, tiny, family):
    assert_as_one_process(pool, TWO, Job(tiny(family), LORA, "critic"), uneven_then_one()[:1])


@pytest.mark.parametrize("method", ["full", "lora"])
def test_an_adapter_is_trained_on_or_merged_into_divided_experts(pool, tiny, tmp_path, method):
    stacks = ["experts.gate_up_proj", "experts.down_proj"]
    config = peft.LoraConfig(r=2, target_modules=["q_proj"], target_parameters=stacks, init_lora_weights=False)
    peft.get_peft_model(AutoModelForCausalLM.from_pretrained(tiny("qwen3_moe")), config).save_pretrained(tmp_path)
    assert_as_one_process(pool, TWO, Job(tmp_path, {"method": method}), uneven_then_one()[:1])


def resume_and_save(settings, job, source, folder):
    learner = job.build(settings)
    if source:
        learner.load(source)
    else:
        learner.step(uneven_then_one()[0], curved)
    folder.mkdir(exist_ok=True)
    learner.save(folder)
    learner.export(folder / "model")
    return whole_weights(learner)


@pytest.mark.parametrize(("family", "tuning"), [("qwen3_moe", LORA), ("qwen3_moe", FULL), ("gpt_oss", FULL)])
def test_a_checkpoint_passes_through_every_layout_and_each_saves_the_same_model(pool, tiny, tmp_path, family, tuning):
    job = Job(tiny(family), tuning)
    route = [
        ALONE,
        TWO,
        LAYOUTS["the experts sharded too"],
        layout(3, sharding=True),
        LAYOUTS["one expert each"],
        ALONE,
    ]
    folders = [tmp_path / str(index) for index in range(len(route))]
    weights = [
        pool.run(settings, resume_and_save, job, source, folder)[-1]
        for settings, source, folder in zip(route, [None, *folders], folders, strict=False)
    ]
    models = [load_file(*(folder / "model").glob("*.safetensors")) for folder in folders]
    for found, model in zip(weights, models, strict=True):
        torch.testing.assert_close((found, model), (weights[0], models[0]), atol=0, rtol=0)
    for name in ("first_moments.safetensors", "second_moments.safetensors"):
        torch.testing.assert_close(load_file(folders[-1] / name), load_file(folders[0] / name), atol=0, rtol=0)


def bytes_of_experts(settings, job):
    """The storage behind the experts' weights, their scales, their optimizer state and their reference."""
    learner = job.build(settings)
    model, kept = learner._policy.model, [*learner.optimizer.state.values(), learner.reference]
    tensors = [t for experts in find_experts(model).values() for t in (*experts.parameters(), *experts.buffers())]
    tensors += [stored.get() for state in kept for name, stored in state.items() if ".experts." in name]
    return sum(storage.nbytes() for storage in {tensor.untyped_storage() for tensor in tensors})


@pytest.mark.parametrize("method", ["full", "lora", "qlora"])
def test_each_of_two_workers_holds_half_of_the_experts(pool, tiny, method):
    pytest.importorskip("bitsandbytes")
    job = Job(tiny("qwen3_moe", num_experts=16, moe_intermediate_size=128), {"method": method})
    whole = bytes_of_experts(ALONE, job)
    for settings in (TWO, LAYOUTS["the rest sharded"]):
        assert all(0.45 < own / whole < 0.55 for own in pool.run(settings, bytes_of_experts, job))
