"""Chooses the weights that training changes, a LoRA adapter's or the model's own, and has the fused LoRA layer."""

import re
import warnings
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import peft
from peft.tuners import lora
from peft.tuners.tuners_utils import check_target_module_exists
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from trimtab.core.errors import InputError, first_line
from trimtab.cpu_kernels.ops import LinearFunction, is_cpu_float32
from trimtab.models.compiled_layers import CompiledLinear
from trimtab.models.expert_settings import default_expert_rank
from trimtab.models.experts import find_experts, stack_format, stack_names
from trimtab.models.hub_kernels import import_bitsandbytes
from trimtab.models.lora_targets import choose_targets, find_modules
from trimtab.models.quantization import FourBitLinear
from trimtab.models.quantized_experts import StackFormat
from trimtab.models.submodules import vision_encoder_weights
from trimtab.recipe.schema import TuningConfig


def enable_full_tuning(model: Any, tuning: TuningConfig) -> Any:
    """Make every weight trainable, except the parts of a vision encoder that `train_modules` does not name."""
    names = find_modules(model, tuning.train_modules or (), "tuning.train_modules")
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
    trained = find_modules(model, tuning.train_modules or (), "tuning.train_modules")
    if name := _first_in_4_bits(model, trained):
        problem = f"qlora keeps {name} in 4 bits, which cannot be trained."
        remedy = "Name only embeddings, norms or the LM head, or set tuning.method to lora."
        raise InputError(problem, key="tuning.train_modules", remedy=remedy)
    targets = choose_targets(model, tuning, trained)
    config = peft.LoraConfig(
        task_type="CAUSAL_LM",
        r=tuning.rank,
        lora_alpha=tuning.alpha,
        target_modules=targets.modules,
        modules_to_save=(trained if vision_encoder_weights(model) else list(tuning.train_modules or ())) or None,
        fan_in_fan_out=any(isinstance(model.get_submodule(name), Conv1D) for name in targets.modules),
    )
    if targets.stacks:
        rank = tuning.expert_rank or default_expert_rank(model.config.to_dict(), config.r)
        patterns = sorted({re.escape(".".join(name.split(".")[-2:])) for name in targets.stacks})
        config.target_parameters = targets.stacks
        config.rank_pattern = dict.fromkeys(patterns, rank)
        # The scale stays α / rank throughout, which is also what a program that ignores these patterns assumes.
        config.alpha_pattern = dict.fromkeys(patterns, config.lora_alpha * rank / config.r)
    import_bitsandbytes()
    try:
        with warnings.catch_warnings():
            # Training one side of tied embeddings is intended, and an export unties them.
            warnings.filterwarnings("ignore", ".*tie_word_embeddings")
            return wrap_with_peft(model, config)
    except (ValueError, TypeError) as error:
        problem = f"LoRA cannot be applied there ({first_line(error)[:200]})."
        remedy = "Name linear layers, or set tuning.method to full."
        raise InputError(problem, key="tuning.targets", remedy=remedy) from None


def wrap_with_peft(model: Any, config: Any) -> Any:
    """Return `peft.get_peft_model(model, config)`, also for a mixture whose experts are in 4 bits.

    peft shortens a long list of targets to names such as `down_proj`, and stores those. When it loads them for a
    mixture, it takes them to mean the routed experts too, as they did before transformers 5. So a mixture's config is
    given full names. One without `target_parameters` may really be from that time, and is left for peft to convert.
    """
    suffixes = tuple(f".{name}" for name in config.modules_to_save or ())
    saved = (name for name, _ in model.named_modules() if f".{name}".endswith(suffixes))
    if name := _first_in_4_bits(model, saved):
        problem = f"the adapter trains {name} in full, and qlora would keep that in 4 bits."
        raise InputError(problem, key="tuning.method", remedy="Set it to lora.")
    if not (experts := find_experts(model)):
        return peft.get_peft_model(model, config)
    if config.target_parameters is not None and not isinstance(config.target_modules, str | None):
        names = [name for name, _ in model.named_modules()]
        unmatched = {target for target in config.target_modules if not any(name.endswith(target) for name in names)}
        config.target_modules = unmatched | {name for name in names if check_target_module_exists(config, name)}
    with _unpacked_shapes(experts.values()):
        tuned = peft.get_peft_model(model, config)
    config = tuned.peft_config["default"]
    config.target_modules = set(tuned.base_model.targeted_module_names)
    config.target_parameters = sorted(config.target_parameters or ())
    return tuned


def _first_in_4_bits(model: Any, names: Iterable[str]) -> str | None:
    for name in names:
        if any(isinstance(layer, FourBitLinear | StackFormat) for layer in model.get_submodule(name).modules()):
            return name
    return None


@contextmanager
def _unpacked_shapes(all_experts: Iterable[Any]) -> Iterator[None]:
    """Show each 4-bit stack as a parameter of its original shape, from which peft takes the size of its adapter."""
    with ExitStack() as restore:
        for experts in all_experts:
            for name in stack_names(experts):
                if (quantized := stack_format(experts, name)) is not None:
                    packed = getattr(experts, name)
                    restore.callback(setattr, experts, name, packed)
                    stand_in = packed.new_zeros(()).expand(quantized.shape)
                    stand_in = stand_in.mT if experts.is_transposed else stand_in
                    setattr(experts, name, nn.Parameter(stand_in, requires_grad=False))
        yield


class FusedLoraLinear(lora.Linear):  # type: ignore[misc]
    """peft's LoRA layer, with the update added to the output in place.

    peft allocates three more tensors of the output's size. On a CPU, the gaps that they leave in the heap are seldom
    reused, which cost a quarter of a step's peak memory.
    """

    joined: Any = None
    """The `JoinedProjections` that computes this layer together with the others that read its input."""

    def factors(self) -> tuple[Tensor, Tensor, float]:
        """Return B [out, rank], A [rank, in] and the scale. The update to the weight is scale · B @ A."""
        return self.lora_B["default"].weight, self.lora_A["default"].weight, self.scaling["default"]

    def forward(self, inputs: Tensor) -> Tensor:
        if self.joined and self.joined.is_joined:
            return self.joined.output(self, inputs)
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
