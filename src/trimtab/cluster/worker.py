"""What one worker holds, and all that the driver asks of it."""

import asyncio
import os
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import ray
import torch
import torch.distributed as dist
from torch import Tensor

from trimtab.cluster import process_groups, weight_sync
from trimtab.cluster.affinity import assigned_device, pin_near
from trimtab.cluster.process_groups import Rendezvous, Transport
from trimtab.cluster.remote_errors import DamagedError
from trimtab.cluster.worker_spec import DeviceContext, ModelBuilder, WorkerResources, WorkerRole
from trimtab.core.errors import first_line
from trimtab.core.fast_paths import SelfCheckVerdict
from trimtab.core.protocols import Learners, Sampler
from trimtab.core.records import Completion, GenerationRequest
from trimtab.core.runtime import in_background
from trimtab.hardware.detection import detect
from trimtab.hardware.devices import release_all_memory, use_device
from trimtab.hardware.machine import Device
from trimtab.hardware.memory import MemoryMonitor, trim_heap
from trimtab.hardware.process import set_allocator_options

_SLICE_SECONDS = 1.0
"""Short enough for an interrupt, and long enough that the pause between two slices does not count."""
_TURN_SECONDS = 0.05
"""While tools are waiting for turns, and turns for the sampler."""


class Serving:
    def __init__(self, sampler: Sampler) -> None:
        self._sampler, self._is_awake = sampler, False
        self._loop = asyncio.new_event_loop()
        self._running: dict[int, asyncio.Task[Completion]] = {}

    def exchange(
        self, new: Mapping[int, GenerationRequest], over: Sequence[tuple[int, ...]], *, more_to_come: bool
    ) -> dict[int, Completion]:
        """The sampler sees all that is `new` before it starts on any. `over` are episodes to forget."""
        for episode in over:
            self._sampler.end_episode(episode)
        self._running |= {number: self._loop.create_task(self._sampler.generate(r)) for number, r in new.items()}
        if self._running:
            seconds = _TURN_SECONDS if more_to_come else _SLICE_SECONDS
            self._loop.run_until_complete(self._slice(time.monotonic() + seconds))
        finished = [number for number, task in self._running.items() if task.done()]
        return {number: self._running.pop(number).result() for number in finished}

    def load_weights(self, weights: Mapping[str, Tensor]) -> None:
        if not self._is_awake:
            self._sampler.wake()
            self._is_awake = True
        self._sampler.load_weights(weights)

    def stop(self, *, sleep: bool) -> None:
        """Whatever is still running is dropped, the sampler's own task included."""
        if tasks := asyncio.all_tasks(self._loop):
            for task in tasks:
                task.cancel()
            self._loop.run_until_complete(asyncio.wait(tasks))
        self._running.clear()
        if sleep:
            self._sampler.sleep()
            self._is_awake = False

    def close(self) -> None:
        self.stop(sleep=False)
        self._loop.close()

    async def _slice(self, end: float) -> None:
        await asyncio.wait(self._running.values(), timeout=end - time.monotonic(), return_when=asyncio.FIRST_EXCEPTION)


