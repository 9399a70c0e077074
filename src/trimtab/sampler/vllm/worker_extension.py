"""The code that runs inside each rank of vLLM. Only vLLM imports it, by the names that server.py gives."""

from typing import Any

import torch
from torch import Tensor
from vllm.distributed.weight_transfer import WeightTransferEngineFactory
from vllm.distributed.weight_transfer.ipc_engine import IPCWeightTransferEngine
from vllm.distributed.weight_transfer.packed_tensor import _Unpacker
from vllm.v1.worker.gpu.sample.logits_processor.interface import LogitsProcessor

from trimtab.sampler.vllm.bucket_buffer import SHARED_MEMORY_BACKEND


class TemperatureProcessor(LogitsProcessor):  # type: ignore[misc]
    """Turns logits into log-probabilities at each request's temperature, which does not change what is sampled.

    vLLM's own log-probabilities are from before temperature, or else from after top-p, top-k and min-p as well.
    """

    def __init__(self, vllm_config: Any, req_states: Any) -> None:
        self._temperatures = torch.ones(req_states.max_num_reqs, dtype=torch.float32, device=req_states.device)

    def add_request(self, req_idx: int, sampling_params: Any) -> bool:
        extra_args = sampling_params.extra_args or {}  # vLLM's own warm-up requests have none.
        self._temperatures[req_idx].fill_(extra_args.get("temperature", 1.0))
        return True

    def apply(self, logits: Tensor, ctx: Any) -> Tensor:
        logits /= self._temperatures[ctx.expanded_idx_mapping].unsqueeze(-1)
        return logits.log_softmax(-1)


class AdapterCheck:
    """A method that vLLM adds to its worker, by making this a base class."""

    model_runner: Any

    def check_adapter(self, lora_id: int) -> None:
        """Fail if a part of the adapter matches none of vLLM's modules. vLLM would silently sample without it."""
        manager = self.model_runner.get_model().lora_manager
        adapter = manager.get_adapter(lora_id)
        used = {id(manager._get_lora_layer_weights(adapter, module)) for module in manager.modules}
        if unused := [name for name, weights in adapter.loras.items() if id(weights) not in used]:
            raise RuntimeError(f"vLLM has no place for the adapter on {unused[0]}. Leave it out of tuning.targets.")


class SharedMemoryTransferEngine(IPCWeightTransferEngine):  # type: ignore[misc]
    """vLLM's IPC weight transfer for its CPU build. It takes the same buckets, from shared host memory."""

    def init_transfer_engine(self, init_info: Any) -> None:
        """Leave `packed` off, since with it vLLM would look for a GPU."""

    def receive_weights(self, update_info: Any) -> None:
        (path,), size = update_info.ipc_handles["cpu"], update_info.chunk_capacity
        dtypes = [getattr(torch, name) for name in update_info.dtype_names]
        unpacker = _Unpacker(size, views=False)
        unpacker.feed(update_info.names, zip(update_info.shapes, dtypes, strict=True))
        buffer = torch.from_file(path, shared=True, size=size, dtype=torch.uint8)
        self.model.load_weights(unpacker.unpack(buffer, unpacker.next_chunk().pieces))


WeightTransferEngineFactory.register_engine(SHARED_MEMORY_BACKEND, SharedMemoryTransferEngine)
