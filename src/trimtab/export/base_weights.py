"""A checkpoint's tensors under the names that the loaded model gives them, which may differ from its keys."""

from collections.abc import Mapping
from copy import deepcopy
from dataclasses import dataclass, field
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

from trimtab.models.files import ModelFiles
from trimtab.models.safetensors_io import Readers, open_tensors
from trimtab.models.spec import ModelSpec


@dataclass
class Group:
    """One tensor, or those that transformers joins or splits as it loads them, such as a layer's experts."""

    name: str
    model: Any
    converter: Any = None
    stored: Readers = field(default_factory=dict)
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
        groups: dict[str, Group] = {}
        # As from_pretrained does it. The order is the one in which experts are stacked.
        for key, read in sorted(open_tensors(files.weight_files()).items(), key=lambda item: dot_natural_key(item[0])):
            name, pattern = rename_source_key(key, renamings, converters, model.base_model_prefix, state)
            if name not in state and key in state:
                name, pattern = key, None
            group = groups.setdefault(name, Group(name, model, by_pattern.get(pattern)))
            group.stored[key], group.patterns[key] = read, pattern
        self.groups = list(groups.values())

    def key_for(self, name: str) -> str:
        """Where a tensor belongs that the checkpoint lacks."""
        return next(iter(revert_weight_conversion(self.model, {name: self.model.get_parameter(name)})))
