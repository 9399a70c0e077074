"""Functions that a recipe names as `file.py:function`."""

import inspect
import sys
import traceback
import zlib
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from trimtab.core.errors import InputError, did_you_mean


def load_function(reference: str, key: str) -> Callable[..., Any]:
    file, _, name = reference.rpartition(":")
    names = vars(_load_module(Path(file).absolute(), key))
    if not callable(names.get(name)):
        own = [n for n, value in names.items() if getattr(value, "__module__", None) == names["__name__"]]
        raise InputError(f"{key}: {file} has no function {name}. {did_you_mean(name, own) if own else 'Define it.'}")
    return names[name]


def is_async(function: Callable[..., Any]) -> bool:
    return inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__)


def user_traceback(error: BaseException) -> str:
    """The traceback from the first frame that belongs to the user."""
    frames = error.__traceback__
    while frames and frames.tb_frame.f_globals.get("__name__", "").startswith(("trimtab.", "asyncio.")):
        frames = frames.tb_next
    return "".join(traceback.format_exception(type(error), error, frames)).rstrip()


def _load_module(path: Path, key: str) -> ModuleType:
    try:
        source = path.read_bytes()
    except OSError as error:
        raise InputError(f"{key}: {path}: {error.strerror}. A path in a recipe is relative to the recipe.") from None
    # Named after its content, so that a file is run once however often it is named, and again once edited.
    name = f"{path.stem}_{zlib.crc32(bytes(path) + source):08x}"
    if name not in sys.modules:
        module = sys.modules[name] = ModuleType(name)
        module.__file__ = str(path)
        if str(path.parent) not in sys.path:
            sys.path.append(str(path.parent))  # It may import the files beside it.
        try:
            exec(compile(source, path, "exec"), vars(module))
        except (Exception, SystemExit) as error:
            del sys.modules[name]
            raise InputError(f"{key}: {path} failed when it was loaded:\n{user_traceback(error)}") from None
    return sys.modules[name]
