"""LoRA and QLoRA on routed experts, compared with stock transformers and peft."""

import json
import shutil
import warnings

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, Mxfp4Config

from tests.experts_support import rounded_to_nf4, save_in_mxfp4, save_unlisted
from tests.model_support import (
    assert_same_gradients,
    gradients,
    group_samples,
    make_learner,
    make_policy,
    padded_pass,
)
from trimtab.core.errors import InputError
from trimtab.models import experts as experts_module
from trimtab.models.experts import RoutedExperts, find_experts, use_routed_experts
from trimtab.models.files import locate_model
from trimtab.models.kernels import KernelConfig
from trimtab.models.loading import tuned_skeleton
from trimtab.models.lora import add_adapter
from trimtab.models.lora_targets import describe_adapter
from trimtab.models.pretrained import load_pretrained
from trimtab.models.quantization import quantize_in_place
from trimtab.models.spec import read_model_spec
from trimtab.planner.trace.model_stats import compute_model_stats
from trimtab.recipe.schema import Recipe, TuningConfig

SAMPLES = group_samples(completions=(7, 2))


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def stock_model(folder, **options):
    return AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager", dtype=torch.float32, **options)


def assert_plain_peft_agrees(policy, base, folder):
    """Save the adapter, load it onto `base` with peft alone, and compare the log-probabilities and gradients."""
    (actual := policy(SAMPLES, 1.0)).sum().backward()
    ours = gradients(policy.tuned)
    make_learner(policy).export(folder)
    with warnings.catch_warnings(action="error", category=UserWarning):  # peft only warns of a missing weight.
        stock = peft.PeftModel.from_pretrained(base, folder, is_trainable=True).eval()
    (expected := torch.cat(padded_pass(stock, SAMPLES)[0])).sum().backward()
    torch.testing.assert_close(actual, expected, atol=2e-4, rtol=0)
    assert any(".experts." in name for name in ours)
    assert_same_gradients(ours, gradients(stock))
    return actual


def skeleton(folder, **tuning):
    files = locate_model(str(folder), None)
    tuning = TuningConfig(**{"rank": 8, "alpha": 16, "dtype": "float32"} | tuning)
    return tuned_skeleton(files, read_model_spec(files, False), tuning)


def adapted(tuned):
    """The names of the adapted layers and stacks, without their layer's number."""
    names = [*tuned.base_model.targeted_module_names, *tuned.base_model.targeted_parameter_names]
    return {name.split(".", 3)[3] for name in names}


@pytest.mark.parametrize("method", ["lora", "qlora"])
@pytest.mark.parametrize(
    "family",
    ["qwen3_moe", "gpt_oss", *map(slow, ("nemotron_h", "gemma4_text", "granitemoehybrid", "lfm2_moe", "phimoe"))],
)
def test_an_adapter_on_experts_gives_the_same_in_plain_peft_and_as_a_starting_model(tiny, tmp_path, family, method):
    if method == "qlora":
        pytest.importorskip("bitsandbytes")
    base = stock_model(tiny(family))
    policy = make_policy(tiny(family), method=method)
    actual = assert_plain_peft_agrees(policy, rounded_to_nf4(base) if method == "qlora" else base, tmp_path)
    assert torch.equal(make_policy(tmp_path, trained=False, method=method)(SAMPLES, 1.0), actual)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["mixtral", "olmoe"])
def test_a_mixture_that_is_not_listed_has_its_experts_in_4_bits(tmp_path, family):
    pytest.importorskip("bitsandbytes")
    folder = save_unlisted(tmp_path / "base", family)
    policy = make_policy(folder, method="qlora")
    assert {experts.down_proj.dtype for experts in find_experts(policy.model).values()} == {torch.uint8}
    assert_plain_peft_agrees(policy, rounded_to_nf4(stock_model(folder)), tmp_path / "adapter")


@pytest.mark.parametrize("tuning", [{}, {"expert_rank": 0}])
def test_peft_finds_the_same_targets_again_in_a_deep_mixture_with_shared_experts(tiny, tmp_path, tuning):
    """From 20 targets on, peft would store `down_proj` alone, and then read it as the routed experts' too."""
    folder = tiny("deepseek_v3", num_hidden_layers=3)
    tuned = add_adapter(stock_model(folder), TuningConfig(rank=8, alpha=16, **tuning))
    tuned.save_pretrained(tmp_path)
    loaded = peft.PeftModel.from_pretrained(stock_model(folder), tmp_path)
    assert [(n, p.shape) for n, p in loaded.named_parameters()] == [(n, p.shape) for n, p in tuned.named_parameters()]


