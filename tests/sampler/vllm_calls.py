"""Checks the calls that trimtab would make on a GPU against the real vLLM package. No engine starts.

`test_vllm.py` runs this in a process of its own, with the folders of a dense model and a mixture. `VllmSampler` and
`VllmServer` run as they are. vLLM's own classes validate every option, and the engine is a mock with the signatures
of vLLM's engine and GPU worker.
"""

import asyncio
import dataclasses
import inspect
import os
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch
import vllm
from torch.multiprocessing.reductions import rebuild_cuda_tensor
from vllm.distributed.weight_transfer import WeightTransferEngineFactory, packed_tensor
from vllm.v1.worker.gpu_worker import Worker

from tests.sampler import fake_vllm
from trimtab.core.records import GenerationRequest, SamplingParams
from trimtab.core.settings import SamplerSettings
from trimtab.hardware.machine_spec import load_machine
from trimtab.job.defaults import resolve_lora_config
from trimtab.models.files import locate_model
from trimtab.models.loading import load_policy
from trimtab.models.safetensors_io import open_tensors
from trimtab.models.spec import read_model_spec
from trimtab.recipe.schema import TuningConfig
from trimtab.sampler.sequence import StopCriteria
from trimtab.sampler.vllm import bucket_buffer, checks, client, sampler, server, weight_sync, worker_extension

RealEngine = vllm.LLMEngine
GPUS = load_machine("2xh100").devices
LOADED = [{} for _ in GPUS]
"""What each rank's model was given."""


class GpuWorker(Worker, worker_extension.AdapterCheck):
    pass


def make_engine(engine_args):
    """Validate the options, and return a mock engine. Each rank has vLLM's own receiver of weights."""
    assert engine_args.enable_sleep_mode
    engine_args.enable_sleep_mode = False  # vLLM refuses it on this machine.
    config = engine_args.create_engine_config()
    engine = mock.create_autospec(RealEngine, instance=True)
    receivers = []
    for rank in range(engine_args.tensor_parallel_size) if config.weight_transfer_config else ():
        model = SimpleNamespace(load_weights=LOADED[rank].update)
        arguments = config.weight_transfer_config, config, torch.device("cuda", rank), model
        receivers.append(WeightTransferEngineFactory.create_engine(*arguments))

    def collective_rpc(method, timeout=None, args=(), kwargs=None):
        inspect.signature(getattr(GpuWorker, method)).bind(None, *args, **kwargs or {})
        for receiver in receivers:
            if method == "init_weight_transfer_engine":
                receiver.init_transfer_engine(receiver.parse_init_info(kwargs["init_info"]))
            else:
                getattr(receiver, method)(*args, **kwargs or {})

    engine.collective_rpc.side_effect = collective_rpc
    return engine


class InProcessClient:
    is_alive = True

    def __init__(self, engine_args, devices):
        fake_vllm.EngineArgs(**server._ENGINE_ARGS, **engine_args)
        self.folder, self.server = Path(tempfile.mkdtemp(dir=".")).resolve(), server.VllmServer(engine_args)

    def call(self, method, *args):
        getattr(self.server, method)(*args)

    async def stream(self, prompt, params):
        self.server.add_request(0, prompt, params)
        self.server.step()
        self.server.abort_request(0)
        yield 2, -1.0


def pretend_to_have_gpus():
    """Make CUDA memory host memory, whose IPC handle is the tensor itself. A rank may open only its own GPU's."""
    empty, exporter = torch.empty, {}

    def allocate(*size, device=None, **options):
        if torch.device(device or "cpu").type != "cuda":
            return empty(*size, device=device, **options)
        tensor = empty(*size, **options)
        exporter[tensor.data_ptr()] = device.index
        return tensor

    def open_handle(*args):
        arguments = inspect.signature(rebuild_cuda_tensor).bind(*args).arguments
        assert exporter[args[0].data_ptr()] == arguments["storage_device"]
        return args[0]

    def properties(device):
        return SimpleNamespace(uuid=f"GPU-{getattr(device, 'index', device)}")

    count = len(inspect.signature(rebuild_cuda_tensor).parameters)
    bucket_buffer.reduce_tensor = lambda tensor: (rebuild_cuda_tensor, (tensor,) * count)
    packed_tensor.rebuild_cuda_tensor = open_handle
    torch.empty, torch.cuda.get_device_properties, sampler.torch_index = allocate, properties, GPUS.index
    torch.cuda.synchronize = torch.cuda.ipc_collect = torch.accelerator.synchronize = lambda *_: None
    type(vllm.platforms.current_platform).is_sleep_mode_available = lambda self: True
    for name in ("start_reload", "finish_reload"):  # They need a model. The tests with an engine run them.
        mock.patch(f"vllm.model_executor.model_loader.reload.{name}", autospec=True).start()


