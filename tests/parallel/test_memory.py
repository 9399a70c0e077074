import gc
import re
import sys
import weakref
from pathlib import Path

import pytest
import torch
from torch.distributed.tensor import DTensor

from tests.model_support import group_samples
from tests.parallel.ranks_support import ALONE, Job, layout
from trimtab.hardware.memory import trim_heap

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("ranks")]


def live_storages():
    """Of every tensor in the process, so that a copy which something forgot counts too."""
    gc.collect()
    tensors = (item for item in gc.get_objects() if type(item) in (torch.Tensor, torch.nn.Parameter, DTensor))
    return {(item._local_tensor if type(item) is DTensor else item).untyped_storage() for item in tensors}


def held_between_steps(settings, job):
    gc.freeze()
    try:
        learner, samples = job.build(settings), group_samples(prompts=(3,), completions=(2, 2))
        learner.step(samples, lambda logprobs, _: (logprobs.sum(), {}))
        learner.score(samples, reference=True)
        return sum(storage.nbytes() for storage in live_storages())
    finally:
        if settings is ALONE:
            gc.unfreeze()


@pytest.mark.parametrize("tuning", [{"method": "full"}, {"method": "lora", "dtype": "bfloat16"}, {"method": "qlora"}])
def test_each_of_two_sharded_learners_holds_at_most_55_percent(pool, tiny, tuning):
    if tuning["method"] == "qlora":
        pytest.importorskip("bitsandbytes")
    job = Job(tiny(hidden_size=128, intermediate_size=256), tuning)
    whole = held_between_steps(ALONE, job)
    shares = [held / whole for held in pool.run(layout(2, sharding=True), held_between_steps, job)]
    # A single process also has the sampler's copy of LoRA, beside its joined projections.
    assert all(0.42 <= share <= 0.55 for share in shares), shares


def test_a_learner_that_is_dropped_frees_its_model(pool, tiny):
    def is_freed(settings, job):
        learner = job.build(settings)
        learner.step(group_samples(prompts=(3,), completions=(2,)), lambda logprobs, _: (logprobs.sum(), {}))
        weights = [weakref.ref(weight) for weight in learner.model.policy.parameters()]
        del learner
        gc.collect()
        return not any(weight() is not None for weight in weights)

    assert all(pool.run(layout(2, sharding=True), is_freed, Job(tiny())))


def growth_while_loading(settings, small, large):
    def status(key):
        return 1024 * int(re.search(rf"{key}:\s*(\d+)", Path("/proc/self/status").read_text())[1])

    small.build(settings)
    trim_heap()
    Path("/proc/self/clear_refs").write_text("5")
    before = status("VmRSS")
    large.build(settings)
    return status("VmHWM") - before


@pytest.mark.skipif(sys.platform != "linux", reason="It reads the kernel's record of peak memory.")
def test_no_rank_holds_the_whole_model_while_it_loads(pool, tiny):
    folder = tiny(hidden_size=256, intermediate_size=2048, num_hidden_layers=16)
    jobs = [Job(item, {"rank": 1}) for item in (tiny(), folder)]
    size = (folder / "model.safetensors").stat().st_size
    shares = [grown / size for grown in pool.run(layout(4, sharding=True), growth_while_loading, *jobs)]
    assert max(shares) < 0.6