def test_an_adapter_that_the_first_release_stored_with_short_names_gets_no_experts(tiny, tmp_path):
    folder = tiny("deepseek_v3", num_hidden_layers=3)
    add_adapter(stock_model(folder), TuningConfig(rank=8, alpha=16, layers_version=1)).save_pretrained(tmp_path)
    config = json.loads((tmp_path / "adapter_config.json").read_text())
    config["target_modules"] = sorted({name.rpartition(".")[2] for name in config["target_modules"]})
    (tmp_path / "adapter_config.json").write_text(json.dumps(config))
    assert not any(".experts." in name for name in make_policy(tmp_path).trainable())


@pytest.mark.parametrize("method", ["lora", "qlora"])
def test_gpt_oss_loads_from_mxfp4_with_the_values_that_transformers_reads(tiny, tmp_path, method):
    if method == "qlora":
        pytest.importorskip("bitsandbytes")
    folder = save_in_mxfp4(tiny("gpt_oss", intermediate_size=64), tmp_path / "base")
    base = stock_model(folder, quantization_config=Mxfp4Config(dequantize=True))
    policy = make_policy(folder, method=method)
    assert_plain_peft_agrees(policy, rounded_to_nf4(base, experts=False) if method == "qlora" else base, tmp_path / "a")
    planned, loaded = (
        {name: (tensor.shape, tensor.dtype) for name, tensor in (*model.named_parameters(), *model.named_buffers())}
        for model in (skeleton(folder, method=method, rank=16), policy.tuned)
    )
    assert planned == loaded


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
@pytest.mark.parametrize(
    ("kernels", "dtype"),
    [
        (KernelConfig("cpu"), torch.float32),
        (KernelConfig("cuda"), torch.float32),
        (KernelConfig("cuda", flash=True), torch.bfloat16),
    ],
    ids=["compiled", "loop", "grouped_mm"],
)
def test_each_kernel_gives_the_stock_gradients_of_weights_adapter_and_router(tiny, monkeypatch, family, kernels, dtype):
    monkeypatch.setattr(experts_module, "_ACTIVATION_PART_ELEMENTS", 150)  # Several parts, of unequal sizes.
    torch.manual_seed(0)
    tuned = add_adapter(stock_model(tiny(family)), TuningConfig(rank=6, alpha=9)).requires_grad_()
    layer = tuned.get_base_model().model.layers[0].mlp.experts
    for weight in layer.parameters():
        weight.data = (0.2 * torch.randn_like(weight)).to(dtype).float()
    index = torch.stack([torch.randperm(3)[:2] for _ in range(9)])  # The fourth expert gets no token.
    hidden, weights, direction = (torch.randn(9, width).to(dtype).float() for width in (32, 2, 32))

    def results(dtype):
        inputs = [tensor.to(dtype).requires_grad_() for tensor in (hidden, weights)]
        output = layer.to(dtype)(inputs[0], index, inputs[1])
        by_name = dict(sorted(layer.named_parameters()))
        return output, *torch.autograd.grad((output * direction).sum(), [*inputs, *by_name.values()])

    expected = results(torch.float32)
    use_routed_experts(tuned, kernels)
    assert isinstance(layer.get_base_layer(), RoutedExperts)
    for actual, stock in zip(results(dtype), expected, strict=True):
        assert (actual - stock).norm() <= (1e-5 if dtype == torch.float32 else 3e-2) * stock.norm()


