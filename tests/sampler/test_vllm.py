"""Runs the real vLLM: on GPUs if it is installed there, and otherwise on the CPU through `vllm_on_cpu`."""

import json
import os
import shutil
import subprocess
import sys
from contextlib import closing
from dataclasses import replace
from importlib.util import find_spec

import numpy as np
import peft
import psutil
import pytest
import torch

import trimtab
from benchmarks.random_models import tiny_tokenizer
from tests.model_support import generate, make_policy, stock_distributions, stock_twin
from tests.runs_support import lines
from tests.sampler import vllm_on_cpu
from trimtab.core.records import GenerationRequest, SamplingParams
from trimtab.core.settings import SamplerSettings
from trimtab.hardware.detection import detect
from trimtab.job.defaults import resolve_lora_config
from trimtab.models.files import locate_model
from trimtab.models.pretrained import load_pretrained
from trimtab.models.spec import read_model_spec
from trimtab.recipe.schema import TuningConfig
from trimtab.sampler.sequence import StopCriteria
from trimtab.sampler.vllm.sampler import VllmSampler

pytestmark = pytest.mark.slow

GPUS = torch.cuda.device_count() if find_spec("vllm") else 0
DTYPE, TOLERANCE = ("float16", 0.03) if GPUS else ("float32", 2e-4)
ENDS = (2, 11, 12, 13)
WHOLE_BLOCKS = {"hidden_size": 64, "intermediate_size": 128}


@pytest.fixture(autouse=True)
def _runnable(tmp_path, monkeypatch):
    if not GPUS:
        vllm_on_cpu.use(tmp_path, monkeypatch)


def wide(tiny, family="llama", **changes):
    """vLLM's attention takes no heads as small as the usual tiny models'."""
    return tiny(family, head_dim=32, use_sliding_window=False, layer_types=None, **changes)


def make_vllm(folder, tp_size, **tuning):
    files = locate_model(str(folder), None)
    tuning = resolve_lora_config(TuningConfig(**{"dtype": DTYPE} | tuning), files)
    stop_criteria = StopCriteria(ENDS, tiny_tokenizer().decode)
    spec, settings = read_model_spec(files, False), SamplerSettings(micro_batch_tokens=64, parallel_episodes=5)
    devices = detect().devices[:tp_size] if GPUS else [None] * tp_size
    return VllmSampler(files, spec, tuning, stop_criteria, settings, longest=90, devices=devices)


def requests(sampling_params):
    """The prompts fill blocks of the prefix cache, and need more than one prefill."""
    prompts = np.random.default_rng(0).integers(20, 260, (2, 70))
    return [
        GenerationRequest(p, sampling_params, (0, slot, member))
        for slot, p in enumerate(prompts)
        for member in range(2)
    ]


@torch.no_grad()
def sampled_like_stock(sampler, stock, asked):
    completions = generate(sampler, asked)
    for request, completion in zip(asked, completions, strict=True):
        ids, sampling_params = np.concatenate([request.prompt, completion.ids]), request.sampling_params
        rows = stock_distributions(stock, ids, sampling_params.temperature or 1.0)[len(request.prompt) - 1 :]
        chosen = rows[range(len(rows)), completion.ids]
        np.testing.assert_allclose(completion.logprobs, chosen, atol=TOLERANCE)
        allowed = 1 if sampling_params.temperature == 0 else sampling_params.top_k or rows.shape[1]
        assert ((rows > chosen[:, None] + TOLERANCE).sum(-1) < allowed).all()
        assert not set(completion.ids[:-1]) & set(ENDS)
    return completions


def trained(policy):
    with torch.no_grad():
        for parameter in policy.trainable().values():
            parameter += 0.03 * torch.randn_like(parameter)
    return policy.trainable()


