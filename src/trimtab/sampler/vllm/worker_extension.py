"""The code that runs inside each rank of vLLM. Only vLLM imports it, by the names that server.py gives."""

from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor
from vllm.config import set_current_vllm_config
from vllm.model_executor.model_loader.reload import finish_reload, start_reload
from vllm.v1.worker.gpu.sample.logits_processor.interface import LogitsProcessor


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


class WeightSyncExtension:
    """The receiving end of a weight sync. vLLM makes it a base class of its worker."""

    model_runner: Any
    vllm_config: Any
    device: torch.device

    def check_adapter(self, lora_id: int) -> None:
        """Fail if a part of the adapter matches none of vLLM's modules. vLLM would silently sample without it."""
        manager = self.model_runner.get_model().lora_manager
        adapter = manager.get_adapter(lora_id)
        used = {id(manager._get_lora_layer_weights(adapter, module)) for module in manager.modules}
        if unused := [name for name, weights in adapter.loras.items() if id(weights) not in used]:
            raise RuntimeError(f"vLLM has no place for the adapter on {unused[0]}. Leave it out of tuning.targets.")

    def begin_weights(self) -> None:
        with set_current_vllm_config(self.vllm_config):
            start_reload(self.model_runner.get_model())

    @torch.no_grad()
    def load_bucket(self, path: str) -> None:
        with set_current_vllm_config(self.vllm_config), safe_open(path, "pt") as file:
            self.model_runner.get_model().load_weights((key, file.get_tensor(key)) for key in file.offset_keys())

    def end_weights(self) -> None:
        with set_current_vllm_config(self.vllm_config):
            finish_reload(self.model_runner.get_model(), self.vllm_config.model_config, self.device)
        self.model_runner.on_target_weights_replaced()