@pytest.mark.parametrize("experts_at_a_time", [3, 8])
def test_4_bit_experts_give_the_same_with_grouped_mm_as_with_a_loop(tiny, monkeypatch, experts_at_a_time):
    pytest.importorskip("bitsandbytes")
    monkeypatch.setattr(experts_module, "_GPU_CHUNK_ELEMENTS", experts_at_a_time * 32 * 32)
    policy = make_policy(tiny("qwen3_moe", num_experts=16), method="qlora", dtype="bfloat16", expert_rank=3)
    layer = policy.model.model.layers[0].mlp.experts
    torch.manual_seed(0)
    hidden = torch.randn(20, 32, dtype=torch.bfloat16, requires_grad=True)
    weights, index = torch.rand(20, 16).topk(2)

    def results(kernels):
        use_routed_experts(policy.tuned, kernels)
        output = layer(hidden, index, weights)
        trained = [weight for weight in layer.parameters() if weight.requires_grad]
        return output, *torch.autograd.grad(output.square().sum(), [hidden, *trained])

    for actual, expected in zip(results(KernelConfig("cuda", flash=True)), results(KernelConfig("cpu")), strict=True):
        assert (actual - expected).norm() <= 2e-2 * expected.norm()


def test_4_bit_experts_are_dequantized_a_few_at_a_time_and_never_kept(tiny, monkeypatch):
    pytest.importorskip("bitsandbytes")
    policy, counts = make_policy(tiny("qwen3_moe"), method="qlora"), []
    expected = policy(SAMPLES, 1.0)
    monkeypatch.setattr(experts_module, "_CPU_CHUNK_ELEMENTS", 32 * 32)
    stack = type(next(iter(find_experts(policy.model).values())).down_proj_format)
    dequantize = stack.dequantize
    monkeypatch.setattr(stack, "dequantize", lambda *args: counts.append(len(out := dequantize(*args))) or out)
    actual = policy(SAMPLES, 1.0)
    in_forward = len(counts)
    actual.sum().backward()
    torch.testing.assert_close(actual, expected)
    assert max(counts) == 2 and len(counts) == 2 * in_forward


@pytest.mark.parametrize(
    ("targets", "expected"),
    [
        (["experts"], {"mlp.experts.gate_up_proj", "mlp.experts.down_proj"}),
        (["experts.down_proj", "o_proj"], {"mlp.experts.down_proj", "self_attn.o_proj"}),
        (["up_proj"], {"mlp.up_proj", "mlp.shared_experts.up_proj", "mlp.experts.gate_up_proj"}),
        (["shared_experts.down_proj"], {"mlp.shared_experts.down_proj"}),
    ],
)
def test_targets_name_the_experts_or_leave_them_out(tiny, targets, expected):
    assert adapted(skeleton(tiny("deepseek_v3"), targets=targets)) == expected


@pytest.mark.parametrize(
    ("family", "tuning", "message"),
    [
        ("phimoe", {"targets": ["router"]}, "router is a router"),
        ("gemma4_text", {"targets": ["proj"]}, "proj is a router"),
        ("qwen3_moe", {"targets": ["experts"], "expert_rank": 0}, "names only routed experts"),
        ("qwen3_moe", {"method": "qlora", "train_modules": ["experts"]}, "in 4 bits"),
    ],
)
def test_what_cannot_be_adapted_is_refused(tiny, family, tuning, message):
    with pytest.raises(InputError, match=message):
        skeleton(tiny(family), **tuning)


@pytest.mark.parametrize(
    ("family", "projection"),
    [("qwen3_next", "linear_attn.out_proj"), ("lfm2", "conv.out_proj"), ("granitemoehybrid", "mamba.out_proj")],
)
def test_the_default_adapts_the_output_projection_of_a_recurrent_layer(tiny, family, projection):
    assert projection in adapted(skeleton(tiny(family)))


def test_all_linear_means_the_default_targets(tiny):
    model = tiny("deepseek_v3")
    assert adapted(skeleton(model, targets="all-linear")) == adapted(skeleton(model))
    for tuning, words in [({"targets": ["all-linear", "lm_head"]}, "cannot be listed"), ({"method": "full"}, "no use")]:
        with pytest.raises(InputError, match=words):
            Recipe(
                model="owner/model",
                data={"train": "demo:train"},
                reward="exact",
                tuning={"targets": "all-linear"} | tuning,
            )


def test_a_run_that_continues_an_adapter_may_repeat_its_targets_or_merge_it(tiny, tmp_path):
    policy = make_policy(tiny("qwen3_moe"), targets=["q_proj", "experts"])
    make_learner(policy).export(tmp_path)
    expected = policy(SAMPLES, 1.0)
    for tuning in ({"targets": ["q_proj", "experts"]}, {"method": "full"}):
        torch.testing.assert_close(make_policy(tmp_path, trained=False, **tuning)(SAMPLES, 1.0), expected)
    with pytest.raises(InputError, match="continues the adapter"):
        make_policy(tmp_path, targets=["q_proj"])


