"""The part of the GPU check that is about speed and memory: random weights in real shapes, LoRA rank 16."""

import asyncio
import time
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from typing import Any, Self

import numpy as np
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from benchmarks.random_models import FAST
from trimtab.algorithms.policy_gradient import PolicyGradient
from trimtab.core.records import Batch, Completion, Decoding, Episode, Group, Request, Task
from trimtab.hardware.devices import release_cached_memory
from trimtab.hardware.memory import PeakMemory
from trimtab.learner.local import LocalLearner
from trimtab.models import attention
from trimtab.models.architecture import Architecture
from trimtab.models.lean_lora import make_lean
from trimtab.models.policy import Policy
from trimtab.models.tuning import add_adapter
from trimtab.placement.local import LocalPlacement
from trimtab.planner.defaults import default_plan
from trimtab.recipe import schema
from trimtab.rollout.source import to_sample
from trimtab.sampler.builtin import BuiltinSampler
from trimtab.sampler.generation import Endings

_KEYS = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads")
_QWEN = {"vocab_size": 151936, "max_position_embeddings": 32768}
QWEN25_1_5B = _QWEN | dict(zip(_KEYS, (1536, 8960, 28, 12, 2), strict=True)) | {"tie_word_embeddings": True}
QWEN3_8B = _QWEN | dict(zip(_KEYS, (4096, 12288, 36, 32, 8), strict=True)) | {"head_dim": 128}
GROUP_SIZE = 8


@dataclass(frozen=True)
class Workload:
    family: str
    shape: dict[str, Any]
    prompt_tokens: int
    new_tokens: int
    cap_gib: float | None = None
    prompts: int = 8

    def shrunk(self) -> Self:
        sizes = {"prompt_tokens": self.prompt_tokens // 64, "new_tokens": self.new_tokens // 128}
        return replace(self, shape=FAST[self.family], prompts=2, **sizes)


WORKLOADS = {
    "reasoning": Workload("qwen2", QWEN25_1_5B, 128, 1024),
    "context": Workload("qwen2", QWEN25_1_5B, 4096, 256),
    "large": Workload("qwen3", QWEN3_8B, 512, 512),
    "small card": Workload("qwen2", QWEN25_1_5B, 256, 512, cap_gib=5),
}


def measure(device: str, dtype: str, workload: Workload, *, baseline: bool = False) -> dict[str, Any]:
    """One whole step, after a short one as warm-up. The baseline is transformers' generate and a padded forward."""
    with _capped(device, workload.cap_gib), PeakMemory(device) as memory:
        config = AutoConfig.for_model(workload.family, **workload.shape)
        with torch.device(device):
            kernel = "sdpa" if baseline else attention.register()
            model = AutoModelForCausalLM.from_config(config, dtype=getattr(torch, dtype), attn_implementation=kernel)
        architecture = Architecture(config, False, not baseline, model.num_parameters())
        tuning = schema.Tuning(rank=16, alpha=32, dtype=dtype)
        tuned = add_adapter(model, tuning)
        make_lean(tuned)
        policy = Policy(tuned, fast=not baseline)
        lengths = workload.prompt_tokens, workload.new_tokens
        plan = default_plan(schema.Resources(), device, architecture, tuning, *lengths)
        learner = LocalLearner(policy, schema.Optimizer(lr=1e-6), plan, temperature=1.0, keep_reference=False)
        placement = LocalPlacement(learner, BuiltinSampler(policy, Endings((), str), plan))
        _step(placement, replace(workload, prompts=1, new_tokens=4), config.vocab_size)
        figures = _step(placement, workload, config.vocab_size)
        peaks = {"peak_bytes": memory.bytes, "predicted_peak_bytes": None}
    passed = figures["skipped_updates"] == 0 and figures["logprob_gap"] < (1e-3 if dtype == "float32" else 1.0)
    return {"passed": passed, "plan": asdict(plan), **figures, **peaks}


def _step(placement: LocalPlacement, workload: Workload, vocabulary: int) -> dict[str, Any]:
    prompts = np.random.default_rng(0).integers(0, vocabulary, (workload.prompts, workload.prompt_tokens))
    requests = [
        Request(prompt, Decoding(workload.new_tokens), (0, slot, member))
        for slot, prompt in enumerate(prompts)
        for member in range(GROUP_SIZE)
    ]

    async def sample_all() -> list[Completion]:
        with placement.sampling() as sampler:
            return await asyncio.gather(*map(sampler.generate, requests))

    start = time.perf_counter()
    completions = asyncio.run(sample_all())
    sampled = time.perf_counter()
    episodes = [
        Episode(Task("", "", {}, {}), [], "", request.prompt, completion, zlib.crc32(completion.ids) / 2**32)
        for request, completion in zip(requests, completions, strict=True)
    ]
    groups = [episodes[first : first + GROUP_SIZE] for first in range(0, len(episodes), GROUP_SIZE)]
    batch = Batch([Group(group, list(map(to_sample, group))) for group in groups], {})
    metrics = PolicyGradient(schema.Algorithm()).update(batch, placement.learners).metrics
    end = time.perf_counter()
    tokens = sum(len(completion.ids) for completion in completions)
    rates = {"sample": tokens / (sampled - start), "learn": tokens / (end - sampled), "step": tokens / (end - start)}
    return {"tokens_per_second": rates} | {name: metrics[name] for name in ("logprob_gap", "skipped_updates")}


@contextmanager
def _capped(device: str, gib: float | None) -> Iterator[None]:
    release_cached_memory(device)
    if device != "cuda" or gib is None:
        yield
        return
    torch.cuda.set_per_process_memory_fraction(min(1.0, gib * 2**30 / torch.cuda.get_device_properties().total_memory))
    try:
        yield
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
