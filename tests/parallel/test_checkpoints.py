"""What one layout writes, any other reads."""

import json
import math
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from safetensors.torch import load_file

from tests.model_support import group_samples
from tests.parallel.ranks_support import ALONE, Job, layout, whole_weights
from trimtab.models.safetensors_io import open_tensors

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("ranks")]

SHARDED, MIXED = layout(3, sharding=True), layout(2, tensor=2, sharding=True)


def likelihood(logprobs, _):
    return -logprobs.sum() / 60, {}


def step(learner, seed=0):
    return learner.step(group_samples(seed, prompts=(9,), completions=(6, 3, 4)), likelihood)


def save_while_learning(settings, job, folder):
    """The files are written after the weights have moved on. Gives the weights of both moments."""
    learner = job.build(settings)
    step(learner)
    saved, write = whole_weights(learner), learner.snapshot()
    step(learner, 1)
    with ThreadPoolExecutor() as thread:
        thread.submit(write, folder).result()
    return saved, whole_weights(learner)


def resume(settings, job, folder, copy=None):
    learner = job.build(settings)
    learner.load(folder)
    if copy:
        learner.save(copy)
    step(learner, 1)
    return whole_weights(learner)


def contents(folder, pattern):
    return {path.name: load_file(path) for path in folder.glob(pattern)}


def stored(folder):
    kinds = "weights", "first_moments", "second_moments"
    return {(k, name): read() for k in kinds for name, read in open_tensors([folder / f"{k}.safetensors"]).items()}


@pytest.mark.parametrize(
    "tuning",
    [{"method": "full"}, {"rank": 2, "dtype": "bfloat16"}],
    ids=["full", "lora"],
)
def test_a_checkpoint_passes_through_every_layout_unchanged(pool, tiny, tmp_path, tuning):
    job, layouts = Job(tiny("phi3"), tuning), [MIXED, SHARDED, ALONE, layout(2, tensor=2), layout(2)]
    folders = [tmp_path / str(number) for number in range(len(layouts) + 1)]
    for folder in folders:
        folder.mkdir()
    saved, unbroken = pool.run(MIXED, save_while_learning, job, folders[0])[0]
    assert {path.suffix for path in folders[0].iterdir()} == {".safetensors", ".json"}
    first = stored(folders[0])
    torch.testing.assert_close({n: first["weights", n].to(w.dtype) for n, w in saved.items()}, saved, atol=0, rtol=0)
    for settings, source, copy in zip(layouts, folders, folders[1:], strict=False):
        weights = pool.run(settings, resume, job, source, copy)[-1]
        torch.testing.assert_close(stored(copy), first, atol=0, rtol=0)
        if settings is MIXED or "dtype" not in tuning:
            torch.testing.assert_close(weights, unbroken, atol=0 if settings is MIXED else 2e-4, rtol=0)


def test_eight_bit_moments_resume_exactly_under_their_layout_and_closely_under_another(pool, tiny, tmp_path):
    pytest.importorskip("bitsandbytes")
    job = Job(tiny(hidden_size=64, intermediate_size=256), {"method": "full"}, optimizer={"name": "adamw_8bit"})
    saved, unbroken = pool.run(SHARDED, save_while_learning, job, tmp_path)[0]
    assert any(name.endswith("/scales") for name in load_file(tmp_path / "first_moments.1.safetensors"))
    torch.testing.assert_close(pool.run(SHARDED, resume, job, tmp_path)[0], unbroken, atol=0, rtol=0)
    for name, weight in resume(ALONE, job, tmp_path).items():
        assert (weight - unbroken[name]).norm() < 0.2 * (saved[name] - unbroken[name]).norm()


@pytest.mark.parametrize(
    ("family", "settings", "tuning"),
    [
        ("llama", MIXED, {"method": "full"}),
        ("phimoe", SHARDED, {"method": "full"}),
        ("qwen3_moe", SHARDED, {"rank": 2, "dtype": "bfloat16"}),
        ("gemma3", layout(tensor=2), {"method": "full", "dtype": "bfloat16"}),
        ("qwen2", MIXED, {"rank": 2, "dtype": "bfloat16", "train_modules": ["lm_head"]}),
        ("llama", layout(2), {"rank": 2}),
    ],
)
def test_an_export_from_slices_is_that_of_one_process(pool, tiny, tmp_path, family, settings, tuning):
    def export(settings, folder):
        learner = job.build(settings)
        learner.load(tmp_path)
        learner.export(folder)

    job, ours, theirs = Job(tiny(family), tuning), tmp_path / "ours", tmp_path / "theirs"
    save_while_learning(ALONE, job, tmp_path)
    pool.run(settings, export, ours)
    export(ALONE, theirs)
    assert {path.name for path in ours.iterdir()} == {path.name for path in theirs.iterdir()}
    torch.testing.assert_close(contents(ours, "*.safetensors"), contents(theirs, "*.safetensors"), atol=0, rtol=0)
    for path in theirs.glob("*.json"):
        first, second = (json.loads((folder / path.name).read_text()) for folder in (ours, theirs))
        assert set(first.pop("target_modules", ())) == set(second.pop("target_modules", ()))
        assert first == second


def test_one_ranks_infinite_gradient_is_skipped_by_all(pool, tiny):
    def attempt(settings, job):
        learner = job.build(settings)
        before, factor = whole_weights(learner), math.inf if learner.model.mesh.rank == 1 else 1
        update = learner.step(group_samples(), lambda logprobs, _: (logprobs.sum() * factor, {}))
        torch.testing.assert_close(whole_weights(learner), before, atol=0, rtol=0)
        return update.grad_norm

    for settings in (layout(2), SHARDED):
        assert not any(map(math.isfinite, pool.run(settings, attempt, Job(tiny()))))
