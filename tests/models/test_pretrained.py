import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import kernels
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, modeling_utils
from transformers.integrations import hub_kernels

from tests.model_support import group_samples, make_learner, make_policy
from trimtab.core.errors import InputError
from trimtab.models import pretrained
from trimtab.models.files import locate_model
from trimtab.models.hub_kernels import _guarded, block_hub_kernels, without_hub_kernels
from trimtab.models.pretrained import load_pretrained


def load(folder, dtype=torch.float32, trust_remote_code=False):
    files = locate_model(str(folder), None)
    return load_pretrained(files, dtype=dtype, device="cpu", load_in_4bit=False, trust_remote_code=trust_remote_code)


def with_settings(source, folder, name="config.json", **settings):
    shutil.copytree(source, folder)
    (folder / name).write_text(json.dumps(json.loads((folder / name).read_text()) | settings))
    return folder


@pytest.fixture
def on_cuda(monkeypatch):
    """transformers picks hub kernels as it would on an NVIDIA GPU. Quick tests are offline, so a download fails."""
    monkeypatch.setattr(hub_kernels, "get_device_type", lambda *_: "cuda")
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda *_, **__: (8, 6))
    monkeypatch.setenv("USE_HUB_KERNELS", "YES")


@pytest.mark.parametrize("family", ["llama", "mamba"])
def test_a_model_loads_offline_on_a_gpu_with_its_stock_layers(tiny, on_cuda, family):
    with pytest.raises(Exception, match=r"kernels-community/"):
        AutoModelForCausalLM.from_pretrained(tiny(family))
    for model in (make_policy(tiny(family)).model, load(tiny(family))):
        assert not model.use_kernels
    policy = make_policy(tiny(family))
    policy(group_samples(), 1.0).sum().backward()
    assert all(weight.grad is not None for weight in policy.trainable().values())


@pytest.mark.parametrize(
    "settings",
    [
        {"attn_implementation": "kernels-community/flash-attn2"},
        {"attn_implementation": "flash_attention_2"},
        {"_attn_implementation": "someone/attention@main"},
        {"experts_implementation": "sonicmoe"},
        {"experts_implementation": "deepgemm"},
    ],
    ids=str,
)
def test_a_config_that_names_a_hub_kernel_runs_without_it(tiny, tmp_path, settings):
    ids = torch.arange(12)[None]
    folder = with_settings(tiny("phimoe"), tmp_path / "model", **settings)
    expected = load(tiny("phimoe"))(ids).logits
    assert torch.equal(load(folder)(ids).logits, expected)
    torch.testing.assert_close(make_policy(folder, trained=False).model(ids).logits, expected)


def test_a_sub_config_loses_its_hub_kernel_and_keeps_a_built_in_choice(tiny):
    config = AutoConfig.from_pretrained(tiny("gemma3"))
    config._attn_implementation = {"text_config": "eager", "vision_config": "kernels-community/flash-attn2"}
    without_hub_kernels(config)
    assert (config.text_config._attn_implementation, config.vision_config._attn_implementation) == ("eager", None)


