"""Compiles the kernels for this processor, and caches the library. The planner uses this, so it imports no torch."""

import hashlib
import logging
import os
import platform
import subprocess
import sys
import tempfile
from functools import cache
from importlib.util import find_spec
from pathlib import Path

from trimtab.core.runtime import cache_folder

log = logging.getLogger(__name__)

_SOURCES = Path(__file__).parent
_OPTIONS = ("-O2", "-ffp-contract=fast", "-fno-math-errno", "-fPIC", "-shared", "-fvisibility=hidden")
_TIMEOUT_SECONDS = 300


def library_path() -> Path | None:
    """Return the compiled library, or None if torch's operators are to be used."""
    if os.environ.get("TRIMTAB_NO_COMPILE") or not (compiler := _native_compiler()):
        return None
    return compile_library(compiler)


def has_compiler_failed() -> bool:
    """Whether there is no library, although this system is supported and the user has not turned compiling off."""
    is_supported = sys.platform == "linux" or (sys.platform, platform.machine()) == ("darwin", "arm64")
    return is_supported and not os.environ.get("TRIMTAB_NO_COMPILE") and library_path() is None


@cache
def _native_compiler() -> tuple[str, ...] | None:
    """Return the command for this processor. It links the OpenMP runtime that torch uses, to share its threads."""
    is_arm = platform.machine() in ("aarch64", "arm64")
    if sys.platform == "linux":
        return "gcc", "-mcpu=native" if is_arm else "-march=native", "-fopenmp"
    torch = find_spec("torch")
    if sys.platform != "darwin" or not (is_arm and torch and torch.origin):
        return None
    # Without Apple's command line tools, `clang` is a stub that opens a dialog.
    if subprocess.run(["/usr/bin/xcode-select", "-p"], capture_output=True, check=False).returncode:
        return None
    libraries = Path(torch.origin).with_name("lib")
    return "clang", "-Xpreprocessor", "-fopenmp", f"-L{libraries}", "-lomp", f"-Wl,-rpath,{libraries}"


@cache
def compile_library(command: tuple[str, ...]) -> Path | None:
    """Compile with this command, unless that is cached. The kernels need AVX2 with FMA, or 64-bit Arm."""
    compiler = (*command, *_OPTIONS)
    try:
        features = _run(*compiler, "-dM", "-E", "-x", "c", os.devnull)
        if not (b"__aarch64__" in features or (b"__AVX2__" in features and b"__FMA__" in features)):
            return None
        inputs = [repr(compiler).encode(), features, *(path.read_bytes() for path in sorted(_SOURCES.glob("*.[ch]")))]
        path = cache_folder() / "kernels" / f"{hashlib.sha256(b''.join(inputs)).hexdigest()[:16]}.so"
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
                _run(*compiler, *sorted(_SOURCES.glob("*.c")), "-lm", "-o", Path(scratch, path.name))
                Path(scratch, path.name).replace(path)
        return None if os.statvfs(path).f_flag & os.ST_NOEXEC else path
    except (OSError, subprocess.SubprocessError) as error:
        log.debug("The kernels were not compiled: %s %s", error, getattr(error, "stderr", ""))
        return None


def _run(*command: str | Path) -> bytes:
    return subprocess.run(command, capture_output=True, check=True, timeout=_TIMEOUT_SECONDS).stdout
