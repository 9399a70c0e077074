"""Keeps a frozen embedding table in host memory while the rest of the model is on a GPU.

A forward pass reads one embedding per token, so little has to be copied. For an 8B model this frees about
1 GiB of GPU memory, which under QLoRA on 8 GB is most of the room for activations and the KV cache.
"""

from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from trimtab.hardware.devices import release_cached_memory
from trimtab.models.families import Capabilities
from trimtab.models.policy import Policy


class HostEmbedding(nn.Module):
    """An embedding layer that looks tokens up on the host, and returns the result on the tokens' device."""

    def __init__(self, embedding: nn.Embedding) -> None:
        super().__init__()
        self.table = embedding.weight.detach().cpu()
        """It is neither a parameter nor a buffer, so it never follows the model to a device."""
        # transformers takes a model's device and dtype from its first parameter, which this one replaces.
        self.weight = nn.Parameter(embedding.weight.new_empty(0, embedding.embedding_dim), requires_grad=False)

    def __deepcopy__(self, memo: dict[int, Any]) -> "HostEmbedding":
        return self  # A critic that is copied from the policy shares the table, which never changes.

    def forward(self, ids: Tensor) -> Tensor:
        return nn.functional.embedding(ids.cpu(), self.table).to(ids.device)


def movable_table_bytes(model: Any, capabilities: Capabilities) -> int:
    """Return the size of the embedding table if it can move to the host, and otherwise zero.

    It must be frozen, have no adapter, and not be tied to the LM head. A model on the slow path may read the table
    directly, so its table stays.
    """
    if not capabilities.host_embedding or type(embedding := model.get_input_embeddings()) is not nn.Embedding:
        return 0
    uses = sum(weight is embedding.weight for _, weight in model.named_parameters(remove_duplicate=False))
    return 0 if uses > 1 or embedding.weight.requires_grad else embedding.weight.nbytes


def offload_embedding_table(policy: Policy) -> None:
    """Move the policy's table to the host, if it can move. Call it before a sampler is built on the policy."""
    if not movable_table_bytes(policy.model, policy.capabilities):
        return
    policy.model.set_input_embeddings(HostEmbedding(policy.model.get_input_embeddings()))
    # A CUDA graph cannot record a lookup on the host.
    policy.kernels = replace(policy.kernels, paths_off=(*policy.kernels.paths_off, "graphed_decoding"))
    release_cached_memory(policy.device.type)
