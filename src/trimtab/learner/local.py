"""The learner in this process."""

import json
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from trimtab.core.errors import InputError
from trimtab.core.protocols import Loss
from trimtab.core.records import Duties, Floats, Knobs, Sample, Update
from trimtab.hardware.devices import release_cached_memory
from trimtab.learner.micro_batches import split
from trimtab.learner.offload import OnDevice, Shelves, in_host_memory, offloaded_activations
from trimtab.learner.optimizer import STATE, Optimizer
from trimtab.learner.schedule import Schedule
from trimtab.learner.scoring import score, swapped_in
from trimtab.models.policy import Policy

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
        self, policy: Policy, schedule: Schedule, knobs: Knobs, duties: Duties, shelves: Shelves = in_host_memory
    ) -> None:
        """`shelves` is where `knobs.offload` puts things."""
        self._policy, self._schedule, self._knobs = policy, schedule, knobs
        self._duties, self._shelves = duties, shelves
        self._parameters = policy.trainable()
        if not self._parameters:
            raise InputError("tuning: no weight is trainable. Check tuning.targets.")
        shelf = shelves() if "optimizer" in knobs.offload else None
        self.optimizer = Optimizer(self._parameters, schedule.settings, policy.model.dtype, shelf)
        # Only what training changes is copied: with LoRA, the starting adapter.
        keep = shelves() if "weights" in knobs.offload else OnDevice
        self.reference = {
            name: keep(p.detach().clone()) for name, p in self._parameters.items() if duties.keep_reference
        }
        self._scales_loss = policy.model.dtype == torch.float16
        self._counters = _Counters(loss_scale=_FIRST_LOSS_SCALE if self._scales_loss else 1.0)
        self.updates = 0

    def score(self, samples: Sequence[Sample], *, reference: bool = False) -> list[Floats]:
        """An offloaded reference comes back whole, into the room that the gradients take later."""
        assert self.reference or not reference, "No reference is kept."
        with swapped_in(self._parameters, self.reference if reference else {}):
            return score(self._policy, samples, self._knobs, self._duties.temperature, pairs=self._duties.pairs)

    def step(self, samples: Sequence[Sample], loss: Loss) -> Update:
        counters, scale = self._counters, self._counters.loss_scale
        while True:
            total, statistics = self._backward(samples, loss, scale)
            norm = self.optimizer.clip(scale).item()  # The first computed value that the step reads.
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
        self.optimizer.drop_gradients()
        return Update(total.item(), norm, rate, {name: torch.cat(s).cpu().numpy() for name, s in statistics.items()})

    def weights(self) -> Mapping[str, Tensor]:
        return self._parameters

    def save(self, folder: Path) -> None:
        """A file at a time, each the size of the gradients, whose room is free by now."""
        for kind in STATE:
            _write(self._fetched(kind), folder / f"{self._duties.prefix}{kind}.safetensors")
        counters = asdict(self._counters) | {"steps": self.optimizer.steps}
        (folder / f"{self._duties.prefix}optimizer.json").write_text(json.dumps(counters))

    def load(self, folder: Path) -> None:
        try:
            for kind in STATE:
                self.optimizer.restore(kind, load_file(folder / f"{self._duties.prefix}{kind}.safetensors"))
        except SafetensorError as error:
            raise ValueError(str(error)) from None
        counters = json.loads((folder / f"{self._duties.prefix}optimizer.json").read_bytes())
        self.optimizer.steps, self._counters = counters.pop("steps"), _Counters(**counters)

    def export(self, folder: Path) -> None:
        if self._policy.has_adapter:
            state = self._policy.tuned.state_dict() | self._fetched("weights")
            self._policy.tuned.save_pretrained(folder, state_dict=state, save_embedding_layers=False)
            (folder / "README.md").unlink(missing_ok=True)  # peft's form, with every field left blank.
        else:
            self._policy.model.save_pretrained(folder)

    def sleep(self) -> None:
        self.optimizer.drop_gradients()
        release_cached_memory(self._knobs.device)

    def wake(self) -> None:
        """The weights never left the device, and gradients are made by the next step."""

    def micro_batches(self, samples: Sequence[Sample]) -> list[list[int]]:
        return split(samples, self._knobs, packed=self._policy.fast, pairs=self._duties.pairs)

    @torch.enable_grad()
    def _backward(self, samples: Sequence[Sample], loss: Loss, scale: float) -> tuple[Tensor, dict[str, list[Tensor]]]:
        self.optimizer.drop_gradients()
        duties, total = self._duties, torch.zeros((), device=self._policy.device)
        statistics: dict[str, list[Tensor]] = defaultdict(list)
        for numbers in self.micro_batches(samples):
            part = [samples[number] for number in numbers]
            with self._saving_activations():
                outputs = self._policy(
                    part, duties.temperature, checkpointing=self._knobs.checkpointing, entropy=duties.entropy
                )
            values = self._values(part)
            if duties.entropy:
                outputs, values["entropy"] = outputs.unbind(-1)
            share, reported = loss(outputs, values)
            (share if scale == 1 else share * scale).backward()
            total += share.detach()
            for name, each in reported.items():
                statistics[name].append(each.detach().float())
        return total, statistics

    def _values(self, samples: Sequence[Sample]) -> dict[str, Tensor]:
        """Only tokens under the mask reach the loss, so nothing outside it can overflow."""
        arrays = {name: np.concatenate([s.values[name][s.loss_mask] for s in samples]) for name in samples[0].values}
        arrays["sample"] = np.repeat(np.arange(len(samples)), [sample.loss_mask.sum() for sample in samples])
        return {name: torch.from_numpy(array).to(self._policy.device) for name, array in arrays.items()}

    def _fetched(self, kind: str) -> dict[str, Tensor]:
        return {name: kept.get().cpu() for name, kept in self.optimizer.state[kind].items()}

    def _saving_activations(self) -> AbstractContextManager[object]:
        if "activations" not in self._knobs.offload:
            return nullcontext()
        return offloaded_activations(self._shelves(), [*self._policy.parameters(), *self._policy.buffers()])


def _write(tensors: Mapping[str, Tensor], path: Path) -> None:
    try:
        save_file({name: tensor.detach().contiguous() for name, tensor in tensors.items()}, path)
    except SafetensorError as error:  # It wraps a full disk in its own type.
        raise OSError(str(error)) from None
