"""Four processes that the tests share, and the learners that they build."""

import gc
import multiprocessing
import os
import traceback
from dataclasses import dataclass, field, replace
from datetime import timedelta
from multiprocessing.connection import wait

import cloudpickle
import torch
import torch.distributed as dist
from transformers.utils import logging as transformers_output

from trimtab.core.records import LearnerConfig
from trimtab.core.settings import ExecutionSettings
from trimtab.job.defaults import resolve_lora_config
from trimtab.learner.distributed import DistributedLearner, DistributedTeacher
from trimtab.learner.learner import LocalLearner
from trimtab.learner.schedule import LRSchedule
from trimtab.learner.scoring import LocalTeacher
from trimtab.models.files import locate_model
from trimtab.models.loading import load_policy
from trimtab.models.spec import read_model_spec
from trimtab.parallel.loading import load_sharded_model
from trimtab.parallel.mesh import Mesh
from trimtab.recipe.algorithm import OptimizerConfig
from trimtab.recipe.schema import TuningConfig

TIMEOUT = timedelta(seconds=120)
_IMPORTED_LATE = ("pytest", "bitsandbytes", "transformers.models.llama.modeling_llama")


def layout(data=1, sequence=1, tensor=1, *, budget=24, **keys):
    sizes = {"workers": data * sequence * tensor, "sequence_parallel": sequence, "tensor_parallel": tensor}
    return ExecutionSettings.from_flat("cpu", micro_batch_tokens=budget, parallel_episodes=64, **sizes, **keys)


ALONE = layout(budget=4096)


@dataclass(frozen=True)
class Job:
    folder: object
    tuning: dict = field(default_factory=dict)
    role: str = "policy"
    config: LearnerConfig = field(default_factory=lambda: LearnerConfig(temperature=0.8, keep_reference=True))
    optimizer: dict = field(default_factory=dict)

    def model_arguments(self):
        files = locate_model(str(self.folder), None)
        tuning = resolve_lora_config(TuningConfig(**{"dtype": "float32"} | self.tuning), files)
        return files, read_model_spec(files, False), tuning

    def build(self, settings):
        """`ALONE` gets the learner that knows nothing of ranks."""
        options = {"seed": 0, "longest": 256, "role": self.role}
        if settings is ALONE:
            model, kinds = load_policy(*self.model_arguments(), device="cpu", **options), (LocalLearner, LocalTeacher)
        else:
            mesh = Mesh(settings.dims, "cpu", TIMEOUT, offload_weights="weights" in settings.learner.offload)
            model = load_sharded_model(*self.model_arguments(), mesh, **options)
            kinds = DistributedLearner, DistributedTeacher
        if self.role == "teacher":
            return kinds[1](model, settings.learner, temperature=self.config.temperature)
        return kinds[0](
            model, LRSchedule(OptimizerConfig(**{"lr": 1e-2} | self.optimizer)), settings.learner, self.config
        )

    def but(self, **changes):
        return replace(self, **changes)


def whole_weights(learner):
    buckets = learner.gather_weights() if isinstance(learner, DistributedLearner) else [learner.weights()]
    return {name: weight.detach().clone() for bucket in buckets for name, weight in bucket.items()}


class Pool:
    """Four rank processes, forked from one that has done the imports."""

    def __init__(self, folder):
        self._folder, self._calls, self._processes = folder, 0, []

    def run(self, settings, function, *arguments):
        """What `function(settings, *arguments)` gives on each rank."""
        if settings is ALONE:
            return [function(settings, *arguments)]
        self._processes = self._processes or self._start()
        self._calls += 1
        pipes, results = [pipe for _, pipe in self._processes[: settings.dims.workers]], {}
        for rank, pipe in enumerate(pipes):
            pipe.send_bytes(cloudpickle.dumps((self._folder / str(self._calls), rank, settings, function, arguments)))
        try:
            while waiting := [pipe for pipe in pipes if pipe not in results]:
                ready = wait(waiting, 2 * TIMEOUT.total_seconds())
                assert ready, "The ranks hang."
                for pipe in ready:
                    results[pipe], error = cloudpickle.loads(pipe.recv_bytes())
                    assert not error, error
        except BaseException:
            self.close()
            raise
        return [results[pipe] for pipe in pipes]

    def close(self):
        for process, _ in self._processes:
            process.kill()
            process.join()
        self._processes = []

    def _start(self):
        context, processes = multiprocessing.get_context("forkserver"), []
        context.set_forkserver_preload([__name__, "tests.model_support", *_IMPORTED_LATE])
        for _ in range(4):
            parent_end, child_end = context.Pipe()
            processes.append((context.Process(target=_serve, args=(child_end,), daemon=True), parent_end))
            processes[-1][0].start()
            child_end.close()
        return processes


def _serve(pipe):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    transformers_output.disable_progress_bar()
    gc.freeze()
    while call := pipe.recv_bytes():
        try:
            file, rank, settings, function, arguments = cloudpickle.loads(call)
            store = dist.FileStore(str(file), settings.dims.workers)
            dist.init_process_group("gloo", store=store, rank=rank, world_size=settings.dims.workers, timeout=TIMEOUT)
            answer = cloudpickle.dumps((function(settings, *arguments), None))
            dist.barrier()
            dist.destroy_process_group()
        except Exception:
            answer = cloudpickle.dumps((None, traceback.format_exc()))
        gc.collect()  # The threads of a group that lingers keep polling.
        gc.freeze()
        pipe.send_bytes(answer)
