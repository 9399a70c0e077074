"""Reads a checkpoint's routed experts into 4 bits, one expert at a time.

transformers would first assemble all of a layer's experts at full precision, and bitsandbytes leaves them that way.
A checkpoint stores them one by one, as whole stacks, or in MXFP4.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from copy import deepcopy
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import core_model_loading, modeling_utils
from transformers.core_model_loading import WeightConverter, WeightRenaming, dot_natural_key, rename_source_key

from trimtab.core.patching import replaced_attribute
from trimtab.hardware.memory import trim_heap
from trimtab.models.experts import find_experts, stack_names
from trimtab.models.quantized_experts import (
    MXFP4_BLOCK_SIZE,
    Mxfp4Stack,
    Nf4Stack,
    StackFormat,
    dequantize_mxfp4,
    mxfp4_byte_values,
)

MXFP4_SUFFIXES = ("_blocks", "_scales")
"""An MXFP4 checkpoint stores a stack under its name with each of these appended."""


class _Source(NamedTuple):
    """A stored tensor that has not been read, and the converter's pattern that its key matches."""

    key: str
    pattern: str | None
    tensor: Any


def is_mxfp4(quantization_config: Mapping[str, Any] | None) -> bool:
    """Return whether a config's `quantization_config` says that the experts are stored in MXFP4."""
    return (quantization_config or {}).get("quant_method") == "mxfp4"


def read_mxfp4_stack(read_blocks: Callable[[], Tensor], read_scales: Callable[[], Tensor]) -> Tensor:
    """Return a whole MXFP4 stack as gpt-oss lays it out, [experts, in, out], in bfloat16, which holds it exactly."""
    blocks, scales = read_blocks(), read_scales()
    experts, outputs, blocks_per_row = scales.shape
    stack = torch.empty(experts, blocks_per_row * MXFP4_BLOCK_SIZE, outputs, dtype=torch.bfloat16)
    byte_values = mxfp4_byte_values(stack.dtype, stack.device)
    for expert, weight in enumerate(stack):
        weight.copy_(dequantize_mxfp4(blocks[expert], scales[expert], byte_values).view(outputs, -1).T)
    return stack


def quantize_experts(model: nn.Module, dtype: torch.dtype, format_class: type[StackFormat] = Nf4Stack) -> None:
    """Replace the experts' weights with NF4 ones. On the meta device, `format_class` can be any format."""
    for experts in find_experts(model).values():
        for name in stack_names(experts):
            weight = getattr(experts, name).detach()
            quantized = format_class(_out_by_in_shape(experts, name), dtype, weight.device)
            packed = quantized.empty_packed(weight.device)
            if isinstance(quantized, Nf4Stack) and not weight.is_meta:
                for expert, matrix in enumerate(weight.mT if experts.is_transposed else weight):
                    quantized.quantize(packed, expert, matrix)
            setattr(experts, name, nn.Parameter(packed, requires_grad=False))
            setattr(experts, f"{name}_format", quantized)


@contextmanager
def loading_experts_in_4bit(dtype: torch.dtype, device: torch.device) -> Iterator[None]:
    """Make `from_pretrained` leave the experts to this module, and read the other weights as it always does."""
    load_others = modeling_utils.convert_and_load_state_dict_in_model
    formats: list[tuple[nn.Module, str, StackFormat]] = []

    def load(model: Any, state_dict: Mapping[str, Any], load_config: Any, **options: Any) -> Any:
        stacks = _StoredStacks(model, state_dict, load_config.weight_mapping or [])
        report, index = load_others(model=model, state_dict=stacks.others, load_config=load_config, **options)
        for path, experts in find_experts(model).items():
            for name in stack_names(experts):
                if (read := stacks.read(f"{path}.{name}", dtype, device)) is None:
                    continue  # It is reported as missing.
                packed, quantized = read
                setattr(experts, name, nn.Parameter(packed.to("meta"), requires_grad=False))
                # A sharded run replaces this function, to keep only its slice.
                core_model_loading.set_param_for_module(model, f"{path}.{name}", packed, report, None)
                formats.append((experts, name, quantized))
                del read, packed
                trim_heap()
        return report, index

    with replaced_attribute(modeling_utils, "convert_and_load_state_dict_in_model", load):
        yield
    for experts, name, quantized in formats:  # Only now, because `from_pretrained` ends by resetting such buffers.
        setattr(experts, f"{name}_format", quantized)


