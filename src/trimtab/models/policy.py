"""A model as training sees it: samples in, the log-probabilities of their learned tokens out."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from trimtab.core.errors import InputError
from trimtab.core.records import Ids, ModelInput, Sample
from trimtab.models.attention import AttentionBackend, TreeAttention
from trimtab.models.compiled_layers import use_kernels
from trimtab.models.families import Capabilities
from trimtab.models.kernels import KernelConfig
from trimtab.models.lm_head import find_output_layer, pick_logprobs
from trimtab.models.packing import PackedSequence, image_lookahead, pack_sequences, to_packed
from trimtab.models.submodules import get_decoder, transformer_layers
from trimtab.models.vision_encoder import VisionEncoder, image_rules, stock_inputs


class Policy(nn.Module):
    """It stays in evaluation mode, which is what keeps dropout off."""

    def __init__(self, tuned: Any, *, capabilities: Capabilities, kernels: KernelConfig | None = None) -> None:
        super().__init__()
        self.tuned = tuned.eval()
        """A transformers model, or peft's wrapper around one."""
        self.capabilities = capabilities
        self.kernels = kernels or KernelConfig.of(self.device)
        if capabilities.compiled_layers and self.kernels.use_cpu_kernels and self.kernels.allows("fused_layers"):
            use_kernels(self.model)
        chunked = self.kernels.allows("chunked_lm_head")
        self.lm_head = find_output_layer(self.model, capabilities) if chunked else None
        """None if the model's own logits are used, those of a whole micro-batch at once."""
        self.image_rules = image_rules(self.model.config)
        self.vision_encoder = VisionEncoder(self.model) if capabilities.vision_encoder else None

    @property
    def model(self) -> Any:
        """The transformers model, with any adapter's layers in it."""
        return self.tuned.get_base_model() if self.has_adapter else self.tuned

    @property
    def has_adapter(self) -> bool:
        return hasattr(self.tuned, "get_base_model")

    @property
    def device(self) -> torch.device:
        return self.model.device

    @property
    def can_make_sampling_copy(self) -> bool:
        """Whether the sampler may make a packed copy. In 16 bits, folding LoRA in would round most of it away."""
        return (
            self.kernels.allows("sampling_copy")
            and self.device.type == "cpu"
            and self.model.dtype == torch.float32
            and torch.backends.mkldnn.is_available()
            and torch.backends.cpu.get_cpu_capability().startswith("AVX")
        )

    def trainable(self) -> dict[str, nn.Parameter]:
        return {name: parameter for name, parameter in self.tuned.named_parameters() if parameter.requires_grad}

    def forward(
        self, samples: Sequence[Sample], temperature: float, *, checkpointing: bool = False, entropy: bool = False
    ) -> Tensor:
        """For the tokens under the loss masks, sample after sample. It reads no computed value, so it can be traced."""
        targets = self._tensor(np.concatenate([sample.ids[1:][sample.loss_mask[1:]] for sample in samples]))
        states = self.states(samples, checkpointing=checkpointing, logits=self.lm_head is None)
        if self.lm_head is None:
            return pick_logprobs(states.float(), targets, temperature, entropy=entropy)
        return self.lm_head.logprobs(states, targets, temperature, self.kernels.chunk_logits, entropy=entropy)

    def states(self, samples: Sequence[Sample], *, checkpointing: bool, logits: bool = False) -> Tensor:
        """What the output layer is given to predict each learned token; on the slow path, its `logits` if asked."""
        inputs = [ModelInput(sample.ids[:-1], sample.images) for sample in samples]
        predictors = [np.flatnonzero(sample.loss_mask[1:]) for sample in samples]
        with gradient_checkpointing(self.model if checkpointing and torch.is_grad_enabled() else nn.Identity()):
            is_packed = self.capabilities.prefix_tree
            states, paths = self._packed(inputs) if is_packed else self._padded(inputs, logits=logits)
        rows = np.concatenate([path[places] for path, places in zip(paths, predictors, strict=True)])
        return states.index_select(0, self._tensor(rows))

    def run_packed(self, row: PackedSequence, layout: AttentionBackend) -> Tensor:
        """Hidden states [tokens, width]."""
        return run_packed(get_decoder(self.model), self.vision_encoder, row, layout, self.device)

    def _packed(self, inputs: Sequence[ModelInput]) -> tuple[Tensor, list[Ids]]:
        tree, row = pack_sequences([to_packed(sequence, self.image_rules) for sequence in inputs])
        layout = TreeAttention(tree.branches, self.device, self.kernels, image_lookahead(row, self.image_rules))
        return self.run_packed(row, layout), tree.paths

    def _padded(self, sequences: Sequence[ModelInput], *, logits: bool) -> tuple[Tensor, list[Ids]]:
        """The stock forward pass, over one padded batch. Sequences with images go through it one at a time."""
        inputs = [sequence.ids for sequence in sequences]
        if any(sequence.images for sequence in sequences):
            states = []
            for sequence in sequences:
                with stock_inputs(self.model, sequence) as arguments:
                    states.append(self._stock_forward(arguments, logits=logits))
            ends = np.cumsum([len(row) for row in inputs])
            return torch.cat(states), np.split(np.arange(ends[-1]), ends[:-1])
        width = max(map(len, inputs))
        ids = self._tensor(np.stack([np.pad(row, (0, width - len(row)), mode="edge") for row in inputs]))
        paths = [number * width + np.arange(len(row)) for number, row in enumerate(inputs)]
        # The padding is on the right, where no real token can see it, so it needs no mask.
        return self._stock_forward({"input_ids": ids, "attention_mask": torch.ones_like(ids)}, logits=logits), paths

    def _stock_forward(self, arguments: Mapping[str, Tensor], *, logits: bool) -> Tensor:
        """[tokens, width]: the logits, or else what the LM head would be given."""
        forward = partial(self.model, **arguments, use_cache=False)
        if logits:
            return forward().logits.flatten(0, 1)
        seen: list[Tensor] = []

        def intercept(_: nn.Module, arguments: tuple[Tensor, ...]) -> tuple[Tensor]:
            seen.append(arguments[0])
            return (arguments[0][:1, :1].detach(),)

        with self.model.get_output_embeddings().register_forward_pre_hook(intercept):
            forward()
        return seen[0].flatten(0, 1)

    def _tensor(self, array: Ids) -> Tensor:
        return torch.from_numpy(array).to(self.device)


