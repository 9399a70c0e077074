"""Post-train language models on the hardware you have."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from trimtab.commands import Result, plan, train
    from trimtab.core.errors import InputError, ServiceError, TrimtabError
    from trimtab.core.plan import Plan
    from trimtab.core.protocols import Env
    from trimtab.core.records import Reply
    from trimtab.hardware.detection import detect
    from trimtab.hardware.machine import Machine
    from trimtab.recipe.schema import Recipe

__all__ = [
    "Env",
    "InputError",
    "Machine",
    "Plan",
    "Recipe",
    "Reply",
    "Result",
    "ServiceError",
    "TrimtabError",
    "detect",
    "plan",
    "train",
]

# Names resolve on first use: `--help` and every reward worker import this package, and must start at once.
_HOMES = {
    "Env": "core.protocols",
    "Reply": "core.records",
    "InputError": "core.errors",
    "ServiceError": "core.errors",
    "TrimtabError": "core.errors",
    "Machine": "hardware.machine",
    "detect": "hardware.detection",
    "Recipe": "recipe.schema",
    "Plan": "core.plan",
    "Result": "commands",
    "plan": "commands",
    "train": "commands",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'trimtab' has no attribute {name!r}")
    return getattr(import_module(f"trimtab.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
