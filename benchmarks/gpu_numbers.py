"""The part of the GPU check that is about right answers."""

import asyncio
import json
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import AutoModelForCausalLM

import trimtab
from benchmarks.random_models import FAST, VOCABULARY, save_tiny
from trimtab.core.records import Completion, Decoding, Knobs, Request, Sample
from trimtab.models.architecture import read_architecture
from trimtab.models.files import locate
from trimtab.models.loading import load_policy
from trimtab.models.policy import Policy
from trimtab.recipe.schema import Tuning
from trimtab.sampler.builtin import BuiltinSampler
from trimtab.sampler.generation import Endings


def fast_against_stock(device: str, dtype: str, families: list[str], folder: Path) -> dict[str, Any]:
    """Both are measured against the stock float32 forward. In bfloat16 ours may be off by 3 times as much as stock."""
    draw = np.random.default_rng(0).integers
    prompts = [draw(3, VOCABULARY - 8, size) for size in (40, 23)]
    sequences = [np.concatenate([p, draw(3, VOCABULARY - 8, size)]) for p in prompts for size in (30, 9, 1)]
    samples = [Sample(ids, np.arange(len(ids)) >= 23) for ids in sequences]
    errors = {}
    for family in families:
        policy = _policy(folder, family, device, dtype)
        ours = _with_gradient(policy.model, policy(samples, 1.0))
        truth, stock = (_stock(folder / family, device, kind, samples) for kind in ("float32", dtype))
        errors[family] = {"ours": _errors(ours, truth), "stock": _errors(stock, truth)}
    passed = all(e["ours"][kind] <= 1e-3 + 3 * e["stock"][kind] for e in errors.values() for kind in e["ours"])
    return {"passed": passed, "errors": errors}


def graphed_against_eager(device: str, dtype: str, families: list[str], folder: Path) -> dict[str, Any]:
    """Rounding can flip a draw, so log-probabilities are compared up to the first token that differs."""
    draw = np.random.default_rng(0).integers
    prompts = [draw(3, VOCABULARY - 8, size) for size in (40, 23, 1, 9, 30)]
    requests = [
        Request(prompt, Decoding(140, 0.8, top_p=0.95), (0, slot, member))
        for slot, prompt in enumerate(prompts)
        for member in range(5)
    ]
    found = {}
    for family in families:
        policy = _policy(folder, family, device, dtype)
        pairs = list(zip(*(_sample(policy, requests, graphs=on) for on in (True, False)), strict=True))
        gaps = []
        for graphed, eager in pairs:
            size = min(len(graphed.ids), len(eager.ids))
            agreed = np.logical_and.accumulate(graphed.ids[:size] == eager.ids[:size])
            gaps += np.abs(graphed.logprobs[:size] - eager.logprobs[:size])[agreed].tolist()
        same = float(np.mean([np.array_equal(graphed.ids, eager.ids) for graphed, eager in pairs]))
        found[family] = {"same_completions": same, "tokens_compared": len(gaps), "logprob_gap": max(gaps)}
    least_same, largest_gap = (0.8, 1e-3) if dtype == "float32" else (0.0, 0.25)
    passed = all(
        f["same_completions"] >= least_same and f["logprob_gap"] < largest_gap and f["tokens_compared"] > 100
        for f in found.values()
    )
    return {"passed": passed, "families": found}


def learns_and_resumes(device: str, folder: Path) -> dict[str, Any]:
    (folder / "rows.jsonl").write_text("".join(json.dumps({"prompt": f"Row {n}"}) + "\n" for n in range(64)))
    (folder / "letters.py").write_text(
        "def share(completion):\n    return sum('a' <= c <= 'z' for c in completion) / 8\n"
    )
    recipe = {
        "model": str(save_tiny(folder / "learner")),
        "data": {"train": "rows.jsonl", "eval": 0.5},
        "reward": "letters.py:share",
        "sampling": {"max_new_tokens": 8},
        "optimizer": {"lr": 0.02},
        "run": {"dir": "run", "steps": 40, "save_every": 2},
        "resources": {"device": device},
    }
    (folder / "recipe.json").write_text(json.dumps(recipe))
    command = [sys.executable, "-m", "trimtab", "train", str(folder / "recipe.json")]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
        while process.poll() is None and not any(folder.glob("run/checkpoints/step-*")):
            time.sleep(0.01)
        process.kill()
    killed_at = json.loads((folder / "run/summary.json").read_bytes())["steps"]
    result = trimtab.train(folder / "recipe.json")
    lines = [json.loads(line) for line in (result.dir / "metrics.jsonl").read_bytes().splitlines()]
    resumed = 0 < killed_at < 40 and [line["step"] for line in lines] == list(range(1, 41))
    return {
        "passed": resumed and result.eval_after > result.eval_before + 0.2,
        "killed_at": killed_at,
        "before": result.eval_before,
        "after": result.eval_after,
        "logprob_gap": max(line["logprob_gap"] or 0 for line in lines),
    }


def _policy(folder: Path, family: str, device: str, dtype: str) -> Policy:
    assert family in FAST
    files = locate(str(save_tiny(folder / family, family)), None)
    tuning = Tuning(method="full", dtype=dtype)
    return load_policy(files, read_architecture(files, False), tuning, device=device, seed=0, longest=256)


def _stock(folder: Path, device: str, dtype: str, samples: list[Sample]) -> tuple[torch.Tensor, torch.Tensor]:
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype, attn_implementation="eager").to(device)
    parts = []
    for sample in samples:
        ids, mask = (torch.from_numpy(array).to(device) for array in (sample.ids, sample.loss_mask))
        logprobs = model(input_ids=ids[None]).logits[0, :-1].float().log_softmax(-1)
        parts.append(logprobs.gather(-1, ids[1:, None])[mask[1:], 0])
    return _with_gradient(model, torch.cat(parts))


def _with_gradient(model: Any, logprobs: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    logprobs.mean().backward()
    return logprobs.detach(), torch.cat([p.grad.flatten().float() for p in model.parameters() if p.grad is not None])


def _errors(found: tuple[torch.Tensor, torch.Tensor], truth: tuple[torch.Tensor, torch.Tensor]) -> dict[str, float]:
    return {
        "logprobs": (found[0] - truth[0]).abs().max().item(),
        "gradient": ((found[1] - truth[1]).norm() / truth[1].norm()).item(),
    }


def _sample(policy: Policy, requests: list[Request], *, graphs: bool) -> list[Completion]:
    sampler = BuiltinSampler(policy, Endings({2, 5}, str), Knobs(policy.device.type, 512, False, 20), graphs=graphs)

    async def sample_all() -> list[Completion]:
        return await asyncio.gather(*map(sampler.generate, requests))

    return asyncio.run(sample_all())
