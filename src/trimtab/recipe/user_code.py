"""Loads the functions and classes that a recipe names as `file.py:function`.

The file and the local modules that it imports are read once, when a run starts. Every process of the run imports them
from that copy, so an edit on disk cannot reach a restarted worker, or an import inside a function, until the next run.
"""

import ast
import hashlib
import inspect
import json
import sys
import traceback
import zlib
from collections import deque
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import cache
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from importlib.util import spec_from_file_location
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

from trimtab.core.errors import InputError, did_you_mean


@dataclass(frozen=True)
class SourceFile:
    """The content that a Python file had when it was read."""

    path: Path
    text: bytes


@dataclass(frozen=True)
class UserFile:
    """A Python file, with the local modules that it imports directly or through one another."""

    source: SourceFile
    root: Path
    """The folder that holds the file's outermost package. Outside a package, it is the file's own folder."""
    modules: Mapping[str, SourceFile]
    """The imported modules by name. A name from a relative import starts with a dot, and is relative to `root`."""

    @property
    def package(self) -> str:
        """The file's package, named like the relative entries of `modules`. It is empty outside a package."""
        return "".join(f".{part}" for part in self.source.path.parent.relative_to(self.root).parts)


_added_folders: set[str] = set()
_MAX_PROJECT_BYTES = 2**23


def read_user_file(path: Path, *, follows_imports: bool = True) -> UserFile:
    """Read a file and follow its `import` statements, those inside functions too.

    The nearest imports come first, and it stops at 8 MiB, since the checkout of a large library would take minutes.
    """
    root = path.parent
    while (root / "__init__.py").is_file() and "." not in root.name and root != root.parent:
        root = root.parent
    modules: dict[str, SourceFile] = {}
    file = UserFile(SourceFile(path, path.read_bytes()), root, modules)
    pending = deque(_imported_names(file.source, file.package) if follows_imports else ())
    local_path, size = cache(_local_path), 0
    while pending and size < _MAX_PROJECT_BYTES:
        name = pending.popleft()
        if name not in modules and (module_path := local_path(name, path.parent, root)):
            modules[name] = SourceFile(module_path, module_path.read_bytes())
            size += len(modules[name].text)
            package = name if module_path.stem == "__init__" else name.rpartition(".")[0]
            pending += _imported_names(modules[name], package)
    return file


def _add_to_path(file: UserFile) -> None:
    """Let the file import the modules next to it, and its own package by name. Installed packages keep precedence."""
    for folder in map(str, (file.source.path.parent, file.root)):
        if folder not in sys.path:
            sys.path.append(folder)
            _added_folders.add(folder)


def pin_modules(modules: Mapping[str, SourceFile]) -> None:
    """Import these modules from the given sources from now on."""
    # An earlier run in this process may have imported an older version, or another folder's module of the same name.
    if any(_FINDER.modules.get(name, source) != source for name, source in modules.items()):
        for name in modules.keys() & sys.modules.keys():
            if isinstance(getattr(sys.modules[name], "__loader__", None), _PinnedLoader):
                del sys.modules[name]
    _FINDER.modules.update(modules)
    if modules and _FINDER not in sys.meta_path:
        sys.meta_path.insert(0, _FINDER)


