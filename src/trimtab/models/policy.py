"""The forward pass of training: the policy's log-probabilities and the critic's values for a micro-batch."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from trimtab.core.errors import InputError
from trimtab.core.patching import replaced_attribute
from trimtab.core.records import Ids, ModelInput, Sample
from trimtab.models.attention import AttentionBackend, TreeAttention
from trimtab.models.cache_layout import CacheLayout, read_cache_layout
from trimtab.models.compiled_layers import use_compiled_layers
from trimtab.models.families import Capabilities
from trimtab.models.kernels import KernelConfig
from trimtab.models.latent_attention import keep_kv_compressed
from trimtab.models.lm_head import find_lm_head, target_logprobs
from trimtab.models.packing import PackedSequence, image_lookahead, pack_experts, pack_sequences, to_packed
from trimtab.models.recurrent_layers import RecurrenceBackend, redirect_recurrent_layers
from trimtab.models.routing import Routing, without_routing
from trimtab.models.spec import num_experts
from trimtab.models.submodules import get_decoder, transformer_layers, unwrap_peft
from trimtab.models.tree_recurrence import TreeRecurrence
from trimtab.models.triton_layers import use_triton_layers
from trimtab.models.vision_encoder import VisionEncoder, image_rules, stock_inputs


class Policy(nn.Module):
    """A language model that maps samples to the log-probabilities of the tokens in their loss masks.

    `tuned` is a transformers model, or peft's wrapper around one. It stays in eval mode, which keeps dropout off.
    """

    def __init__(self, tuned: Any, *, capabilities: Capabilities, kernels: KernelConfig | None = None) -> None:
        super().__init__()
        self.tuned = tuned.eval()
        self.capabilities = capabilities
        self.kernels = kernels or KernelConfig.of(self.device)
        has_cpu_layers = self.kernels.use_cpu_kernels and self.model.dtype == torch.float32
        if capabilities.compiled_layers and has_cpu_layers and self.kernels.allows("fused_layers"):
            use_compiled_layers(self.model)
        if capabilities.compiled_layers and self.kernels.triton:
            use_triton_layers(get_decoder(self.model), self.kernels)
        self.has_recurrence = capabilities.custom_attention and bool(self.cache_layout.states)
        """Whether some layers are recurrent, and need a `RecurrenceBackend`."""
        if self.has_recurrence:
            redirect_recurrent_layers(get_decoder(self.model))
        if capabilities.custom_attention:
            keep_kv_compressed(self.model)
        self.lm_head = find_lm_head(self.model, capabilities) if self.kernels.allows("chunked_lm_head") else None
        """The chunked LM head. If it is None, the model computes the logits of a whole micro-batch at once."""
        self.routing: Routing | None = None
        if experts := num_experts(self.model.config.get_text_config()):
            replays = capabilities.kv_cache and self.model.dtype != torch.float32
            self.routing = Routing(get_decoder(self.model), experts, replays=replays)
        self.image_rules = image_rules(self.model.config)
        self.vision_encoder = VisionEncoder(self.model) if capabilities.vision_encoder else None

    @property
    def model(self) -> Any:
        """The transformers model, with any adapter's layers in it."""
        return unwrap_peft(self.tuned)

    @property
    def has_adapter(self) -> bool:
        return self.model is not self.tuned

    @property
    def device(self) -> torch.device:
        return self.model.device

    @property
    def cache_layout(self) -> CacheLayout:
        return read_cache_layout(self.model.config.get_text_config())

    @property
    def use_graphs(self) -> bool:
        return self.kernels.use_graphs and self.capabilities.cuda_graphs

    @property
    def can_make_sampling_copy(self) -> bool:
        """Whether the sampler may make a packed copy. In 16 bits, merging LoRA into it would round most of it away."""
        has_onednn = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability().startswith("AVX")
        is_cpu_float32 = self.kernels.device == "cpu" and self.model.dtype == torch.float32
        return self.kernels.allows("sampling_copy") and is_cpu_float32 and (self.kernels.use_cpu_kernels or has_onednn)

    def trainable(self) -> dict[str, nn.Parameter]:
        return {name: parameter for name, parameter in self.tuned.named_parameters() if parameter.requires_grad}

    def forward(
        self, samples: Sequence[Sample], temperature: float, *, checkpointing: bool = False, entropy: bool = False
    ) -> Tensor:
        """Return log-probabilities [loss tokens], sample after sample. With `entropy`, a second column has entropies.

        Nothing here reads a computed value, so the planner can trace it on fake tensors.
        """
        targets = self._to_device(np.concatenate([sample.ids[1:][sample.loss_mask[1:]] for sample in samples]))
        outputs = self._run(samples, checkpointing=checkpointing, logits=self.lm_head is None)
        if self.lm_head is None:
            return target_logprobs(outputs.float(), targets, temperature, entropy=entropy)
        return self.lm_head.logprobs(outputs, targets, temperature, self.kernels, entropy=entropy)

    def run_packed(
        self, packed: PackedSequence, attention: AttentionBackend, recurrence: RecurrenceBackend | None
    ) -> Tensor:
        """Return the hidden states [tokens, hidden] of a packed sequence. Sequence parallelism wraps this method."""
        if self.routing:
            self.routing.replayed = None if packed.experts is None else self._to_device(packed.experts).long()
        return run_packed(get_decoder(self.model), self.vision_encoder, packed, attention, recurrence, self.device)

    def _run(self, samples: Sequence[Sample], *, checkpointing: bool, logits: bool = False) -> Tensor:
        """Return the hidden state that predicts each loss token, or, on the slow path with `logits`, its logits."""
        inputs = [ModelInput(sample.ids[:-1], sample.images) for sample in samples]
        with gradient_checkpointing(self.model) if checkpointing and torch.is_grad_enabled() else nullcontext():
            is_packed = self.capabilities.prefix_tree
            outputs, paths = self._run_tree(inputs, samples) if is_packed else self._run_padded(inputs, logits=logits)
        indices = np.concatenate([path[sample.loss_mask[1:]] for path, sample in zip(paths, samples, strict=True)])
        return outputs.index_select(0, self._to_device(indices))

    def _run_tree(self, inputs: Sequence[ModelInput], samples: Sequence[Sample]) -> tuple[Tensor, list[Ids]]:
        """Run the fast path. Return the outputs [tokens, hidden], and the indices of each input's tokens in them."""
        tree, packed = pack_sequences([to_packed(sequence, self.image_rules) for sequence in inputs])
        attention = TreeAttention(tree.branches, self.device, self.kernels, image_lookahead(packed, self.image_rules))
        recurrence = TreeRecurrence(tree.branches, self.device) if self.has_recurrence else None
        return self.run_packed(replace(packed, experts=pack_experts(samples, tree)), attention, recurrence), tree.paths

    def _run_padded(self, inputs: Sequence[ModelInput], *, logits: bool) -> tuple[Tensor, list[Ids]]:
        """Like `_run_tree`, on the slow path: as one padded batch, or one input at a time if there are images."""
        lengths = [len(sequence.ids) for sequence in inputs]
        if any(sequence.images for sequence in inputs):
            outputs = []
            for sequence in inputs:
                with stock_inputs(self.model, sequence) as arguments:
                    outputs.append(self._stock_forward(arguments, logits=logits))
            return torch.cat(outputs), np.split(np.arange(sum(lengths)), np.cumsum(lengths)[:-1])
        width = max(lengths)
        padded = [np.pad(sequence.ids, (0, width - len(sequence.ids)), mode="edge") for sequence in inputs]
        ids = self._to_device(np.stack(padded))
        paths = [entry * width + np.arange(length) for entry, length in enumerate(lengths)]
        # The padding is on the right, where no real token can attend to it, so it needs no mask.
        return self._stock_forward({"input_ids": ids, "attention_mask": torch.ones_like(ids)}, logits=logits), paths

    def _stock_forward(self, arguments: Mapping[str, Tensor], *, logits: bool) -> Tensor:
        """Return the logits [batch × tokens, vocab], or else the LM head's input [batch × tokens, hidden]."""
        if logits:
            return self.model(**arguments, use_cache=False).logits.flatten(0, 1)
        head_inputs: list[Tensor] = []

        def intercept(_: nn.Module, inputs: tuple[Tensor, ...]) -> tuple[Tensor]:
            head_inputs.append(inputs[0])
            return (inputs[0][:1, :1].detach(),)  # The head then computes the logits of only one token.

        with self.model.get_output_embeddings().register_forward_pre_hook(intercept):
            self.model(**arguments, use_cache=False)
        return head_inputs[0].flatten(0, 1)

    def _to_device(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).to(self.device)


