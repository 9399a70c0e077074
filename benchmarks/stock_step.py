"""Uses the planner's tracer to predict the peak memory of a step of transformers' Trainer with peft on CUDA."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from peft import LoraConfig, get_peft_model
from peft.tuners.lora import LoraLayer
from torch import Tensor, nn
from transformers import AttentionInterface, AutoConfig, AutoModelForCausalLM

from benchmarks import cuda_kernels
from trimtab.models.quantization import FourBitLinear, quantize_skeleton
from trimtab.models.submodules import get_decoder
from trimtab.planner.trace.extrapolate import DepthExtrapolator
from trimtab.planner.trace.tracer import MemoryTracer

_ATTENTION = {"shared_keys": cuda_kernels.flash_attention, "copied_keys": cuda_kernels.sdpa}


class NotModelledError(Exception):
    """The step uses something that cannot be traced."""


@dataclass(frozen=True, kw_only=True)
class Step:
    """The settings of a published training step."""

    micro_batch: int
    tokens: int
    dtype: torch.dtype
    accumulates: bool = False
    autocast: torch.dtype | None = None
    lora: LoraConfig | None = None
    four_bits: str | None = None
    """`single` or `double` quantization."""
    optimizer: str = "foreach"
    checkpointing: bool = False
    attention: str = "shared_keys"
    """`shared_keys`, `copied_keys` or `eager`."""
    fused_loss: bool = False
    shards: int = 1
    """GPUs under FSDP, with a unit for each layer and one for the rest."""
    transformers: tuple[int, int] | None = None
    """The release that ran. None is the one installed."""

    def is_before(self, *release: int) -> bool:
        return self.transformers is not None and self.transformers < release


def peak_bytes(config_folder: Path, step: Step) -> int:
    model = _skeleton(config_folder, step)
    depth = model.config.get_text_config().num_hidden_layers
    layers = next(m for m in get_decoder(model).modules() if isinstance(m, nn.ModuleList) and len(m) == depth)
    if step.lora:
        model = get_peft_model(model, step.lora)  # It keeps the adapter in float32.
        for layer in model.modules():
            if isinstance(layer, LoraLayer) and step.four_bits and step.autocast:
                layer.cast_input_dtype_enabled = False  # peft's layer for bitsandbytes leaves that to autocast.
    with patch.object(nn.functional, "dropout", cuda_kernels.dropout):
        peaks = DepthExtrapolator(model, layers).extrapolate(partial(_train, step))
    if step.shards == 1:
        return max(usage.total() for usage in peaks.values())
    gathered = _gathered_bytes(model, layers)
    return max(
        (usage.total() - usage["activations"]) // step.shards
        + usage["activations"]
        + gathered * isinstance(phase, tuple)  # The optimizer works on shards.
        for phase, usage in peaks.items()
    )


def _gathered_bytes(model: nn.Module, layers: nn.ModuleList) -> int:
    """Return the bytes that FSDP keeps all-gathered: the root unit, the current layer and the prefetched one."""

    def size(module: nn.Module) -> int:
        return sum(weight.nbytes for weight in module.parameters())

    return size(model) - size(layers) + 2 * max(map(size, layers))


def _skeleton(config_folder: Path, step: Step) -> Any:
    for name, function in _ATTENTION.items():  # transformers makes no mask for a name that it does not know.
        AttentionInterface.register(name, function)
    config = AutoConfig.from_pretrained(config_folder, trust_remote_code=False)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config, dtype=step.dtype, attn_implementation=step.attention)
    has_experts = any(".experts." in name for name, _ in model.named_parameters())
    if has_experts and (step.four_bits or step.is_before(5)):
        raise NotModelledError("the installed transformers stores and runs experts in another way")
    if step.four_bits:
        quantize_skeleton(model, step.autocast or step.dtype)
    for layer in model.modules():
        if isinstance(layer, FourBitLinear) and step.four_bits == "single":
            layer.codes = layer.codes.float()
    return model


def _train(step: Step, tracer: MemoryTracer, model: Any) -> None:
    """Run two updates, since the optimizer's state appears only in the first."""
    model.train()
    if step.checkpointing:
        model.activation_checkpointing_enable({"use_reentrant": step.is_before(5)})
    stock = model.get_base_model() if step.lora else model
    if step.is_before(4, 49):
        stock.loss_function = _loss_on_a_shifted_copy
    if step.is_before(4, 46):  # The model itself upcast its logits to float32, and freed the originals.
        stock.get_output_embeddings().register_forward_hook(lambda _, __, logits: logits.float())
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    for weight in weights:
        weight.register_post_accumulate_grad_hook(lambda weight: tracer.label([weight.grad], "gradients"))
    optimizer = torch.optim.AdamW(weights, **{step.optimizer: True})
    ids = torch.zeros(step.micro_batch, step.tokens, dtype=torch.long)
    for update in range(2):
        for _ in range(1 + step.accumulates):
            tracer.mark(None)
            _loss(step, stock, ids).backward()
        tracer.mark(f"update {update}")
        with tracer.allocating("optimizer"):
            optimizer.step()
        optimizer.zero_grad()


def _loss(step: Step, model: Any, ids: Tensor) -> Tensor:
    """As in Trainer, the logits are freed before the backward pass."""
    with torch.autocast("cpu", step.autocast, enabled=step.autocast is not None):
        if not step.fused_loss:
            return model(input_ids=ids, labels=ids, use_cache=False).loss
        hidden = get_decoder(model)(input_ids=ids, use_cache=False).last_hidden_state
        return cuda_kernels.FusedLinearLoss.apply(hidden, model.get_output_embeddings().weight)


def _loss_on_a_shifted_copy(logits: Tensor, labels: Tensor, **_: Any) -> Tensor:
    """Up to 4.48, transformers copied all the logits but the last. Later releases pad the labels instead."""
    logits = logits.float()
    return nn.functional.cross_entropy(logits[:, :-1].contiguous().flatten(0, 1), labels[:, 1:].flatten())