@contextmanager
def gradient_checkpointing(model: nn.Module) -> Iterator[None]:
    """Recompute each layer in the backward pass. transformers' own switch works only with dropout on."""
    layers = transformer_layers(model)
    for layer in layers:
        layer.forward = partial(checkpoint, layer.forward, use_reentrant=False, preserve_rng_state=False)
    try:
        yield
    finally:
        for layer in layers:
            del layer.forward


class CriticModel(Policy):
    """Its output for a token is the value of the state in which that token was chosen."""

    def __init__(self, tuned: Any, *, capabilities: Capabilities, kernels: KernelConfig | None = None) -> None:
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


def critic_from_policy(policy: Policy) -> CriticModel:
    """A critic that starts as the policy does, and shares whatever of it is frozen."""
    frozen = [*(p for p in policy.tuned.parameters() if not p.requires_grad), *policy.tuned.buffers()]
    tuned = copy.deepcopy(policy.tuned, {id(tensor): tensor for tensor in frozen})
    critic = CriticModel(tuned, capabilities=policy.capabilities, kernels=policy.kernels)
    if policy.vision_encoder and policy.vision_encoder.frozen:
        critic.vision_encoder = policy.vision_encoder
    return critic


def run_decoder(decoder: nn.Module, positions: Tensor, layout: AttentionBackend, **inputs: Tensor) -> Tensor:
    """`input_ids` [tokens] or `inputs_embeds` [tokens, width] → hidden states [tokens, width]."""
    batch = {name: tensor[None] for name, tensor in inputs.items()}
    output = decoder(**batch, position_ids=positions.unsqueeze(-2), use_cache=False, trimtab_attention=layout)
    return output.last_hidden_state.squeeze(0)


def run_packed(
    decoder: Any,
    vision_encoder: VisionEncoder | None,
    row: PackedSequence,
    layout: AttentionBackend,
    device: torch.device,
) -> Tensor:
    ids, positions = (torch.from_numpy(array).to(device) for array in (row.ids.clip(0), row.positions))
    if not row.images:
        return run_decoder(decoder, positions, layout, input_ids=ids)
    assert vision_encoder is not None, "Rows with images are refused for a model that takes none."
    found = [vision_encoder.embeddings(image, device) for image in row.images.values()]
    starts = dict(zip(row.images, accumulate((part.shape[1] for part in found), initial=0), strict=False))
    where = np.flatnonzero(row.ids < 0)
    sources = np.array([starts[key] for key in row.ids[where]]) + row.parts[where]
    places = torch.from_numpy(where).to(device)
    embeddings = decoder.get_input_embeddings()(ids)
    first, *deeper = torch.cat(found, dim=1).index_select(1, torch.from_numpy(sources).to(device)).to(embeddings.dtype)
    with ExitStack() as hooks:
        # Qwen3-VL's own way of adding these goes through a mask, which makes the device wait and cannot be traced.
        for layer, added in zip(decoder.layers, deeper, strict=False):
            hooks.enter_context(layer.register_forward_hook(partial(_add, places, added)))
        return run_decoder(decoder, positions, layout, inputs_embeds=embeddings.index_put((places,), first))


def _add(places: Tensor, added: Tensor, _layer: nn.Module, _inputs: Any, hidden: Tensor) -> Tensor:
    return hidden.index_add(1, places, added[None].to(hidden.dtype))
