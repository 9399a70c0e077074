"""torch's switches are the same in every part of a run, and the caller gets its own back."""

import os
import subprocess
import sys

import numpy as np
import pytest
import torch
from torch import backends

import trimtab
from tests.model_support import generate, make_policy, make_sampler
from trimtab.commands.chat import open_chat
from trimtab.core.records import GenerationRequest, SamplingParams
from trimtab.hardware.devices import use_device
from trimtab.hardware.library_defaults import torch_settings
from trimtab.inference.settings import choose_model

IN_A_RUN = {"cudnn sdpa": False, "benchmark": False, "float32": {"ieee"}, "16-bit sums": (False, False, False)}


def switches():
    matmul = backends.cuda.matmul
    return {
        "cudnn sdpa": backends.cuda.cudnn_sdp_enabled(),
        "benchmark": backends.cudnn.benchmark,
        "float32": {each.fp32_precision for each in (matmul, backends.cudnn.conv, backends.mkldnn.matmul)},
        "16-bit sums": (
            matmul.allow_fp16_reduced_precision_reduction,
            matmul.allow_bf16_reduced_precision_reduction,
            matmul.allow_fp16_accumulation,
        ),
    }


@pytest.fixture(autouse=True)
def _restored():
    before = switches()
    with torch_settings():
        backends.cuda.enable_cudnn_sdp(True)
        backends.cudnn.benchmark = True
        backends.cuda.matmul.allow_bf16_reduced_precision_reduction = True
        yield
    assert switches() == before


@pytest.mark.parametrize("api", ["older", "newer"])
def test_a_callers_tf32_is_off_on_a_device_and_back_after_an_error(api):
    if api == "older":
        torch.set_float32_matmul_precision("medium")
    else:
        backends.cuda.matmul.fp32_precision = backends.cudnn.conv.fp32_precision = "tf32"
    callers = switches()
    with pytest.raises(KeyError), use_device(None, None):
        assert switches() == IN_A_RUN
        assert not (backends.cuda.matmul.allow_tf32 or backends.cudnn.allow_tf32)  # These raise if the APIs disagree.
        raise KeyError
    assert switches() == callers
    assert api == "newer" or torch.get_float32_matmul_precision() == "medium"


def test_training_and_chat_run_under_the_settings_and_leave_none_behind(recipe, monkeypatch):
    seen = []

    def limit_threads(_):
        torch.set_num_threads(1)

    monkeypatch.setattr("trimtab.training.resolve.limit_threads", limit_threads)
    monkeypatch.setattr(
        "trimtab.job.inputs.set_allocator_options", lambda _: os.environ.update(PYTORCH_CUDA_ALLOC_CONF="")
    )
    monkeypatch.delenv("PYTORCH_CUDA_ALLOC_CONF", raising=False)
    torch.set_num_threads(2)
    callers = switches()
    with torch.nn.modules.module.register_module_forward_hook(lambda *_: seen.append(switches())):
        trimtab.train(trimtab.Recipe(**recipe(run={"steps": 1}, sampling={"max_new_tokens": 2})))
        assert (switches(), torch.get_num_threads()) == (callers, 2)
        assert "PYTORCH_CUDA_ALLOC_CONF" not in os.environ
        with open_chat(choose_model("run"), compare=False) as [speaker]:
            while_training = len(seen)
            speaker.answer("Hello", lambda _: None)
    assert 0 < while_training < len(seen) and all(each == IN_A_RUN for each in seen)
    assert switches() == callers


def test_generate_neither_compiles_nor_copies_experts_on_a_gpu(tiny, monkeypatch):
    policy, configs = make_policy(tiny("phimoe")), []
    monkeypatch.setattr("transformers.integrations.moe.get_best_experts_implementation", None, raising=False)
    monkeypatch.setattr(policy.model, "_valid_auto_compile_criteria", lambda _, config: configs.append(config))
    generate(make_sampler(policy), [GenerationRequest(np.arange(3, 9), SamplingParams(2), (0,))])
    assert configs and all(config.disable_compile for config in configs)
    assert policy.model.config._experts_implementation == "grouped_mm"


MANY_SHAPES = """
import psutil, torch
from trimtab.hardware.library_defaults import torch_settings

inputs, weight = torch.ones(500, 128, dtype=torch.bfloat16), torch.ones(384, 128, dtype=torch.bfloat16)
with torch_settings():
    readings = [(inputs[:rows] @ weight.T, psutil.Process().memory_info().rss)[1] for rows in range(1, 500)]
print(readings[-1] - readings[150])
"""


@pytest.mark.slow
def test_memory_does_not_grow_with_new_shapes_in_16_bits():
    assert int(subprocess.check_output([sys.executable, "-c", MANY_SHAPES])) < 32 * 2**20
