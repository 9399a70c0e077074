"""The base model with the update in it, made tensor by tensor in float32 and under the base's own keys."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from trimtab.core.errors import InputError
from trimtab.export.base_weights import BaseWeights, Group
from trimtab.export.rounding import MOST_LOST, Rounding
from trimtab.export.trained_model import TrainedModel
from trimtab.export.update import Update
from trimtab.job.defaults import overflows_float16
from trimtab.models.files import stored_quantization


def narrowest_dtype(kept: TrainedModel) -> str:
    """The narrowest dtype that keeps 90% of the update. It is never less precise than the one of training."""
    trained = kept.run.settings.tuning.dtype
    if trained == "float32" or kept.frozen.folder == kept.run.saved:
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

    def _changed(self, group: Group) -> dict[str, Tensor]:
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
