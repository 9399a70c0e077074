"""Against vLLM itself, if it is installed: on the GPUs if there are any, and otherwise through `vllm_on_cpu`."""

import json
import shutil
from contextlib import closing
from dataclasses import replace
from importlib.util import find_spec

import numpy as np
import pytest
import torch

from benchmarks.random_models import tokenizer
from tests.model_support import generate, make_policy, stock_distributions, stock_twin
from tests.sampler import vllm_on_cpu
from tests.sampler.vllm_support import make_vllm
from trimtab.core.records import Decoding, Request

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not find_spec("vllm"), reason="vLLM is not installed")]

GPUS = torch.cuda.device_count()
DTYPE, TOLERANCE = ("float16", 0.03) if GPUS else ("float32", 2e-4)
ENDS = (2, 11, 12, 13)


@pytest.fixture(autouse=True)
def _runnable(tmp_path, monkeypatch):
    if not GPUS:
        vllm_on_cpu.install(tmp_path)
        monkeypatch.syspath_prepend(tmp_path)
        monkeypatch.setenv("VLLM_TARGET_DEVICE", "cpu")
        monkeypatch.setenv("VLLM_CPU_OMP_THREADS_BIND", "nobind")
        monkeypatch.setenv("TORCH_COMPILE_DISABLE", "1")


def requests(decoding):
    """The prompts fill blocks of the prefix cache, and need more than one prefill."""
    prompts = np.random.default_rng(0).integers(20, 260, (2, 70))
    return [Request(p, decoding, (0, slot, member)) for slot, p in enumerate(prompts) for member in range(3)]


@torch.no_grad()
def sampled_like_stock(sampler, stock, asked):
    completions, worst = generate(sampler, asked), 0.0
    for request, completion in zip(asked, completions, strict=True):
        ids, decoding = np.concatenate([request.prompt, completion.ids]), request.decoding
        rows = stock_distributions(stock, ids, decoding.temperature or 1.0)[len(request.prompt) - 1 :]
        chosen = rows[range(len(rows)), completion.ids]
        np.testing.assert_allclose(completion.logprobs, chosen, atol=TOLERANCE)
        worst = max(worst, np.abs(completion.logprobs - chosen.numpy()).max())
        allowed = 1 if decoding.temperature == 0 else decoding.top_k or rows.shape[1]
        assert ((rows > chosen[:, None] + TOLERANCE).sum(-1) < allowed).all()
        assert not set(completion.ids[:-1]) & set(ENDS)
    print(f"Largest error of a log-probability: {worst:.1e}")
    return completions


def train(policy):
    with torch.no_grad():
        for parameter in policy.trainable().values():
            parameter += 0.03 * torch.randn_like(parameter)


@pytest.mark.parametrize(
    ("family", "method", "spread"),
    [("llama", "lora", 1), ("llama", "full", 1), ("qwen3", "lora", 2), ("qwen3", "full", 2)],
)
def test_vllm_samples_from_the_current_weights(tiny, tmp_path, monkeypatch, family, method, spread):
    if 0 < GPUS < spread:
        pytest.skip("too few GPUs")
    monkeypatch.setattr("trimtab.sampler.vllm_weights.BUCKET_BYTES", 20_000)
    folder = shutil.copytree(wide(tiny, family), tmp_path / "model")
    own = {"do_sample": True, "temperature": 0.1, "top_k": 1, "repetition_penalty": 5.0, "eos_token_id": [*range(99)]}
    (folder / "generation_config.json").write_text(json.dumps(own))
    policy, decode = make_policy(folder, method=method), tokenizer().decode
    mixed = [
        *requests(Decoding(20, 0.6, top_p=0.9, top_k=5, min_p=0.01)),
        *requests(Decoding(20, 0.0))[:1],
        *requests(Decoding(20, 0.005))[:1],
    ]
    plain = requests(Decoding(20, 1.3))
    devices = [str(index) for index in range(spread)]
    with closing(make_vllm(folder, ENDS, decode, devices, method=method, dtype=DTYPE)) as sampler:
        sampler.wake()
        sampler.load_weights(policy.trainable())
        stock = stock_twin(folder, policy)
        first = sampled_like_stock(sampler, stock, plain + mixed)[: len(plain)]
        assert len({tuple(completion.ids) for completion in first}) == len(plain)
        longest = max(range(len(first)), key=lambda i: len(first[i].ids))
        assert first[longest].finish_reason == "length" and (first[longest].ids < 99).any()
        if not GPUS:  # On a GPU, rounding depends on the batch.
            again = generate(sampler, plain[::-1])[::-1]
            assert [c.ids.tolist() for c in again] == [c.ids.tolist() for c in first]
            stop = next(text for token in first[longest].ids if (text := decode([token])).isalnum())
            (cut,) = generate(sampler, [replace(plain[longest], decoding=Decoding(20, 1.3, stop=(stop,)))])
            assert cut.finish_reason == "stop" and decode(cut.ids).index(stop) == len(decode(cut.ids)) - len(stop)

        train(policy)  # Awake, with the old weights' prefixes in the cache, and one tensor at a time.
        for name, parameter in policy.trainable().items():
            sampler.load_weights({name: parameter})
        sampled_like_stock(sampler, stock_twin(folder, policy), plain)

        sampler.sleep()
        sampler.wake()  # A block that draws nothing.
        sampler.load_weights(policy.trainable())
        sampler.sleep()
        train(policy)
        sampler.wake()
        sampler.load_weights(policy.trainable())
        sampled_like_stock(sampler, stock_twin(folder, policy), plain)
        with pytest.raises(AssertionError, match="Not equal"):
            sampled_like_stock(sampler, stock, plain)


def wide(tiny, family):
    """vLLM's attention takes no heads as small as the usual tiny models'."""
    return tiny(family, head_dim=32)
