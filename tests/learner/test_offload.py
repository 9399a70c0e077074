from pathlib import Path

import numpy as np
import pytest
import torch

from tests.model_support import group_samples, make_learner, make_policy
from trimtab.core.records import LearnerConfig
from trimtab.learner.offload import DiskStore, make_host_store

PARTS = ("activations", "optimizer", "weights")


def trained(folder, tuning, options, offload=(), make_store=None):
    """The weights and the reference's scores after two updates with a checkpoint between, and what was moved."""
    moved, samples = [], group_samples(completions=(12, 5))

    def make_counting_store():
        store = make_store()
        return lambda tensor: moved.append(tensor.nbytes) or store(tensor)

    for resumed in (False, True):
        policy, config = make_policy(folder, **tuning), LearnerConfig(keep_reference=True)
        learner = make_learner(policy, 25, offload=offload, make_store=make_counting_store, config=config, **options)
        if resumed:
            learner.load(Path())
        learner.step(samples, lambda logprobs, _: (-logprobs.sum() / 60, {}))
        learner.save(Path())
    return dict(learner.weights()), np.concatenate(learner.score(samples, reference=True)), moved


@pytest.mark.parametrize(
    ("family", "tuning", "options", "choices"),
    [
        ("llama", {}, {}, [(part,) for part in PARTS]),
        ("cohere", {"dtype": "bfloat16"}, {"checkpointing": True}, [PARTS]),
        ("gemma2", {"method": "full"}, {"name": "adamw_8bit", "weight_decay": 0.1}, [PARTS]),
        ("llama", {"method": "qlora", "dtype": "float16"}, {}, [PARTS]),
    ],
)
def test_offloading_changes_no_bit(tiny, tmp_path, family, tuning, options, choices):
    if "name" in options or tuning.get("method") == "qlora":
        pytest.importorskip("bitsandbytes")
    weights, scores, moved = trained(tiny(family), tuning, options)
    assert not moved
    for offload in choices:
        for make_store in (make_host_store, lambda: DiskStore(tmp_path)):
            found, reference, moved = trained(tiny(family), tuning, options, offload, make_store)
            assert moved
            torch.testing.assert_close(found, weights, atol=0, rtol=0)
            np.testing.assert_array_equal(reference, scores)


def test_a_tensor_comes_back_with_its_strides(tmp_path):
    """CUDA's memory-efficient attention takes those of its saved output for granted."""
    output = torch.randn(1, 5, 3, 8).transpose(1, 2)
    for store in (make_host_store(), DiskStore(tmp_path)):
        torch.testing.assert_close(store(output).get(), output, atol=0, rtol=0, check_stride=True)
