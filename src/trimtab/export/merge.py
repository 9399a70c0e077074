"""Merges a run's trained weights into its base model, one tensor at a time.

`BaseWeights` reads the base model's files. `WeightUpdate` applies to a tensor what training did to it, in float32.
`MergedWeights` combines the two, and yields the result under the base model's own keys.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial

import torch
from torch import Tensor

from trimtab.core.errors import InputError
from trimtab.export.base_weights import BaseWeights, TensorGroup
from trimtab.export.rounding import RoundingLoss
from trimtab.export.trained_model import TrainedModel
from trimtab.export.weight_update import WeightUpdate, cannot_merge
from trimtab.job.defaults import overflows_float16
from trimtab.models.files import stored_quantization
from trimtab.models.stored_experts import is_mxfp4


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
            raise cannot_merge(f"the base model has no {min(unknown)}")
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


def _is_finite(tensor: Tensor) -> bool:
    return all(end.isfinite() for end in tensor.aminmax())
