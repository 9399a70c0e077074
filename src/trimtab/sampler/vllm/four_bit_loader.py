"""Loads QLoRA's base model in vLLM. Only vLLM's process imports it."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor
from vllm.model_executor.model_loader import register_model_loader
from vllm_bnb_plugin.bitsandbytes_loader import BitsAndBytesModelLoader


class FourBitLoader(BitsAndBytesModelLoader):  # type: ignore[misc]
    """vLLM's bitsandbytes loader, which quantizes to NF4 with double quantization, as the learner does.

    This one first casts each matrix to the run's dtype, as the learner also does. Otherwise some weights of a model
    that is stored in another dtype would round to a different 4-bit value.
    """

    def load_weights(self, model: Any, model_config: Any) -> None:
        self._dtype = model_config.dtype
        super().load_weights(model, model_config)

    def _hf_weight_iter(self, *args: Any) -> Iterator[tuple[str, str, Tensor]]:
        for stored_name, name, tensor in super()._hf_weight_iter(*args):
            is_matrix = tensor.ndim == 2 and tensor.is_floating_point() and name.endswith(".weight")
            yield stored_name, name, tensor.to(self._dtype) if is_matrix else tensor


def replace_bitsandbytes_loader() -> None:
    """Call this after vLLM has loaded its plugins, one of which registers the same name."""
    register_model_loader("bitsandbytes")(FourBitLoader)
