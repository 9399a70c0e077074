"""Every other test takes the compiled kernels where it can. These take torch's operators, and compare the two."""

from pathlib import Path

import numpy as np
import pytest
import torch

import trimtab
from benchmarks.random_models import FAST
from tests.model_support import (
    assert_same_gradients,
    assert_stock_agrees,
    generate,
    gradients,
    group_samples,
    make_policy,
    make_sampler,
    stock_twin,
)
from trimtab.core.records import GenerationRequest, SamplingParams
from trimtab.cpu_kernels import build
from trimtab.sampler import cpu_fused


def requests():
    prompts = [np.random.default_rng(size).integers(3, 260, size) for size in (1, 14, 230)]
    return [
        GenerationRequest(p, SamplingParams(12, 0.8), (0, slot, member))
        for slot, p in enumerate(prompts)
        for member in range(2)
    ]


@pytest.mark.parametrize("family", FAST)
def test_both_ways_give_the_same_samples_and_gradients(tiny, family, monkeypatch):
    outcomes = []
    for switch in ("", "1"):
        monkeypatch.setenv("TRIMTAB_NO_COMPILE", switch)
        policy = make_policy(tiny(family))
        completions = generate(make_sampler(policy, rows=4), requests())
        policy(group_samples(), 0.8).cos().sum().backward()
        outcomes.append(([completion.ids.tolist() for completion in completions], gradients(policy.tuned)))
    assert not any("Compiled" in type(module).__name__ for module in policy.modules())
    assert outcomes[0][0] == outcomes[1][0]
    assert_same_gradients(outcomes[0][1], outcomes[1][1])


@pytest.mark.parametrize("family", ["llama", "qwen2", "qwen3", "mistral", "qwen3_vl"])
@pytest.mark.parametrize("method", ["full", "lora"])
def test_a_layer_in_one_call_is_the_stock_layer(tiny, family, method, monkeypatch):
    """The weights are exact in bfloat16, and are packed so if they are frozen."""
    if not build.library_path():
        pytest.skip("needs the compiled kernels")
    policy, calls, call = make_policy(tiny(family), method=method), [], cpu_fused.call_kernel
    with torch.no_grad():  # Norms start as ones and biases as zeros, which would hide their order.
        for weight in policy.parameters():
            weight.copy_((weight + torch.randn_like(weight) * 0.2 * (weight.ndim == 1)).bfloat16())
    query = policy.model.get_submodule(next(name for name, _ in policy.model.named_modules() if "q_proj" in name))
    is_narrow = cpu_fused.FusedLinear([query], 4, policy.kernels).packed.struct.fields[3]
    assert is_narrow == (method == "lora")
    monkeypatch.setattr(cpu_fused, "call_kernel", lambda *arguments: calls.append(call(*arguments)))
    completions = generate(make_sampler(policy, rows=4), requests())
    assert calls
    assert_stock_agrees(stock_twin(tiny(family), policy), requests(), completions)


@pytest.mark.parametrize("gcc", [None, "exit 1", "echo '#define __riscv 1'"])
def test_without_a_compiler_for_avx2_or_arm_there_is_no_library(gcc, tmp_path, monkeypatch):
    if gcc:
        (tmp_path / "gcc").write_text(f"#!/bin/sh\n{gcc}\n")
        (tmp_path / "gcc").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert build.compile_library.__wrapped__(("gcc",)) is None


@pytest.mark.parametrize("is_turned_off", [False, True])
def test_a_run_says_that_the_compiler_failed_unless_compiling_is_off(recipe, monkeypatch, is_turned_off):
    monkeypatch.setattr(build, "_native_compiler", lambda: ("false",))
    monkeypatch.setenv("TRIMTAB_NO_COMPILE", "1" * is_turned_off)
    trimtab.train(recipe(run={"steps": 1}))
    assert ("could not be compiled" in Path("run/train.log").read_text()) != is_turned_off
