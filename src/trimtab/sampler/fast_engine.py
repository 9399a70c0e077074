"""Sampling with shared prefixes, continuous batching, and a cache that lasts between an episode's turns."""

from collections import deque
from dataclasses import replace

import torch

from trimtab.core.settings import SamplerSettings
from trimtab.models.policy import Policy
from trimtab.models.submodules import get_decoder
from trimtab.sampler import cpu_fused
from trimtab.sampler.model_runner import Wave, Weights
from trimtab.sampler.scheduler import Scheduler
from trimtab.sampler.sequence import Generation


class FastEngine:
    def __init__(self, policy: Policy, settings: SamplerSettings, *, graphs: bool) -> None:
        self._policy, self._settings, self._use_graphs = policy, settings, graphs
        self._weights: Weights | None = None
        self._wave: Wave | None = None

    def refresh(self) -> None:
        self.release()
        assert self._policy.lm_head is not None
        decoder, output = get_decoder(self._policy.model), self._policy.lm_head
        if self._settings.sampling_copy and self._policy.can_make_sampling_copy:
            rows, kernels = self._settings.parallel_episodes, self._policy.kernels
            decoder = cpu_fused.packed_copy(decoder, rows, kernels)
            output = replace(output, head=cpu_fused.packed_copy(output.head, rows, kernels))
        self._weights = Weights(decoder, output)

    def release(self) -> None:
        self._weights = self._wave = None

    @property
    def is_running(self) -> bool:
        return bool(self._wave and self._wave.scheduler.slots.running)

    def forget(self, episode: tuple[int, ...]) -> None:
        if self._wave:
            self._wave.scheduler.forget(episode)

    @torch.inference_mode()
    def step(self, waiting: deque[Generation]) -> list[Generation]:
        assert self._weights is not None, "The sampler is asleep."
        if self._wave is None:
            scheduler = Scheduler(waiting, self._settings.parallel_episodes, self._settings.cache_tokens)
            self._wave = Wave(self._policy, self._weights, scheduler, graphs=self._use_graphs)
        wave = self._wave
        wave.prefill(wave.scheduler.admit(waiting), self._settings.micro_batch_tokens)
        finished = wave.decode() if self.is_running else []
        if not wave.scheduler.slots.lines and not (finished and waiting):
            self._wave = None
        return finished
