"""The self-check finds the path that is broken, and blames no path that is right."""

import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from benchmarks.random_models import FAST, PLAIN
from tests.selfcheck import faults
from trimtab import detect
from trimtab.core.errors import DoesNotFitError
from trimtab.core.fast_paths import PATHS
from trimtab.models import attention
from trimtab.models.files import locate_model
from trimtab.models.kernels import KernelConfig
from trimtab.models.spec import read_model_spec
from trimtab.selfcheck import comparison, trials
from trimtab.selfcheck.case import ModelUsage, why_unused
from trimtab.selfcheck.small_model import case_for
from trimtab.selfcheck.trials import Trials, find_failures

CONFIGS = Path(__file__).parents[3] / "shared/data/models"
slow = pytest.mark.slow


def case_of(folder, dtype="float32", method="lora"):
    spec = read_model_spec(locate_model(str(folder), None, to_plan=True), False)
    usage = ModelUsage(dtype=dtype, method=method, samples=True, images=spec.takes_images)
    return case_for(spec, usage)


def failures_of(case, also=()):
    host = detect().host
    paths = [path for path in PATHS if path in also or not why_unused(path, case, None, host)]
    return find_failures(Trials([case], None), paths)


@slow
@pytest.mark.parametrize("family", [*FAST, *PLAIN])
@pytest.mark.parametrize(("dtype", "method"), [("float32", "lora"), ("bfloat16", "full"), ("float16", "qlora")])
def test_a_correct_path_passes_in_every_dtype(tiny, family, dtype, method):
    assert failures_of(case_of(tiny(family), dtype, method)) == {}


@slow
@pytest.mark.skipif(not CONFIGS.is_dir(), reason="needs the published configs")
@pytest.mark.parametrize(
    "name",
    [
        *("meta-llama--Llama-3.1-8B", "Qwen--Qwen2.5-1.5B", "google--gemma-2-9b"),
        *("microsoft--Phi-3-mini-128k-instruct", "Qwen--Qwen2.5-VL-7B-Instruct", "Qwen--Qwen3-VL-2B-Instruct"),
        *("Qwen--Qwen3-30B-A3B", "openai--gpt-oss-20b", "deepseek-ai--DeepSeek-V3"),
        *("../more-models/Qwen--Qwen3.5-27B", "../more-models/Qwen--Qwen3.5-35B-A3B"),
        *("../more-models/Qwen--Qwen3-VL-30B-A3B-Instruct", "../more-models/google--gemma-4-26B-A4B"),
        "../more-models/nvidia--NVIDIA-Nemotron-3-Nano-30B-A3B-BF16",
    ],
)
def test_a_published_config_passes_on_a_small_model(name):
    case = case_of(CONFIGS / name)
    assert failures_of(case) == {}
    assert case.config.get_text_config().num_hidden_layers <= 6
    assert case.config.get_text_config().hidden_size <= 1024


@pytest.mark.parametrize(
    ("fault", "family", "path"),
    [
        (faults.lora_has_no_backward, "llama", "fused_lora"),
        (faults.experts_swap_their_adapters, "qwen3_moe", "routed_experts"),
        (faults.experts_swap_their_adapters, "phimoe", "routed_experts"),
        (faults.head_ignores_the_temperature, "llama", "chunked_lm_head"),
        (faults.head_misplaces_later_chunks, "mamba", "chunked_lm_head"),
        (faults.head_is_wrong_without_gradients, "llama", "chunked_lm_head"),
        (faults.positions_follow_the_packed_row, "llama", "tree_attention"),
        (faults.window_is_one_too_long, "mistral", "tree_attention"),
        (faults.soft_cap_is_ignored, "gemma2", "tree_attention"),
        (faults.tree_attention_raises, "gpt2", "tree_attention"),
        (faults.kv_cache_does_not_move_rows, "llama", "tree_attention"),
        (faults.second_turn_is_not_cached, "llama", "tree_attention"),
        (faults.sampling_copy_drops_lora, "llama", "sampling_copy"),
        (faults.compiled_attention_gives_nan, "qwen3", "cpu_kernels"),
        (faults.compiled_draw_ignores_its_uniform, "qwen3", "cpu_kernels"),
        (faults.fused_norm_has_a_wrong_backward, "llama", "fused_layers"),
        (faults.fused_decode_layer_does_nothing, "qwen3", "fused_decode_layer"),
        (faults.class_scales_its_logits, "llama", "chunked_lm_head"),
        (faults.class_keeps_a_window_in_its_mask, "llama", "tree_attention"),
        (faults.class_drops_unknown_arguments, "llama", "tree_attention"),
        (faults.class_clamps_its_mlp, "llama", "fused_layers"),
        (faults.class_scales_each_layers_output, "llama", "fused_decode_layer"),
    ],
)
@slow
def test_only_the_broken_path_is_blamed(tiny, monkeypatch, fault, family, path):
    case = case_of(tiny(family, head_dim=16) if family == "llama" else tiny(family))
    if reason := why_unused(path, case, None, detect().host):
        pytest.skip(reason)
    fault(monkeypatch)
    assert list(failures_of(case)) == [path]


