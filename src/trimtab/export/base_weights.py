"""Reads a base model's stored tensors, one at a time, under the names that the loaded model gives them."""

from collections.abc import Mapping
from copy import deepcopy
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
    revert_weight_conversion,
)

from trimtab.models.files import ModelFiles, stored_quantization
from trimtab.models.safetensors_io import TensorReaders, open_tensors
from trimtab.models.spec import ModelSpec
from trimtab.models.stored_experts import MXFP4_SUFFIXES, is_mxfp4, read_mxfp4_stack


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
