"""Applies to one tensor of the base model what training did to it, in float32."""

import re
from collections.abc import Callable, Iterator, Mapping
from copy import deepcopy
from typing import Any

import torch
from peft.tuners.lora import LoraLayer
from peft.tuners.trainable_tokens import TrainableTokensLayer
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from trimtab.core.errors import InputError, first_line, require_package
from trimtab.export.trained_model import TrainedModel
from trimtab.models.adapter_embeddings import frozen_embeddings
from trimtab.models.experts import find_experts, stack_names
from trimtab.models.files import rewrites_its_base, stored_quantization
from trimtab.models.hub_kernels import import_bitsandbytes
from trimtab.models.quantization import quantized_layer_names
from trimtab.models.safetensors_io import TensorReaders
from trimtab.models.stored_experts import is_mxfp4
from trimtab.models.submodules import embedding_paths

_PEFT_WRAPPERS = re.compile(
    r"^base_model\.model\.|\.(base_layer|token_adapter)(?=\.|$)|\.modules_to_save\.default(?=\.)"
)


class WeightUpdate:
    """What training did to each tensor of the base model. Tensors are named as in the model without an adapter."""

    def __init__(self, trained: TrainedModel) -> None:
        model = trained.spec.skeleton()
        self.stacks = {
            f"{path}.{name}": experts.is_transposed
            for path, experts in find_experts(model).items()
            for name in stack_names(experts)
        }
        """For each stack of routed experts, whether an expert's matrix is laid out as [inputs, outputs]."""
        self._quantized: dict[str, bool] = {}
        if trained.tuning.method == "qlora":
            first_layers = trained.lora_tuning.has_first_layers
            self._quantized = _quantized_weights(model, first_layers=first_layers)
            if not (first_layers or is_mxfp4(stored_quantization(trained.frozen))):
                self._quantized |= self.stacks
        self._resizable = _embedding_parameters(model) if trained.adapter else set()
        self._vocab_size = trained.spec.text_config.vocab_size
        tuned = trained.apply_tuning(model)
        self._from_adapter = _by_plain_name(tuned, by_parameter_id(tuned, frozen_embeddings(trained.adapter, tuned)))
        if trained.has_adapter and rewrites_its_base(init := tuned.peft_config["default"].init_lora_weights):
            raise cannot_merge(f"its start, {init}, rewrites the base model")
        self._readers = by_parameter_id(tuned, trained.trained_weights(tuned))
        self._lora_layers: dict[str, Any] = {}
        self.token_rows: dict[str, tuple[list[int], Callable[[], Tensor]]] = {}
        """The rows of an embedding table that peft's trainable tokens replace, and a reader of their values."""
        adapter_ids: set[int] = set()
        for path, layer in tuned.named_modules():
            if isinstance(layer, LoraLayer):
                path = _PEFT_WRAPPERS.sub("", path)
                self._lora_layers[f"{path}.{getattr(layer, 'parameter_name', 'weight')}"] = layer
                if layer.lora_bias.get("default"):
                    self._lora_layers[f"{path}.bias"] = layer
                adapter_ids |= {id(parameter) for parameter in _lora_parameters(layer).values()}
            elif isinstance(layer, TrainableTokensLayer):
                rows_id = id(layer.trainable_tokens_delta["default"])
                adapter_ids.add(rows_id)
                name = _PEFT_WRAPPERS.sub("", f"{path}.weight")
                self.token_rows[name] = layer.token_indices["default"], self._readers[rows_id]
        replaced = {key: read for key, read in self._readers.items() if key not in adapter_ids}
        self._replaced = _by_plain_name(tuned, replaced)
        self.trained = self._replaced.keys() | self._lora_layers.keys() | self.token_rows.keys()
        self.changed = self.trained | self._quantized.keys() | self._resizable

    def as_loaded(self, name: str, stored: Tensor) -> Tensor:
        """Return a base tensor as the run loaded it. A starting adapter may have replaced or resized it."""
        if name in self._from_adapter:
            return self._from_adapter[name]()
        if name in self._resizable and len(stored) != self._vocab_size:
            new_rows = stored.new_zeros(max(0, self._vocab_size - len(stored)), *stored.shape[1:])
            return torch.cat([stored[: self._vocab_size], new_rows])
        return stored

    def before(self, name: str, weight: Tensor) -> Tensor:
        """Return a weight as the first step saw it, in float32. For QLoRA, that is after quantization."""
        if name in self._quantized:
            is_transposed = self._quantized[name]
            weight = _round_to_nf4(weight.T).T if is_transposed else _round_to_nf4(weight)
        return weight.float()

    def after(self, name: str, before: Tensor) -> Tensor:
        """Return the trained weight, in float32."""
        weight = self._replaced[name]().float() if name in self._replaced else before
        if name in self.token_rows:
            tokens, read = self.token_rows[name]
            weight = weight.index_copy(0, torch.tensor(tokens), read().float())
        return self._merge_lora(name, weight) if name in self._lora_layers else weight

    def by_expert(self, name: str, stack: Tensor, cast: Callable[[Tensor], Tensor]) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield `before` and `after` for one expert at a time, since a whole stack in float32 can take gigabytes."""
        replaced = self._replaced[name]() if name in self._replaced else None
        if layer := self._lora_layers.get(name):
            a, b = (self._readers[id(factor["default"].weight)]().float() for factor in (layer.lora_A, layer.lora_B))
            a, b = a.unflatten(0, (len(stack), -1)), b.unflatten(1, (-1, len(stack)))
        for expert, weight in enumerate(stack):
            before = self.before(name, cast(weight))
            after = before if replaced is None else replaced[expert].float()
            if layer:
                update = layer.scaling["default"] * b[..., expert] @ a[expert]
                after = after + (update.T if self.stacks[name] else update)
            yield before, after

    @torch.no_grad()
    def _merge_lora(self, name: str, weight: Tensor) -> Tensor:
        """Run peft's own merge on a copy of one layer, so that variants such as DoRA and rsLoRA come out right."""
        skeleton, target = self._lora_layers[name], name.rpartition(".")[2]
        layer = deepcopy(skeleton)
        for path, parameter in _lora_parameters(skeleton).items():
            owner, _, attribute = path.rpartition(".")
            setattr(layer.get_submodule(owner), attribute, nn.Parameter(self._readers[id(parameter)]().float()))
        base = layer.get_base_layer()
        for attribute, parameter in list(base.named_parameters(recurse=False)):
            if attribute == target:
                setattr(base, attribute, nn.Parameter(weight.clone()))
            elif attribute in ("weight", "bias"):  # An adapter that has a bias merges both at once.
                setattr(base, attribute, nn.Parameter(torch.zeros(parameter.shape)))
        try:
            layer.merge()
        except NotImplementedError as error:
            raise cannot_merge(first_line(error).rstrip(".")) from None
        return getattr(base, target).data