def _imported_names(source: SourceFile, package: str) -> Iterator[str]:
    """Yield every module that the source may import, and the packages that contain it."""
    try:
        tree = ast.parse(source.text)
    except (SyntaxError, ValueError):  # Importing the file reports this, with its line.
        return
    for node in ast.walk(tree):
        names = []
        if isinstance(node, ast.Import):
            names = [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            above = [package.rsplit(".", node.level - 1)[0]] if node.level else []
            parent = [*above, node.module] if node.module else above
            names = [".".join([*parent, alias.name]) for alias in node.names]
        for parts in (name.split(".") for name in names):
            yield from filter(None, (".".join(parts[:end]) for end in range(1, len(parts) + 1)))


def _local_path(name: str, folder: Path, root: Path) -> Path | None:
    """Return the file of a module that belongs to the user's project, or None for any other name."""
    top = name.partition(".")[0]
    if top in sys.stdlib_module_names or top == "trimtab":
        return None
    for home in (folder, root) if top else (root,):
        stem = home.joinpath(*name.split("."))
        for path in (stem / "__init__.py", stem.with_name(f"{stem.name}.py")):
            if path.is_file():
                return None if top and _is_installed_elsewhere(top, home) else path
    return None


def _is_installed_elsewhere(name: str, home: Path) -> bool:
    spec = PathFinder.find_spec(name, [folder for folder in sys.path if folder not in _added_folders])
    if spec is None or spec.origin is None:
        return False
    return Path(spec.origin).resolve() not in {(home / f"{name}{end}").resolve() for end in (".py", "/__init__.py")}


class _PinnedLoader(SourceFileLoader):
    def __init__(self, name: str, source: SourceFile) -> None:
        super().__init__(name, str(source.path))
        self._text = source.text

    def get_code(self, fullname: str) -> CodeType:
        return compile(self._text, self.path, "exec", dont_inherit=True)


class _PinnedFinder:
    def __init__(self) -> None:
        self.modules: dict[str, SourceFile] = {}

    def find_spec(self, name: str, path: Sequence[str] | None = None, target: Any = None) -> ModuleSpec | None:
        source = self.modules.get(name)
        return spec_from_file_location(name, source.path, loader=_PinnedLoader(name, source)) if source else None


_FINDER = _PinnedFinder()


_loaded_files: dict[Path, UserFile] = {}
_pinned_files: dict[Path, UserFile] = {}
_constants: dict[Path, dict[str, str]] = {}


def load_function(reference: str, key: str, *, or_mapping: bool = False) -> Callable[..., Any]:
    """Run the file of a `file.py:function` reference, and return the function. `key` is the recipe key, for errors."""
    file, _, name = reference.rpartition(":")
    names = vars(_load_module(Path(file).absolute(), key))
    if not (callable(names.get(name)) or (or_mapping and isinstance(names.get(name), Mapping))):
        defined = [other for other, value in names.items() if getattr(value, "__module__", None) == names["__name__"]]
        remedy = did_you_mean(name, defined) if defined else "Define it."
        raise InputError(f"{file} has no function {name}.", key=key, remedy=remedy)
    return names[name]


def is_async(function: Callable[..., Any]) -> bool:
    return inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__)


def user_traceback(error: BaseException) -> str:
    """Format the traceback, starting at the first frame that belongs to the user."""
    frames = error.__traceback__
    while frames and frames.tb_frame.f_globals.get("__name__", "").startswith(("trimtab.", "asyncio.")):
        frames = frames.tb_next
    return "".join(traceback.format_exception(type(error), error, frames)).rstrip()


def loaded_file(path: Path, key: str) -> UserFile:
    """Return the file as this process last loaded it. One that has not been loaded is read now, and not run."""
    return _loaded_files.get(path.absolute()) or _read(path.absolute(), key)


def loaded_constants(path: Path) -> Mapping[str, str]:
    """Return digests of the JSON-like globals that the file defined when it ran, perhaps by reading other files."""
    return _constants.get(path.absolute(), {})


def loaded_files() -> dict[Path, UserFile]:
    """Return the files that this process has loaded, for a worker process to pass to `pin_files`."""
    return dict(_loaded_files)


def pin_files(files: Mapping[Path, UserFile]) -> None:
    """Make `load_function` use these sources, whatever is on disk by now."""
    _pinned_files.update(files)


def _read(path: Path, key: str) -> UserFile:
    try:
        return read_user_file(path)
    except OSError as error:
        remedy = "A path in a recipe is relative to the recipe."
        raise InputError(f"{error.filename or path}: {error.strerror}.", key=key, remedy=remedy) from None


def _load_module(path: Path, key: str) -> ModuleType:
    file = _loaded_files[path] = _pinned_files.get(path) or _read(path, key)
    # Named after its content, so that a file is run once however often it is named, and again once edited.
    texts = [bytes(path), file.source.text, *(file.modules[name].text for name in sorted(file.modules))]
    name = f"{path.stem}_{zlib.crc32(b''.join(texts)):08x}"
    # Relative imports resolve under a package of the file's own, so that two projects' `utils` cannot collide.
    root_name = f"{name.replace('.', '_')}_root"
    _add_to_path(file)
    pin_modules({root_name + other if other[0] == "." else other: source for other, source in file.modules.items()})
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
            raise InputError(f"{path} failed when it was loaded:\n{user_traceback(error)}", key=key) from None
        _constants[path] = _plain_values(module)
    return sys.modules[name]


def _plain_values(module: ModuleType) -> dict[str, str]:
    """Return a digest of each global that JSON can hold."""
    digests = {}
    for name, value in vars(module).items():
        if not name.startswith("__"):
            with suppress(TypeError, ValueError, RecursionError):
                digests[name] = hashlib.sha256(json.dumps(value).encode()).hexdigest()
    return digests


def pickle_by_value(value: Any, module_names: Collection[str]) -> bytes:
    """Pickle the code and the present globals of these modules' functions, and not only their names."""
    import cloudpickle

    with ExitStack() as stack:
        for name in (sys.modules.keys() & module_names) - cloudpickle.list_registry_pickle_by_value():
            cloudpickle.register_pickle_by_value(sys.modules[name])
            stack.callback(cloudpickle.unregister_pickle_by_value, sys.modules[name])
        return cloudpickle.dumps(value)
