"""Chooses the layers and the stacks of experts that get a LoRA adapter, and describes an adapter to the user."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import peft
from peft.tuners.lora import LoraLayer, ParamWrapper
from peft.tuners.tuners_utils import _check_lora_target_modules_mamba
from torch import nn
from transformers.pytorch_utils import Conv1D

from trimtab.core.errors import InputError, did_you_mean
from trimtab.core.text import format_count
from trimtab.models.expert_settings import aliases
from trimtab.models.experts import find_experts, find_routers, is_stacked_experts, stack_names
from trimtab.models.submodules import get_decoder, unwrap_peft
from trimtab.recipe.schema import TuningConfig

_ANY_LORA = peft.LoraConfig()


class LoraTargets(NamedTuple):
    """The full names of what gets an adapter."""

    modules: list[str]
    stacks: list[str]


def choose_targets(model: Any, tuning: TuningConfig, trained: list[str]) -> LoraTargets:
    """Return what `tuning` adapts, apart from the `trained` modules, which are trained in full."""
    if tuning.has_first_layers:
        modules = find_modules(model, tuning.targets, "tuning.targets") if tuning.targets else _first_targets(model)
        targets = LoraTargets(modules, [])
    else:
        stacks = [] if tuning.expert_rank == 0 else _decoder_stacks(model)
        if tuning.targets:
            targets = _named_targets(model, tuning.targets, stacks)
        else:
            targets = LoraTargets([name for name in _projections(model) if not _peft_refuses(model, name)], stacks)
    return LoraTargets(*([name for name in names if not is_inside(name, trained)] for names in targets))


def find_modules(model: nn.Module, suffixes: tuple[str, ...], key: str) -> list[str]:
    """Return the full names of the modules that the recipe's `key` lists. peft alone would ignore a misspelled one.

    If the decoder has a match, as for `q_proj`, matches in a vision encoder are left out.
    """
    modules = dict(model.named_modules())
    in_decoder = set(get_decoder(model).modules())
    names = []
    for suffix in suffixes:
        if not (matches := [name for name in modules if _ends_with(name, suffix)]):
            with_weights = (name for name, module in modules.items() if list(module.parameters(recurse=False)))
            valid = dict.fromkeys(name.rpartition(".")[2] for name in with_weights)
            raise InputError(f"the model has no module named {suffix}.", key=key, remedy=did_you_mean(suffix, valid))
        names += [name for name in matches if modules[name] in in_decoder] or matches
    return names


def is_inside(name: str, parents: Iterable[str]) -> bool:
    """Return whether a module or a weight is one of the `parents`, or a part of one."""
    return f"{name}.".startswith(tuple(f"{parent}." for parent in parents))


def describe_adapter(tuned: Any) -> str:
    """Return a line that says what an adapter adapts, how large it is, and which of the usual targets it lacks."""
    model = unwrap_peft(tuned)
    layers = {name: layer for name, layer in model.named_modules() if isinstance(layer, LoraLayer)}
    on_experts = [layer for layer in layers.values() if is_stacked_experts(layer.get_base_layer())]
    parts = [_last_names(name for name, layer in layers.items() if layer not in on_experts)]
    if on_experts:
        ranks = " and ".join(map(str, sorted({layer.r["default"] for layer in on_experts})))
        stacks = _last_names(layer.parameter_name for layer in reversed(on_experts))
        parts.append(f"the routed experts' {stacks} at rank {ranks}")
    if trained := tuned.peft_config["default"].modules_to_save:
        parts.append(f"{_last_names(trained)} in full")
    size = format_count(sum(weight.numel() for weight in tuned.parameters() if weight.requires_grad))
    line = f"{'; '.join(filter(None, parts))} ({size} parameters)"

    left_out = []
    frozen = (name for name, weight in model.named_parameters() if not weight.requires_grad and weight.ndim > 1)
    wrapped = [name for name, layer in layers.items() if isinstance(layer, ParamWrapper) or ".experts." in name]
    if not wrapped and any(".experts." in name and ".original_module." not in name for name in frozen):
        left_out.append("the routed experts")
    if refused := _last_names(name for name in _projections(model) if _peft_refuses(model, name)):
        left_out.append(f"{refused}, which peft refuses in this family")
    return f"{line}. Left out: {'; '.join(left_out)}" if left_out else line


def _named_targets(model: Any, suffixes: tuple[str, ...], stacks: list[str]) -> LoraTargets:
    """A projection's name also selects the experts' stack that holds that projection, and `experts` selects both."""
    targets, routers = LoraTargets([], []), find_routers(model)
    module_names, all_stacks = [name for name, _ in model.named_modules()], _decoder_stacks(model)
    for suffix in suffixes:
        named_stacks = [stack for stack in all_stacks if any(_ends_with(name, suffix) for name in aliases(stack))]
        modules = []
        if not named_stacks or any(_ends_with(name, suffix) for name in module_names):
            modules = find_modules(model, (suffix,), "tuning.targets")
        if named_stacks:  # The layers of that name in a vision encoder are not meant.
            in_decoder = set(get_decoder(model).modules()) - set(find_experts(model).values())
            modules = [name for name in modules if model.get_submodule(name) in in_decoder]
        allowed = [name for name in modules if not is_inside(name, routers)]
        if modules and not allowed:
            problem = f"{suffix} is a router, and LoRA on it would change which experts run."
            raise InputError(problem, key="tuning.targets", remedy="To train it, name it in tuning.train_modules.")
        _check_adaptable(model, suffix, allowed)
        if not (allowed or stacks):
            problem = f"{suffix} names only routed experts, and tuning.expert_rank is 0."
            raise InputError(problem, key="tuning.targets", remedy="Remove one of the two.")
        targets.modules.extend(allowed)
        targets.stacks.extend(stack for stack in named_stacks if stack in stacks and stack not in targets.stacks)
    return targets


def _check_adaptable(model: Any, suffix: str, names: list[str]) -> None:
    projections = _projections(model)
    for name in names:
        if inner := _last_names(layer for layer in projections if layer.startswith(f"{name}.")):
            remedy = f"Name the layers in it ({inner}), or train it in full with tuning.train_modules."
            raise InputError(f"{suffix} is a block, and not one layer.", key="tuning.targets", remedy=remedy)
        if _peft_refuses(model, name):
            problem = f"peft does not allow LoRA on {suffix} in this model family."
            raise InputError(problem, key="tuning.targets", remedy="To train it, name it in tuning.train_modules.")


def _decoder_stacks(model: Any) -> list[str]:
    in_decoder = set(get_decoder(model).modules())
    found = find_experts(model).items()
    return [f"{path}.{name}" for path, experts in found if experts in in_decoder for name in stack_names(experts)]


def _projections(model: Any) -> list[str]:
    """Return the decoder's linear layers, except routers, and Mamba's `dt_proj`, whose weight the scan reads itself."""
    routers = find_routers(model)
    return [name for name in _linear_layers(model, beside_convolution=("dt_proj",)) if not is_inside(name, routers)]


def _first_targets(model: Any) -> list[str]:
    """Return the default targets under `tuning.layers_version: 1`."""
    return _linear_layers(model, beside_convolution=("out_proj", "dt_proj"))


def _linear_layers(model: Any, beside_convolution: tuple[str, ...]) -> list[str]:
    """Return the decoder's linear layers, except those of the given names in a layer that has a convolution."""
    in_decoder = set(get_decoder(model).modules()) - {model.get_output_embeddings()}
    return [
        f"{path}.{name}".lstrip(".")
        for path, parent in model.named_modules()
        for name, module in parent.named_children()
        if module in in_decoder
        and isinstance(module, nn.Linear | Conv1D)
        and name not in ("router", "gate")
        and not (name in beside_convolution and hasattr(parent, "conv1d"))
    ]


def _peft_refuses(model: Any, name: str) -> bool:
    """Return whether peft would refuse an adapter on this layer. It does on `out_proj` in some families with Mamba."""
    try:
        _check_lora_target_modules_mamba(_ANY_LORA, model, name.rpartition(".")[2])
    except ValueError:
        return True
    return False


def _ends_with(name: str, suffix: str) -> bool:
    return f".{name}".endswith(f".{suffix}")


def _last_names(names: Iterable[str]) -> str:
    """Return each distinct last part of the names. A layer's number keeps the part before it."""
    paths = (name.split(".") for name in names)
    return ", ".join(dict.fromkeys(".".join(path[-2:] if path[-1].isdigit() else path[-1:]) for path in paths))