def by_parameter_id(model: Any, readers: TensorReaders) -> dict[int, Callable[[], Tensor]]:
    """Key readers by their parameter's `id`, which is the same under every name that peft or a tie gives it."""
    return {id(model.get_parameter(name)): read for name, read in readers.items()}


def _by_plain_name(tuned: Any, readers: Mapping[int, Callable[[], Tensor]]) -> TensorReaders:
    """Key readers by their parameter's name without peft's wrappers. A tied parameter is listed under each name."""
    return {
        _PEFT_WRAPPERS.sub("", name): readers[id(parameter)]
        for name, parameter in tuned.named_parameters(remove_duplicate=False)
        if id(parameter) in readers
    }


def _embedding_parameters(model: Any) -> set[str]:
    modules = {path: model.get_submodule(path) for path in embedding_paths(model)}
    return {name for path, module in modules.items() for name, _ in module.named_parameters(path, recurse=False)}


def _lora_parameters(layer: Any) -> dict[str, nn.Parameter]:
    parameters = layer.named_parameters(remove_duplicate=False)
    return {name: parameter for name, parameter in parameters if not name.startswith("base_layer.")}


def _quantized_weights(model: Any, *, first_layers: bool) -> dict[str, bool]:
    """Map each weight that QLoRA quantizes to whether it is stored as [inputs, outputs], and so is transposed first."""
    require_package("bitsandbytes", "quantized", "A QLoRA run")
    paths = quantized_layer_names(model, first_layers=first_layers)
    return {f"{path}.weight": isinstance(model.get_submodule(path), Conv1D) for path in paths}


def _round_to_nf4(weight: Tensor) -> Tensor:
    """Return the values that QLoRA computes with. The weight is one row, as `FourBitLinear.dequantize` explains."""
    import_bitsandbytes()
    from bitsandbytes.functional import dequantize_4bit, quantize_4bit

    packed, state = quantize_4bit(weight.reshape(1, -1), blocksize=64, compress_statistics=True, quant_type="nf4")
    return dequantize_4bit(packed, state).reshape(weight.shape)


def cannot_merge(reason: str) -> InputError:
    return InputError(f"This adapter cannot be merged: {reason}.", remedy="Use --to adapter.")
