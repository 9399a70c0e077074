"""Functions that a recipe names as `file.py:function`."""

import hashlib
import inspect
import json
import sys
import traceback
import zlib
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from types import ModuleType
from typing import Any

from trimtab.core.errors import InputError, did_you_mean
from trimtab.recipe.user_sources import UserFile, add_to_path, pin, read_user_file

_loaded: dict[Path, UserFile] = {}
_kept: dict[Path, UserFile] = {}
_constants: dict[Path, dict[str, str]] = {}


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


def loaded_file(path: Path, key: str) -> UserFile:
    """Return the file as this process last loaded it. One that has not been loaded is read now, and not run."""
    return _loaded.get(path.absolute()) or _read(path.absolute(), key)


def loaded_constants(path: Path) -> Mapping[str, str]:
    """Return digests of the numbers, texts and tables that the file defined as it loaded, perhaps from other files."""
    return _constants.get(path.absolute(), {})


def loaded_files() -> dict[Path, UserFile]:
    """Return the files that this process has loaded, for a worker process to pass to `keep_to`."""
    return dict(_loaded)


def keep_to(files: Mapping[Path, UserFile]) -> None:
    """Make `load_function` use these sources, whatever is on disk by now."""
    _kept.update(files)


def _read(path: Path, key: str) -> UserFile:
    try:
        return read_user_file(path)
    except OSError as error:
        raise InputError(
            f"{key}: {error.filename or path}: {error.strerror}. A path in a recipe is relative to the recipe."
        ) from None


def _load_module(path: Path, key: str) -> ModuleType:
    file = _loaded[path] = _kept.get(path) or _read(path, key)
    # Named after its content, so that a file is run once however often it is named, and again once edited.
    texts = [bytes(path), file.source.text, *(file.modules[name].text for name in sorted(file.modules))]
    name = f"{path.stem}_{zlib.crc32(b''.join(texts)):08x}"
    # Relative imports resolve under a package of the file's own, so that two projects' `utils` cannot collide.
    root_name = f"{name.replace('.', '_')}_root"
    add_to_path(file)
    pin({root_name + other if other[0] == "." else other: source for other, source in file.modules.items()})
    if name not in sys.modules:
        root = sys.modules[root_name] = ModuleType(root_name)
        root.__path__ = [str(file.root)]
        module = sys.modules[name] = ModuleType(name)
        module.__file__ = str(path)
        module.__package__ = root_name + file.package
        try:
            exec(compile(file.source.text, path, "exec"), vars(module))
        except (Exception, SystemExit) as error:
            del sys.modules[name]
            raise InputError(f"{key}: {path} failed when it was loaded:\n{user_traceback(error)}") from None
        _constants[path] = _plain_values(module)
    return sys.modules[name]


def _plain_values(module: ModuleType) -> dict[str, str]:
    """A digest of each global that JSON can hold."""
    digests = {}
    for name, value in vars(module).items():
        if not name.startswith("__"):
            with suppress(TypeError, ValueError, RecursionError):
                digests[name] = hashlib.sha256(json.dumps(value).encode()).hexdigest()
    return digests
