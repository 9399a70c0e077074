"""The stock code that a verdict depends on: its source files, and whether this process has patched it."""

import inspect
import sys
from collections.abc import Iterator, Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import Any

_LORA_MODULE = "peft.tuners.lora.layer"
_STOCK_PACKAGES = {"transformers", "peft", "torch", "kernels", "huggingface_hub", *sys.stdlib_module_names}


def modeling_sources(config: Mapping[str, Any]) -> list[bytes]:
    """The model class's own source, which changes under one version number in an installation from git."""
    spec = find_spec("transformers")
    models = Path(spec.origin).parent / "models" if spec and spec.origin else Path()
    return [file.read_bytes() for name in _families(config) for file in models.glob(f"{name}/modeling_{name}.py")]


def is_patched(config: Mapping[str, Any]) -> bool:
    """Whether a notebook, or a library such as Liger, has replaced a function or a layer of this model or of LoRA."""
    names = [_LORA_MODULE, *(f"transformers.models.{name}.modeling_{name}" for name in _families(config))]
    modules = [sys.modules[name] for name in names if name in sys.modules]
    return any(_package_of(function) not in _STOCK_PACKAGES for module in modules for function in _functions(module))


def _families(config: Mapping[str, Any]) -> list[str]:
    """transformers' names for the model and for its decoder."""
    types = [str(part.get("model_type")) for part in (config, config.get("text_config")) if isinstance(part, Mapping)]
    return [name.removesuffix("_text") for name in types if name.isidentifier()]


def _functions(module: Any) -> Iterator[Any]:
    """The module's functions, and the `forward` of each of its classes."""
    for value in list(vars(module).values()):
        if inspect.isfunction(value):
            yield value
        elif inspect.isclass(value) and "forward" in vars(value):
            forward = vars(value)["forward"]
            yield forward.__func__ if isinstance(forward, staticmethod) else forward


def _package_of(function: Any) -> str:
    """By its globals, since `functools.wraps` gives a replacement the `__module__` of what it replaces."""
    return str(getattr(function, "__globals__", {}).get("__name__")).partition(".")[0]
