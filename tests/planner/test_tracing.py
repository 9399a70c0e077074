from unittest.mock import patch

import numpy as np
import pytest
import torch
from torch.profiler import ProfilerActivity, profile
from transformers import AutoConfig

from tests.model_support import make_learner, make_policy
from trimtab.core.records import LearnerConfig, Sample
from trimtab.job.job import ModelRole
from trimtab.models.files import locate_model
from trimtab.planner.trace import queries as q
from trimtab.planner.trace.dry_run import DryRun
from trimtab.planner.trace.tracer import MemoryTracer
from trimtab.recipe.algorithm import OptimizerConfig
from trimtab.recipe.schema import TuningConfig

DEEP = {"num_hidden_layers": 6, "hidden_size": 128, "intermediate_size": 384, "vocab_size": 4096}
SHAPE = q.MicroBatch(40, ((60, 60, 60),))


def dry_run(folder, method="lora", device="cpu", dtype="float32"):
    tuning = TuningConfig(method=method, dtype=dtype, **({} if method == "full" else {"rank": 16, "alpha": 32}))
    files = locate_model(str(folder), None, to_plan=True)
    return DryRun(
        ModelRole("policy", files, tuning, OptimizerConfig(lr=1), LearnerConfig(), False, device, device == "cuda")
    )


def allocator_peak(work):
    """The most that torch's CPU allocator had out, above what it had before. It allocates the kernels' results too."""
    with (
        patch("trimtab.cpu_kernels.allocation._MIN_NUMEL", 2**62),
        profile(activities=[ProfilerActivity.CPU], profile_memory=True) as run,
    ):
        work()
    events = sorted(run.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    return np.cumsum([event.nbytes() for event in events if event.name() == "[memory]"]).max()


@pytest.mark.parametrize(
    ("family", "method", "checkpointing"),
    [("llama", "lora", False), ("llama", "full", True), ("cohere", "full", False)],
)
def test_a_trace_of_a_few_layers_gives_the_real_allocators_peak(tiny, family, method, checkpointing):
    folder = tiny(family, **DEEP)
    traced = dry_run(folder, method).learner_memory(
        q.LearnerQuery(SHAPE, accumulates=True, checkpointing=checkpointing)
    )
    policy = make_policy(folder, method=method)
    learner = make_learner(
        policy, 220 if policy.capabilities.prefix_tree else 300, checkpointing, config=LearnerConfig()
    )
    prompts = np.random.default_rng(0).integers(3, 260, (2, 40))
    rows = [np.concatenate([prompt, np.full(60, member)]) for prompt in prompts for member in range(3)]
    samples = [Sample(ids, np.arange(100) >= 40) for ids in rows]
    real = allocator_peak(lambda: learner.step(samples, lambda outputs, _: (outputs.sum(), {})))
    assert sum(traced.learn.values()) - sum(traced.resting.values()) == pytest.approx(real, rel=0.02)
    assert traced.resting["weights"] == pytest.approx(sum(p.nbytes for p in policy.parameters()), rel=0.001)
    assert traced.learn["gradients"] == sum(p.nbytes for p in policy.trainable().values())


@pytest.mark.slow
@pytest.mark.parametrize("method", ["lora", "full"])
def test_layers_of_two_kinds_extrapolate_to_the_whole_model(tmp_path, method):
    mixed = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "mlp_only_layers": [0, 1, 2]}
    AutoConfig.for_model("qwen3_moe", **DEEP | {"num_hidden_layers": 7, "head_dim": 8} | mixed).save_pretrained("moe")
    few, whole = (dry_run(tmp_path / "moe", method) for _ in range(2))
    del whole._extrapolators[0]
    query = q.LearnerQuery(SHAPE, accumulates=True)
    results = few.learner_memory(query), whole.learner_memory(query)
    for part in ("resting", "learn", "optimizer"):
        extrapolated, expected = (sum(getattr(result, part).values()) for result in results)
        assert extrapolated == pytest.approx(expected, rel=0.001)


def test_each_setting_lowers_the_traced_memory_that_it_should(tiny):
    model = dry_run(tiny(**DEEP), "full", "cuda", "bfloat16")
    plain, recomputed, moved = (
        model.learner_memory(q.LearnerQuery(SHAPE, accumulates=True, checkpointing=checkpointing, offload=offload))
        for checkpointing, offload in [(False, ()), (True, ()), (False, ("activations", "optimizer"))]
    )
    assert max(recomputed.learn["activations"], moved.learn["activations"]) < plain.learn["activations"]
    assert (plain.resting["optimizer"], moved.resting.get("optimizer", 0)) == (12 * model.stats.trainable, 0)
    assert (plain.offloaded_bytes, moved.offloaded_bytes > plain.resting["optimizer"]) == (0, True)


def test_any_function_can_be_traced_and_takes_no_memory():
    with MemoryTracer() as tracer:
        tracer.mark("whole")
        terabyte = torch.empty(2**38)
        del terabyte
        half = torch.empty(2**36) * 2
        view = half[:10]
        del half
    assert tracer.peaks["whole"].total() == 2**40
    assert tracer.live.total() == 2**38
    del view
    assert tracer.live.total() == 0


def test_reading_a_value_that_depends_on_weights_raises():
    with MemoryTracer() as tracer:
        weight, counts = tracer.fake(torch.empty(4, device="meta")), torch.zeros(4)
        assert torch.arange(4).sum().item() == 6
        counts.add_(weight)
        with pytest.raises(RuntimeError):
            counts.nonzero()


def test_a_view_of_a_real_tensor_takes_no_memory_and_a_product_with_one_does():
    real = torch.ones(8, 4)
    with MemoryTracer() as tracer:
        weight = tracer.fake(torch.empty(4, 8, device="meta"))
        results = [(real.T, real.T * weight, torch.cat([real, weight.T])) for _ in range(2)]  # The second is memoized.
        assert results[1][0].sum().item() == 32
    assert [(result.shape, result.stride()) for result in results[1]] == [
        (result.shape, result.stride()) for result in (real.T, real.T * torch.ones(4, 8), torch.cat([real, real]))
    ]
    assert tracer.live["activations"] == 2 * 3 * real.nbytes
