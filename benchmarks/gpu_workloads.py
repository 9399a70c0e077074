"""The GPU check's measurements of speed and memory, on random weights in the shapes of real models."""

import asyncio
import json
import time
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForCausalLM

from benchmarks.random_models import FAST, tiny_tokenizer
from trimtab import Recipe, detect
from trimtab.algorithms.grpo import Grpo
from trimtab.core.fast_paths import PATHS
from trimtab.core.protocols import Learners
from trimtab.core.records import (
    Batch,
    Completion,
    Episode,
    GenerationRequest,
    Group,
    LearnerConfig,
    SamplingParams,
    Task,
)
from trimtab.gpu_kernels.launch import why_triton_cannot_run
from trimtab.hardware.devices import release_all_memory, use_device
from trimtab.hardware.memory import MemoryMonitor
from trimtab.job.defaults import fill_defaults
from trimtab.job.device_budget import device_budget
from trimtab.job.job import Job, RowStats
from trimtab.learner.learner import LocalLearner
from trimtab.learner.schedule import LRSchedule
from trimtab.models.files import ModelFiles, locate_model
from trimtab.models.host_embedding import offload_embedding_table
from trimtab.models.kernels import KernelConfig
from trimtab.models.loading import load_policy
from trimtab.models.spec import read_model_spec
from trimtab.planner.memory.overheads import GPU_CONTEXT
from trimtab.planner.plan import ExecutionPlan, make_plan
from trimtab.recipe.algorithm import AlgorithmConfig
from trimtab.rollout.batches import to_sample
from trimtab.sampler.engine import BuiltinSampler
from trimtab.sampler.sequence import StopCriteria
from trimtab.selfcheck.timing import TOLERATED_SLOWDOWN, KernelTimer, TimingSizes
from trimtab.training.placement import LocalPlacement

_KEYS = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads")
_QWEN = {"vocab_size": 151936, "max_position_embeddings": 32768}
QWEN25_1_5B = _QWEN | dict(zip(_KEYS, (1536, 8960, 28, 12, 2), strict=True)) | {"tie_word_embeddings": True}
QWEN3_8B = _QWEN | dict(zip(_KEYS, (4096, 12288, 36, 32, 8), strict=True)) | {"head_dim": 128}
QWEN3_5_2B = {"vocab_size": 248320, "max_position_embeddings": 32768, "tie_word_embeddings": True, "head_dim": 256}
QWEN3_5_2B |= dict(zip(_KEYS, (2048, 6144, 24, 8, 2), strict=True))
QWEN3_5_2B |= {"linear_num_key_heads": 16, "linear_num_value_heads": 16}
QWEN3_30B_A3B_PART = _QWEN | dict(zip(_KEYS, (2048, 6144, 8, 32, 4), strict=True)) | {"head_dim": 128}
QWEN3_30B_A3B_PART |= {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768}
"""It has 8 of the real model's 48 layers, so that writing its weights takes seconds."""
GROUP_SIZE = 8