def test_the_planner_counts_only_active_experts_and_none_in_the_sampling_copy(tiny):
    files, tuning = locate_model(str(tiny("qwen3_moe")), None), TuningConfig(rank=8, alpha=16, dtype="float32")
    spec = read_model_spec(files, False)
    stats = compute_model_stats(spec, tuned_skeleton(files, spec, tuning), tuning, "cpu")
    in_experts, in_head, in_lora_b = 2 * 4 * 3 * 16 * 32, 272 * 32, 2 * 4 * 4 * (32 + 32)
    assert stats.expert_parameters == in_experts
    assert stats.active_parameters == stats.linear_parameters - in_experts // 2 + in_head
    assert stats.sampling_copy_bytes == 4 * (stats.linear_parameters - in_experts + in_head + in_lora_b)


def test_a_stack_that_is_stored_transposed_is_read_one_expert_at_a_time(tiny):
    """Qwen3-VL MoE's converter tells from a stack's shape whether to transpose it."""
    pytest.importorskip("bitsandbytes")
    files = locate_model(str(tiny("qwen3_vl_moe")), None)
    loaded, converted = (
        load_pretrained(files, dtype=torch.float32, device="cpu", load_in_4bit=in_4bit, trust_remote_code=False)
        for in_4bit in (True, False)
    )
    quantize_in_place(converted, torch.float32)
    actual, expected = (dict((*model.named_parameters(), *model.named_buffers())) for model in (loaded, converted))
    torch.testing.assert_close(actual, expected, atol=0, rtol=0)


def test_a_checkpoint_that_lacks_an_expert_is_refused(tiny, tmp_path):
    pytest.importorskip("bitsandbytes")
    folder = shutil.copytree(tiny("qwen3_moe"), tmp_path / "model")
    tensors = load_file(tiny("qwen3_moe") / "model.safetensors")
    del tensors["model.layers.1.mlp.experts.2.up_proj.weight"]
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    with pytest.raises(InputError, match="has 4 experts, and 3 are stored"):
        make_policy(folder, method="qlora")


def test_a_router_gets_no_adapter_and_is_not_quantized(tiny):
    tuned = skeleton(tiny("gemma4_text"), method="qlora")
    in_routers = {name: weight.dtype for name, weight in tuned.named_parameters() if ".router.proj." in name}
    assert set(in_routers.values()) == {torch.float32} and not any("lora" in name for name in in_routers)


def test_the_description_says_what_is_adapted_and_what_is_left_out(tiny):
    line = describe_adapter(skeleton(tiny("nemotron_h")))
    assert line.startswith("in_proj, up_proj, down_proj, q_proj, k_proj, v_proj, o_proj; the routed experts' ")
    assert "up_proj, down_proj at rank 4 (" in line
    assert line.endswith("Left out: out_proj, which peft refuses in this family")
    assert describe_adapter(skeleton(tiny("qwen3_moe"), expert_rank=0)).endswith("Left out: the routed experts")


@pytest.mark.parametrize(
    ("family", "target", "message"),
    [("qwen3_moe", "self_attn", r"a block.*\(q_proj, k_proj"), ("nemotron_h", "out_proj", "tuning.train_modules")],
)
def test_a_target_that_peft_would_refuse_gets_a_remedy(tiny, family, target, message):
    with pytest.raises(InputError, match=message):
        make_policy(tiny(family), targets=[target])


def test_experts_that_are_trained_in_full_are_described_so_and_refused_under_qlora(tiny, tmp_path):
    policy = make_policy(tiny("qwen3_moe"), train_modules=["experts"])
    assert "experts in full" in describe_adapter(policy.tuned)
    assert "Left out" not in describe_adapter(policy.tuned)
    assert "layers.1 in full" in describe_adapter(make_policy(tiny("qwen3_moe"), train_modules=["layers.1"]).tuned)
    policy.tuned.save_pretrained(tmp_path / "adapter")
    with pytest.raises(InputError, match="in full, and qlora would keep that in 4 bits"):
        make_policy(tmp_path / "adapter", method="qlora")
