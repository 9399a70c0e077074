"""Reads the versions of installed libraries, and which GPUs torch was built for, without importing them."""

import platform
import re
from contextlib import suppress
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path

from trimtab.hardware.machine import Backend, Machine
from trimtab.hardware.parsing import coalesce, read_kernel_file


def installed_versions() -> dict[str, str | None]:
    """Return the library versions. `cuda`, `rocm` and `xpu` are those that torch was built with.

    A vendor later fills in `driver`, and `driver_cuda`, which is the newest CUDA that the driver supports.
    """
    build = _torch_build()
    in_name = re.search(r"\+rocm(?:sdk)?([\d.]+)", build.get("__version__", ""))
    cuda = build.get("cuda")
    return {
        "trimtab": version_of("trimtab"),
        "python": platform.python_version(),
        "torch": build.get("__version__"),
        "transformers": version_of("transformers"),
        "driver": None,
        "driver_cuda": None,
        "cuda": cuda,
        "cudnn": version_of(f"nvidia-cudnn-cu{cuda.partition('.')[0]}") if cuda else None,
        "rocm": coalesce(build.get("rocm"), build.get("hip"), in_name[1] if in_name else None),
        "xpu": build.get("xpu"),
    }


def torch_supports(machine: Machine, backend: Backend) -> bool:
    """Whether the machine's torch was built for a backend. That is assumed if the version of torch is unknown."""
    return backend == "mps" or not machine.versions.get("torch") or bool(machine.versions.get(backend))


def version_of(package: str) -> str | None:
    with suppress(metadata.PackageNotFoundError):
        return metadata.version(package)
    return None


def _torch_build() -> dict[str, str]:
    spec = find_spec("torch")
    source = read_kernel_file(Path(spec.origin).with_name("version.py")) if spec and spec.origin else ""
    return dict(re.findall(r"""^(\w+)[^=\n]*= *['"]([^'"\n]+)['"]""", source, re.MULTILINE))