class Worker:
    _post: WorkerRole | None
    _memory: MemoryMonitor | None
    _learners: Learners | None
    _serving: Serving | None
    _link: Any

    def __init__(self) -> None:
        self._stack = ExitStack()
        self._empty()

    @property
    def peak_bytes(self) -> int:
        return self._memory.peak_bytes if self._memory else 0

    @property
    def serving(self) -> Serving:
        assert self._serving, "This worker does not sample."
        return self._serving

    def sit(self, seat: WorkerResources, builder: ModelBuilder) -> tuple[Device | None, SelfCheckVerdict]:
        """Run the self-check on the worker's device, and then bind the process to it.

        The check comes first because it runs in a child process, and a GPU may admit only one process at a time.
        """
        device, machine = seat.device, detect()
        if seat.kind != "cpu":
            set_allocator_options(machine)
            device = device or assigned_device(machine, str(ray.get_gpu_ids()[0]))
            pin_near(device)
        torch.set_num_threads(seat.threads)
        verdict = builder.check_paths(machine, device, seat.cap)
        self._device = self._stack.enter_context(use_device(device, seat.cap))
        self._memory = self._stack.enter_context(MemoryMonitor(seat.kind, seat.ceiling, seat.limit))
        return device, verdict

    def host_rendezvous(self, address: str, *, one_node: bool) -> Rendezvous:
        return process_groups.host_rendezvous(address, self._stack, one_node=one_node)

    def join(self, post: WorkerRole, rendezvous: Rendezvous, address: str, transport: Transport) -> None:
        self._post, store = post, process_groups.meet(rendezvous, address, transport)
        if post.rank is not None:
            # As a launcher would have set them, for a model's own code.
            os.environ.update(RANK=str(post.rank), WORLD_SIZE=str(post.learners))
            os.environ.update(MASTER_ADDR=rendezvous.address, MASTER_PORT=str(rendezvous.port))
            os.environ["LOCAL_RANK"] = str(torch.device(self._device).index or 0)
            process_groups.join_learners(store, post.rank, post.learners, transport)
            self._stack.callback(dist.destroy_process_group)
        if post.link_rank is not None:
            self._link = process_groups.join_link(store, post.link_rank, post.linked, transport)

    def build_sampler(self, builder: ModelBuilder) -> None:
        """Before any learner is built: an engine may reach over other workers' devices, and must be asleep by then."""
        assert self._post
        self._uses_vllm = builder.uses_vllm
        self._serve(builder.build_standalone_sampler(self._post, self._site()))

    def build_learners(self, builder: ModelBuilder) -> None:
        assert self._post
        self._shares_weights = bool(self._post.engine_devices) and self._serving is None
        self._learners, sampler = builder.build_distributed_learners(self._site(), samples=self._shares_weights)
        self._serve(sampler)

    def leave(self) -> None:
        kind = torch.device(self._device).type
        self._stack.close()
        self._empty()
        release_all_memory(kind)
        trim_heap()

    def as_learner(self, role: str, call: Callable[[Any], Any]) -> Any:
        """Every rank has the whole result, and the first sends it."""
        result = call(getattr(self._learners, role))
        return None if dist.get_rank() else result

    def restore(self, role: str, call: Callable[[Any], None]) -> None:
        try:
            self.as_learner(role, call)
        except (ValueError, KeyError, TypeError) as error:
            raise DamagedError(str(error)) from None

    def begin_saving(self, role: str, folder: Path) -> None:
        """Only the copy to the host's memory holds up the next step."""
        self._saving[role] = in_background(getattr(self._learners, role).snapshot(), folder)

    def saving_failure(self, role: str) -> str | None:
        """None while the files are being written, and empty once they are."""
        if not self._saving[role].done():
            return None
        return first_line(error) if (error := self._saving[role].exception()) else ""

    def start_sampling(self) -> None:
        """Put the learners to sleep, on a device that learns and samples in turn."""
        assert self._learners
        for learner in self._learners.trained:
            learner.sleep()
        if self._uses_vllm:  # An engine wakes on its neighbours' devices too.
            dist.barrier()

    def sync_weights_locally(self) -> None:
        """Give this worker's sampler the policy's weights, gathered from the other ranks if they are sharded."""
        assert self._learners
        policy: Any = self._learners.policy
        self._feed([policy.weights()] if self._shares_weights else policy.whole_weights())

    def stop_sampling(self) -> None:
        """vLLM on devices of its own stays awake, since asleep it drops its weights."""
        if self._serving:
            self._serving.stop(sleep=bool(self._learners) or not self._uses_vllm)
        for learner in self._learners.trained if self._learners else ():
            learner.wake()

    def broadcast_weights(self) -> None:
        """From the learners to samplers on devices of their own. All of them are asked at once."""
        if self._learners is None:
            self._feed(weight_sync.received(self._link, self._device))
            return
        policy: Any = self._learners.policy
        if self._link is None:
            self._feed(policy.whole_weights())
        else:
            weight_sync.send(self._link, policy.whole_weights(), self._device)

    def _site(self) -> DeviceContext:
        assert self._post and self._memory
        return DeviceContext(self._device, self._memory, self._stack, self._post.engine_devices)

    def _serve(self, sampler: Sampler | None) -> None:
        if sampler:
            self._serving = Serving(sampler)
            self._stack.callback(self._serving.close)

    def _feed(self, buckets: Iterable[weight_sync.Bucket]) -> None:
        """A worker without a sampler goes through the buckets too, since making them takes every rank."""
        for bucket in buckets:
            if self._serving:
                self._serving.load_weights(bucket)

    def _empty(self) -> None:
        self._device, self._uses_vllm, self._shares_weights = "cpu", False, False
        self._post = self._memory = self._learners = self._serving = self._link = None
        self._saving: dict[str, Future[None]] = {}
