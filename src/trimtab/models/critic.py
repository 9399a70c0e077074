"""PPO's value model: a language model's backbone under a head that gives one number."""

import copy
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from trimtab.core.errors import InputError
from trimtab.core.records import Sample
from trimtab.models.families import Capabilities
from trimtab.models.kernels import Kernels
from trimtab.models.policy import Policy


class Critic(Policy):
    """Its output for a token is the value of the state in which that token was chosen."""

    def __init__(self, tuned: Any, *, capabilities: Capabilities, kernels: Kernels | None = None) -> None:
        super().__init__(tuned, capabilities=capabilities, kernels=kernels)
        if (head := self.model.get_output_embeddings()) is None:
            raise InputError("algorithm.critic.model: the model has no output layer to put a value head beside.")
        embeddings = set(self.model.get_input_embeddings().parameters())
        for weight in set(head.parameters()) - embeddings:
            weight.requires_grad = False
        # Zeros, so that the first advantages come from the rewards alone.
        self.value_weight = nn.Parameter(torch.zeros(1, head.weight.shape[-1], device=self.device))
        self.value_bias = nn.Parameter(torch.zeros(1, device=self.device))

    def trainable(self) -> dict[str, nn.Parameter]:
        return super().trainable() | {"value_weight": self.value_weight, "value_bias": self.value_bias}

    def forward(
        self, samples: Sequence[Sample], temperature: float, *, checkpointing: bool = False, entropy: bool = False
    ) -> Tensor:
        states = self.states(samples, checkpointing=checkpointing).float()
        return nn.functional.linear(states, self.value_weight, self.value_bias).squeeze(-1)


def twin_of(policy: Policy) -> Critic:
    """A critic that starts as the policy does, and shares whatever of it is frozen."""
    frozen = [*(p for p in policy.tuned.parameters() if not p.requires_grad), *policy.tuned.buffers()]
    tuned = copy.deepcopy(policy.tuned, {id(tensor): tensor for tensor in frozen})
    critic = Critic(tuned, capabilities=policy.capabilities, kernels=policy.kernels)
    if policy.tower and policy.tower.frozen:
        critic.tower = policy.tower
    return critic