class _StoredStacks:
    """Separates the tensors of a checkpoint's experts from the others, by transformers' own rules for renaming."""

    def __init__(self, model: Any, state_dict: Mapping[str, Any], transforms: list[Any]) -> None:
        self._model = model
        renamings = [entry for entry in transforms if isinstance(entry, WeightRenaming)]
        converters = [entry for entry in transforms if isinstance(entry, WeightConverter)]
        self._converters = {pattern: converter for converter in converters for pattern in converter.source_patterns}
        stacks = {f"{path}.{name}" for path, experts in find_experts(model).items() for name in stack_names(experts)}
        names = stacks | {stack + suffix for stack in stacks for suffix in MXFP4_SUFFIXES}
        state = model.state_dict()
        self._sources: dict[str, list[_Source]] = defaultdict(list)
        self.others: dict[str, Any] = {}
        for key in sorted(state_dict, key=dot_natural_key) if stacks else state_dict:
            name, pattern = key, None
            if stacks and key not in names:
                name, pattern = rename_source_key(key, renamings, converters, model.base_model_prefix, state)
            # A converter that makes several stacks at once cannot be run on one expert.
            if name in names and (pattern is None or len(self._converters[pattern].target_patterns) == 1):
                self._sources[name].append(_Source(key, pattern, state_dict[key]))
            else:
                self.others[key] = state_dict[key]

    def read(self, full_name: str, dtype: torch.dtype, device: torch.device) -> tuple[Tensor, StackFormat] | None:
        """Return a stack's packed weights and its format, or None if the checkpoint lacks it."""
        path, _, name = full_name.rpartition(".")
        experts = self._model.get_submodule(path)
        shape, loaded = _out_by_in_shape(experts, name), getattr(experts, name)
        if all(full_name + suffix in self._sources for suffix in MXFP4_SUFFIXES):
            blocks, scales = (self._sources[full_name + suffix][0].tensor[...] for suffix in MXFP4_SUFFIXES)
            mxfp4 = Mxfp4Stack(shape, dtype, device)
            mxfp4.exponents.copy_(scales.view(mxfp4.exponents.shape))
            return blocks.view(shape[0], mxfp4.expert_size // 2).to(device), mxfp4
        if loaded.is_meta and full_name not in self._sources:
            return None
        nf4 = Nf4Stack(shape, dtype, device)
        packed = nf4.empty_packed(device)
        for expert in range(shape[0]):
            weight = self._read_expert(full_name, expert, loaded) if loaded.is_meta else loaded.detach()[expert]
            if weight.shape != loaded.shape[1:]:
                raise ValueError(f"{full_name} is stored in another shape than config.json gives it.")
            nf4.quantize(packed, expert, weight.T if experts.is_transposed else weight)
        return packed, nf4

    def _read_expert(self, full_name: str, expert: int, stack: Tensor) -> Tensor:
        """Read one expert's matrix, by converting its tensors as if they were a stack of one."""
        sources = self._sources[full_name]
        if (first_pattern := sources[0].pattern) is None:
            return sources[0].tensor[expert : expert + 1][0]
        converter = deepcopy(self._converters[first_pattern])
        for pattern in dict.fromkeys(source.pattern for source in sources):
            matches = [source for source in sources if source.pattern == pattern]
            is_one_by_one = "*" in str(pattern)
            if len(matches) != (len(stack) if is_one_by_one else 1):
                raise ValueError(f"{full_name} has {len(stack)} experts, and {len(matches)} are stored.")
            source, index = (matches[expert], ...) if is_one_by_one else (matches[0], slice(expert, expert + 1))
            converter.add_tensor(full_name, source.key, pattern, partial(source.tensor.__getitem__, index))
        # Some converters look at the parameter's shape, to tell whether to transpose.
        with replaced_attribute(self._model, "get_parameter", lambda _: stack[:1]):
            [converted] = converter.convert(full_name, model=self._model, config=self._model.config).values()
        return (converted[0] if isinstance(converted, list) else converted)[0]


def _out_by_in_shape(experts: Any, name: str) -> tuple[int, int, int]:
    count, rows, columns = getattr(experts, name).shape
    return (count, columns, rows) if experts.is_transposed else (count, rows, columns)
