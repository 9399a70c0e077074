"""A model as training sees it: samples in, the log-probabilities of their learned tokens out."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer

from trimtab.core.records import Ids, ModelInput, Sample
from trimtab.models.attention import Layout, TreeLayout
from trimtab.models.compiled_layers import use_kernels
from trimtab.models.decoder import run_row
from trimtab.models.families import Capabilities
from trimtab.models.kernels import Kernels
from trimtab.models.lm_head import find_output_layer, pick_logprobs
from trimtab.models.packed_inputs import PackedRow, lookahead, pack_rows, row_of
from trimtab.models.stock_inputs import stock_inputs
from trimtab.models.vision_encoder import Tower, image_rules
from trimtab.models.vision_encoder import decoder_of as decoder_of


class Policy(nn.Module):
    """It stays in evaluation mode, which is what keeps dropout off."""

    def __init__(self, tuned: Any, *, capabilities: Capabilities, kernels: Kernels | None = None) -> None:
        super().__init__()
        self.tuned = tuned.eval()
        """A transformers model, or peft's wrapper around one."""
        self.capabilities = capabilities
        self.kernels = kernels or Kernels.of(self.device)
        if capabilities.compiled_layers and self.kernels.compiled and self.kernels.allows("fused_layers"):
            use_kernels(self.model)
        chunked = self.kernels.allows("chunked_lm_head")
        self.output_layer = find_output_layer(self.model, capabilities) if chunked else None
        """None if the model's own logits are used, those of a whole micro-batch at once."""
        self.image_rules = image_rules(self.model.config)
        self.tower = Tower(self.model) if capabilities.vision_encoder else None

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
    def can_pack_for_sampling(self) -> bool:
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
        states = self.states(samples, checkpointing=checkpointing, logits=self.output_layer is None)
        if self.output_layer is None:
            return pick_logprobs(states.float(), targets, temperature, entropy=entropy)
        return self.output_layer.logprobs(states, targets, temperature, self.kernels.chunk_logits, entropy=entropy)

    def states(self, samples: Sequence[Sample], *, checkpointing: bool, logits: bool = False) -> Tensor:
        """What the output layer is given to predict each learned token; on the slow path, its `logits` if asked."""
        inputs = [ModelInput(sample.ids[:-1], sample.images) for sample in samples]
        predictors = [np.flatnonzero(sample.loss_mask[1:]) for sample in samples]
        with checkpointed(self.model if checkpointing and torch.is_grad_enabled() else nn.Identity()):
            is_packed = self.capabilities.prefix_tree
            states, paths = self._packed(inputs) if is_packed else self._padded(inputs, logits=logits)
        rows = np.concatenate([path[places] for path, places in zip(paths, predictors, strict=True)])
        return states.index_select(0, self._tensor(rows))

    def run_row(self, row: PackedRow, layout: Layout) -> Tensor:
        """Hidden states [tokens, width]."""
        return run_row(decoder_of(self.model), self.tower, row, layout, self.device)

    def _packed(self, inputs: Sequence[ModelInput]) -> tuple[Tensor, list[Ids]]:
        tree, row = pack_rows([row_of(sequence, self.image_rules) for sequence in inputs])
        layout = TreeLayout(tree.branches, self.device, self.kernels, lookahead(row, self.image_rules))
        return self.run_row(row, layout), tree.paths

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
def checkpointed(model: nn.Module) -> Iterator[None]:
    """Recompute each layer in the backward pass. transformers' own switch works only with dropout on."""
    layers = layers_of(model)
    for layer in layers:
        layer.forward = partial(checkpoint, layer.forward, use_reentrant=False, preserve_rng_state=False)
    try:
        yield
    finally:
        for layer in layers:
            del layer.forward


def layers_of(model: nn.Module) -> list[nn.Module]:
    """The repeated blocks, those of a vision tower too."""
    return list(_layers(model, getattr(model, "_no_split_modules", None) or ()))


def _layers(module: nn.Module, class_names: Collection[str]) -> Iterator[nn.Module]:
    """The outermost only."""
    if isinstance(module, GradientCheckpointingLayer) or any(
        kind.__name__ in class_names for kind in type(module).__mro__
    ):
        yield module
    else:
        for child in module.children():
            yield from _layers(child, class_names)
