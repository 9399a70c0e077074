"""What a program sees of the machine: a few read-only paths, and a fixed set of environment variables."""

import os
import sys
import sysconfig
from functools import cache
from pathlib import Path

from trimtab.core.installed_code import is_packages_folder

SCRATCH_IN_BUBBLEWRAP = "/tmp/scratch"
DEVICES = ("/dev/null", "/dev/random", "/dev/urandom")
_SYSTEM_PATHS = (
    *("/bin", "/lib", "/lib64", "/usr/bin", "/usr/lib", "/usr/lib64", "/usr/local/lib", "/usr/share/zoneinfo"),
    *("/etc/alternatives", "/etc/ld.so.cache", "/nix/store"),
)
"""Not all of /usr, because containers often keep the project in /usr/src or /usr/local."""


def interpreter() -> str:
    """Return the Python that a virtual environment was made from, so that the environment's folder can stay hidden."""
    return os.path.realpath(getattr(sys, "_base_executable", sys.executable))


@cache
def package_folders() -> list[str]:
    """Return the site-packages folders, also those that a .pth file adds. An editable install is not one of them."""
    found = (path for path in sys.path if is_packages_folder(path) and Path(path).is_dir())
    return list(dict.fromkeys(map(os.path.realpath, found)))


def _python_libraries() -> str:
    """Return the folder that holds the standard library, and also libpython and conda's shared libraries."""
    return str(Path(sysconfig.get_path("stdlib")).resolve().parent)


@cache
def readable_paths() -> list[str]:
    paths = [*_SYSTEM_PATHS, interpreter(), _python_libraries(), *package_folders()]
    existing = [path for path in dict.fromkeys(paths) if Path(path).exists()]
    return [path for path in existing if not any(path.startswith(f"{other}/") for other in existing)]


def program_environment() -> dict[str, str]:
    return {
        "PATH": f"{Path(interpreter()).parent}:/usr/bin:/bin",
        "LD_LIBRARY_PATH": _python_libraries(),
        "LANG": "C.UTF-8",
        "PYTHONUTF8": "1",
        "PYTHONDONTWRITEBYTECODE": "1",
        "PYTHONHASHSEED": "0",  # The order of a set of strings must not make a reward random.
        # Each thread counts as a process, and each malloc arena takes 64 MiB of the address space.
        "OMP_NUM_THREADS": "1",
        "OPENBLAS_NUM_THREADS": "1",
        "MALLOC_ARENA_MAX": "1",
    }


def bubblewrap_options(disk_bytes: int) -> list[str]:
    options = ["--unshare-all", "--unshare-user", "--cap-drop", "ALL", "--as-pid-1", "--die-with-parent"]
    options += ["--hostname", "sandbox", "--size", str(disk_bytes), "--tmpfs", "/tmp", "--dir", SCRATCH_IN_BUBBLEWRAP]
    for path in readable_paths():
        options += ["--ro-bind", path, path]
    if interpreter() in readable_paths():  # The rest of its folder is hidden.
        for link in {str(Path(interpreter()).with_name(name)) for name in ("python", "python3")} - {interpreter()}:
            options += ["--symlink", interpreter(), link]
    for path in DEVICES:
        options += ["--dev-bind", path, path]
    links = {"shm": "/tmp", "stdin": "/proc/self/fd/0", "stdout": "/proc/self/fd/1", "stderr": "/proc/self/fd/2"}
    for name, target in links.items():
        options += ["--symlink", target, f"/dev/{name}"]
    return [*options, "--proc", "/proc", "--remount-ro", "/proc", "--remount-ro", "/", "--chdir", "/"]
