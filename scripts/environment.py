"""Makes the checkout's virtual environments. It needs only Python.

`.venv` has the tested version of every package. `.venv-lowest` and `.venv-newest` have the two ends of the ranges in
`pyproject.toml`.
"""

import hashlib
import os
import re
import shutil
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent


def python_with(extras: str = "") -> str:
    """The interpreter of `.venv`. Packages are installed the first time, and when their lists change."""
    folder = ROOT / ".venv"
    python = _create(folder)
    wanted = b"".join((ROOT / name).read_bytes() for name in ("pyproject.toml", "constraints.txt"))
    stamp = folder / f"installed-{hashlib.sha256(wanted + bytes(ROOT) + extras.encode()).hexdigest()[:12]}"
    if not stamp.exists():
        print(f"Installing trimtab into {folder}. This happens once, and takes a few minutes.", flush=True)
        _install([python, "-m", "pip", "install", "-c", "constraints.txt", "-e", f".{extras}"])
        stamp.touch()
    return python


def python_with_versions(versions: str) -> str:
    """The interpreter of `.venv-lowest` or `.venv-newest`, with the `test` extra.

    The versions are resolved on every call, because the newest ones change while `pyproject.toml` does not. uv does
    the resolving, since pip cannot prefer low versions.
    """
    folder = ROOT / f".venv-{versions}"
    python = _create(folder)
    print(f"Installing the {versions} versions into {folder}.", flush=True)
    _install([python, "-m", "pip", "install", "--quiet", "uv"])
    command = [python, "-m", "uv", "pip", "install", "--python", python, "--upgrade", "-e", ".[test]"]
    if versions == "lowest":
        constraints = folder / "constraints.txt"
        constraints.write_text("\n".join(lowest_constraints()) + "\n")
        command += ["--resolution", "lowest-direct", "--constraints", constraints.relative_to(ROOT).as_posix()]
    _install(command)
    return python


def python_with_packages(name: str, packages: tuple[str, ...]) -> str:
    """The interpreter of `.venv-NAME`, which has these packages and not trimtab."""
    folder = ROOT / f".venv-{name}"
    python = _create(folder)
    stamp = folder / "installed.txt"
    if not stamp.exists() or stamp.read_text().split() != list(packages):
        print(f"Installing {packages[0]} into {folder}.", flush=True)
        _install([python, "-m", "pip", "install", "--quiet", "--no-compile", *packages])
        stamp.write_text("\n".join(packages))
    return python


def packages_without_dependencies(name: str, packages: tuple[str, ...]) -> Path:
    """The folder `.NAME`, which has only these packages. They run with the interpreter and the packages of `.venv`."""
    folder = ROOT / f".{name}"
    stamp = folder / "installed.txt"
    if not stamp.exists() or stamp.read_text().split() != list(packages):
        print(f"Installing {packages[0]} into {folder}.", flush=True)
        shutil.rmtree(folder, ignore_errors=True)
        options = ["--quiet", "--no-deps", "--no-compile", "--ignore-requires-python", "--target", str(folder)]
        _install([sys.executable, "-m", "pip", "install", *options, *packages])
        (folder / ".gitignore").write_text("*\n")
        stamp.write_text("\n".join(packages))
    return folder


def lowest_constraints() -> list[str]:
    """Constraints that hold each direct dependency at its lower bound, and the test tools at their tested versions.

    Without them, the resolver would silently pass over a lower bound that cannot be installed with the others.
    """
    import tomllib  # Imported here so that an older Python reaches the message in `_create`.

    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = project["optional-dependencies"]
    tested = dict(line.split("==") for line in (ROOT / "constraints.txt").read_text().splitlines() if "==" in line)
    constraints = [f"{tool}=={tested[tool]}" for tool in extras["test"] if tool in tested]
    for requirements in (project["dependencies"], *extras.values()):
        for requirement in requirements:
            if bound := re.match(r"([\w.-]+)>=([\d.]+)", requirement):
                name, version = bound.groups()
                release = version if "." in version else f"{version}.0"
                constraints.append(f"{name}=={release}.*")
    return constraints


def hand_over(command: list) -> None:
    """Become the command, so that signals and the exit status are its own."""
    if os.name == "nt":  # Windows cannot replace a process.
        sys.exit(subprocess.call(command))
    os.execv(command[0], command)


def _create(folder: Path) -> str:
    """Create a virtual environment unless it exists, and return its interpreter."""
    if sys.version_info < (3, 11):  # noqa: UP036 (the one script that an older Python may be asked to run)
        sys.exit(f"trimtab needs Python 3.11 or later, and this is {sys.version.split()[0]}.")
    python = folder / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
    if not python.with_stem("pip").exists():
        venv.create(folder, symlinks=os.name != "nt", with_pip=True)
    return str(python)


def _install(command: list[str]) -> None:
    if subprocess.call(command, cwd=ROOT):
        sys.exit("The installation failed: see the installer's message above.")
