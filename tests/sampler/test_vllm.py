"""Against vLLM if it is installed, on GPUs or else through `vllm_on_cpu`. If it is not, against `fake_vllm`."""

import json
import shutil
from contextlib import closing
from dataclasses import replace
from importlib.util import find_spec

import numpy as np
import psutil
import pytest
import torch

import trimtab
from benchmarks.random_models import tiny_tokenizer
from tests.model_support import generate, make_policy, stock_distributions, stock_twin
from tests.runs_support import lines
from tests.sampler import fake_vllm, vllm_on_cpu
from trimtab.core.records import GenerationRequest, SamplingParams
from trimtab.core.settings import SamplerSettings
from trimtab.job.defaults import resolve_lora_config
from trimtab.models.files import locate_model
from trimtab.models.spec import read_model_spec
from trimtab.recipe.schema import TuningConfig
from trimtab.sampler.sequence import StopCriteria
from trimtab.sampler.vllm.sampler import VllmSampler

pytestmark = pytest.mark.slow

REAL = find_spec("vllm") is not None
GPUS = torch.cuda.device_count() * REAL
DTYPE, TOLERANCE = ("float16", 0.03) if GPUS else ("float32", 2e-4)
ENDS = (2, 11, 12, 13)
only_real = pytest.mark.skipif(not REAL, reason="vLLM is not installed")


@pytest.fixture(autouse=True)
def _runnable(tmp_path, monkeypatch):
    if not GPUS:
        (folder := tmp_path / "packages").mkdir()
        (vllm_on_cpu if REAL else fake_vllm).install(folder)
        monkeypatch.syspath_prepend(folder)
        for name, value in vllm_on_cpu.ENVIRONMENT.items():
            monkeypatch.setenv(name, value)


def wide(tiny, family="llama"):
    """vLLM's attention takes no heads as small as the usual tiny models'."""
    return tiny(family, head_dim=32, use_sliding_window=False, layer_types=None)


def make_vllm(folder, method, tp_size):
    files = locate_model(str(folder), None)
    tuning, stop_criteria = (
        resolve_lora_config(TuningConfig(method=method, dtype=DTYPE), files),
        StopCriteria(ENDS, tiny_tokenizer().decode),
    )
    spec, settings = read_model_spec(files, False), SamplerSettings(micro_batch_tokens=64, parallel_episodes=5)
    return VllmSampler(files, spec, tuning, stop_criteria, settings, longest=90, devices=list(map(str, range(tp_size))))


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
    ("family", "method", "tp_size"),
    [
        ("llama", "full", 1),
        pytest.param("llama", "lora", 1, marks=only_real),
        pytest.param("qwen3", "lora", 2, marks=only_real),
        pytest.param("qwen3", "full", 2, marks=only_real),
    ],
)
def test_vllm_samples_from_the_current_weights(tiny, tmp_path, monkeypatch, family, method, tp_size):
    if 0 < GPUS < tp_size:
        pytest.skip("too few GPUs")
    monkeypatch.setattr("trimtab.sampler.vllm.weight_sync.BUCKET_BYTES", 20_000)
    folder = shutil.copytree(wide(tiny, family), tmp_path / "model")
    own = {"do_sample": True, "temperature": 0.1, "top_k": 1, "repetition_penalty": 5.0, "eos_token_id": [*range(99)]}
    (folder / "generation_config.json").write_text(json.dumps(own))
    policy, decode, plain = (
        make_policy(folder, method=method),
        tiny_tokenizer().decode,
        requests(SamplingParams(12, 1.3)),
    )
    others = [
        SamplingParams(12, 0.6, top_p=0.9, top_k=5, min_p=0.01),
        SamplingParams(12, 0.0),
        SamplingParams(12, 0.005),
    ]
    with closing(make_vllm(folder, method, tp_size)) as sampler:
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


@pytest.mark.parametrize(
    "resources",
    [
        {"workers": 1},
        pytest.param({"workers": 1, "sampler_devices": 1}, marks=only_real),
        pytest.param({"workers": 2, "sharding": True}, marks=only_real),
    ],
    ids=["alone", "split", "sharded"],
)
def test_a_run_learns_from_what_vllm_samples(tiny, recipe, resources):
    if 0 < GPUS < resources["workers"] + resources.get("sampler_devices", 0):
        pytest.skip("too few GPUs")
    changes = {"model": str(wide(tiny)), "sampling": {"engine": "vllm", "temperature": 0.7}, "tuning": {"dtype": DTYPE}}
    trimtab.train(trimtab.Recipe(**recipe(**changes, resources=resources | {"device": "cuda" if GPUS else "cpu"})))
    metrics = lines("metrics")
    assert len(metrics) == 2 and all(line["grad_norm"] > 0 and line["logprob_gap"] < TOLERANCE for line in metrics)
    assert not [child for child in psutil.Process().children(True) if "vllm.server" in " ".join(child.cmdline())]
