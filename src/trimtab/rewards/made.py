"""Rewards that a recipe names by what makes them: a class, as in ms-swift, or a `get_...` function, as in TRL."""

import inspect
from collections.abc import Callable, Mapping
from types import SimpleNamespace
from typing import Any

from trimtab.core.errors import InputError
from trimtab.recipe.user_code import load_function, user_traceback
from trimtab.rewards.conventions import is_for_swift, takes_completion


def is_maker(named: Callable[..., Any]) -> bool:
    """Whether calling it with the recipe's `args` gives the reward function."""
    if isinstance(named, type):
        return True
    return getattr(named, "__name__", "").startswith(("get_", "make_")) and not takes_completion(named)


def make(maker: Callable[..., Any], args: Mapping[str, Any], key: str) -> Callable[..., Any]:
    # ms-swift's classes read their settings from one object.
    takes_settings = args and is_for_swift(maker) and "args" in inspect.signature(maker).parameters
    try:
        made = maker(args=SimpleNamespace(**args)) if takes_settings else maker(**args)
    except (Exception, SystemExit) as error:
        raise InputError(f"{key}: {maker.__name__} failed on the reward's args:\n{user_traceback(error)}") from None
    if not callable(made):
        raise InputError(f"{key}: {maker.__name__} has no `completion` parameter, and gave no function that has.")
    return made


class MadeInWorker:
    """A reward function that each worker process makes for itself, since what it holds may not pickle."""

    def __init__(self, use: str | Callable[..., Any], args: Mapping[str, Any], key: str) -> None:
        self._use, self._args, self._key = use, args, key

    def warm_up(self) -> None:
        maker = load_function(self._use, "reward") if isinstance(self._use, str) else self._use
        self._function = make(maker, self._args, self._key)

    def __call__(self, **arguments: Any) -> Any:
        return self._function(**arguments)
