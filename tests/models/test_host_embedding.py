from dataclasses import replace

import pytest
import torch

import trimtab
from tests.model_support import assert_same_gradients, gradients, group_samples, make_policy
from tests.runs_support import small_recipe
from trimtab.models.host_embedding import HostEmbedding, movable_table_bytes, offload_embedding_table
from trimtab.models.kernels import KernelConfig
from trimtab.models.policy import critic_from_policy
from trimtab.training import model_factory, placement


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_table_on_the_host_gives_the_same_logprobs_and_gradients(tiny, dtype):
    moved, stock = (make_policy(tiny("qwen3"), dtype=dtype) for _ in range(2))
    offload_embedding_table(moved)
    actual, expected = (policy(group_samples(), 1.0, checkpointing=True) for policy in (moved, stock))
    (actual.sum() + expected.sum()).backward()
    assert torch.equal(actual, expected)
    assert_same_gradients(gradients(moved.tuned), gradients(stock.tuned))
    assert moved.model.dtype == stock.model.dtype
    saved = sum(p.nbytes for p in stock.parameters()) - sum(p.nbytes for p in moved.parameters())
    assert saved == movable_table_bytes(stock.model, stock.capabilities) > 0


def test_the_table_stays_on_the_host_and_the_model_keeps_its_device(tiny):
    policy = make_policy(tiny("qwen3"))
    policy.kernels = KernelConfig("cuda")
    offload_embedding_table(policy)
    table = policy.model.get_input_embeddings().table
    assert critic_from_policy(policy).model.get_input_embeddings().table is table
    policy.to("meta")
    assert (policy.device.type, policy.model.get_input_embeddings().table.device.type) == ("meta", "cpu")
    assert not policy.kernels.use_graphs


@pytest.mark.parametrize(
    ("family", "tuning"),
    [
        ("llama", {}),
        ("phimoe", {}),
        ("qwen3", {"method": "full"}),
        ("qwen3", {"train_modules": ["embed_tokens"]}),
        ("qwen3", {"targets": ["embed_tokens", "q_proj"]}),
    ],
    ids=["tied", "slow path", "full tuning", "trained", "adapted"],
)
def test_a_table_that_is_tied_or_trained_stays(tiny, family, tuning):
    policy = make_policy(tiny(family), **tuning)
    before = policy.model.get_input_embeddings()
    offload_embedding_table(policy)
    assert policy.model.get_input_embeddings() is before


@pytest.mark.slow
def test_a_run_that_offloads_weights_from_a_card_saves_the_same_adapter(tiny, monkeypatch):
    def train(folder):
        resources = {"offload": ["weights"], "sampling_copy": False}
        recipe = small_recipe(tiny("qwen3"), resources=resources, run={"dir": folder, "steps": 2})
        return (trimtab.train(recipe).model_dir / "adapter_model.safetensors").read_bytes()

    expected, embeddings = train("whole"), []

    def offload(policy):
        offload_embedding_table(policy)
        embeddings.append(type(policy.model.get_input_embeddings()))

    monkeypatch.setattr(model_factory, "offload_embedding_table", offload)
    monkeypatch.setattr(
        placement, "ModelFactory", lambda **f: replace(model_factory.ModelFactory(**f), offloads_to_disk=False)
    )
    assert train("moved") == expected
    assert embeddings == [HostEmbedding]
