"""Digests of the user's code, by which a resumed run notices that it has changed. They are equal in every process."""

import dis
import hashlib
import os
import random
import re
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from trimtab.core.installed_code import is_installed_file
from trimtab.recipe.user_code import SourceFile, UserFile, loaded_constants, loaded_file, read_user_file

_VARIABLE_READ = re.compile(rb"""(?:environ(?:\.get)?|getenv)\s*[\[(]\s*["'](\w+)""")
_CREDENTIAL = re.compile(r"(?i)(?:api_?key|_token|secret|password)$")
_MAX_DEPTH = 60
_MAX_IMPORTED_BYTES = 2**24
_TENSOR_SAMPLE = 2**16
# Their state differs from process to process, and says nothing about the code.
_VOLATILE = (random.Random, type(os.environ))


def code_fingerprint(use: Any, key: str) -> str:
    """Return the digest of a `file.py:function` reference, or of a callable or class.

    For a reference, it covers the function's name, the file and the local modules that it imports, as this process
    last loaded them, but not their location. It also covers the environment variables that they name, and the values
    that the file defined as it loaded. `key` names the recipe key in errors. For a callable, see `fingerprint`.
    """
    if not isinstance(use, str):
        return fingerprint(use)
    file, _, name = use.rpartition(":")
    source, modules = _texts(loaded_file(Path(file), key))
    variables = {variable.decode() for text in (source, *modules.values()) for variable in _VARIABLE_READ.findall(text)}
    settings = {f"${variable}": os.environ.get(variable) for variable in variables} | dict(loaded_constants(Path(file)))
    # A new API key for the same service is no change to the code.
    return fingerprint([name, source, modules, {k: v for k, v in settings.items() if not _CREDENTIAL.search(k)}])


def fingerprint(value: Any) -> str:
    """Return the digest of any value.

    For a function, it covers the code, the defaults, the closure and the globals that it reads. It covers the source
    of the user's own modules, but only the names of installed code. It does not cover files that the code opens.
    """
    return _Hasher().digest(value).hex()[:16]


def local_modules(value: Any) -> dict[str, SourceFile]:
    """Return the source of the user's own modules that a callable needs, by module name."""
    hasher = _Hasher()
    hasher.digest(value)
    return hasher.modules


