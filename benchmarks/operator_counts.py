"""Counts the calls and the bytes of a decoding step and of a learning step on a GPU. It needs no GPU.

python -m benchmarks.operator_counts

The real sampler and learner run Qwen2.5-1.5B on fake tensors, in bfloat16 with LoRA, for 8 prompts of 128 tokens with
8 completions of 1,024 tokens each. A call is a Triton kernel, or an operator that is neither a view nor a bare
allocation. Its bytes are those that it reads and writes, as if the GPU had no cache. These are counts, not speeds.
"""

import argparse
import copy
import math
import tempfile
import warnings
from collections import Counter, deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils import clip_grad
from torch.utils._pytree import tree_leaves
from transformers import AutoConfig

from benchmarks.gpu_workloads import GROUP_SIZE, QWEN25_1_5B
from trimtab.algorithms.grpo import Grpo
from trimtab.core.fast_paths import PATHS
from trimtab.core.patching import replaced_attribute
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
from trimtab.core.settings import LearnerSettings, SamplerSettings
from trimtab.gpu_kernels import attention, layers, logits
from trimtab.job.defaults import resolve_lora_config
from trimtab.learner.learner import LocalLearner
from trimtab.learner.schedule import LRSchedule
from trimtab.models.files import locate_model
from trimtab.models.kernels import KernelConfig
from trimtab.models.loading import make_policy, tuned_skeleton
from trimtab.models.policy import Policy
from trimtab.models.spec import read_model_spec
from trimtab.planner.trace.tracer import MemoryTracer
from trimtab.recipe.algorithm import AlgorithmConfig, OptimizerConfig
from trimtab.recipe.schema import TuningConfig
from trimtab.rollout.batches import to_sample
from trimtab.sampler import kv_cache
from trimtab.sampler.engine import ContinuousBatchingEngine
from trimtab.sampler.sequence import SequenceState, StopCriteria

PROMPTS, PROMPT_TOKENS, NEW_TOKENS = 8, 128, 1024
MICRO_BATCH_TOKENS = PROMPT_TOKENS + GROUP_SIZE * NEW_TOKENS
"""One group per micro-batch, which is what the planner chooses on an H100."""
UNFUSED = ("joined_projections", *(name for name, path in PATHS.items() if path.is_triton))

_NOT_CALLS = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided", "_unsafe_view"}
_READ_ONLY_WHAT_THEY_RETURN = {"embedding", "index_select", "gather", "index"}
_TOUCH_ONLY_WHAT_THEY_ARE_GIVEN = {"index_put_", "index_add_", "scatter_add_"}
_READ_NO_TEMPLATE = {"new_zeros", "zeros_like", "ones_like", "full_like", "copy_", "fill_", "zero_", "_foreach_copy_"}


@dataclass
class Counts:
    """Calls and bytes, by the name of the operator or the kernel."""

    calls: Counter[str] = field(default_factory=Counter)
    bytes: Counter[str] = field(default_factory=Counter)

    def add(self, name: str, size: int) -> None:
        self.calls[name] += 1
        self.bytes[name] += size


class CountingTracer(MemoryTracer):
    """Runs operators on fake tensors, and adds each to `counts`."""

    counts: Counts | None = None
    cached_tokens = 0
    """The tokens that each sequence has in the KV cache, after its prompt."""

    @contextmanager
    def counting(self) -> Iterator[Counts]:
        with ExitStack() as stack:
            for module in (attention, layers, logits):
                stack.enter_context(replaced_attribute(module, "launch_kernel", self._count_kernel))
            # These two take a shorter way on a GPU than on the fake tensors, which claim to be on the CPU.
            stack.enter_context(
                replaced_attribute(kv_cache, "_float32_bmm", lambda *pair: torch.bmm(*pair, torch.float32))
            )
            stack.enter_context(replaced_attribute(clip_grad, "_has_foreach_support", lambda *_: True))
            stack.enter_context(replaced_attribute(self, "counts", counts := Counts()))
            yield counts

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = super().__torch_dispatch__(operator, types, args, kwargs)
        name = operator._schema.name.partition("::")[2]
        if self.counts and not (operator.namespace == "prim" or operator.is_view or name in _NOT_CALLS):
            self.counts.add(name, _operator_bytes(name, args, kwargs or {}, result))
        return result

    def _count_kernel(self, name: str, _grid: Any, *arguments: Any, **constants: Any) -> None:
        assert self.counts
        size = _bytes(arguments)
        if name.startswith("attention."):
            size = _attention_bytes(name, arguments, constants, self.cached_tokens)
        self.counts.add(name, size)


def count_steps(shape: dict[str, Any], paths_off: tuple[str, ...] = ()) -> tuple[Counts, Counts]:
    """Return the counts of a decoding step, averaged over the completions' length, and those of a learning step."""
    with tempfile.TemporaryDirectory() as folder:
        AutoConfig.for_model("qwen2", **shape).save_pretrained(folder)
        files = locate_model(folder, None, to_plan=True)
        spec = read_model_spec(files, False, paths_off)
        skeleton = tuned_skeleton(files, spec, resolve_lora_config(TuningConfig(dtype="bfloat16"), files))
    tracer = CountingTracer()
    fakes: dict[int, Any] = {id(buffer): tracer.fake(buffer) for buffer in skeleton.buffers()}
    fakes |= {id(p): nn.Parameter(tracer.fake(p), p.requires_grad) for p in skeleton.parameters()}
    tuned = copy.deepcopy(skeleton, fakes)
    with tracer, warnings.catch_warnings(action="ignore"):
        kernels = KernelConfig("cuda", flash=True, triton=True)
        policy = make_policy(tuned, spec, PROMPT_TOKENS + NEW_TOKENS, "policy", kernels)
        settings = LearnerSettings(micro_batch_tokens=MICRO_BATCH_TOKENS)
        learner = LocalLearner(policy, LRSchedule(OptimizerConfig(lr=1e-6)), settings, LearnerConfig())
        return _count_decoding(tracer, policy), _count_learning(tracer, learner)


