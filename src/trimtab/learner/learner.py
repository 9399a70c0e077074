"""The learner in this process."""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path

import numpy as np
import torch
from safetensors import SafetensorError
from torch import Tensor, nn

from trimtab.core.errors import InputError
from trimtab.core.protocols import Loss, LossInputs
from trimtab.core.records import Floats, LearnerConfig, Sample, UpdateResult
from trimtab.core.settings import LearnerSettings
from trimtab.hardware.devices import dtype_name, release_cached_memory
from trimtab.learner.batching import split_micro_batches
from trimtab.learner.checkpoint import LearnerCheckpoint
from trimtab.learner.gradient_check import GradientCheck
from trimtab.learner.offload import (
    OffloadedTensor,
    OffloadStoreFactory,
    OnDevice,
    make_host_store,
    offloaded_activations,
)
from trimtab.learner.optimizer import STATE_KINDS, MixedPrecisionAdamW
from trimtab.learner.schedule import LRSchedule
from trimtab.learner.scoring import score, swapped_in
from trimtab.models.policy import Policy
from trimtab.models.tensor_slice import TensorSlice

Statistics = dict[str, list[Tensor]]

_FIRST_LOSS_SCALE = 2.0**14
_LARGEST_LOSS_SCALE = 2.0**24
_UPDATES_TO_DOUBLE = 200


@dataclass
class _Counters:
    attempts: int = 0
    """Updates, skipped ones too."""
    loss_scale: float = 1.0


