"""Chooses the weights that training changes, a LoRA adapter's or the model's own, and has the fused LoRA layer."""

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
    """Make every weight trainable, except the parts of a vision encoder that `train_modules` does not name."""
    names = _find_modules(model, tuning.train_modules or (), "tuning.train_modules")
    named_weights = {weight for name in names for weight in model.get_submodule(name).parameters()}
    if names and not named_weights & vision_encoder_weights(model):
        problem = "method: full trains these already. It needs the key only for a vision encoder."
        remedy = "Remove it, or override it: tuning.train_modules=null"
        raise InputError(problem, key="tuning.train_modules", remedy=remedy)
    for weight in model.parameters():
        weight.requires_grad = weight.is_floating_point()  # A teacher, which is frozen later, may be quantized.
    for weight in vision_encoder_weights(model) - named_weights:
        weight.requires_grad = False
    return model


def add_adapter(model: Any, tuning: TuningConfig) -> Any:
    """Return the model in peft's wrapper, with a new LoRA adapter. The modules in `train_modules` are fully trained."""
    trained = _find_modules(model, tuning.train_modules or (), "tuning.train_modules")
    for name in trained:
        if any(isinstance(layer, FourBitLinear) for layer in model.get_submodule(name).modules()):
            problem = f"qlora keeps {name} in 4 bits, which cannot be trained."
            remedy = "Name only embeddings, norms or the LM head, or set tuning.method to lora."
            raise InputError(problem, key="tuning.train_modules", remedy=remedy)
    targets = _find_modules(model, tuning.targets, "tuning.targets") if tuning.targets else _default_targets(model)
    targets = [name for name in targets if not any(f"{name}.".startswith(f"{parent}.") for parent in trained)]
    config = peft.LoraConfig(
        task_type="CAUSAL_LM",
        r=tuning.rank,
        lora_alpha=tuning.alpha,
        target_modules=targets,
        modules_to_save=(trained if vision_encoder_weights(model) else list(tuning.train_modules or ())) or None,
        fan_in_fan_out=any(isinstance(model.get_submodule(name), Conv1D) for name in targets),
    )
    import_bitsandbytes()
    try:
        with warnings.catch_warnings():
            # Training one side of tied embeddings is intended, and an export unties them.
            warnings.filterwarnings("ignore", ".*tie_word_embeddings")
            return peft.get_peft_model(model, config)
    except (ValueError, TypeError) as error:
        problem = f"LoRA cannot be applied there ({first_line(error)[:200]})."
        remedy = "Name linear layers, or set tuning.method to full."
        raise InputError(problem, key="tuning.targets", remedy=remedy) from None


def _default_targets(model: Any) -> list[str]:
    """Return the decoder's linear layers, except MoE routers and the layers that Mamba's kernels read directly."""
    in_decoder = set(get_decoder(model).modules()) - {model.get_output_embeddings()}
    return [
        f"{path}.{name}".lstrip(".")
        for path, parent in model.named_modules()
        for name, module in parent.named_children()
        if module in in_decoder
        and isinstance(module, nn.Linear | Conv1D)
        and name not in ("router", "gate")
        and not (name in ("out_proj", "dt_proj") and hasattr(parent, "conv1d"))
    ]


def _find_modules(model: nn.Module, suffixes: tuple[str, ...], key: str) -> list[str]:
    """Return the full names of the modules that the recipe's `key` lists. peft alone would ignore a misspelled one.

    If the decoder has a match, as for `q_proj`, matches in a vision encoder are left out.
    """
    modules = dict(model.named_modules())
    in_decoder = set(get_decoder(model).modules())
    names = []
    for suffix in suffixes:
        if not (matches := [name for name in modules if f".{name}".endswith(f".{suffix}")]):
            with_weights = (name for name, module in modules.items() if list(module.parameters(recurse=False)))
            valid = dict.fromkeys(name.rpartition(".")[2] for name in with_weights)
            raise InputError(f"the model has no module named {suffix}.", key=key, remedy=did_you_mean(suffix, valid))
        names += [name for name in matches if modules[name] in in_decoder] or matches
    return names


class FusedLoraLinear(lora.Linear):  # type: ignore[misc]
    """peft's LoRA layer, with the update added to the output in place.

    peft allocates three more tensors of the output's size. On a CPU, the gaps that they leave in the heap are seldom
    reused, which cost a quarter of a step's peak memory.
    """

    def factors(self) -> tuple[Tensor, Tensor, float]:
        """Return B [out, rank], A [rank, in] and the scale. The update to the weight is scale · B @ A."""
        return self.lora_B["default"].weight, self.lora_A["default"].weight, self.scaling["default"]

    def forward(self, inputs: Tensor) -> Tensor:
        lora_b, lora_a, scale = self.factors()
        flat = inputs.flatten(0, -2)
        base = self.base_layer
        if type(base) is CompiledLinear and base.bias is None and is_cpu_float32(flat):
            output = LinearFunction.apply(flat, base.weight, lora_b, lora_a, scale)
        else:
            output = base(flat)
            low_rank = flat.to(lora_a.dtype) @ lora_a.T
            output.addmm_(low_rank.to(output.dtype), lora_b.T.to(output.dtype), alpha=scale)
        return output.unflatten(0, inputs.shape[:-1])


def fuse_lora_layers(model: Any) -> None:
    """Turn each plain LoRA layer into a `FusedLoraLinear`. Variants such as DoRA keep peft's own forward."""
    for layer in model.modules():
        if type(layer) is lora.Linear and not layer.lora_variant and layer.lora_B["default"].bias is None:
            layer.__class__ = FusedLoraLinear
