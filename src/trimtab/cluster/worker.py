"""One Ray worker: its device, its learners and its sampler, and every call that the driver makes to it."""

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

from trimtab.cluster import process_groups
from trimtab.cluster.affinity import assigned_device, pin_to_numa_node
from trimtab.cluster.process_groups import Rendezvous, Transport
from trimtab.cluster.remote_errors import DamagedStateError
from trimtab.cluster.weight_sync import Bucket, receive_weights, send_weights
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

_SAMPLE_SECONDS = 1.0
"""The most that one `sample` call takes. An interrupt need not wait long, and the pause between calls is negligible."""
_MULTI_TURN_SAMPLE_SECONDS = 0.05
"""It is shorter for episodes, whose tools wait for each completion, and whose next turns wait for the sampler."""


class ClusterWorker:
    """The state of one worker process. `launch_workers` sets it up, from `bind_device` to `build_learners`."""

    def __init__(self) -> None:
        self._stack = ExitStack()
        self._reset()

    def _reset(self) -> None:
        self._device = "cpu"
        self._role: WorkerRole | None = None
        self._memory: MemoryMonitor | None = None
        self._learners: Learners | None = None
        self._sampler: _SamplerLoop | None = None
        self._sync_group: Any = None
        self._uses_vllm = False
        self._shares_weights = False
        """Whether the sampler runs on the learner's own tensors."""
        self._saves: dict[str, Future[None]] = {}

    def bind_device(self, resources: WorkerResources, builder: ModelBuilder) -> tuple[Device | None, SelfCheckVerdict]:
        """Run the self-check on the worker's device, and then bind the process to it.

        The check comes first because it runs in a child process, and a GPU may admit only one process at a time.
        """
        device, machine = resources.device, detect()
        if resources.kind != "cpu":
            set_allocator_options(machine)
            device = device or assigned_device(machine, str(ray.get_gpu_ids()[0]))
            pin_to_numa_node(device)
        torch.set_num_threads(resources.threads)
        verdict = builder.check_paths(machine, device, resources.cap)
        self._device = self._stack.enter_context(use_device(device, resources.cap))
        self._memory = self._stack.enter_context(MemoryMonitor(resources.kind, resources.ceiling, resources.limit))
        return device, verdict

    def host_rendezvous(self, address: str, *, one_node: bool) -> Rendezvous:
        return process_groups.host_rendezvous(address, self._stack, one_node=one_node)

    def init_process_groups(self, role: WorkerRole, rendezvous: Rendezvous, address: str, transport: Transport) -> None:
        self._role = role
        store = process_groups.connect_to_store(rendezvous, address, transport)
        if role.rank is not None:
            # A model's own code may read these, which torchrun would have set.
            os.environ.update(RANK=str(role.rank), WORLD_SIZE=str(role.world_size))
            os.environ.update(MASTER_ADDR=rendezvous.address, MASTER_PORT=str(rendezvous.port))
            os.environ["LOCAL_RANK"] = str(torch.device(self._device).index or 0)
            process_groups.init_learner_group(store, role.rank, role.world_size, transport)
            self._stack.callback(dist.destroy_process_group)
        if role.sync_rank is not None:
            self._sync_group = process_groups.new_weight_sync_group(
                store, role.sync_rank, role.sync_world_size, transport
            )

    def build_sampler(self, builder: ModelBuilder) -> None:
        """Build a sampler with weights of its own. It comes first, since vLLM may use other learners' devices."""
        assert self._role
        self._uses_vllm = builder.uses_vllm
        self._set_sampler(builder.build_standalone_sampler(self._role, self._device_context()))

    def build_learners(self, builder: ModelBuilder) -> None:
        assert self._role
        self._shares_weights = bool(self._role.engine_devices) and self._sampler is None
        self._learners, sampler = builder.build_distributed_learners(
            self._device_context(), samples=self._shares_weights
        )
        self._set_sampler(sampler)

    def shutdown(self) -> None:
        device_type = torch.device(self._device).type
        self._stack.close()
        self._reset()
        release_all_memory(device_type)
        trim_heap()

    @property
    def peak_bytes(self) -> int:
        return self._memory.peak_bytes if self._memory else 0

    def call_model(self, role: str, function: Callable[[Any], Any]) -> Any:
        """Call a function on the policy, critic or teacher. All ranks have the result, and the first returns it."""
        result = function(getattr(self._learners, role))
        return result if dist.get_rank() == 0 else None

    def restore(self, role: str, function: Callable[[Any], None]) -> None:
        """Do `call_model` for a function that loads stored state."""
        try:
            self.call_model(role, function)
        except (ValueError, KeyError, TypeError) as error:
            raise DamagedStateError(str(error)) from None

    def begin_save(self, role: str, folder: Path) -> None:
        """Write a checkpoint in the background. Only the copy to host memory holds up the next step."""
        self._saves[role] = in_background(getattr(self._learners, role).snapshot(), folder)

    def save_status(self, role: str) -> tuple[bool, str | None]:
        """Return whether the save has ended, and its error if it has failed."""
        if not self._saves[role].done():
            return False, None
        error = self._saves[role].exception()
        return True, first_line(error) if error else None

    def start_sampling(self) -> None:
        """Put the learners to sleep, on a device that learns and samples in turn."""
        assert self._learners
        for learner in self._learners.trained:
            learner.sleep()
        if self._uses_vllm:  # An engine wakes on its neighbors' devices too.
            dist.barrier()

    def sync_weights_locally(self) -> None:
        """Do a colocated weight sync. If the policy is sharded, its weights are gathered from the other ranks."""
        assert self._learners
        policy: Any = self._learners.policy
        self._load_into_sampler([policy.weights()] if self._shares_weights else policy.gather_weights())

    def broadcast_weights(self) -> None:
        """Do this worker's part of a split weight sync. The driver calls it on all learners and samplers at once."""
        if self._learners is None:
            self._load_into_sampler(receive_weights(self._sync_group, self._device))
            return
        policy: Any = self._learners.policy
        if self._sync_group is None:  # The other learners only take part in the gathers.
            for _ in policy.gather_weights():
                pass
        else:
            send_weights(self._sync_group, policy.gather_weights(), self._device)

    def sample(
        self, requests: Mapping[int, GenerationRequest], ended_episodes: Sequence[tuple[int, ...]], *, multi_turn: bool
    ) -> dict[int, Completion]:
        """Add requests, sample for a short time, and return the completions that have finished, by request id."""
        assert self._sampler, "This worker does not sample."
        for episode in ended_episodes:
            self._sampler.sampler.end_episode(episode)
        return self._sampler.run(requests, _MULTI_TURN_SAMPLE_SECONDS if multi_turn else _SAMPLE_SECONDS)

    def stop_sampling(self) -> None:
        if self._sampler:
            self._sampler.cancel_all()
            if self._learners or not self._uses_vllm:  # A split vLLM stays awake, since asleep it drops its weights.
                self._sampler.sleep()
        if self._learners:
            for learner in self._learners.trained:
                learner.wake()

    def _device_context(self) -> DeviceContext:
        assert self._role and self._memory
        return DeviceContext(self._device, self._memory, self._stack, self._role.engine_devices)

    def _set_sampler(self, sampler: Sampler | None) -> None:
        if sampler:
            self._sampler = _SamplerLoop(sampler)
            self._stack.callback(self._sampler.close)

    def _load_into_sampler(self, buckets: Iterable[Bucket]) -> None:
        for bucket in buckets:  # A worker without a sampler iterates too, since gathering a bucket takes every rank.
            if self._sampler:
                self._sampler.load_weights(bucket)