@dataclass(frozen=True)
class Workload:
    """One GRPO step. Prompts have from half of `prompt_tokens` to all, and completions end at random."""

    family: str
    shape: dict[str, Any]
    prompt_tokens: int
    new_tokens: int
    cap_gib: float | None = None
    prompts: int = 8
    method: str = "lora"
    optimizer: str = "adamw"
    dtype: str | None = None
    """None is the device's usual one."""
    fast_path: bool = True

    def shrunk(self) -> Self:
        sizes = {"prompt_tokens": max(4, self.prompt_tokens // 64), "new_tokens": max(6, self.new_tokens // 128)}
        return replace(self, shape=FAST[self.family], prompts=2, **sizes)


_REASONING = Workload("qwen2", QWEN25_1_5B, 128, 1024)
_CONTEXT = Workload("qwen2", QWEN25_1_5B, 4096, 256)
_MIXTURE = Workload("qwen3_moe", QWEN3_30B_A3B_PART, 128, 512)
MANY_LENGTHS = Workload("qwen2", QWEN25_1_5B, 128, 128)
WORKLOADS = {
    "reasoning": _REASONING,
    "QLoRA": Workload("qwen3", QWEN3_8B, 128, 128, cap_gib=7.5, prompts=2, method="qlora"),
    "small card": Workload("qwen2", QWEN25_1_5B, 256, 512, cap_gib=5),
    "float16": replace(MANY_LENGTHS, dtype="float16"),
    "8-bit Adam": replace(MANY_LENGTHS, method="full", optimizer="adamw_8bit"),
    "context": _CONTEXT,
    "large": Workload("qwen3", QWEN3_8B, 512, 512),
    "hybrid": Workload("qwen3_5_text", QWEN3_5_2B, 128, 512),
    "mixture": _MIXTURE,
    "mixture, QLoRA": replace(_MIXTURE, method="qlora"),
    "reasoning, slow path": replace(_REASONING, fast_path=False),
    "context, slow path": replace(_CONTEXT, fast_path=False),
}
_TOO_SMALL = {"passed": True, "skipped": "The planner finds this device too small."}


def measure(device: str, dtype: str, folder: Path, workload: Workload) -> dict[str, Any]:
    """Measure the speed and memory of one whole step, after a warm-up."""
    job, execution = _plan(device, dtype, folder, workload)
    plan = execution.plan
    if not plan.fits and not workload.cap_gib:
        return _TOO_SMALL
    with _load(job, execution, workload) as (placement, memory):
        if workload.fast_path:  # A run captures its graphs and compiles its kernels only in the first step.
            _learn(placement, workload, _sample(placement, workload)[0])
        episodes, sampling = _sample(placement, workload, step=1)
        metrics, learning = _learn(placement, workload, episodes)
        peaks = {"peak_bytes": memory.peak_bytes, "predicted_peak_bytes": plan.peak_bytes - _context_bytes(execution)}
        if device == "cuda":  # These three show which of the planner's overheads is off, and by how much.
            free, total = torch.cuda.mem_get_info()
            peaks["context_bytes"] = total - free - torch.cuda.memory_reserved()
            peaks["tensor_bytes"] = torch.cuda.max_memory_allocated()
            peaks["predicted_tensor_bytes"] = max(
                phase["peak_bytes"] - sum(phase["overheads"].values()) for phase in plan.phases.values()
            )
    tokens = sum(len(episode.completion.ids) for episode in episodes)
    return {
        "passed": _is_healthy(metrics, plan.dtype),
        "fits": plan.fits,
        "plan": plan.resources,
        "tokens": tokens,
        "decode_steps": max(len(episode.completion.ids) for episode in episodes),
        "step_seconds": {"sample": sampling, "learn": learning, "predicted": plan.step_seconds},
        "tokens_per_second": {
            "sample": tokens / sampling,
            "learn": tokens / learning,
            "step": tokens / (sampling + learning),
        },
        "logprob_gap": metrics["logprob_gap"],
        "skipped_updates": metrics["skipped_updates"],
        **peaks,
    }


def time_kernels(device: str, dtype: str) -> dict[str, Any]:
    """Time each GPU kernel as the self-check does, at Qwen2.5-1.5B's widths. A kernel that loses fails this check."""
    if reason := why_triton_cannot_run() if device == "cuda" else "The kernels need an NVIDIA or AMD GPU":
        return {"passed": True, "skipped": f"{reason}."}
    sizes = TimingSizes.of(AutoConfig.for_model("qwen2", **QWEN25_1_5B))
    timer = KernelTimer(sizes, getattr(torch, dtype), torch.device(device))
    paths = [name for name, path in PATHS.items() if path.is_timed or path.is_triton]
    if not KernelConfig.of(torch.device(device)).flash:
        paths.remove("flash_attention")
    slowdowns = {path: timer.slowdown(path) for path in paths}
    return {"passed": max(slowdowns.values()) <= TOLERATED_SLOWDOWN, "time_over_stock_time": slowdowns}


def cost_of_new_lengths(device: str, dtype: str, folder: Path, workload: Workload) -> dict[str, Any]:
    """Time sampling and learning on sequence lengths that are new, and then on the same lengths again.

    A kernel that is planned or compiled for each length, as cuDNN's attention is, makes the first much slower. In
    training most lengths are new. Only a GPU fails for its timings, since a CPU's depend on what else it runs.
    """
    job, execution = _plan(device, dtype, folder, workload)
    if not execution.plan.fits:
        return _TOO_SMALL
    with _load(job, execution, workload) as (placement, _):
        episodes, first_sampling = _sample(placement, workload)
        _, second_sampling = _sample(placement, workload)
        metrics, first_learning = _learn(placement, workload, episodes)
        _, second_learning = _learn(placement, workload, episodes)
    new = {"sample": first_sampling, "learn": first_learning}
    known = {"sample": second_sampling, "learn": second_learning}
    slowed = [phase for phase in new if new[phase] > 1.25 * known[phase] + 1]
    return {
        "passed": _is_healthy(metrics, dtype) and (device == "cpu" or not slowed),
        "slowed_phases": slowed,
        "distinct_lengths": len({len(episode.completion.ids) for episode in episodes}),
        "seconds_with_new_lengths": new,
        "seconds_with_known_lengths": known,
    }


def _is_healthy(metrics: Mapping[str, Any], dtype: str) -> bool:
    return metrics["skipped_updates"] == 0 and metrics["logprob_gap"] < (1e-3 if dtype == "float32" else 1.0)


def _context_bytes(execution: ExecutionPlan) -> int:
    return execution.plan.phases["load"]["overheads"].get(GPU_CONTEXT, 0)


def _plan(device: str, dtype: str, folder: Path, workload: Workload) -> tuple[Job, ExecutionPlan]:
    model = folder / f"{workload.family}-{workload.shape['hidden_size']}"
    AutoConfig.for_model(workload.family, **workload.shape).save_pretrained(model)
    tiny_tokenizer().save_pretrained(model)
    recipe = Recipe(
        model=str(model),
        data={"train": "demo:train"},
        reward="exact",
        algorithm={"rows_per_step": workload.prompts, "group_size": GROUP_SIZE},
        sampling={"max_new_tokens": workload.new_tokens},
        tuning={"method": workload.method, "dtype": workload.dtype or dtype},
        optimizer={"name": workload.optimizer, "lr": 1e-6},
        resources={
            "device": device,
            "memory_limit": workload.cap_gib and f"{workload.cap_gib}GiB",
            "fast_path": workload.fast_path,
        },
    )
    files = locate_model(str(model), None)
    budget = device_budget(detect(), recipe.resources, is_here=True)
    job = Job(fill_defaults(recipe, files, budget), files, RowStats([workload.prompt_tokens], 8, 0), budget)
    return job, make_plan(job, suggest=False)


def _save_random_weights(files: ModelFiles, device: str) -> None:
    """Write a bfloat16 checkpoint with a shard per weight, so that the model never has to be in memory whole."""
    with torch.device("meta"):
        skeleton = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(files.folder))
    generator = torch.Generator(device).manual_seed(0)
    shards = {}
    for name, parameter in skeleton.named_parameters():
        weight = 0.02 * torch.randn(parameter.shape, generator=generator, dtype=torch.bfloat16, device=device)
        if name.endswith("norm.weight"):
            weight += 1
        shards[name] = f"{name}.safetensors"
        save_file({name: weight.cpu()}, files.folder / shards[name], metadata={"format": "pt"})
    (files.folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": shards}))


@contextmanager
def _load(job: Job, execution: ExecutionPlan, workload: Workload) -> Iterator[tuple[LocalPlacement, MemoryMonitor]]:
    """Load the model as a run does, under the workload's memory cap, and take a short step as warm-up."""
    files, recipe, settings = job.files, job.recipe, execution.settings
    if not files.weight_files():
        _save_random_weights(files, settings.device)
    release_all_memory(settings.device)
    spec = read_model_spec(files, False, paths_off=() if workload.fast_path else tuple(PATHS))
    cap = int(workload.cap_gib * 2**30) - _context_bytes(execution) if workload.cap_gib else None
    with use_device(job.budget.device, cap) as device, MemoryMonitor(settings.device) as memory:
        longest = workload.prompt_tokens + workload.new_tokens
        policy = load_policy(files, spec, recipe.tuning, device=device, seed=0, longest=longest)
        if "weights" in settings.learner.offload and not job.budget.shares_host_memory:
            offload_embedding_table(policy)
        learner = LocalLearner(policy, LRSchedule(recipe.optimizer), settings.learner, LearnerConfig())
        # Random weights draw tokens about evenly, so with this many end tokens two thirds of the completions end early.
        end_ids = range(workload.shape["vocab_size"] // workload.new_tokens)
        sampler = BuiltinSampler(policy, StopCriteria(end_ids, str), settings.sampler)
        placement = LocalPlacement(Learners(learner), sampler)
        warm_up = replace(workload, prompts=1, prompt_tokens=workload.prompt_tokens // 4 + 1, new_tokens=4)
        _learn(placement, warm_up, _sample(placement, warm_up)[0])
        yield placement, memory


def _sample(placement: LocalPlacement, workload: Workload, step: int = 0) -> tuple[list[Episode], float]:
    """Return the rollouts, with arbitrary rewards, and the seconds that they took. Each step has new lengths."""
    random = np.random.default_rng(step)
    lengths = [
        workload.prompt_tokens,
        *random.integers(workload.prompt_tokens // 2, workload.prompt_tokens, workload.prompts - 1),
    ]
    prompts = [random.integers(0, workload.shape["vocab_size"], length) for length in lengths]
    requests = [
        GenerationRequest(prompt, SamplingParams(workload.new_tokens), (step, slot, member))
        for slot, prompt in enumerate(prompts)
        for member in range(GROUP_SIZE)
    ]

    async def sample_all() -> list[Completion]:
        with placement.sampling() as sampler:
            placement.sync_weights()
            return await asyncio.gather(*map(sampler.generate, requests))

    start = time.perf_counter()
    completions = asyncio.run(sample_all())
    seconds = time.perf_counter() - start
    episodes = [
        Episode(Task("", "", {}, {}), [], "", request.prompt, completion, zlib.crc32(completion.ids) / 2**32)
        for request, completion in zip(requests, completions, strict=True)
    ]
    return episodes, seconds


def _learn(placement: LocalPlacement, workload: Workload, episodes: list[Episode]) -> tuple[Mapping[str, Any], float]:
    """Take one GRPO update. Return its metrics, and the seconds that it took."""
    groups = [episodes[first : first + GROUP_SIZE] for first in range(0, len(episodes), GROUP_SIZE)]
    batch = Batch([Group(group, list(map(to_sample, group))) for group in groups], {})
    start = time.perf_counter()
    metrics = Grpo(AlgorithmConfig(), workload.new_tokens).update(batch, placement.learners).metrics
    return metrics, time.perf_counter() - start
