"""Measures how often a mixture's sampler and learner choose different experts in bfloat16, and what replay gains.

python -m benchmarks.routing FOLDER
"""

import argparse
import asyncio

import numpy as np
import torch

from trimtab.core.records import Completion, GenerationRequest, Sample, SamplingParams
from trimtab.core.settings import SamplerSettings
from trimtab.job.defaults import resolve_lora_config
from trimtab.models.files import locate_model
from trimtab.models.loading import load_policy
from trimtab.models.policy import Policy
from trimtab.models.routing import without_routing
from trimtab.models.spec import read_model_spec
from trimtab.recipe.schema import TuningConfig
from trimtab.sampler.engine import BuiltinSampler
from trimtab.sampler.sequence import StopCriteria

PROMPT_TOKENS, NEW_TOKENS, SEQUENCES = 32, 64, 8


def sample(policy: Policy) -> list[tuple[Sample, Completion]]:
    sampler = BuiltinSampler(
        policy, StopCriteria((), str), SamplerSettings(micro_batch_tokens=512, parallel_episodes=8)
    )
    prompts = np.random.default_rng(0).integers(3, 250, (SEQUENCES, PROMPT_TOKENS))
    requests = [GenerationRequest(prompt, SamplingParams(NEW_TOKENS), (0, n)) for n, prompt in enumerate(prompts)]

    async def generate_all() -> list[Completion]:
        return await asyncio.gather(*map(sampler.generate, requests))

    loss_mask = np.arange(PROMPT_TOKENS + NEW_TOKENS) >= PROMPT_TOKENS
    completions = zip(prompts, asyncio.run(generate_all()), strict=True)
    return [(Sample(np.concatenate([prompt, c.ids]), loss_mask, experts=c.experts), c) for prompt, c in completions]


@torch.no_grad()
def compare(policy: Policy, rollouts: list[tuple[Sample, Completion]], *, replay: bool) -> tuple[float, float, float]:
    """Return the share of routing decisions that differ, and the mean and the largest gap in log-probability."""
    differs, gaps = [], []
    for rollout, completion in rollouts:
        with policy.routing.recording() as choices:
            logprobs = policy([rollout] if replay else without_routing([rollout]), 1.0).numpy()
        chosen = torch.stack(choices, dim=1)[PROMPT_TOKENS - 1 :].numpy()
        differs.append((np.sort(chosen) != np.sort(completion.experts)).any(-1))
        gaps.append(np.abs(logprobs - completion.logprobs))
    return float(np.mean(differs)), float(np.mean(gaps)), float(np.max(gaps))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", help="a mixture of experts on the fast path")
    files = locate_model(parser.parse_args().model, None)
    tuning = resolve_lora_config(TuningConfig(dtype="bfloat16"), files)
    loaded = load_policy(files, read_model_spec(files, False), tuning, device="cpu", seed=0, longest=256)
    sampled = sample(loaded)
    print("| Learner's routing | Decisions that differ | Mean gap | Largest gap |\n|---|--:|--:|--:|")
    for name, replays in (("Its own", False), ("Replayed", True)):
        share, mean, largest = compare(loaded, sampled, replay=replays)
        print(f"| {name} | {share:.1%} | {mean:.4f} | {largest:.3f} |")