class CriticModel(Policy):
    """PPO's value model, which is a language model's backbone under a linear value head.

    Its output for a token is the value of the state in which that token was chosen.
    """

    def __init__(self, tuned: Any, *, capabilities: Capabilities, kernels: KernelConfig | None = None) -> None:
        super().__init__(tuned, capabilities=capabilities, kernels=kernels)
        if (head := self.model.get_output_embeddings()) is None:
            raise InputError("the model has no LM head to put a value head beside.", key="algorithm.critic.model")
        for weight in set(head.parameters()) - set(self.model.get_input_embeddings().parameters()):
            weight.requires_grad = False
        # Zeros, so that the first advantages come from the rewards alone. Checkpoints store these two names.
        self.value_weight = nn.Parameter(torch.zeros(1, head.weight.shape[-1], device=self.device))
        self.value_bias = nn.Parameter(torch.zeros(1, device=self.device))

    def trainable(self) -> dict[str, nn.Parameter]:
        return super().trainable() | {"value_weight": self.value_weight, "value_bias": self.value_bias}

    def forward(
        self, samples: Sequence[Sample], temperature: float, *, checkpointing: bool = False, entropy: bool = False
    ) -> Tensor:
        hidden = self._run(without_routing(samples), checkpointing=checkpointing).float()
        return nn.functional.linear(hidden, self.value_weight, self.value_bias).squeeze(-1)


