import subprocess
import sys

import peft
import pytest
import torch
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from benchmarks.random_models import tiny_tokenizer
from tests.model_support import (
    assert_same_gradients,
    gradients,
    group_samples,
    make_learner,
    make_policy,
    padded_pass,
)
from trimtab.models.files import locate_model
from trimtab.models.loading import tuned_skeleton
from trimtab.models.pretrained import load_pretrained
from trimtab.models.quantization import FourBitLinear, quantize_in_place, quantize_linear, use_fused_4bit_matmul
from trimtab.models.spec import read_model_spec
from trimtab.recipe.schema import TuningConfig

pytest.importorskip("bitsandbytes")


def stock_four_bits(folder):
    config = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True)
    model = AutoModelForCausalLM.from_pretrained(folder, quantization_config=config, device_map="cpu")
    for layer in model.modules():  # Where the processor can, bitsandbytes would repack it for inference alone.
        layer.support_avx512bf16_for_cpu = False
    return model


def wide(tiny, family):
    """Every row is of whole blocks, without which stock bitsandbytes is wrong on a processor with AVX-512."""
    sizes = {"hidden_size": 64, "intermediate_size": 128, "head_dim": 16}
    return tiny(family, **{"n_embd": 64} if family == "gpt2" else sizes)


@pytest.mark.parametrize("family", ["qwen2", "gpt2", "cohere"])
def test_a_saved_adapter_gives_the_same_numbers_under_stock_bitsandbytes_and_peft(tiny, tmp_path, family):
    folder, samples = wide(tiny, family), group_samples()
    policy = make_policy(folder, method="qlora")
    (actual := policy(samples, 1.0)).sum().backward()
    our_gradients = gradients(policy.tuned)
    make_learner(policy).export(tmp_path)
    stock = peft.PeftModel.from_pretrained(stock_four_bits(folder), tmp_path, is_trainable=True).eval()
    (expected := torch.cat(padded_pass(stock, samples)[0])).sum().backward()
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)
    assert_same_gradients(our_gradients, gradients(stock))

    whole = peft.PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(folder), tmp_path).eval()
    unquantized = torch.cat(padded_pass(whole, samples)[0])
    assert not torch.allclose(unquantized, actual, atol=0.01)
    torch.testing.assert_close(make_policy(tmp_path, trained=False)(samples, 1.0), unquantized, atol=1e-4, rtol=0)
    assert torch.equal(make_policy(tmp_path, trained=False, method="qlora")(samples, 1.0), actual)


@pytest.mark.parametrize(("inputs", "is_fused"), [(128, True), (96, False)])
def test_the_sampler_alone_uses_the_fused_product_and_only_on_whole_blocks(monkeypatch, inputs, is_fused):
    layer, x = quantize_linear(torch.nn.Linear(inputs, 64), torch.float32), torch.randn(1, 5, inputs)
    expected = torch.nn.functional.linear(x, layer.dequantize(), layer.bias)
    use_fused_4bit_matmul(layer)
    assert layer(x.requires_grad_()).requires_grad
    dequantized = []
    monkeypatch.setattr(layer, "dequantize", lambda stock=layer.dequantize: dequantized.append(True) or stock())
    with torch.inference_mode():
        torch.testing.assert_close(layer(x), expected, atol=1e-4, rtol=0)
    assert bool(dequantized) != is_fused


def test_a_model_stored_in_nf4_equals_one_quantized_as_it_loads(tiny, tmp_path):
    stock_four_bits(folder := wide(tiny, "qwen2")).save_pretrained(tmp_path)
    tiny_tokenizer().save_pretrained(tmp_path)
    stored, fresh = (make_policy(path, method="qlora")(group_samples(), 1.0) for path in (tmp_path, folder))
    torch.testing.assert_close(stored, fresh)


@pytest.mark.parametrize("family", ["qwen2", "gpt2"])
def test_the_planners_skeleton_has_the_tensors_that_loading_gives(tiny, family):
    files, tuning = (
        locate_model(str(wide(tiny, family)), None),
        TuningConfig(method="qlora", rank=16, alpha=32, dtype="float32"),
    )
    models = (
        tuned_skeleton(files, read_model_spec(files, False), tuning),
        make_policy(files.folder, **dict(tuning)).tuned,
    )
    planned, loaded = ({n: (t.shape, t.dtype) for n, t in (*m.named_parameters(), *m.named_buffers())} for m in models)
    assert planned == loaded
    assert {dtype for _, dtype in loaded.values()} == {torch.uint8, torch.float32}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("family", ["qwen2", "gpt2"])
def test_quantizing_in_memory_gives_the_layers_that_loading_gives(tiny, family, dtype):
    files = locate_model(str(wide(tiny, family)), None)
    loaded, converted = (
        load_pretrained(files, dtype=dtype, device="cpu", load_in_4bit=in_four_bits, trust_remote_code=False)
        for in_four_bits in (True, False)
    )
    quantize_in_place(converted, dtype)
    assert any(type(layer) is FourBitLinear for layer in converted.modules())
    actual, expected = (dict((*model.named_parameters(), *model.named_buffers())) for model in (converted, loaded))
    torch.testing.assert_close(actual, expected, atol=0, rtol=0)


def test_a_layer_whose_rows_are_not_whole_blocks_is_as_close_to_its_weight_as_any(tiny):
    model = AutoModelForCausalLM.from_pretrained(tiny("qwen2"))
    weight = model.model.layers[0].mlp.down_proj.weight.detach()
    quantize_in_place(model, torch.float32)
    assert weight.shape[1] % 64
    assert (model.model.layers[0].mlp.down_proj.dequantize() - weight).norm() < 0.1 * weight.norm()


@pytest.mark.slow
def test_bitsandbytes_downloads_nothing_on_a_processor_with_bfloat16():
    script = """
import ctypes, sys, kernels
kernels.get_kernel = lambda *_, **__: sys.exit('asked the hub')
load = ctypes.cdll.LoadLibrary
def with_bfloat16(path):
    library = load(path)
    library.has_avx512bf16_cpu = lambda: True
    return library
ctypes.cdll.LoadLibrary = with_bfloat16
from trimtab.models.hub_kernels import import_bitsandbytes
import_bitsandbytes()
import bitsandbytes.backends.cpu.ops as operators
print(operators.gemm_4bit_forward_kernel)
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("None\n", "")