@pytest.mark.parametrize(
    ("family", "tuning", "tp_size"),
    [
        pytest.param("qwen3_moe", {"method": "full"}, 1, id="full-experts"),
        pytest.param("qwen3_moe", {"method": "lora"}, 1, id="lora-experts"),
        pytest.param("qwen3_moe", {"expert_rank": 0}, 1, id="lora-beside-experts"),
        pytest.param("qwen3", {"method": "lora"}, 2, id="lora-two-ranks"),
        pytest.param("qwen3_moe", {"method": "full"}, 2, id="full-two-ranks"),
    ],
)
def test_vllm_samples_from_the_current_weights(tiny, tmp_path, monkeypatch, family, tuning, tp_size):
    if 0 < GPUS < tp_size:
        pytest.skip("too few GPUs")
    monkeypatch.setattr("trimtab.sampler.vllm.weight_sync.TRANSFER_BUCKET_BYTES", 20_000)
    folder = shutil.copytree(wide(tiny, family), tmp_path / "model")
    own = {"do_sample": True, "temperature": 0.1, "top_k": 1, "repetition_penalty": 5.0, "eos_token_id": [*range(99)]}
    (folder / "generation_config.json").write_text(json.dumps(own))
    policy, decode, plain = (
        make_policy(folder, **tuning),
        tiny_tokenizer().decode,
        requests(SamplingParams(12, 1.3)),
    )
    others = [
        SamplingParams(12, 0.6, top_p=0.9, top_k=5, min_p=0.01),
        SamplingParams(12, 0.0),
        SamplingParams(12, 0.005),
    ]
    with closing(make_vllm(folder, tp_size, **tuning)) as sampler:
        sampler.wake()
        sampler.load_weights(policy.trainable())
        stock = stock_twin(folder, policy)
        first = sampled_like_stock(sampler, stock, plain + [requests(other)[0] for other in others])[: len(plain)]
        assert len({tuple(completion.ids) for completion in first}) == len(plain)
        longest = max(range(len(first)), key=lambda i: len(first[i].ids))
        assert first[longest].finish_reason == "length" and (first[longest].ids < 99).any()
        if not GPUS:  # On a GPU, rounding depends on the batch.
            again = generate(sampler, plain[::-1])[::-1]
            assert [c.ids.tolist() for c in again] == [c.ids.tolist() for c in first]
            stop = next(text for token in first[longest].ids if (text := decode([token])) and text.isascii())
            (cut,) = generate(sampler, [replace(plain[longest], sampling_params=SamplingParams(12, 1.3, stop=(stop,)))])
            assert cut.finish_reason == "stop" and decode(cut.ids).index(stop) == len(decode(cut.ids)) - len(stop)

        # Awake, with the old weights' prefixes in the cache, twice with no request between, and a tensor at a time.
        sampler.load_weights(trained(policy))
        for name, parameter in trained(policy).items():
            sampler.load_weights({name: parameter})
        sampled_like_stock(sampler, stock_twin(folder, policy), plain)

        for _ in range(2):  # The first time, nothing is drawn.
            sampler.sleep()
            sampler.wake()
            sampler.load_weights(trained(policy))
        sampled_like_stock(sampler, stock_twin(folder, policy), plain)
        with pytest.raises(AssertionError, match="Not equal"):
            sampled_like_stock(sampler, stock, plain)


@pytest.mark.skipif(GPUS > 0, reason="The other tests make these calls on the GPU.")
def test_every_call_for_a_gpu_fits_the_real_package_and_a_wrong_one_fails(tiny):
    command = [sys.executable, "-m", "tests.sampler.vllm_calls", wide(tiny), wide(tiny, "qwen3_moe")]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-4000:]


@torch.no_grad()
def test_vllm_quantizes_the_base_as_qlora_does(tiny):
    """The model is stored in float32. vLLM's 4-bit layers compute in bfloat16, which leaves a small gap."""
    folder, asked = wide(tiny, **WHOLE_BLOCKS), requests(SamplingParams(12, 1.0))
    policy = make_policy(folder, method="qlora", dtype="bfloat16")
    with closing(make_vllm(folder, 1, method="qlora", dtype="bfloat16")) as sampler:
        sampler.wake()
        sampler.load_weights(trained(policy))
        completions = generate(sampler, asked)

    def gap(reference):
        gaps = []
        for request, completion in zip(asked, completions, strict=True):
            ids = np.concatenate([request.prompt, completion.ids])
            rows = stock_distributions(reference, ids, 1.0)[len(request.prompt) - 1 :]
            gaps += abs(rows[range(len(rows)), completion.ids].float().numpy() - completion.logprobs).tolist()
        return np.mean(gaps)

    def twin(**options):
        base = load_pretrained(
            locate_model(str(folder), None), dtype=torch.bfloat16, device="cpu", trust_remote_code=False, **options
        )
        model = peft.get_peft_model(base, policy.tuned.peft_config["default"])
        model.load_state_dict(policy.trainable(), strict=False)
        return model.eval()

    quantized, unquantized = gap(twin(load_in_4bit=True)), gap(twin(load_in_4bit=False))
    assert quantized < 0.03 and unquantized > 0.3


@pytest.mark.parametrize(
    ("method", "resources"),
    [
        pytest.param("lora", {"workers": 1}, id="lora-alone"),
        pytest.param("full", {"workers": 1, "sampler_devices": 1}, id="full-split"),
        pytest.param("full", {"workers": 1}, id="full-alone"),
        pytest.param("full", {"workers": 2, "sharding": True}, id="full-sharded"),
        pytest.param("lora", {"workers": 2, "sharding": True}, id="lora-sharded"),
        pytest.param("qlora", {"workers": 1}, id="qlora-alone"),
    ],
)
def test_a_run_learns_from_what_vllm_samples(tiny, recipe, method, resources):
    if 0 < GPUS < resources["workers"] + resources.get("sampler_devices", 0):
        pytest.skip("too few GPUs")
    model, tuning = wide(tiny, **WHOLE_BLOCKS), {"method": method, "dtype": "bfloat16" if method == "qlora" else DTYPE}
    changes = {"model": str(model), "sampling": {"engine": "vllm", "temperature": 0.7}, "tuning": tuning}
    tolerance = 0.15 if method == "qlora" else TOLERANCE  # This is the largest gap of any token, in bfloat16.
    trimtab.train(trimtab.Recipe(**recipe(**changes, resources=resources | {"device": "cuda" if GPUS else "cpu"})))
    metrics = lines("metrics")
    assert len(metrics) == 2 and all(line["grad_norm"] > 0 and line["logprob_gap"] < tolerance for line in metrics)
    assert not [child for child in psutil.Process().children(True) if "vllm.server" in " ".join(child.cmdline())]
