"""The planner's count of a worker's tensors, against what real ranks take."""

import ctypes
import re
import sys
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import trimtab
from tests.parallel.ranks_support import Job, Pool, layout
from trimtab.core.records import LearnerConfig, Sample
from trimtab.planner.prediction import Predictor
from trimtab.training.resolve import job_to_plan

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")]

SHAPE = {"num_hidden_layers": 4, "hidden_size": 256, "intermediate_size": 1024, "head_dim": 64, "vocab_size": 16384}
MIXTURE = {"family": "qwen3_moe", "num_experts": 16, "num_experts_per_tok": 4, "moe_intermediate_size": 256}
PROMPT, NEW, GROUP = 100, 100, 4
MMAP_THRESHOLD = -3


@pytest.fixture(scope="module")
def pool(tmp_path_factory):
    """Other tests would leave gaps in its heap."""
    with closing(Pool(tmp_path_factory.mktemp("rendezvous"))) as pool:
        yield pool


def resident(field):
    return 1024 * int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1])


def growth_in_a_step(settings, job):
    """Each tensor gets pages of its own, so that resident memory follows the live ones."""
    libc = ctypes.CDLL(None)
    libc.mallopt(MMAP_THRESHOLD, 2**14)
    learner = job.build(settings)
    prompts = np.random.default_rng(0).integers(
        3, 250, (settings.dims.workers // settings.dims.sequence_parallel // settings.dims.tensor_parallel * 2, PROMPT)
    )
    rows = [np.concatenate([prompt, np.full(NEW, member)]) for prompt in prompts for member in range(GROUP)]
    samples = [Sample(ids, np.arange(len(ids)) >= PROMPT) for ids in rows]
    for _ in range(2):  # The first warms up the libraries.
        libc.malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")
        before = resident("VmRSS")
        learner.step(samples, lambda outputs, _: (outputs.sum(), {}))
    return resident("VmHWM") - before


@pytest.mark.parametrize(
    ("method", "tied", "split"),
    [
        ("full", True, {"data": 2, "sharding": True}),
        ("lora", False, {"data": 2, "sharding": True, "checkpointing": True}),
        ("lora", False, {"sequence": 2}),
        ("full", False, {"tensor": 2}),
        ("full", False, {"sequence": 2, "tensor": 2, "sharding": True}),
        ("full", False, {"data": 2, "expert_parallel": 2}),
        ("lora", False, {"data": 2, "expert_parallel": 2, "sharding": True, "checkpointing": True}),
    ],
)
def test_a_step_takes_what_the_planner_counts(pool, tiny, recipe, method, tied, split):
    model = MIXTURE if "expert_parallel" in split else {}
    folder = tiny(**SHAPE, **model, tie_word_embeddings=tied, num_attention_heads=4, num_key_value_heads=2)
    sections = {
        "algorithm": {"rows_per_step": 2 * split.get("data", 1), "group_size": GROUP},
        "sampling": {"max_new_tokens": NEW},
    }
    job = job_to_plan(trimtab.Recipe(**recipe(model=str(folder), tuning={"method": method}, **sections)), "cpu")
    job = replace(job, row_stats=replace(job.row_stats, prompts=[PROMPT], shared_prefix=0))
    settings = layout(budget=PROMPT + GROUP * NEW, **split)
    predictor = Predictor.of(job).on(settings.dims)
    memory = predictor.models.memory(predictor.work, settings)
    counted = max(sum(memory.learn.values()), sum(memory.optimizer.values())) - sum(memory.resting.values())
    measured = max(pool.run(settings, growth_in_a_step, Job(folder, {"method": method}, config=LearnerConfig())))
    assert 0.95 < counted / measured < 1.15  # FSDP2's buffers are added to the fullest moment, wherever that is.