@torch.no_grad()
def _count_decoding(tracer: CountingTracer, policy: Policy) -> Counts:
    requests = [GenerationRequest(np.full(PROMPT_TOKENS, n), SamplingParams(NEW_TOKENS), (n,)) for n in range(PROMPTS)]
    sequences = [SequenceState(request, StopCriteria((), str)) for request in requests for _ in range(GROUP_SIZE)]
    settings = SamplerSettings(micro_batch_tokens=MICRO_BATCH_TOKENS, parallel_episodes=len(sequences))
    engine = ContinuousBatchingEngine(policy, settings, graphs=True)
    engine.refresh()
    # In real inference mode, a dispatch mode would see `linear` and `reshape` before they become calls and views.
    step = ContinuousBatchingEngine.step.__wrapped__  # type: ignore[attr-defined]
    with replaced_attribute(torch, "is_inference_mode_enabled", lambda: True):
        step(engine, deque(sequences))
        positions = range(NEW_TOKENS // 32, NEW_TOKENS, NEW_TOKENS // 16)
        with tracer.counting() as totals:
            for tracer.cached_tokens in positions:
                for sequence in sequences:
                    sequence.ids = [0] * (tracer.cached_tokens - sequence.num_in_flight)
                step(engine, deque())
    engine.release()
    return Counts(*(Counter({name: n // len(positions) for name, n in by.items()}) for by in vars(totals).values()))


def _count_learning(tracer: CountingTracer, learner: LocalLearner) -> Counts:
    def episode(prompt: int, member: int) -> Episode:
        zeros = np.zeros(NEW_TOKENS, np.float32)
        completion = Completion(np.full(NEW_TOKENS, member), zeros, zeros, "length")
        return Episode(Task("", "", {}, {}), [], "", np.full(PROMPT_TOKENS, prompt), completion, float(member))

    groups = [[episode(prompt, member) for member in range(GROUP_SIZE)] for prompt in range(PROMPTS)]
    batch = Batch([Group(group, list(map(to_sample, group))) for group in groups], {})
    with tracer.counting() as counts:
        Grpo(AlgorithmConfig(), NEW_TOKENS).update(batch, Learners(learner))
    return counts


def _bytes(values: Any) -> int:
    """A broadcast dimension is read once."""
    tensors = (leaf for leaf in tree_leaves(values) if isinstance(leaf, Tensor))
    return sum(
        t.element_size() * math.prod(n for n, step in zip(t.shape, t.stride(), strict=True) if step) for t in tensors
    )


def _operator_bytes(name: str, args: Any, kwargs: dict[str, Any], result: Any) -> int:
    if name in _READ_ONLY_WHAT_THEY_RETURN:
        return 2 * _bytes(result) + _bytes(args[1:])
    if name in _TOUCH_ONLY_WHAT_THEY_ARE_GIVEN:
        return _bytes(args[1:]) + 2 * _bytes(args[-1])
    reads = args[1:] if name in _READ_NO_TEMPLATE or kwargs.get("beta") == 0 else args
    written = args[:4] if name == "_fused_adamw_" else args[0] if name.endswith("_") else result
    return _bytes(reads) + _bytes(written)


def _attention_bytes(name: str, arguments: Any, constants: dict[str, Any], own: int) -> int:
    """These kernels get the KV cache by its address, and touch as much as the lengths say."""
    step, key_bytes = constants["STEP"], 2 * 2 * constants["KV_HEADS"] * constants["WIDTH"]
    part_bytes = _bytes(arguments[1:3] if name.endswith("merge_parts") else arguments[:2]) // constants["PARTS"]

    def num_parts(length: int, splits: int) -> int:
        return math.ceil(length / (math.ceil(length / (splits * step)) * step))

    prefix, sequences = PROMPT_TOKENS - 1, PROMPTS * GROUP_SIZE
    if name.endswith("merge_parts"):
        splits = constants["PREFIX_SPLITS"]
        parts = num_parts(prefix, splits) + num_parts(own, constants["PARTS"] - splits)
        return parts * part_bytes + _bytes((arguments[0], arguments[3:12])) + sequences * key_bytes
    slots, length = (PROMPTS, prefix) if constants["MEMBERS"] > 1 else (sequences, own)
    readers = math.ceil(constants["MEMBERS"] * constants["GROUP"] / constants["BLOCK_ROWS"])
    parts = num_parts(length, constants["SPLITS"])
    return readers * slots * length * key_bytes + parts * (part_bytes + _bytes(arguments[2]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--by-operator", action="store_true", help="also list each operator's calls and bytes")
    options = parser.parse_args()
    print("| Kernels | Decoding calls | Decoding GB | Learning calls | Learning TB |\n|---|--:|--:|--:|--:|")
    for title, paths_off in (("Fused", ()), ("Stock operators", UNFUSED)):
        decoding, learning = count_steps(QWEN25_1_5B, paths_off)
        cells = [f"{decoding.calls.total():,}", f"{decoding.bytes.total() / 1e9:.2f}"]
        cells += [f"{learning.calls.total():,}", f"{learning.bytes.total() / 1e12:.2f}"]
        print(f"| {title} | {' | '.join(cells)} |")
        for counts in (decoding, learning) if options.by_operator else ():
            print(
                *(f"  {counts.calls[n]:6,} {size / 1e6:12,.0f} MB {n}" for n, size in counts.bytes.most_common()),
                sep="\n",
                end="\n\n",
            )


if __name__ == "__main__":
    main()
