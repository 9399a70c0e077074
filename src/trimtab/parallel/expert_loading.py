"""Makes `from_pretrained` read only one rank's experts, which spares it most of a large mixture's files."""

import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn
from transformers import modeling_utils
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

from trimtab.core.patching import replaced_attribute
from trimtab.models.experts import find_experts
from trimtab.models.tensor_slice import TensorSlice
from trimtab.parallel.mesh import RankGroup

_EXPERT_NUMBER = re.compile(r"\.experts\.(\d+)\.")


@contextmanager
def reading_own_experts(ranks: RankGroup, may_slice: Callable[[Any, str], bool]) -> Iterator[dict[str, TensorSlice]]:
    """Shrink the experts' weights to this rank's before they are read. Yield the slice that each then has, by name.

    `may_slice` gets the model and a weight's name. The caller must restore each weight's shape as it arrives.
    """
    load_all = modeling_utils.convert_and_load_state_dict_in_model
    slices: dict[str, TensorSlice] = {}

    def load(model: Any, state_dict: Mapping[str, Any], load_config: Any, **options: Any) -> Any:
        for path, experts in find_experts(model).items():
            for name, weight in list(experts.named_parameters(recurse=False)):
                if may_slice(model, f"{path}.{name}"):
                    own = slices[f"{path}.{name}"] = TensorSlice.whole(weight.shape).chunk(ranks.rank, ranks.size)
                    setattr(experts, name, nn.Parameter(weight.new_empty(own.shape), weight.requires_grad))
        own_tensors = dict(_own_tensors(model, state_dict, load_config.weight_mapping or [], slices))
        return load_all(model=model, state_dict=own_tensors, load_config=load_config, **options)

    with replaced_attribute(modeling_utils, "convert_and_load_state_dict_in_model", load):
        yield slices


def _own_tensors(
    model: Any, state_dict: Mapping[str, Any], transforms: list[Any], slices: Mapping[str, TensorSlice]
) -> Iterator[tuple[str, Any]]:
    """Leave out the other ranks' experts. A checkpoint stores experts one by one or as stacks, and so their scales."""
    renamings = [entry for entry in transforms if isinstance(entry, WeightRenaming)]
    converters = [entry for entry in transforms if isinstance(entry, WeightConverter)]
    state = model.state_dict()
    for key, stored in state_dict.items():
        name, _ = rename_source_key(key, renamings, converters, model.base_model_prefix, state)
        if (own := slices.get(name) or slices.get(key)) is None:
            yield key, stored
            continue
        [(start, stop)] = own.spans[0]
        if not (number := _EXPERT_NUMBER.search(key)):
            yield key, _StoredExperts(stored, slice(start, stop))
        elif start <= int(number[1]) < stop:
            yield key, stored


@dataclass(frozen=True)
class _StoredExperts:
    """Some experts of a stored stack that has not been read, with the interface of a safetensors slice."""

    stack: Any
    experts: slice

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stack, name)

    def __getitem__(self, index: Any) -> Tensor:
        return self.stack[self.experts][index]