def test_an_fp8_checkpoint_is_dequantized_on_a_gpu_that_has_fp8_kernels(tiny, tmp_path, monkeypatch):
    stored = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [16, 16]}
    folder = with_settings(tiny(), tmp_path / "model", quantization_config=stored)
    weights, expected = load_file(folder / "model.safetensors"), {}
    for name in [name for name in weights if name.endswith("_proj.weight")]:
        weights[name] = weights[name].to(torch.float8_e4m3fn)
        weights[f"{name}_scale_inv"] = torch.full([size // 16 for size in weights[name].shape], 2.0)
        expected[name] = 2 * weights[name].float()
    save_file(weights, folder / "model.safetensors")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda *_: (9, 0))
    model = load(folder)
    torch.testing.assert_close({name: model.get_parameter(name) for name in expected}, expected)


def test_every_way_to_a_download_is_refused_unless_the_user_allows_it(monkeypatch):
    monkeypatch.delenv("USE_HUB_KERNELS", raising=False)
    block_hub_kernels()
    assert os.environ["USE_HUB_KERNELS"] == "NO"
    for ask in (kernels.get_kernel, hub_kernels.get_kernel):  # As bitsandbytes on a Mac does; as RWKV and EETQ do.
        with pytest.raises(ImportError, match=r"kernels-community/rwkv would be downloaded.*USE_HUB_KERNELS=YES"):
            ask("kernels-community/rwkv", version=1)
    assert hub_kernels.lazy_load_kernel("sonic-moe", {}) is None
    monkeypatch.setenv("USE_HUB_KERNELS", "YES")
    block_hub_kernels()
    assert _guarded(lambda name, version: (name, version))("some/kernel", version=1) == ("some/kernel", 1)


@pytest.mark.slow
def test_hub_kernels_are_blocked_when_transformers_was_imported_first(tiny):
    script = f"""
from transformers import LlamaForCausalLM
from transformers.integrations import hub_kernels
hub_kernels.get_device_type = lambda *_: "cuda"
from tests.model_support import make_policy
print(make_policy({str(tiny())!r}).model.use_kernels, LlamaForCausalLM.from_pretrained({str(tiny())!r}).use_kernels)
"""
    environment = {name: value for name, value in os.environ.items() if name != "USE_HUB_KERNELS"}
    done = subprocess.run(
        [sys.executable, "-c", script],
        capture_output=True,
        text=True,
        cwd=Path(__file__).parents[2],
        env=environment | {"HF_HUB_OFFLINE": "1"},
    )
    assert done.stdout == "False False\n", done.stderr


def test_a_folders_own_generate_function_is_not_run_unless_trusted_and_never_used(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.syspath_prepend(tmp_path / "modules")
    folder, mark = with_settings(tiny(), tmp_path / "model"), tmp_path / "ran"
    (folder / "custom_generate").mkdir()
    (folder / "custom_generate/generate.py").write_text(f"open({str(mark)!r}, 'w').close()\ngenerate = print\n")
    load(folder)
    assert not mark.exists()
    model = load(folder, trust_remote_code=True)
    assert mark.exists()
    assert model.generate.__func__ is type(model).generate


def test_an_adapter_cannot_name_a_module_to_import(tiny, tmp_path):
    make_learner(policy := make_policy(tiny())).export(tmp_path / "plain")
    settings = {"megatron_config": {"a": 1}, "megatron_core": "megatron.absent"}
    folder = with_settings(tmp_path / "plain", tmp_path / "adapter", "adapter_config.json", **settings)
    torch.testing.assert_close(make_policy(folder, trained=False)(group_samples(), 1.0), policy(group_samples(), 1.0))


@pytest.mark.parametrize("stored", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_weights_read_in_chunks_equal_those_that_transformers_reads(tiny, tmp_path, monkeypatch, stored, dtype):
    folder = with_settings(tiny("phimoe"), tmp_path / "model")
    AutoModelForCausalLM.from_pretrained(folder, dtype=stored).save_pretrained(folder)
    expected = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)
    monkeypatch.setattr(pretrained, "CHUNK_BYTES", 1000)
    torch.testing.assert_close(load(folder, dtype).state_dict(), expected.state_dict(), atol=0, rtol=0)


def test_a_truncated_file_is_refused_and_transformers_is_left_as_it_was(tiny, tmp_path):
    folder, before = with_settings(tiny(), tmp_path / "model"), dict(vars(modeling_utils))
    os.truncate(folder / "model.safetensors", (folder / "model.safetensors").stat().st_size - 100)
    with pytest.raises(InputError, match="cannot load"):
        load(folder)
    assert vars(modeling_utils) == before
    assert "HF_DEACTIVATE_ASYNC_LOAD" not in os.environ
