"""The base model with the update in it, made tensor by tensor in float32 and under the base's own keys."""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, field
from typing import Any

import torch
from peft.tuners.lora import LoraLayer
from peft.tuners.trainable_tokens import TrainableTokensLayer
from torch import Tensor, nn
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
    revert_weight_conversion,
)
from transformers.pytorch_utils import Conv1D

from trimtab.core.errors import InputError, first_line, require_package
from trimtab.export.trained_model import TrainedModel
from trimtab.job.defaults import overflows_float16
from trimtab.models.adapter_embeddings import frozen_embeddings
from trimtab.models.files import ModelFiles, rewrites_its_base, stored_quantization
from trimtab.models.hub_kernels import import_bitsandbytes
from trimtab.models.quantization import quantized_layer_names
from trimtab.models.safetensors_io import TensorReaders, open_tensors
from trimtab.models.spec import ModelSpec
from trimtab.models.submodules import embedding_paths


@dataclass
class TensorGroup:
    """One tensor, or those that transformers joins or splits as it loads them, such as a layer's experts."""

    name: str
    model: Any
    converter: Any = None
    stored: TensorReaders = field(default_factory=dict)
    patterns: dict[str, str | None] = field(default_factory=dict)

    @property
    def names(self) -> set[str]:
        targets = self.converter.target_patterns if self.converter else [self.name]
        return {self.name.replace(targets[0], target) for target in targets}

    def read(self) -> dict[str, Tensor]:
        """By the model's names."""
        if self.converter is None:
            return {self.name: next(iter(self.stored.values()))()}
        converter = deepcopy(self.converter)
        for key, read in self.stored.items():
            converter.add_tensor(self.name, key, self.patterns[key], read)
        converted = converter.convert(self.name, model=self.model, config=self.model.config)
        return {name: value[0] if isinstance(value, list) else value for name, value in converted.items()}

    def as_stored(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """The reverse of `read`."""
        if self.converter is None:
            return {next(iter(self.stored)): tensors[self.name]}
        return {key: part.clone() for key, part in revert_weight_conversion(self.model, dict(tensors)).items()}


class BaseWeights:
    def __init__(self, files: ModelFiles, spec: ModelSpec) -> None:
        files.fetch_weights()
        self.model = model = spec.skeleton()
        state, transforms = model.state_dict(), get_model_conversion_mapping(model)
        renamings = [entry for entry in transforms if isinstance(entry, WeightRenaming)]
        converters = [entry for entry in transforms if isinstance(entry, WeightConverter)]
        by_pattern = {pattern: converter for converter in converters for pattern in converter.source_patterns}
        groups: dict[str, TensorGroup] = {}
        # As from_pretrained does it. The order is the one in which experts are stacked.
        for key, read in sorted(open_tensors(files.weight_files()).items(), key=lambda item: dot_natural_key(item[0])):
            name, pattern = rename_source_key(key, renamings, converters, model.base_model_prefix, state)
            if name not in state and key in state:
                name, pattern = key, None
            group = groups.setdefault(name, TensorGroup(name, model, by_pattern.get(pattern)))
            group.stored[key], group.patterns[key] = read, pattern
        self.groups = list(groups.values())

    def key_for(self, name: str) -> str:
        """Where a tensor belongs that the checkpoint lacks."""
        return next(iter(revert_weight_conversion(self.model, {name: self.model.get_parameter(name)})))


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
        self._resizable, self._vocabulary = tables if kept.adapter else set(), kept.spec.text_config.vocab_size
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


def _by_plain_name(tuned: Any, readers: Mapping[int, Callable[[], Tensor]]) -> TensorReaders:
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
    require_package("bitsandbytes", "quantized", "A QLoRA run")
    return {f"{path}.weight": isinstance(model.get_submodule(path), Conv1D) for path in quantized_layer_names(model)}


def _through_nf4(weight: Tensor) -> Tensor:
    import_bitsandbytes()
    from bitsandbytes.functional import dequantize_4bit, quantize_4bit

    packed, state = quantize_4bit(weight.contiguous(), blocksize=64, compress_statistics=True, quant_type="nf4")
    return dequantize_4bit(packed, state).reshape(weight.shape)


def _unmergeable(reason: str) -> InputError:
    return InputError(f"This adapter cannot be merged: {reason}. Use --to adapter.")


_CHUNK = 2**20
MOST_LOST = 0.1
"""The share of the update that a default export may lose. An explicit dtype that loses more gets a warning."""


@dataclass
class Rounding:
    dtype: str
    update: float = 0.0
    """Squared norms, over the trained tensors."""
    error: float = 0.0
    changed: int = 0
    undone: int = 0

    def add(self, before: Tensor, after: Tensor) -> None:
        """Both in float32, and of one shape."""
        dtype = getattr(torch, self.dtype)
        for old, new in zip(before.reshape(-1).split(_CHUNK), after.reshape(-1).split(_CHUNK), strict=True):
            rounded, changed = new.to(dtype), new != old
            self.update += (new - old).double().square().sum().item()
            self.error += ((rounded.float() - new) * changed).double().square().sum().item()
            self.changed += int(changed.sum())
            self.undone += int((changed & (rounded == old.to(dtype))).sum())

    @property
    def lost(self) -> float:
        """‖rounded − exact‖ / ‖exact − base‖."""
        return math.sqrt(self.error / self.update) if self.update else 0.0

    def facts(self) -> tuple[str, ...]:
        if not self.changed:
            return ()
        if not self.error:
            return (f"Rounding to {self.dtype} lost none of the update.",)
        return (
            f"Rounding to {self.dtype} lost {self.lost:.1%} of the update (the error's norm over the update's), "
            f"and left {self.undone / self.changed:.1%} of the changed weights at the base model's value.",
        )

    def warnings(self, remedy: str) -> tuple[str, ...]:
        if not self.changed:
            return ("Training changed no weight, so this is the base model.",)
        return (f"The update is small beside {self.dtype}'s steps. {remedy}",) if self.lost > MOST_LOST else ()


def narrowest_dtype(kept: TrainedModel) -> str:
    """The narrowest dtype that keeps 90% of the update. It is never less precise than the one of training."""
    trained = kept.run.settings.tuning.dtype
    if trained == "float32" or kept.frozen.folder == kept.run.model_dir:
        return trained
    roundings = [Rounding(trained)]
    if trained == "bfloat16" and not overflows_float16(kept.frozen):
        roundings.append(Rounding("float16"))
    weights = (tensor for _, tensor in Merge(kept, "float32", roundings).tensors() if tensor.numel())
    largest = max(
        abs(extreme.item()) for tensor in weights if tensor.is_floating_point() for extreme in tensor.aminmax()
    )
    for rounding in roundings:
        if rounding.lost <= MOST_LOST and largest <= torch.finfo(getattr(torch, rounding.dtype)).max:
            return rounding.dtype
    return "float32"


class Merge:
    """Gives the merged tensors in `dtype`, and adds each trained one to the `roundings`."""

    def __init__(self, kept: TrainedModel, dtype: str, roundings: Sequence[Rounding]) -> None:
        if stored_quantization(kept.frozen):
            raise InputError(
                f"{kept.frozen.name} is stored quantized, so nothing can be merged into it. Use --to adapter."
            )
        self._dtype_name, self._dtype, self._trained_dtype = dtype, getattr(torch, dtype), kept.dtype
        self._roundings = roundings
        self._update, self._base = Update(kept), BaseWeights(kept.frozen, kept.spec)
        self._in_float32 = set(getattr(self._base.model, "_keep_in_fp32_modules_strict", None) or ())

        sharing = defaultdict(list)
        for name, parameter in self._base.model.named_parameters(remove_duplicate=False):
            sharing[id(parameter)].append(name)
        self._ties = {name: names for names in sharing.values() for name in names}
        self._stored = {name for group in self._base.groups for name in group.names}
        if missing := [names[0] for names in sharing.values() if not self._stored.intersection(names)]:
            raise InputError(f"{kept.frozen.name} lacks the weight {missing[0]}. Restore the model.")
        if strays := sorted(self._update.trained - self._ties.keys()):
            raise InputError(f"This adapter cannot be merged: the base model has no {strays[0]}. Use --to adapter.")
        trained_alone = self._update.trained - self._update.token_rows.keys()
        self.unties = (kept.has_adapter or kept.was_untied) and any(len(self._ties[name]) > 1 for name in trained_alone)
        """peft trains one side of a tie apart from the other, so the result needs both."""

    def tensors(self) -> Iterator[tuple[str, Tensor]]:
        for group in self._base.groups:
            missing_twins = [name for name in self._ties.get(group.name, ()) if name not in self._stored]
            if group.names & self._update.touched:
                yield from self._changed(group).items()
            else:
                for key, read in group.stored.items():
                    yield key, self._unchanged(key, read())
            for name in missing_twins if self.unties else ():
                self._stored.add(name)
                yield self._base.key_for(name), self._merged(name, group.read()[group.name])

    def _unchanged(self, key: str, stored: Tensor) -> Tensor:
        """A detour through float32 would change nothing, and double the largest tensor."""
        return self._saved(key, stored if self._trained_dtype == torch.float32 else self._as_trained(key, stored))

    def _changed(self, group: TensorGroup) -> dict[str, Tensor]:
        tensors = group.read()
        return group.as_stored({name: self._merged(name, tensors.pop(name)) for name in list(tensors)})

    def _merged(self, name: str, stored: Tensor) -> Tensor:
        before = self._update.before(name, self._as_trained(name, self._update.loaded(name, stored)))
        after = self._update.after(name, before)
        if name in self._update.trained and (self.unties or name == self._first_stored(name)):
            for rounding in self._roundings:
                rounding.add(before, after)
        return self._saved(name, after)

    def _first_stored(self, name: str) -> str:
        return next(twin for twin in self._ties[name] if twin in self._stored)

    def _as_trained(self, name: str, stored: Tensor) -> Tensor:
        return stored.to(self._trained_dtype) if self._follows_dtype(name, stored) else stored

    def _saved(self, name: str, tensor: Tensor) -> Tensor:
        if not self._follows_dtype(name, tensor):
            return tensor
        saved = tensor.to(self._dtype)
        if saved.numel() and not _finite(saved) and _finite(tensor):
            raise InputError(f"--dtype: {name} has values too large for {self._dtype_name}. Use bfloat16 or float32.")
        return saved

    def _follows_dtype(self, name: str, tensor: Tensor) -> bool:
        return tensor.is_floating_point() and not any(part in name for part in self._in_float32)


def _finite(tensor: Tensor) -> bool:
    return all(extreme.isfinite() for extreme in tensor.aminmax())
