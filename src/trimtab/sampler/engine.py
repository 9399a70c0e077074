"""The built-in sampler: callers await one completion each, and an engine batches whatever is waiting."""

import asyncio
from collections import deque
from collections.abc import Mapping
from dataclasses import replace

import torch
from torch import Tensor

from trimtab.core.records import Completion, GenerationRequest
from trimtab.core.settings import SamplerSettings
from trimtab.hardware.devices import release_cached_memory
from trimtab.models.policy import Policy
from trimtab.models.submodules import get_decoder
from trimtab.sampler import cpu_fused
from trimtab.sampler.hf_engine import HFEngine
from trimtab.sampler.model_runner import ModelRunner, SamplingModel
from trimtab.sampler.scheduler import Scheduler
from trimtab.sampler.sequence import Engine, SequenceState, StopCriteria

_ROUNDS_FOR_TOOLS = 16
"""A call to a tool takes many rounds of the event loop, and each would otherwise wait for a decoding step."""
_STALLED_SECONDS = 0.005


class BuiltinSampler:
    def __init__(
        self, policy: Policy, endings: StopCriteria, settings: SamplerSettings, *, graphs: bool | None = None
    ) -> None:
        self._policy, self._endings, self._device = policy, endings, policy.device.type
        graphs = policy.kernels.use_graphs if graphs is None else graphs
        self._engine: Engine = (
            ContinuousBatchingEngine(policy, settings, graphs=graphs)
            if policy.capabilities.kv_cache
            else HFEngine(policy, settings)
        )
        self._waiting: deque[SequenceState] = deque()
        self._promised: dict[SequenceState, asyncio.Future[Completion]] = {}
        self._driver: asyncio.Task[None] | None = None
        self._current = False
        self._rounds = 1

    async def generate(self, request: GenerationRequest) -> Completion:
        generation = SequenceState(request, self._endings)
        promise = self._promised[generation] = asyncio.get_running_loop().create_future()
        self._waiting.append(generation)
        if request.episode is not None:
            self._rounds = _ROUNDS_FOR_TOOLS
        if self._driver is None or self._driver.done():
            self._driver = asyncio.create_task(self._drive())
        return await promise

    def end_episode(self, episode: tuple[int, ...]) -> None:
        self._engine.end_episode(episode)

    @torch.no_grad()
    def load_weights(self, weights: Mapping[str, Tensor]) -> None:
        """All that training changes, or one bucket of it."""
        own = self._policy.trainable()
        for name, weight in weights.items():
            if weight is not own[name]:
                own[name].copy_(weight)
        self._current = False

    def sleep(self) -> None:
        self._waiting.clear()
        self._promised.clear()
        self._engine.release()
        self._current = False
        release_cached_memory(self._device)

    def wake(self) -> None:
        """The sampling copy and the cache are made at the first request, from the weights of that moment."""

    async def _drive(self) -> None:
        try:
            if not self._current:
                self._engine.refresh()
                self._current = True
            while self._promised:
                # In a notebook this is another thread, and the current device is a thread's own.
                with torch.accelerator.device_index(None if self._device == "mps" else self._policy.device.index):
                    finished = self._engine.step(self._waiting)
                for generation in finished:
                    if not (promise := self._promised.pop(generation)).cancelled():
                        promise.set_result(generation.completion())
                if not (finished or self._engine.is_running):  # The cache is full of episodes that await tools.
                    await asyncio.sleep(_STALLED_SECONDS)
                for _ in range(self._rounds):
                    await asyncio.sleep(0)
        except Exception as error:
            for promise in self._promised.values():
                if not promise.done():
                    promise.set_exception(error)
            self.sleep()


class ContinuousBatchingEngine:
    def __init__(self, policy: Policy, settings: SamplerSettings, *, graphs: bool) -> None:
        self._policy, self._settings, self._use_graphs = policy, settings, graphs
        self._weights: SamplingModel | None = None
        self._wave: ModelRunner | None = None

    def refresh(self) -> None:
        self.release()
        assert self._policy.lm_head is not None
        decoder, output = get_decoder(self._policy.model), self._policy.lm_head
        if self._settings.sampling_copy and self._policy.can_make_sampling_copy:
            rows, kernels = self._settings.parallel_episodes, self._policy.kernels
            decoder = cpu_fused.make_sampling_copy(decoder, rows, kernels)
            output = replace(output, head=cpu_fused.make_sampling_copy(output.head, rows, kernels))
        self._weights = SamplingModel(decoder, output)

    def release(self) -> None:
        self._weights = self._wave = None

    @property
    def is_running(self) -> bool:
        return bool(self._wave and self._wave.scheduler.slots.running)

    def end_episode(self, episode: tuple[int, ...]) -> None:
        if self._wave:
            self._wave.scheduler.end_episode(episode)

    @torch.inference_mode()
    def step(self, waiting: deque[SequenceState]) -> list[SequenceState]:
        assert self._weights is not None, "The sampler is asleep."
        if self._wave is None:
            scheduler = Scheduler(waiting, self._settings.parallel_episodes, self._settings.cache_tokens)
            self._wave = ModelRunner(self._policy, self._weights, scheduler, graphs=self._use_graphs)
        wave = self._wave
        wave.prefill(wave.scheduler.admit(waiting), self._settings.micro_batch_tokens)
        finished = wave.decode() if self.is_running else []
        if not wave.scheduler.slots.lines and not (finished and waiting):
            self._wave = None
        return finished
