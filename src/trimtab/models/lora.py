"""Which weights change: an adapter's, or all of them."""

import warnings
from typing import Any

import peft
from peft.tuners import lora
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from trimtab.core.errors import InputError, did_you_mean, first_line
from trimtab.cpu_kernels.ops import LinearFunction, is_cpu_float32
from trimtab.models.compiled_layers import CompiledLinear
from trimtab.models.hub_kernels import import_bitsandbytes
from trimtab.models.quantization import FourBitLinear
from trimtab.models.submodules import get_decoder, vision_encoder_weights
from trimtab.recipe.schema import TuningConfig


def enable_full_tuning(model: Any, tuning: TuningConfig) -> Any:
    """Every weight but a vision tower's, of which only what `train_modules` names."""
    named = _matching(model, tuning.train_modules or (), "tuning.train_modules")
    wanted = {weight for name in named for weight in model.get_submodule(name).parameters()}
    if named and not wanted & vision_encoder_weights(model):
        raise InputError(
            "tuning.train_modules: method: full trains these already. It needs the key only for a vision tower. "
            "Remove it, or override it: tuning.train_modules=null"
        )
    for weight in model.parameters():
        weight.requires_grad = weight.is_floating_point()  # A teacher, which is frozen later, may be quantized.
    for weight in vision_encoder_weights(model) - wanted:
        weight.requires_grad = False
    return model


def add_adapter(model: Any, tuning: TuningConfig) -> Any:
    whole = _matching(model, tuning.train_modules or (), "tuning.train_modules")
    for name in whole:
        if any(isinstance(layer, FourBitLinear) for layer in model.get_submodule(name).modules()):
            raise InputError(
                f"tuning.train_modules: qlora keeps {name} in 4 bits, which cannot be trained. "
                "Name only embeddings, norms or the output layer, or set tuning.method to lora."
            )
    targets = _matching(model, tuning.targets, "tuning.targets") if tuning.targets else _linear_layers(model)
    targets = [name for name in targets if not any(f"{name}.".startswith(f"{other}.") for other in whole)]
    config = peft.LoraConfig(
        task_type="CAUSAL_LM",
        r=tuning.rank,
        lora_alpha=tuning.alpha,
        target_modules=targets,
        modules_to_save=(whole if vision_encoder_weights(model) else list(tuning.train_modules or ())) or None,
        fan_in_fan_out=any(isinstance(model.get_submodule(name), Conv1D) for name in targets),
    )
    import_bitsandbytes()
    try:
        with warnings.catch_warnings():
            # Training one side of tied embeddings is meant, and an export unties them.
            warnings.filterwarnings("ignore", ".*tie_word_embeddings")
            return peft.get_peft_model(model, config)
    except (ValueError, TypeError) as error:
        raise InputError(
            f"tuning.targets: LoRA cannot be applied there ({first_line(error)[:200]}). "
            "Name linear layers, or set tuning.method to full."
        ) from None


def _linear_layers(model: Any) -> list[str]:
    """Not the output layer, a vision tower, a router of experts, or a layer that Mamba's kernels read directly."""
    inside = set(get_decoder(model).modules()) - {model.get_output_embeddings()}
    return [
        f"{path}.{name}".lstrip(".")
        for path, parent in model.named_modules()
        for name, module in parent.named_children()
        if module in inside
        and isinstance(module, nn.Linear | Conv1D)
        and name not in ("router", "gate")
        and not (name in ("out_proj", "dt_proj") and hasattr(parent, "conv1d"))
    ]


def _matching(model: nn.Module, suffixes: tuple[str, ...], key: str) -> list[str]:
    """Full names of the modules meant. peft alone would pass over a misspelt one if another matched.

    A name that the decoder has too, such as `q_proj`, leaves a vision tower alone.
    """
    names = [name for name, _ in model.named_modules()]
    inside = set(get_decoder(model).modules())
    found = []
    for suffix in suffixes:
        if not (matches := [name for name in names if f".{name}".endswith(f".{suffix}")]):
            weighted = (name for name, module in model.named_modules() if any(True for _ in module.parameters(False)))
            valid = dict.fromkeys(name.rpartition(".")[2] for name in weighted)
            raise InputError(f"{key}: the model has no module named {suffix}. {did_you_mean(suffix, valid)}")
        found += [name for name in matches if model.get_submodule(name) in inside] or matches
    return found


class FusedLoraLinear(lora.Linear):  # type: ignore[misc]
    """peft makes three more tensors the size of the output. On a CPU the gaps that they leave in the heap are
    seldom reused, which cost a quarter of a step's peak memory."""

    def factors(self) -> tuple[Tensor, Tensor, float]:
        """The update to the weight is scale · up @ down."""
        return self.lora_B["default"].weight, self.lora_A["default"].weight, self.scaling["default"]

    def forward(self, inputs: Tensor) -> Tensor:
        up, down, scale = self.factors()
        rows = inputs.flatten(0, -2)
        base = self.base_layer
        if type(base) is CompiledLinear and base.bias is None and is_cpu_float32(rows):
            return LinearFunction.apply(rows, base.weight, up, down, scale).unflatten(0, inputs.shape[:-1])
        output = base(rows)
        low_rank = rows.to(down.dtype) @ down.T
        output.addmm_(low_rank.to(output.dtype), up.T.to(output.dtype), alpha=scale)
        return output.unflatten(0, inputs.shape[:-1])


def make_lean(model: nn.Module) -> None:
    """Variants such as DoRA keep peft's own forward."""
    layer: Any
    for layer in model.modules():
        if type(layer) is lora.Linear and not layer.lora_variant and layer.lora_B["default"].bias is None:
            layer.__class__ = FusedLoraLinear
