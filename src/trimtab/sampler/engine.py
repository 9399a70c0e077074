"""The built-in sampler. Each caller awaits one completion, and an engine batches all the requests that are waiting."""

import asyncio
from collections import deque
from collections.abc import Mapping
from dataclasses import replace

import torch
from torch import Tensor

from trimtab.core.records import Completion, GenerationRequest
from trimtab.core.settings import SamplerSettings
from trimtab.hardware.devices import release_cached_memory
from trimtab.models.joined_projections import find_joined
from trimtab.models.policy import Policy
from trimtab.models.submodules import get_decoder
from trimtab.sampler import cpu_fused
from trimtab.sampler.cuda_graphs import CudaGraphRunner
from trimtab.sampler.hf_engine import HFEngine
from trimtab.sampler.model_runner import ModelRunner, SamplingModel
from trimtab.sampler.scheduler import Scheduler
from trimtab.sampler.sequence import SequenceState, StopCriteria

_YIELDS_PER_STEP_WITH_TOOLS = 16
"""A tool call takes many iterations of the event loop, and each would otherwise wait for a decode step."""
_STALLED_SECONDS = 0.005


class BuiltinSampler:
    """The async front of an engine that runs in this process. It implements `core.protocols.Sampler`."""

    def __init__(
        self, policy: Policy, stop_criteria: StopCriteria, settings: SamplerSettings, *, graphs: bool | None = None
    ) -> None:
        self._policy, self._device = policy, policy.device
        self._stop_criteria = stop_criteria
        self._engine: ContinuousBatchingEngine | HFEngine
        if policy.capabilities.kv_cache:
            graphs = policy.use_graphs if graphs is None else graphs
            self._engine = ContinuousBatchingEngine(policy, settings, graphs=graphs)
        else:
            self._engine = HFEngine(policy, settings)
        self._waiting: deque[SequenceState] = deque()
        self._futures: dict[SequenceState, asyncio.Future[Completion]] = {}
        self._engine_task: asyncio.Task[None] | None = None
        self._needs_refresh = True
        self._yields_per_step = 1

    async def generate(self, request: GenerationRequest) -> Completion:
        sequence = SequenceState(request, self._stop_criteria)
        future = self._futures[sequence] = asyncio.get_running_loop().create_future()
        self._waiting.append(sequence)
        if request.episode is not None:
            self._yields_per_step = _YIELDS_PER_STEP_WITH_TOOLS
        if self._engine_task is None or self._engine_task.done():
            self._engine_task = asyncio.create_task(self._run_engine())
        return await future

    def end_episode(self, episode: tuple[int, ...]) -> None:
        self._engine.end_episode(episode)

    @torch.no_grad()
    def load_weights(self, weights: Mapping[str, Tensor]) -> None:
        """Receive a weight sync: all the trainable weights, or one bucket of them.

        A sampler that shares the learner's policy gets its own tensors back, and copies nothing.
        """
        parameters = self._policy.trainable()
        for name, weight in weights.items():
            if weight is not parameters[name]:
                parameters[name].copy_(weight)
        self._needs_refresh = True

    def sleep(self) -> None:
        """Drop all requests, and free the KV cache and the sampling copy."""
        self._waiting.clear()
        self._futures.clear()
        self._engine.release()
        self._needs_refresh = True
        release_cached_memory(self._device.type)

    def wake(self) -> None:
        """Do nothing. The first request makes the sampling copy and the KV cache, from the weights of that moment."""

    async def _run_engine(self) -> None:
        device_index = None if self._device.type == "mps" else self._device.index
        try:
            if self._needs_refresh:
                self._engine.refresh()
                self._needs_refresh = False
            while self._futures:
                # In a notebook this runs on another thread, and each thread has its own current device.
                with torch.accelerator.device_index(device_index):
                    finished = self._engine.step(self._waiting)
                for sequence in finished:
                    if not (future := self._futures.pop(sequence)).cancelled():
                        future.set_result(sequence.completion())
                if not (finished or self._engine.is_running):  # The KV cache is full of episodes that await tools.
                    await asyncio.sleep(_STALLED_SECONDS)
                for _ in range(self._yields_per_step):
                    await asyncio.sleep(0)
        except Exception as error:
            for future in self._futures.values():
                if not future.done():
                    future.set_exception(error)
            self.sleep()


class ContinuousBatchingEngine:
    """The fast path, with shared prefixes and a KV cache that lasts between an episode's turns."""

    def __init__(self, policy: Policy, settings: SamplerSettings, *, graphs: bool) -> None:
        self._policy, self._settings, self._use_graphs = policy, settings, graphs
        self._model: SamplingModel | None = None
        self._runner: ModelRunner | None = None
        self._joined = find_joined(get_decoder(policy.model))
        self._graphs: tuple[list[int], CudaGraphRunner] | None = None
        """The graphs that last from batch to batch, with the addresses that the weights had when they began."""

    @property
    def is_running(self) -> bool:
        """Whether any sequence has begun and not finished."""
        return bool(self._runner and self._runner.scheduler.slots.num_running)

    def refresh(self) -> None:
        """Start over with the policy's current weights."""
        self.release()
        decoder, lm_head = get_decoder(self._policy.model), self._policy.lm_head
        assert lm_head is not None
        if self._settings.sampling_copy and self._policy.can_make_sampling_copy:
            batch_size, kernels = self._settings.parallel_episodes, self._policy.kernels
            decoder = cpu_fused.make_sampling_copy(decoder, batch_size, kernels)
            lm_head = replace(lm_head, head=cpu_fused.make_sampling_copy(lm_head.head, batch_size, kernels))
            self._model = SamplingModel(decoder, lm_head)
            return
        for joined in self._joined:
            joined.begin_sampling()
        self._model = SamplingModel(decoder, lm_head, self._lasting_graphs() if self._use_graphs else None)

    def _lasting_graphs(self) -> CudaGraphRunner:
        addresses = [tensor.data_ptr() for tensor in (*self._policy.parameters(), *self._policy.buffers())]
        if self._graphs is None or self._graphs[0] != addresses:
            self._graphs = addresses, CudaGraphRunner(self._policy.device)
        return self._graphs[1]

    def release(self) -> None:
        """Drop the work in progress, the KV cache and the sampling copy."""
        self._model = self._runner = None
        for joined in self._joined:
            joined.end_sampling()

    def end_episode(self, episode: tuple[int, ...]) -> None:
        if self._runner:
            self._runner.scheduler.end_episode(episode)

    @torch.inference_mode()
    def step(self, waiting: deque[SequenceState]) -> list[SequenceState]:
        """Prefill the waiting sequences that fit, decode one token for all that run, and return those that finished."""
        assert self._model is not None, "The sampler is asleep."
        if self._runner is None:
            self._runner = self._new_runner(self._model, waiting)
        runner = self._runner
        runner.prefill(runner.scheduler.admit(waiting), self._settings.micro_batch_tokens)
        finished = runner.decode() if self.is_running else []
        if not runner.scheduler.slots.prefixes and not (finished and waiting):
            self._runner = None  # This frees the KV cache. The next one is sized for the requests that wait then.
        return finished

    def _new_runner(self, model: SamplingModel, waiting: deque[SequenceState]) -> ModelRunner:
        limits = self._settings.parallel_episodes, self._settings.cache_tokens
        scheduler = Scheduler(waiting, *limits, can_rewind=not self._policy.has_recurrence)
        return ModelRunner(self._policy, model, scheduler, graphs=self._use_graphs)