@slow
@pytest.mark.parametrize(
    "fault", [faults.positions_follow_the_packed_row, faults.window_is_one_too_long, faults.kv_cache_does_not_move_rows]
)
def test_rounding_in_16_bits_does_not_hide_a_fault(tiny, monkeypatch, fault):
    fault(monkeypatch)
    assert list(failures_of(case_of(tiny("mistral", sliding_window=4096), "bfloat16"))) == ["tree_attention"]


@slow
def test_a_change_in_a_later_layer_is_found(tiny, monkeypatch):
    faults.class_differs_in_every_fourth_layer(monkeypatch)
    assert list(failures_of(case_of(tiny(num_hidden_layers=8)))) == ["tree_attention"]


@slow
def test_graphed_decoding_is_checked_where_it_is_used(tiny, monkeypatch):
    monkeypatch.setattr(KernelConfig, "use_graphs", property(lambda kernels: kernels.allows("graphed_decoding")))
    assert failures_of(case := case_of(tiny()), also=["graphed_decoding"]) == {}
    faults.graphs_replay_stale_inputs(monkeypatch)
    assert list(failures_of(case, also=["graphed_decoding"])) == ["graphed_decoding"]


@slow
def test_flash_attention_is_turned_off_and_tree_attention_stays(tiny, monkeypatch):
    monkeypatch.setattr(KernelConfig, "of", classmethod(lambda kind, device: kind("cpu", flash=True)))
    monkeypatch.setattr(attention.varlen, "varlen_attn", faults.fail)
    found = failures_of(case_of(tiny(), "bfloat16"), also=["flash_attention"])
    assert {path: failure.reason for path, failure in found.items()} == {
        "flash_attention": "it raised RuntimeError (no kernel image is available)"
    }


def test_without_a_reference_no_path_is_trusted(tiny, monkeypatch):
    monkeypatch.setattr(comparison, "_stock_outputs", faults.fail)
    found = failures_of(case_of(tiny()))
    assert {path: failure.kind for path, failure in found.items()} == dict.fromkeys(
        ["fused_lora", "chunked_lm_head"], "no_reference"
    )


def test_running_out_of_memory_is_not_a_verdict(tiny, monkeypatch):
    monkeypatch.setattr(attention.TreeAttention, "attend", lambda *_: torch.empty(2**60))
    with pytest.raises(DoesNotFitError, match="self-check ran out of memory"):
        failures_of(case_of(tiny()))


CRASHING = """
import atexit, os, runpy, time
atexit.register(print, "a library says goodbye")
from trimtab.sampler import cpu_fused
cpu_fused.make_sampling_copy = lambda *_: {action}
runpy.run_module("trimtab.selfcheck.trials", run_name="__main__")
"""


@slow
@pytest.mark.parametrize(("action", "reason"), [("os.abort()", "crashed"), ("time.sleep(600)", "did not finish")])
def test_a_child_process_survives_what_would_end_the_run(tiny, monkeypatch, action, reason):
    """As on a GPU, where every trial is a child process."""
    monkeypatch.setattr(trials, "_PROGRAM", (sys.executable, "-c", CRASHING.format(action=action)))
    on_cpu = Trials([case_of(tiny())], None)
    if "sleep" in action:
        monkeypatch.setattr(trials, "TIME_LIMIT_SECONDS", 2)
    else:
        assert on_cpu.run_in_child(("sampling_copy", "fused_decode_layer")) is None
    failure = on_cpu.run_in_child(())
    assert failure.kind == "crashed"
    assert reason in failure.reason


@slow
@pytest.mark.parametrize("family", ["gemma3", "nemotron_h"])
def test_4_bit_layers_without_an_adapter_stay_frozen_when_other_modules_are_trained(tiny, family):
    case = case_of(tiny(family), method="qlora")
    assert failures_of(replace(case, usage=replace(case.usage, trains_base=True, images=False))) == {}
