"""Merges a run's trained weights into its base model, one tensor at a time.

`BaseWeights` reads the base model's files. `WeightUpdate` applies to a tensor what training did to it, in float32.
`MergedWeights` combines the two, and yields the result under the base model's own keys.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, field
from functools import partial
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
from trimtab.export.rounding import RoundingLoss
from trimtab.export.trained_model import TrainedModel
from trimtab.job.defaults import overflows_float16
from trimtab.models.adapter_embeddings import frozen_embeddings
from trimtab.models.experts import find_experts, stack_names
from trimtab.models.files import ModelFiles, rewrites_its_base, stored_quantization
from trimtab.models.hub_kernels import import_bitsandbytes
from trimtab.models.quantization import quantized_layer_names
from trimtab.models.safetensors_io import TensorReaders, open_tensors
from trimtab.models.spec import ModelSpec
from trimtab.models.stored_experts import MXFP4_SUFFIXES, is_mxfp4, read_mxfp4_stack
from trimtab.models.submodules import embedding_paths

_PEFT_WRAPPERS = re.compile(
    r"^base_model\.model\.|\.(base_layer|token_adapter)(?=\.|$)|\.modules_to_save\.default(?=\.)"
)


@dataclass
class TensorGroup:
    """One stored tensor, or several that transformers joins or splits as it loads them, such as a layer's experts."""

    name: str
    model: Any
    converter: Any = None
    stored: TensorReaders = field(default_factory=dict)
    patterns: dict[str, str | None] = field(default_factory=dict)

    @property
    def names(self) -> set[str]:
        """The names of the parameters that the group becomes in the loaded model."""
        targets = self.converter.target_patterns if self.converter else [self.name]
        return {self.name.replace(targets[0], target) for target in targets}

    def read(self) -> dict[str, Tensor]:
        """Read the tensors, and convert them to the loaded model's names and shapes."""
        if self.converter is None:
            return {self.name: next(iter(self.stored.values()))()}
        converter = deepcopy(self.converter)
        for key, read in self.stored.items():
            converter.add_tensor(self.name, key, self.patterns[key], read)
        converted = converter.convert(self.name, model=self.model, config=self.model.config)
        return {name: value[0] if isinstance(value, list) else value for name, value in converted.items()}

    def as_stored(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Undo the conversion that `read` makes."""
        if self.converter is None:
            return {next(iter(self.stored)): tensors[self.name]}
        return {key: part.clone() for key, part in revert_weight_conversion(self.model, dict(tensors)).items()}


class BaseWeights:
    """A base model's stored tensors, grouped under the names that the loaded model gives them."""

    def __init__(self, files: ModelFiles, spec: ModelSpec) -> None:
        files.fetch_weights()
        self.model = model = spec.skeleton()
        state, transforms = model.state_dict(), get_model_conversion_mapping(model)
        renamings = [entry for entry in transforms if isinstance(entry, WeightRenaming)]
        converters = [entry for entry in transforms if isinstance(entry, WeightConverter)]
        by_pattern = {pattern: converter for converter in converters for pattern in converter.source_patterns}
        groups: dict[str, TensorGroup] = {}
        readers = open_tensors(files.weight_files())
        if is_mxfp4(stored_quantization(files)):
            for stack in [name for name in state if all(name + suffix in readers for suffix in MXFP4_SUFFIXES)]:
                readers[stack] = partial(read_mxfp4_stack, *(readers.pop(stack + suffix) for suffix in MXFP4_SUFFIXES))
        # This follows `from_pretrained`. The keys are sorted in the order in which experts are stacked.
        for key, read in sorted(readers.items(), key=lambda item: dot_natural_key(item[0])):
            name, pattern = rename_source_key(key, renamings, converters, model.base_model_prefix, state)
            if name not in state and key in state:
                name, pattern = key, None
            group = groups.setdefault(name, TensorGroup(name, model, by_pattern.get(pattern)))
            group.stored[key], group.patterns[key] = read, pattern
        self.groups = list(groups.values())

    def key_for(self, name: str) -> str:
        """Return the key under which to store a parameter that the base model's files lack."""
        return next(iter(revert_weight_conversion(self.model, {name: self.model.get_parameter(name)})))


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
            raise _cannot_merge(f"its start, {init}, rewrites the base model")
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
            raise _cannot_merge(first_line(error).rstrip(".")) from None
        return getattr(base, target).data


class MergedWeights:
    """Iterates over the merged tensors in `dtype`, with their keys, and counts each trained one in the `losses`."""

    def __init__(self, trained: TrainedModel, dtype: str, losses: Sequence[RoundingLoss]) -> None:
        if (stored := stored_quantization(trained.frozen)) and not is_mxfp4(stored):
            problem = f"{trained.frozen.name} is stored quantized, so nothing can be merged into it."
            raise InputError(problem, remedy="Use --to adapter.")
        self._dtype, self._training_dtype, self._losses = dtype, trained.tuning.dtype, losses
        self._update, self._base = WeightUpdate(trained), BaseWeights(trained.frozen, trained.spec)
        self._float32_modules = getattr(self._base.model, "_keep_in_fp32_modules_strict", None) or ()

        names_by_id = defaultdict(list)
        for name, parameter in self._base.model.named_parameters(remove_duplicate=False):
            names_by_id[id(parameter)].append(name)
        self._tied = {name: names for names in names_by_id.values() for name in names}
        self._stored = {name for group in self._base.groups for name in group.names}
        if missing := [names[0] for names in names_by_id.values() if self._stored.isdisjoint(names)]:
            raise InputError(f"{trained.frozen.name} lacks the weight {missing[0]}.", remedy="Restore the model.")
        if unknown := self._update.trained - self._tied.keys():
            raise _cannot_merge(f"the base model has no {min(unknown)}")
        trains_a_tie = any(len(self._tied[name]) > 1 for name in self._update.trained - self._update.token_rows.keys())
        self.unties = trains_a_tie and (trained.has_adapter or trained.was_untied)
        """Whether tied weights must be stored separately, because peft trained one side apart from the other."""

    def __iter__(self) -> Iterator[tuple[str, Tensor]]:
        for group in self._base.groups:
            if group.names & self._update.changed:
                yield from self._merge_group(group).items()
            else:
                for key, read in group.stored.items():
                    yield key, self._copy(key, read())
            for name in self._tied.get(group.name, ()):
                if self.unties and name not in self._stored:
                    self._stored.add(name)
                    yield self._base.key_for(name), self._merge(name, group.read()[group.name])

    def parameter_shapes(self) -> dict[str, torch.Size]:
        """Return the merged model's parameters as they are loaded. Those that stay tied have only their first name."""
        parameters = self._base.model.named_parameters(remove_duplicate=not self.unties)
        return {name: parameter.shape for name, parameter in parameters}

    def parameters(self) -> Iterator[tuple[str, Tensor | None, Tensor]]:
        """Yield each of `parameter_shapes` before training (None if it was not trained) and after, without rounding.

        A stack of experts comes as one matrix at a time, in order.
        """
        waiting = set(self.parameter_shapes())
        for group in self._base.groups:
            if waiting.isdisjoint(tied for name in group.names for tied in self._tied.get(name, ())):
                continue
            for stored_name, stored in group.read().items():
                for name in self._tied.get(stored_name, ()):
                    has_own_tensor = self.unties and name != stored_name and name in self._stored
                    if name in waiting and not has_own_tensor:
                        waiting.remove(name)
                        for before, after in self._before_and_after(name, stored):
                            yield name, before if name in self._update.trained else None, after

    def _before_and_after(self, name: str, stored: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        cast = partial(self._cast, name, dtype=self._training_dtype)
        if name in self._update.stacks:
            yield from self._update.by_expert(name, stored, cast)
        elif name in self._update.changed:
            before = self._update.before(name, cast(self._update.as_loaded(name, stored)))
            yield before, self._update.after(name, before)
        else:  # As in `_copy`, the largest tensors stay out of float32.
            weight = stored if self._training_dtype == "float32" else cast(stored)
            yield weight, weight

    def _copy(self, key: str, stored: Tensor) -> Tensor:
        """Convert an untrained tensor. Going through float32 would change nothing, and double the largest tensor."""
        if self._training_dtype != "float32":
            stored = self._cast(key, stored, self._training_dtype)
        return self._to_export_dtype(key, stored)

    def _merge_group(self, group: TensorGroup) -> dict[str, Tensor]:
        tensors = group.read()
        return group.as_stored({name: self._merge(name, tensors.pop(name)) for name in list(tensors)})

    def _merge_stack(self, name: str, stored: Tensor) -> Tensor:
        merged = torch.empty(stored.shape, dtype=getattr(torch, self._dtype))
        experts = self._update.by_expert(name, stored, lambda weight: self._cast(name, weight, self._training_dtype))
        for expert, (before, after) in enumerate(experts):
            for loss in self._losses if name in self._update.trained else ():
                loss.add(before, after)
            merged[expert] = self._to_export_dtype(name, after)
        return merged

    def _merge(self, name: str, stored: Tensor) -> Tensor:
        if name in self._update.stacks:
            return self._merge_stack(name, stored)
        before = self._update.before(name, self._cast(name, self._update.as_loaded(name, stored), self._training_dtype))
        after = self._update.after(name, before)
        if name in self._update.trained and (self.unties or name == self._first_stored_name(name)):
            for loss in self._losses:  # A tied tensor counts once.
                loss.add(before, after)
        return self._to_export_dtype(name, after)

    def _first_stored_name(self, name: str) -> str:
        return next(tied for tied in self._tied[name] if tied in self._stored)

    def _to_export_dtype(self, name: str, tensor: Tensor) -> Tensor:
        saved = self._cast(name, tensor, self._dtype)
        if saved is not tensor and saved.numel() and not _is_finite(saved) and _is_finite(tensor):
            problem = f"{name} has values too large for {self._dtype}."
            raise InputError(problem, key="--dtype", remedy="Use bfloat16 or float32.")
        return saved

    def _cast(self, name: str, tensor: Tensor, dtype: str) -> Tensor:
        """Cast a tensor, unless it holds integers or the model keeps it in float32."""
        if not tensor.is_floating_point() or any(module in name for module in self._float32_modules):
            return tensor
        return tensor.to(getattr(torch, dtype))


def narrowest_dtype(trained: TrainedModel) -> str:
    """Return the narrowest dtype whose error is at most 10% of the update, and no coarser than the training dtype."""
    dtype = trained.tuning.dtype
    if dtype == "float32" or trained.is_whole_model:
        return dtype
    losses = [RoundingLoss(dtype)]
    if dtype == "bfloat16" and not overflows_float16(trained.frozen):
        losses.append(RoundingLoss("float16"))
    tensors = (tensor for _, tensor in MergedWeights(trained, "float32", losses) if tensor.numel())
    largest = max(abs(end.item()) for tensor in tensors if tensor.is_floating_point() for end in tensor.aminmax())
    for loss in losses:
        if loss.is_small and largest <= torch.finfo(getattr(torch, loss.dtype)).max:
            return loss.dtype
    return "float32"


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


def _is_finite(tensor: Tensor) -> bool:
    return all(end.isfinite() for end in tensor.aminmax())


def _cannot_merge(reason: str) -> InputError:
    return InputError(f"This adapter cannot be merged: {reason}.", remedy="Use --to adapter.")