class _SamplerLoop:
    """A sampler with an event loop that runs only during the driver's calls. Requests stay in flight between them."""

    def __init__(self, sampler: Sampler) -> None:
        self.sampler = sampler
        self._is_awake = False
        self._loop = asyncio.new_event_loop()
        self._tasks: dict[int, asyncio.Task[Completion]] = {}

    def run(self, requests: Mapping[int, GenerationRequest], seconds: float) -> dict[int, Completion]:
        """The sampler sees all the new requests before it starts on any, so it can size its KV cache for them."""
        for request_id, request in requests.items():
            self._tasks[request_id] = self._loop.create_task(self.sampler.generate(request))
        if self._tasks:
            self._loop.run_until_complete(self._wait_until(time.monotonic() + seconds))
        finished = [request_id for request_id, task in self._tasks.items() if task.done()]
        return {request_id: self._tasks.pop(request_id).result() for request_id in finished}

    def load_weights(self, weights: Bucket) -> None:
        if not self._is_awake:
            self.sampler.wake()
            self._is_awake = True
        self.sampler.load_weights(weights)

    def sleep(self) -> None:
        self.sampler.sleep()
        self._is_awake = False

    def cancel_all(self) -> None:
        """Cancel everything that still runs, including the sampler's own task."""
        if tasks := asyncio.all_tasks(self._loop):
            for task in tasks:
                task.cancel()
            self._loop.run_until_complete(asyncio.wait(tasks))
        self._tasks.clear()

    def close(self) -> None:
        self.cancel_all()
        self._loop.close()

    async def _wait_until(self, deadline: float) -> None:
        await asyncio.wait(
            self._tasks.values(), timeout=deadline - time.monotonic(), return_when=asyncio.FIRST_EXCEPTION
        )