def sample_once(folder, method, gpus=1):
    files = locate_model(folder, None)
    tuning = resolve_lora_config(TuningConfig(method=method, dtype="bfloat16"), files)
    spec, settings = read_model_spec(files, False), SamplerSettings(micro_batch_tokens=128, parallel_episodes=2)
    weights = load_policy(files, spec, tuning, device="cpu", seed=0, longest=90).trainable()
    engine = sampler.VllmSampler(
        files, spec, tuning, StopCriteria((2,), str), settings, longest=90, devices=GPUS[:gpus]
    )
    request = GenerationRequest(np.arange(5), SamplingParams(4, 0.7, top_p=0.9, top_k=5, min_p=0.1), (0, 0, 0))
    for _ in range(2):
        engine.wake()
        engine.load_weights(weights)
        asyncio.run(engine.generate(request))
        engine.sleep()
    return files


def check_calls(dense, mixture):
    files = sample_once(mixture, "full", gpus=2)
    stored = {key: read().bfloat16() for key, read in open_tensors(files.weight_files()).items()}
    for loaded in LOADED:
        torch.testing.assert_close(loaded, stored, rtol=0, atol=0)
    sample_once(mixture, "lora", gpus=2)
    sample_once(dense, "qlora")


def check_constants():
    assert vllm.__version__.startswith(f"{checks.RELEASE}.")
    assert set(checks.LORA_RANKS) <= set(vllm.config.lora.MaxLoRARanks.__args__)
    ours = {name for name in (*client._ENVIRONMENT, *os.environ) if name.startswith("VLLM_")}
    assert "VLLM_RELOAD_MODE" in ours and not ours - vllm.envs.environment_variables.keys()


def check_stand_in():
    assert {f.name for f in dataclasses.fields(fake_vllm.EngineArgs)} <= vllm.EngineArgs.__dataclass_fields__.keys()
    assert {f.name for f in dataclasses.fields(fake_vllm.SamplingParams)} <= {*vllm.SamplingParams.__struct_fields__}
    for name in ("from_engine_args", "add_request", "abort_request"):
        ours, real = (inspect.signature(getattr(cls, name)).parameters for cls in (fake_vllm.LLMEngine, RealEngine))
        assert ours.keys() <= real.keys()


def check_that_mistakes_fail(dense):
    arguments = {"model": dense, "tensor_parallel_size": 1, "weight_transfer_config": {"backend": "ipc"}}
    for wrong, cause in [
        ({"max_model_length": 90}, "max_model_length"),
        ({"enable_lora": True, "max_lora_rank": 7}, "max_lora_rank"),
        ({"weight_transfer_config": {"backend": "cuda_ipc"}}, "cuda_ipc"),
    ]:
        with pytest.raises((TypeError, ValueError), match=cause):
            server.VllmServer(arguments | wrong)
    right = server.VllmServer(arguments)
    with pytest.raises(TypeError, match="max_new_tokens"):
        right.add_request(0, [1], {"max_new_tokens": 1})
    with pytest.raises(ValueError, match="dtypes"):
        right.update_weights({"dtypes": []})
    with pytest.raises(AttributeError, match="begin_weights"):
        right._engine.collective_rpc("begin_weights")
    with pytest.raises(TypeError, match="depth"):
        right._engine.sleep(depth=1)


if __name__ == "__main__":
    vllm.plugins.load_general_plugins()
    pretend_to_have_gpus()
    weight_sync.TRANSFER_BUCKET_BYTES = 20_000
    sampler.VllmClient = InProcessClient
    vllm.LLMEngine = mock.create_autospec(RealEngine)
    vllm.LLMEngine.from_engine_args.side_effect = make_engine
    check_calls(*sys.argv[1:])
    check_constants()
    check_stand_in()
    check_that_mistakes_fail(sys.argv[1])
