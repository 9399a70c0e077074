"""Builds a reward from a class or a `get_...` function, as other trainers allow."""

import inspect
from collections.abc import Callable, Mapping
from types import SimpleNamespace
from typing import Any

from trimtab.core.errors import InputError
from trimtab.recipe.user_code import load_function, user_traceback
from trimtab.rewards.conventions import convention_for, is_swift_class


def is_reward_factory(function: Callable[..., Any]) -> bool:
    """Whether calling it with `args` returns the reward: a class as in ms-swift, or a `get_...` function as in TRL."""
    if isinstance(function, type):
        return True
    has_factory_name = getattr(function, "__name__", "").startswith(("get_", "make_"))
    return has_factory_name and convention_for(inspect.signature(function).parameters.keys()) is None


def build_reward(factory: Callable[..., Any], args: Mapping[str, Any], key: str) -> Callable[..., Any]:
    name = factory.__name__
    # ms-swift's classes read their settings from one object.
    takes_namespace = args and is_swift_class(factory) and "args" in inspect.signature(factory).parameters
    try:
        function = factory(args=SimpleNamespace(**args)) if takes_namespace else factory(**args)
    except (Exception, SystemExit) as error:
        raise InputError(f"{name} failed on the reward's args:\n{user_traceback(error)}", key=key) from None
    if not callable(function):
        raise InputError(f"{name} has no `completion` parameter, and did not return a function.", key=key)
    return function


class LazyReward:
    """A reward that each worker process builds from its factory, because the built function may not pickle."""

    def __init__(self, use: str | Callable[..., Any], args: Mapping[str, Any], key: str) -> None:
        self._use, self._args, self._key = use, args, key

    def warm_up(self) -> None:
        factory = load_function(self._use, "reward") if isinstance(self._use, str) else self._use
        self._function = build_reward(factory, self._args, self._key)

    def __call__(self, **arguments: Any) -> Any:
        return self._function(**arguments)
