"""A user's loss, advantage or callback, which is called with only the parameters that it declares."""

import inspect
import linecache
import pickle
import sys
from collections.abc import Callable, Collection, Mapping
from functools import cached_property, lru_cache, partial
from pathlib import Path
from typing import Any

from trimtab.core.errors import InputError, TrimtabError, did_you_mean, first_line, is_out_of_memory
from trimtab.recipe.fingerprints import code_fingerprint, fingerprint, local_modules
from trimtab.recipe.user_code import (
    is_async,
    load_function,
    loaded_file,
    pickle_by_value,
    pin_files,
    pin_modules,
    user_traceback,
)
from trimtab.recipe.variables import expand_variables, without_secrets


class UserFunctionError(TrimtabError):
    """A user's function has raised an exception, or returned something that cannot be used."""


class UserFunction:
    """A `file.py:function` or a callable, loaded and checked against the parameters that trimtab offers.

    It can be pickled for a process that does not see the user's files, because their source goes with it.
    """

    def __init__(self, use: Any, key: str, offered: Collection[str], args: Mapping[str, Any] | None = None) -> None:
        """`key` is the recipe key. `args` are the user's own keyword arguments, from the key `KEY_args`."""
        self.key = key
        self._use = expand_variables(use, key)
        self._args = expand_variables(dict(args or {}), f"{key}_args")
        self._function: Any = load_function(self._use, key) if isinstance(use, str) else use
        self._file = loaded_file(Path(self._use.rpartition(":")[0]), key) if isinstance(use, str) else None
        self.label = _label(self._function)
        """The function's name, file and line, as in `loss (/project/my.py line 3)`."""
        self.fingerprint = fingerprint([code_fingerprint(self._use, key), without_secrets(args or {}, key)])
        self.parameters = self._declared(offered)
        """The offered parameters that it declares, each with its default or None."""

    def __call__(self, offered: Mapping[str, Any]) -> Any:
        """Call the function. If it raises, that exception is the `__cause__` of a `UserFunctionError`."""
        arguments = {name: offered[name] for name in self.parameters}
        try:
            return self._function(**arguments, **self._args)
        except (Exception, SystemExit) as error:
            if is_out_of_memory(error):
                raise
            raise self.error(f"raised an exception:\n{user_traceback(error)}") from error

    def error(self, problem: str, remedy: str | None = None) -> UserFunctionError:
        """Return an error whose sentence starts with the function's name, file and line."""
        return UserFunctionError(f"{self.label} {problem}", key=self.key, remedy=remedy)

    def check_can_be_sent(self) -> None:
        """Raise `InputError` if the function holds something that cannot be pickled, such as a lock."""
        pickle.dumps(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickle, (self._pickled,)

    @cached_property
    def _pickled(self) -> bytes:
        modules = {} if self._file else local_modules(self._function)
        state = vars(self) | {"_function": None} if self._file else vars(self)
        try:
            return pickle.dumps((modules, pickle_by_value(state, modules)))
        except Exception as error:
            problem = f"cannot be sent to the workers: {first_line(error)}."
            raise self._refusal(problem, "Put it in a file, and name it as file.py:function.") from None

    def _declared(self, offered: Collection[str]) -> dict[str, Any]:
        if is_async(self._function) or isinstance(self._function, type):
            raise self._refusal("must be a plain function, and not an async function or a class.")
        try:
            parameters = list(inspect.signature(_forward_of_module(self._function)).parameters.values())
        except ValueError:
            raise self._refusal("has no signature.", "Wrap it in a Python function.") from None
        named = {p.name: p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)}
        for name, parameter in named.items():
            if parameter.kind == parameter.POSITIONAL_ONLY:
                raise self._refusal(f"takes {name} only by position.", "Remove the /, since arguments go by name.")
            if parameter.default is parameter.empty and name not in offered and name not in self._args:
                advice = did_you_mean(name, offered)
                listed = f" It offers {', '.join(offered)}." if advice.endswith("?") else ""
                raise self._refusal(f"has a parameter {name}, which trimtab does not offer.", advice + listed)
        takes_any = any(p.kind == p.VAR_KEYWORD for p in parameters)
        if takes_any and named.keys().isdisjoint(offered):
            remedy = f"Name those that it needs, out of {', '.join(offered)}. A decorator needs functools.wraps."
            raise self._refusal("would get no inputs, since trimtab passes only those that it names.", remedy)
        for name in self._args:
            key = f"{self.key}_args.{name}"
            if name in offered:
                raise InputError("trimtab passes this parameter itself.", key=key, remedy="Remove it.")
            if name not in named and not takes_any:
                raise InputError(f"{self.label} has no such parameter.", key=key, remedy="Add it, or remove the key.")
        return {name: None if p.default is p.empty else p.default for name, p in named.items() if name in offered}

    def _refusal(self, problem: str, remedy: str | None = None) -> InputError:
        return InputError(f"{self.label} {problem}", key=self.key, remedy=remedy)


def _forward_of_module(function: Any) -> Any:
    """A torch module takes any arguments, and passes them on to `forward`."""
    torch = sys.modules.get("torch")
    is_module = torch and isinstance(function, torch.nn.Module) and type(function).__call__ is torch.nn.Module.__call__
    return function.forward if is_module else function


def _label(function: Callable[..., Any]) -> str:
    inner: Any = inspect.unwrap(function)
    while isinstance(inner, partial):
        inner = inspect.unwrap(inner.func)
    name = getattr(inner, "__name__", type(inner).__name__)
    methods = (inner, getattr(inner, "forward", None), type(inner).__call__)
    code = next((method.__code__ for method in methods if hasattr(method, "__code__")), None)  # type: ignore[union-attr]
    return f"{name} ({code.co_filename} line {code.co_firstlineno})" if code else name


@lru_cache(maxsize=4)  # A worker gets the loss with each update, and loads it once.
def _unpickle(pickled: bytes) -> UserFunction:
    modules, state = pickle.loads(pickled)
    pin_modules(modules)
    function = UserFunction.__new__(UserFunction)
    vars(function).update(pickle.loads(state))
    if file := function._file:
        name, text = str(file.source.path), file.source.text
        linecache.cache[name] = len(text), None, text.decode(errors="replace").splitlines(True), name  # For tracebacks.
        pin_files({file.source.path: file})
        function._function = load_function(function._use, function.key)
    return function
