"""The part of the GPU check that is about speed and memory: random weights in real shapes, LoRA rank 16."""

import asyncio
import tempfile
import time
import zlib
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from benchmarks.random_models import FAST
from trimtab import Recipe, detect
from trimtab.algorithms.policy_gradient import PolicyGradient
from trimtab.api.planning import settled
from trimtab.core.protocols import Learners
from trimtab.core.records import Batch, Completion, Decoding, Duties, Episode, Group, Request, Task
from trimtab.hardware.devices import bound_to, release_everything
from trimtab.hardware.memory import MemoryWatch
from trimtab.learner.local import LocalLearner
from trimtab.learner.schedule import Schedule
from trimtab.models import attention
from trimtab.models.files import locate
from trimtab.models.lean_lora import make_lean
from trimtab.models.policy import Policy
from trimtab.models.tuning import add_adapter
from trimtab.placement.local import LocalPlacement
from trimtab.planner.overheads import CONTEXT
from trimtab.planner.planning import Planned, make_plan
from trimtab.planner.problem import Problem
from trimtab.planner.target import choose_target
from trimtab.planner.workload import Rows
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
    release_everything(device)
    config = AutoConfig.for_model(workload.family, **workload.shape)
    problem, planned = _planned(config, device, dtype, workload)
    plan, tuning = planned.plan, problem.recipe.tuning
    if not plan.fits and not workload.cap_gib:
        return {"passed": True, "skipped": "The planner finds this device too small."}
    knobs = replace(planned.knobs, cache_tokens=None) if baseline else planned.knobs
    context = plan.phases["load"]["overheads"].get(CONTEXT, 0)
    cap = int(workload.cap_gib * 2**30) - context if workload.cap_gib else None
    with bound_to(problem.target.device, cap) as place, MemoryWatch(device) as memory:
        with torch.device(place):
            kernel = "sdpa" if baseline else attention.register()
            model = AutoModelForCausalLM.from_config(config, dtype=getattr(torch, dtype), attn_implementation=kernel)
        tuned = add_adapter(model, tuning)
        make_lean(tuned)
        policy = Policy(tuned, fast=not baseline)
        learner = LocalLearner(policy, Schedule(problem.recipe.optimizer), knobs, Duties())
        placement = LocalPlacement(Learners(learner), BuiltinSampler(policy, Endings((), str), knobs))
        _step(placement, replace(workload, prompts=1, new_tokens=4), config.vocab_size)
        figures = _step(placement, workload, config.vocab_size)
        peaks = {"peak_bytes": memory.bytes, "predicted_peak_bytes": None if baseline else plan.peak_bytes - context}
        if device == "cuda":  # These three show which of the planner's overheads is off, and by how much.
            free, total = torch.cuda.mem_get_info()
            peaks["context_bytes"] = total - free - torch.cuda.memory_reserved()
            peaks["tensor_bytes"] = torch.cuda.max_memory_allocated()
            peaks["predicted_tensor_bytes"] = max(
                phase["peak_bytes"] - sum(phase["overheads"].values()) for phase in plan.phases.values()
            )
    passed = figures["skipped_updates"] == 0 and figures["logprob_gap"] < (1e-3 if dtype == "float32" else 1.0)
    return {"passed": passed, "fits": plan.fits, "plan": plan.resources, **figures, **peaks}


def _planned(config: Any, device: str, dtype: str, workload: Workload) -> tuple[Problem, Planned]:
    with tempfile.TemporaryDirectory() as folder:
        config.save_pretrained(folder)
        recipe = Recipe(
            model=folder,
            data={"train": "demo:train"},
            reward="exact",
            algorithm={"rows_per_step": workload.prompts, "group_size": GROUP_SIZE},
            sampling={"max_new_tokens": workload.new_tokens},
            tuning={"dtype": dtype},
            optimizer={"lr": 1e-6},
            resources={"device": device, "memory_limit": workload.cap_gib and f"{workload.cap_gib}GiB"},
        )
        files = locate(folder, None, to_plan=True)
        target = choose_target(detect(), recipe.resources, is_here=True)
        problem = Problem(settled(recipe, files, target), files, Rows([workload.prompt_tokens], 8, 0), target)
        return problem, make_plan(problem, suggest=False)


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
    metrics = PolicyGradient(schema.Algorithm(), workload.new_tokens).update(batch, placement.learners).metrics
    end = time.perf_counter()
    tokens = sum(len(completion.ids) for completion in completions)
    rates = {"sample": tokens / (sampled - start), "learn": tokens / (end - sampled), "step": tokens / (end - start)}
    return {"tokens_per_second": rates} | {name: metrics[name] for name in ("logprob_gap", "skipped_updates")}
