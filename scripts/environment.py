"""Makes `.venv` in the checkout, with the tested versions of everything. It needs only Python."""

import hashlib
import os
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
_FOLDER = ROOT / ".venv"


def python_with(extras: str = "") -> str:
    """The environment's interpreter. Packages are installed the first time, and when their lists change."""
    if sys.version_info < (3, 11):  # noqa: UP036 (the one script that an older Python may be asked to run)
        sys.exit(f"trimtab needs Python 3.11 or later, and this is {sys.version.split()[0]}.")
    python = _FOLDER / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
    wanted = b"".join((ROOT / name).read_bytes() for name in ("pyproject.toml", "constraints.txt"))
    stamp = _FOLDER / f"installed-{hashlib.sha256(wanted + bytes(ROOT) + extras.encode()).hexdigest()[:12]}"
    if not stamp.exists():
        print(f"Installing trimtab into {_FOLDER}. This happens once, and takes a few minutes.", flush=True)
        if not python.with_stem("pip").exists():
            venv.create(_FOLDER, symlinks=os.name != "nt", with_pip=True)
        install = [str(python), "-m", "pip", "install", "-c", "constraints.txt", "-e", f".{extras}"]
        if subprocess.call(install, cwd=ROOT):
            sys.exit("The installation failed: see pip's message above.")
        stamp.touch()
    return str(python)


def hand_over(command: list) -> None:
    """Become the command, so that signals and the exit status are its own."""
    if os.name == "nt":  # Windows cannot replace a process.
        sys.exit(subprocess.call(command))
    os.execv(command[0], command)
