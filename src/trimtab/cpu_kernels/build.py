"""Compiles the kernels for this processor, and caches the library. The planner uses this, so it imports no torch."""

import hashlib
import logging
import os
import subprocess
import sys
import tempfile
from functools import cache
from pathlib import Path

from trimtab.core.runtime import cache_folder

log = logging.getLogger(__name__)

_SOURCES = Path(__file__).parent
_OPTIONS = ("-O2", "-ffp-contract=fast", "-fno-math-errno", "-fopenmp", "-fPIC", "-shared", "-fvisibility=hidden")
_TIMEOUT_SECONDS = 300


def library_path() -> Path | None:
    """Return the compiled library, or None if torch's operators are to be used."""
    return None if os.environ.get("TRIMTAB_NO_COMPILE") or sys.platform != "linux" else compile_library("native")


@cache
def compile_library(processor: str) -> Path | None:
    """Compile for a value of gcc's `-march`, unless that is cached. torch uses gcc's OpenMP, so they share threads."""
    compiler = ("gcc", f"-march={processor}", *_OPTIONS)
    try:
        features = _run(*compiler, "-dM", "-E", "-x", "c", os.devnull)
        if b"__AVX2__" not in features or b"__FMA__" not in features:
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