class _Hasher:
    def __init__(self) -> None:
        self.modules: dict[str, SourceFile] = {}
        # Each value is kept beside its digest, so that its id cannot be reused.
        self._seen: dict[int, tuple[Any, bytes]] = {}
        self._files: dict[str, UserFile] = {}
        self._bytes_read = 0

    def digest(self, value: Any, depth: int = 0) -> bytes:
        if type(value) in (str, int, float, complex, bool, type(None)):
            return hashlib.sha256(ascii(value).encode()).digest()
        if type(value) in (bytes, bytearray):
            return hashlib.sha256(value).digest()
        if id(value) not in self._seen:
            self._seen[id(value)] = (value, b"cycle")
            parts = self._parts(value) if depth < _MAX_DEPTH else []
            digests = [self.digest(part, depth + 1) for part in parts]
            if isinstance(value, set | frozenset | dict):
                digests.sort()
            self._seen[id(value)] = (value, hashlib.sha256(type(value).__name__.encode() + b"".join(digests)).digest())
        return self._seen[id(value)][1]

    def _parts(self, value: Any) -> list[Any]:
        """Return the values whose digests make up the digest of this one."""
        if isinstance(value, _VOLATILE):
            return []
        if isinstance(value, dict):
            return list(value.items())
        if isinstance(value, list | tuple | set | frozenset):
            return list(value)
        if isinstance(value, CodeType):
            return [value.co_code, value.co_consts, value.co_names, value.co_varnames]
        if isinstance(value, ModuleType):
            return [value.__name__, self._module_texts(value.__name__, vars(value).get("__file__"))]
        if isinstance(value, FunctionType):
            return self._function_parts(value)
        if isinstance(value, MethodType):
            return [value.__func__, value.__self__]
        if isinstance(value, property):
            return [value.fget]
        if isinstance(value, type):
            return self._class_parts(value)
        if (torch := sys.modules.get("torch")) and isinstance(value, torch.Tensor):
            # A reward model is too large to read whole at each start, so evenly spaced values stand for it.
            sample = value.detach().flatten()[:: 1 + value.numel() // _TENSOR_SAMPLE]
            return [tuple(value.shape), None if value.is_meta else sample.cpu().double().numpy().tobytes()]
        return [type(value), *_state(value)]

    def _function_parts(self, function: FunctionType) -> list[Any]:
        closure = [_contents(cell) for cell in function.__closure__ or ()]
        if is_installed_file(function.__code__.co_filename):  # It may be a decorator around the user's function.
            return [function.__module__, function.__qualname__, closure]
        self._note_module_of(function)
        instructions = list(_instructions(function.__code__))
        read = {op.argval for op in instructions if op.opname in ("LOAD_GLOBAL", "LOAD_NAME")}
        used_globals = {name: function.__globals__[name] for name in sorted(read) if name in function.__globals__}
        imported = sorted({op.argval for op in instructions if op.opname == "IMPORT_NAME"})
        imports = [self._imported_texts(name, function.__code__.co_filename) for name in imported]
        return [function.__code__, function.__defaults__, function.__kwdefaults__, closure, used_globals, imports]

    def _class_parts(self, kind: type) -> list[Any]:
        module = sys.modules.get(kind.__module__)
        file = vars(module).get("__file__") if module else None
        if kind.__module__.partition(".")[0] in sys.stdlib_module_names or (file and is_installed_file(file)):
            return [kind.__module__, kind.__qualname__]
        self._note_module_of(kind)
        members = {
            name: getattr(member, "__func__", member)
            for name, member in vars(kind).items()
            if isinstance(member, FunctionType) or not name.startswith(("__", "_abc_"))
        }
        return [kind.__bases__, members]

    def _note_module_of(self, value: Any) -> None:
        """A worker process may import the module of a function or class, so `modules` needs its source."""
        module = sys.modules.get(value.__module__)
        if module and value.__module__ != "__main__" and vars(module).get("__spec__"):
            self._module_texts(value.__module__, vars(module).get("__file__"))

    def _module_texts(self, name: str, path: str | None) -> Any:
        if not path or is_installed_file(path) or not path.endswith(".py") or not Path(path).is_file():
            return None
        file = self._read(path)
        self.modules[name] = file.source
        self.modules |= {other: source for other, source in file.modules.items() if other[0] != "."}
        if "." in name or file.source.path.stem == "__init__":
            self.modules |= {other[1:]: source for other, source in file.modules.items() if other[0] == "."}
        return _texts(file)

    def _imported_texts(self, name: str, importer: str) -> Any:
        """Return the source of a module next to `importer` that a function imports when it runs."""
        if not name or not Path(importer).is_file():
            return None
        module = self._read(importer).modules.get(name)
        return self._module_texts(name, str(module.path)) if module else None

    def _read(self, path: str) -> UserFile:
        """Read a file once. In a large source tree, every module may import the rest, so the total is limited."""
        if path not in self._files:
            file = read_user_file(Path(path).absolute(), follows_imports=self._bytes_read < _MAX_IMPORTED_BYTES)
            self._files[path] = file
            self._bytes_read += sum(len(source.text) for source in file.modules.values())
        return self._files[path]


def _texts(file: UserFile) -> tuple[bytes, Mapping[str, bytes]]:
    return file.source.text, {name: source.text for name, source in file.modules.items()}


def _contents(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # The variable has not been assigned yet.
        return None


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _instructions(constant)


def _state(value: Any) -> list[Any]:
    """Return what pickle would store of an object. One that cannot be pickled, such as a lock, has only its type."""
    try:
        reduced = value.__reduce_ex__(4)
        if isinstance(reduced, str):
            return [reduced, getattr(value, "__wrapped__", None)]
        return [*reduced[1:3], *(list(items) for items in reduced[3:5] if items is not None)]
    except Exception:
        return []
