"""The learner in this process."""

import json
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from trimtab.core.errors import InputError
from trimtab.core.protocols import Loss
from trimtab.core.records import Floats, Knobs, Sample, Update
from trimtab.hardware.devices import release_cached_memory
from trimtab.learner.micro_batches import split
from trimtab.learner.offload import OnDevice, Shelves, in_host_memory, offloaded_activations
from trimtab.learner.optimizer import STATE, Optimizer
from trimtab.models.policy import Policy
from trimtab.recipe import schema


class LocalLearner:
    def __init__(
        self,
        policy: Policy,
        settings: schema.Optimizer,
        knobs: Knobs,
        *,
        temperature: float,
        keep_reference: bool,
        shelves: Shelves = in_host_memory,
    ) -> None:
        """`shelves` is where `knobs.offload` puts things."""
        self._policy, self._knobs, self._temperature, self._shelves = policy, knobs, temperature, shelves
        self._parameters = policy.trainable()
        if not self._parameters:
            raise InputError("tuning: no weight is trainable. Check tuning.targets.")
        shelf = shelves() if "optimizer" in knobs.offload else None
        self.optimizer = Optimizer(self._parameters, settings, policy.model.dtype, shelf)
        # Only what training changes is copied: with LoRA, the starting adapter.
        keep = shelves() if "weights" in knobs.offload else OnDevice
        self.reference = {name: keep(p.detach().clone()) for name, p in self._parameters.items() if keep_reference}
        self.updates = 0

    @torch.no_grad()
    def score(self, samples: Sequence[Sample], *, reference: bool = False) -> list[Floats]:
        scores = [np.zeros(len(sample.ids), dtype=np.float32) for sample in samples]
        with self._starting_weights() if reference else nullcontext():
            for numbers in self.micro_batches(samples):
                logprobs = self._policy([samples[n] for n in numbers], self._temperature).cpu().numpy()
                for number in numbers:
                    mask = samples[number].loss_mask
                    scores[number][mask], logprobs = np.split(logprobs, [mask.sum()])
        return scores

    @torch.enable_grad()
    def step(self, samples: Sequence[Sample], loss: Loss) -> Update:
        self.optimizer.drop_gradients()
        total = torch.zeros((), device=self._policy.device)
        statistics: dict[str, list[Tensor]] = defaultdict(list)
        for numbers in self.micro_batches(samples):
            part = [samples[number] for number in numbers]
            with self._saving_activations():
                logprobs = self._policy(part, self._temperature, checkpointing=self._knobs.checkpointing)
            share, reported = loss(logprobs, self._values(part))
            share.backward()
            total += share.detach()
            for name, values in reported.items():
                statistics[name].append(values.detach().float())
        # The first computed value that the step reads.
        norm = self.optimizer.clip().item()
        self.updates += 1
        if math.isfinite(norm):
            self.optimizer.step()
        self.optimizer.drop_gradients()
        return Update(total.item(), norm, {name: torch.cat(parts).cpu().numpy() for name, parts in statistics.items()})

    def weights(self) -> Mapping[str, Tensor]:
        return self._parameters

    def save(self, folder: Path) -> None:
        """A file at a time, each the size of the gradients, whose room is free by now."""
        for kind in STATE:
            _write(self._fetched(kind), folder / f"{kind}.safetensors")
        (folder / "optimizer.json").write_text(json.dumps({"steps": self.optimizer.steps}))

    def load(self, folder: Path) -> None:
        try:
            for kind in STATE:
                self.optimizer.restore(kind, load_file(folder / f"{kind}.safetensors"))
        except SafetensorError as error:
            raise ValueError(str(error)) from None
        self.optimizer.steps = json.loads((folder / "optimizer.json").read_bytes())["steps"]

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
        return split(samples, self._knobs, packed=self._policy.fast)

    def _values(self, samples: Sequence[Sample]) -> dict[str, Tensor]:
        """Only tokens under the mask reach the loss, so nothing outside it can overflow."""
        arrays = {name: np.concatenate([s.values[name][s.loss_mask] for s in samples]) for name in samples[0].values}
        return {name: torch.from_numpy(array).to(self._policy.device) for name, array in arrays.items()}

    def _fetched(self, kind: str) -> dict[str, Tensor]:
        return {name: kept.get().cpu() for name, kept in self.optimizer.state[kind].items()}

    def _saving_activations(self) -> AbstractContextManager[object]:
        if "activations" not in self._knobs.offload:
            return nullcontext()
        return offloaded_activations(self._shelves(), self._policy.parameters())

    @contextmanager
    def _starting_weights(self) -> Iterator[None]:
        """An offloaded reference comes back whole, into the room that the gradients take later."""
        current = {name: parameter.data for name, parameter in self._parameters.items()}
        try:
            for name, parameter in self._parameters.items():
                parameter.data = self.reference[name].get()
            yield
        finally:
            for name, parameter in self._parameters.items():
                parameter.data = current[name]


def _write(tensors: Mapping[str, Tensor], path: Path) -> None:
    try:
        save_file({name: tensor.detach().contiguous() for name, tensor in tensors.items()}, path)
    except SafetensorError as error:  # It wraps a full disk in its own type.
        raise OSError(str(error)) from None
