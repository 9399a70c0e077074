"""What training did to each tensor of the base model."""

import re
from collections.abc import Callable, Mapping
from copy import deepcopy
from typing import Any

import torch
from peft.tuners.lora import LoraLayer
from peft.tuners.trainable_tokens import TrainableTokensLayer
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from trimtab.core.errors import InputError, first_line
from trimtab.core.extras import require
from trimtab.export.trained_model import TrainedModel
from trimtab.models.adapter_embeddings import embedding_paths, frozen_embeddings
from trimtab.models.files import rewrites_its_base
from trimtab.models.quantization import quantized_layer_names
from trimtab.models.quantizer import import_bitsandbytes
from trimtab.models.safetensors_io import Readers

_WRAPPERS = re.compile(r"^base_model\.model\.|\.(base_layer|token_adapter)(?=\.|$)|\.modules_to_save\.default(?=\.)")


class Update:
    """Names are those of the model without an adapter."""

    def __init__(self, kept: TrainedModel) -> None:
        model = kept.spec.skeleton()
        self._quantized = _quantized_layers(model) if kept.run.settings.tuning.method == "qlora" else {}
        tables = {
            f"{path}.{name}"
            for path in embedding_paths(model)
            for name, _ in model.get_submodule(path).named_parameters(recurse=False)
        }
        self._resizable, self._vocabulary = tables if kept.adapter else set(), kept.spec.text.vocab_size
        tuned = kept.tuned(model)
        brought = {id(tuned.get_parameter(name)): read for name, read in frozen_embeddings(kept.adapter, tuned).items()}
        self._brought = _by_plain_name(tuned, brought)
        if kept.has_adapter and rewrites_its_base(start := tuned.peft_config["default"].init_lora_weights):
            raise _unmergeable(f"its start, {start}, rewrites the base model")
        trained = kept.trained_weights(tuned)
        self._readers = {id(tuned.get_parameter(name)): read for name, read in trained.items()}
        self._layers: dict[str, Any] = {}
        self.token_rows: dict[str, tuple[list[int], Callable[[], Tensor]]] = {}
        """The rows of an embedding table that peft's trainable tokens replace, with their values."""
        factors: set[int] = set()
        for path, layer in tuned.named_modules():
            if isinstance(layer, LoraLayer):
                path = _WRAPPERS.sub("", path)
                self._layers[f"{path}.{getattr(layer, 'parameter_name', 'weight')}"] = layer
                if layer.lora_bias.get("default"):
                    self._layers[f"{path}.bias"] = layer
                factors |= {id(parameter) for parameter in _factors(layer).values()}
            elif isinstance(layer, TrainableTokensLayer):
                factors.add(rows := id(layer.trainable_tokens_delta["default"]))
                self.token_rows[_WRAPPERS.sub("", f"{path}.weight")] = (
                    layer.token_indices["default"],
                    self._readers[rows],
                )
        self._whole = _by_plain_name(tuned, {key: read for key, read in self._readers.items() if key not in factors})
        self.trained = self._whole.keys() | self._layers.keys() | self.token_rows.keys()
        self.touched = self.trained | self._quantized.keys() | self._resizable

    def loaded(self, name: str, stored: Tensor) -> Tensor:
        """A tensor of the base model, as the adapter that the run started from has replaced or resized it."""
        if name in self._brought:
            return self._brought[name]()
        if name in self._resizable and len(stored) != self._vocabulary:
            new_rows = stored.new_zeros(max(0, self._vocabulary - len(stored)), *stored.shape[1:])
            return torch.cat([stored[: self._vocabulary], new_rows])
        return stored

    def before(self, name: str, weight: Tensor) -> Tensor:
        """What training made of a weight in its dtype before the first step, in float32."""
        if name in self._quantized:
            transposed = self._quantized[name]
            weight = _through_nf4(weight.T).T if transposed else _through_nf4(weight)
        return weight.float()

    def after(self, name: str, before: Tensor) -> Tensor:
        weight = self._whole[name]().float() if name in self._whole else before
        if name in self.token_rows:
            tokens, read = self.token_rows[name]
            weight = weight.index_copy(0, torch.tensor(tokens), read().float())
        return self._merged(self._layers[name], name.rpartition(".")[2], weight) if name in self._layers else weight

    @torch.no_grad()
    def _merged(self, empty: Any, leaf: str, weight: Tensor) -> Tensor:
        """peft's own merge, on a copy of the one layer, so that its variants (DoRA, rsLoRA) come out right."""
        layer = deepcopy(empty)
        for name, parameter in _factors(empty).items():
            owner, _, attribute = name.rpartition(".")
            setattr(layer.get_submodule(owner), attribute, nn.Parameter(self._readers[id(parameter)]().float()))
        base = layer.get_base_layer()
        for name, parameter in list(base.named_parameters(recurse=False)):
            if name == leaf:
                setattr(base, name, nn.Parameter(weight.clone()))
            elif name in ("weight", "bias"):  # A layer with a bias of its own merges both at once.
                setattr(base, name, nn.Parameter(torch.zeros(parameter.shape)))
        try:
            layer.merge()
        except NotImplementedError as error:
            raise _unmergeable(first_line(error).rstrip(".")) from None
        return getattr(base, leaf).data


def _by_plain_name(tuned: Any, readers: Mapping[int, Callable[[], Tensor]]) -> Readers:
    """From readers by the id of a parameter. A tied parameter is listed under each of its names."""
    return {
        _WRAPPERS.sub("", name): readers[id(parameter)]
        for name, parameter in tuned.named_parameters(remove_duplicate=False)
        if id(parameter) in readers
    }


def _factors(layer: Any) -> dict[str, nn.Parameter]:
    return {name: p for name, p in layer.named_parameters(remove_duplicate=False) if not name.startswith("base_layer.")}


def _quantized_layers(model: Any) -> dict[str, bool]:
    """Weight → whether it is stored as [inputs, outputs], and so was transposed before it was quantized."""
    require("bitsandbytes", "quantized", "A QLoRA run")
    return {f"{path}.weight": isinstance(model.get_submodule(path), Conv1D) for path in quantized_layer_names(model)}


def _through_nf4(weight: Tensor) -> Tensor:
    import_bitsandbytes()
    from bitsandbytes.functional import dequantize_4bit, quantize_4bit

    packed, state = quantize_4bit(weight.contiguous(), blocksize=64, compress_statistics=True, quant_type="nf4")
    return dequantize_4bit(packed, state).reshape(weight.shape)


def _unmergeable(reason: str) -> InputError:
    return InputError(f"This adapter cannot be merged: {reason}. Use --to adapter.")
