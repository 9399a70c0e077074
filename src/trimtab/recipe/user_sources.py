"""The source of a user's file and of the local modules that it imports, read once when a run starts.

Every process of the run imports those modules from this copy. An edit on disk therefore cannot reach a worker that
restarts, or an import inside a function, until the next run.
"""

import ast
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from importlib.util import spec_from_file_location
from pathlib import Path
from types import CodeType
from typing import Any


@dataclass(frozen=True)
class Source:
    """The content that a Python file had when it was read."""

    path: Path
    text: bytes


@dataclass(frozen=True)
class UserFile:
    """A Python file, with the local modules that it imports directly or through one another."""

    source: Source
    root: Path
    """The folder that holds the file's outermost package. Outside a package, it is the file's own folder."""
    modules: Mapping[str, Source]
    """By module name. The name of one that a relative import reaches starts with a dot, and counts from `root`."""

    @property
    def package(self) -> str:
        """The file's package, named like the relative entries of `modules`. It is empty outside a package."""
        return "".join(f".{part}" for part in self.source.path.parent.relative_to(self.root).parts)


_added_folders: set[str] = set()


def read_user_file(path: Path) -> UserFile:
    """Read a file and follow its `import` statements, those inside functions too."""
    root = path.parent
    while (root / "__init__.py").is_file() and "." not in root.name and root != root.parent:
        root = root.parent
    modules: dict[str, Source] = {}
    file = UserFile(Source(path, path.read_bytes()), root, modules)
    waiting = list(_imported_names(file.source, file.package))
    while waiting:
        name = waiting.pop()
        if name not in modules and (found := _local_path(name, path.parent, root)):
            modules[name] = Source(found, found.read_bytes())
            waiting += _imported_names(modules[name], name if found.stem == "__init__" else name.rpartition(".")[0])
    return file


def add_to_path(file: UserFile) -> None:
    """Let the file import what lies beside it, and its own package by name. Installed packages keep precedence."""
    for folder in map(str, (file.source.path.parent, file.root)):
        if folder not in sys.path:
            sys.path.append(folder)
            _added_folders.add(folder)


def pin(modules: Mapping[str, Source]) -> None:
    """Import these modules from the given sources from now on."""
    # An earlier run in this process may have imported an older version, or another folder's module of the same name.
    if any(_FINDER.modules.get(name, source) != source for name, source in modules.items()):
        for name in modules.keys() & sys.modules.keys():
            if isinstance(getattr(sys.modules[name], "__loader__", None), _PinnedLoader):
                del sys.modules[name]
    _FINDER.modules.update(modules)
    if modules and _FINDER not in sys.meta_path:
        sys.meta_path.insert(0, _FINDER)


def _imported_names(source: Source, package: str) -> Iterator[str]:
    """Every module that the source may import, with the packages above each."""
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
    """The file of a module that belongs to the user's project, or None for any other name."""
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
    def __init__(self, name: str, source: Source) -> None:
        super().__init__(name, str(source.path))
        self._text = source.text

    def get_code(self, fullname: str) -> CodeType:
        return compile(self._text, self.path, "exec", dont_inherit=True)


class _PinnedFinder:
    def __init__(self) -> None:
        self.modules: dict[str, Source] = {}

    def find_spec(self, name: str, path: Sequence[str] | None = None, target: Any = None) -> ModuleSpec | None:
        source = self.modules.get(name)
        return spec_from_file_location(name, source.path, loader=_PinnedLoader(name, source)) if source else None


_FINDER = _PinnedFinder()