class LocalLearner:
    def __init__(
        self,
        policy: Policy,
        schedule: LRSchedule,
        settings: LearnerSettings,
        duties: LearnerConfig,
        make_store: OffloadStoreFactory = make_host_store,
    ) -> None:
        """`shelves` is where `settings.offload` puts things."""
        self._policy, self._schedule, self._settings = policy, schedule, settings
        self._duties, self._shelves = duties, make_store
        self._forward: Callable[..., Tensor] = policy
        self._device, self._parameters = policy.device, self._trainable()
        if not self._parameters:
            raise InputError("tuning: no weight is trainable. Check tuning.targets.")
        shelf = make_store() if "optimizer" in settings.offload else None
        self.optimizer = MixedPrecisionAdamW(self._parameters, schedule.settings, policy.model.dtype, shelf)
        # Only what training changes is copied: with LoRA, the starting adapter.
        keep = make_store() if "weights" in settings.offload else OnDevice
        self.reference = {
            name: keep(p.detach().clone()) for name, p in self._parameters.items() if duties.keep_reference
        }
        self._scales_loss = policy.model.dtype == torch.float16
        self._counters = _Counters(loss_scale=_FIRST_LOSS_SCALE if self._scales_loss else 1.0)
        whole = {name: TensorSlice.whole(parameter.shape) for name, parameter in self._parameters.items()}
        self._files = LearnerCheckpoint(duties.prefix, whole, whole)
        self._gradient_check = GradientCheck(policy)
        self.updates = 0

    def score(self, samples: Sequence[Sample], *, reference: bool = False) -> list[Floats]:
        """An offloaded reference comes back whole, into the room that the gradients take later."""
        assert self.reference or not reference, "No reference is kept."
        with self._with_weights(self.reference if reference else {}):
            return self._score(samples)

    def step(self, samples: Sequence[Sample], loss: Loss) -> UpdateResult:
        counters, scale = self._counters, self._counters.loss_scale
        while True:
            with self._gradient_check.watching(samples):
                total, statistics = self._backward(samples, loss, scale)
            suspects = self._gradient_check.suspects(samples, self._weights_with_gradient())
            if suspects and math.isfinite(total.item()):
                self._gradient_check.verify(suspects, partial(self._output_is_nan, samples))
            norm = self.optimizer.clip_gradients(scale).item()  # The first computed value that a usual step reads.
            if math.isfinite(norm) or scale <= 1 or not math.isfinite(total.item()):
                break
            scale /= 4  # The scale overflowed float16, so the same update is computed again.
        rate = self._schedule.rate(counters.attempts)
        self.updates += 1
        counters.attempts += 1
        if math.isfinite(norm):
            self.optimizer.step(rate)
            doubles = self._scales_loss and counters.attempts % _UPDATES_TO_DOUBLE == 0
            counters.loss_scale = min(2 * scale, _LARGEST_LOSS_SCALE) if doubles else scale
        self.optimizer.zero_grad()
        return UpdateResult(total.item(), norm, rate, self._reported(statistics), dtype_name(self._policy.model.dtype))

    def weights(self) -> Mapping[str, Tensor]:
        return self._parameters

    def set_weights(self, weights: Mapping[str, Callable[[], Tensor]]) -> None:
        """From whole tensors. Raises ValueError with the name of one that is missing or has another shape."""
        for name, piece in self._files.held.items():
            if name not in weights or (tensor := weights[name]()).shape != piece.whole_shape:
                raise ValueError(name)
            self.optimizer.restore("weights", name, tensor if piece.is_whole else piece.extract(tensor))

    def save(self, folder: Path) -> None:
        """A file at a time, each the size of the gradients, whose room is free by now."""
        for kind in STATE_KINDS:
            self._files.write(folder, kind, self._files.fetch(self.optimizer, kind, copy=False))
        self._files.write_counters(folder, self._counted())

    def snapshot(self) -> Callable[[Path], None]:
        """A `save` of the present state, from a copy in the host's memory. It may run on a thread, once."""
        files, counters = self._files, self._counted()
        state = {kind: files.fetch(self.optimizer, kind, copy=True) for kind in STATE_KINDS}

        def write(folder: Path) -> None:
            for kind in STATE_KINDS:
                files.write(folder, kind, state.pop(kind))
            files.write_counters(folder, counters)

        return write

    def load(self, folder: Path) -> None:
        try:
            counters = self._files.read(folder, self.optimizer)
        except SafetensorError as error:
            raise ValueError(str(error)) from None
        self.optimizer.steps, self._counters = counters.pop("steps"), _Counters(**counters)

    def export(self, folder: Path) -> None:
        if self._policy.has_adapter:
            self._write_adapter(folder, self._files.fetch(self.optimizer, "weights", copy=False))
        else:
            self._policy.model.save_pretrained(folder)

    def sleep(self) -> None:
        self.optimizer.zero_grad()
        release_cached_memory(self._device.type)

    def wake(self) -> None:
        """The weights never left the device, and gradients are made by the next step."""

    def micro_batches(self, samples: Sequence[Sample]) -> list[list[int]]:
        return split_micro_batches(
            samples, self._settings, packed=self._policy.capabilities.prefix_tree, pairs=self._duties.pairs
        )

    def _trainable(self) -> dict[str, nn.Parameter]:
        return self._policy.trainable()

    def _score(self, samples: Sequence[Sample]) -> list[Floats]:
        return score(self._policy, samples, self._settings, self._duties.temperature, pairs=self._duties.pairs)

    def _with_weights(self, others: Mapping[str, OffloadedTensor]) -> AbstractContextManager[None]:
        return swapped_in(self._parameters, others)

    def _weights_with_gradient(self) -> Collection[str]:
        return self.optimizer.gradients

    def _output_is_nan(self, samples: Sequence[Sample], nan_weights: Collection[str]) -> bool:
        """The stand-ins take the room of the gradients that those weights lack."""
        held = {name: weight for name, weight in self._parameters.items() if name in nan_weights}
        with self._with_weights({name: OnDevice(torch.full_like(weight, torch.nan)) for name, weight in held.items()}):
            return any(np.isnan(scores).any() for scores in self._score(samples))

    def _backward(self, samples: Sequence[Sample], loss: Loss, scale: float) -> tuple[Tensor, Statistics]:
        self.optimizer.zero_grad()
        total = torch.zeros((), device=self._device)
        statistics: Statistics = defaultdict(list)
        for numbers in self.micro_batches(samples):
            with torch.enable_grad():
                share, reported = self._learn_from([samples[number] for number in numbers], loss, scale)
            total += share.detach()
            for name, each in reported.items():
                statistics[name].append(each.detach().float())
        return total, statistics

    def _learn_from(self, samples: Sequence[Sample], loss: Loss, scale: float) -> tuple[Tensor, dict[str, Tensor]]:
        duties = self._duties
        with self._saving_activations():
            outputs = self._forward(
                samples, duties.temperature, checkpointing=self._settings.checkpointing, entropy=duties.entropy
            )
        outputs, entropy = outputs.unbind(-1) if duties.entropy else (outputs, None)
        share, reported = loss(outputs, self._loss_inputs(samples, entropy))
        if share.requires_grad:  # It has no graph if only a vision tower is trained, and these samples have no image.
            (share if scale == 1 else share * scale).backward()
        return share, reported

    def _reported(self, statistics: Statistics) -> dict[str, Floats]:
        return {name: torch.cat(parts).cpu().numpy() for name, parts in statistics.items()}

    def _loss_inputs(self, samples: Sequence[Sample], entropy: Tensor | None) -> LossInputs:
        """Only tokens under the mask reach the loss, so nothing outside it can overflow."""
        names = samples[0].values.present()
        arrays = {name: np.concatenate([getattr(s.values, name)[s.loss_mask] for s in samples]) for name in names}
        arrays["sequence_ids"] = np.repeat(np.arange(len(samples)), [sample.loss_mask.sum() for sample in samples])
        tensors = {name: torch.from_numpy(array).to(self._device) for name, array in arrays.items()}
        return LossInputs(entropy=entropy, **tensors)

    def _counted(self) -> dict[str, float]:
        return asdict(self._counters) | {"steps": self.optimizer.steps}

    def _write_adapter(self, folder: Path, weights: Mapping[str, Tensor]) -> None:
        state = self._policy.tuned.state_dict() | weights
        self._policy.tuned.save_pretrained(folder, state_dict=state, save_embedding_layers=False)
        (folder / "README.md").unlink(missing_ok=True)  # peft's form, with every field left blank.

    def _saving_activations(self) -> AbstractContextManager[object]:
        if "activations" not in self._settings.offload:
            return nullcontext()
        return offloaded_activations(self._shelves(), [*self._policy.parameters(), *self._policy.buffers()])