def critic_from_policy(policy: Policy) -> CriticModel:
    """Return a critic that starts as a copy of the policy, and shares its frozen weights."""
    frozen = [*(weight for weight in policy.tuned.parameters() if not weight.requires_grad), *policy.tuned.buffers()]
    tuned = copy.deepcopy(policy.tuned, {id(tensor): tensor for tensor in frozen})
    critic = CriticModel(tuned, capabilities=policy.capabilities, kernels=policy.kernels)
    if policy.vision_encoder and policy.vision_encoder.frozen:
        critic.vision_encoder = policy.vision_encoder
    return critic


@contextmanager
def gradient_checkpointing(model: nn.Module) -> Iterator[None]:
    """Recompute each layer in the backward pass. transformers' own switch needs train mode, which enables dropout."""
    with ExitStack() as stack:
        for layer in transformer_layers(model):
            forward = partial(checkpoint, layer.forward, use_reentrant=False, preserve_rng_state=False)
            stack.enter_context(replaced_attribute(layer, "forward", forward))
        yield


def run_decoder(
    decoder: nn.Module,
    positions: Tensor,
    attention: AttentionBackend,
    recurrence: RecurrenceBackend | None,
    **inputs: Tensor,
) -> Tensor:
    """Return the hidden states [tokens, hidden] for `input_ids` [tokens] or `inputs_embeds` [tokens, hidden]."""
    batch = {name: tensor[None] for name, tensor in inputs.items()}
    backends = {"trimtab_attention": attention, "trimtab_recurrence": recurrence}
    output = decoder(**batch, position_ids=positions.unsqueeze(-2), use_cache=False, **backends)
    return output.last_hidden_state.squeeze(0)


def run_packed(
    decoder: Any,
    vision_encoder: VisionEncoder | None,
    packed: PackedSequence,
    attention: AttentionBackend,
    recurrence: RecurrenceBackend | None,
    device: torch.device,
) -> Tensor:
    """Return the hidden states [tokens, hidden] of a packed sequence, whose images are encoded first."""
    ids, positions = (torch.from_numpy(array).to(device) for array in (packed.ids.clip(0), packed.positions))
    if not packed.images:
        return run_decoder(decoder, positions, attention, recurrence, input_ids=ids)
    assert vision_encoder is not None, "Data with images is refused for a model that takes none."
    encoded = [vision_encoder.embeddings(image, device) for image in packed.images.values()]
    starts = dict(zip(packed.images, accumulate((image.shape[1] for image in encoded), initial=0), strict=False))
    in_image = np.flatnonzero(packed.ids < 0)
    sources = np.array([starts[image_hash] for image_hash in packed.ids[in_image]]) + packed.image_offsets[in_image]
    indices = torch.from_numpy(in_image).to(device)
    text = decoder.get_input_embeddings()(ids)
    images, *deepstack = torch.cat(encoded, dim=1).index_select(1, torch.from_numpy(sources).to(device)).to(text.dtype)
    inputs = {"inputs_embeds": text.index_put((indices,), images)}
    if getattr(decoder, "hidden_size_per_layer_input", 0):  # Gemma 4 gives an image those of the pad token.
        inputs["per_layer_inputs"] = decoder.get_per_layer_inputs(ids.index_fill(0, indices, decoder.padding_idx), None)
    with ExitStack() as hooks:
        # Qwen3-VL's own code adds these through a boolean mask, which syncs with the host and cannot be traced.
        for layer, features in zip(decoder.layers, deepstack, strict=False):
            hooks.enter_context(layer.register_forward_hook(partial(_add_features, indices, features)))
        return run_decoder(decoder, positions, attention, recurrence, **inputs)


def _add_features(indices: Tensor, features: Tensor, _layer: nn.Module, _inputs: Any, hidden: Tensor) -> Tensor:
    return hidden.index_add(1, indices, features[None].to(hidden.dtype))
