"""What is installed, and which GPUs the build of torch is for. Nothing is imported to find out."""

import platform
import re
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path

from trimtab.hardware.machine import Backend, Machine
from trimtab.hardware.parsing import first, read_kernel_file


def installed_versions() -> dict[str, str | None]:
    """cuda, rocm and xpu are what torch was built with. Vendors fill in driver, and driver_cuda: its newest CUDA."""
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
        "rocm": first(build.get("rocm"), build.get("hip"), in_name[1] if in_name else None),
        "xpu": build.get("xpu"),
    }


def torch_supports(machine: Machine, backend: Backend) -> bool:
    """Whether the machine's build of torch is for that backend. True if its torch is unknown, as a catalogue's is."""
    return backend == "mps" or not machine.versions.get("torch") or bool(machine.versions.get(backend))


def version_of(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def _torch_build() -> dict[str, str]:
    spec = find_spec("torch")
    source = read_kernel_file(Path(spec.origin).with_name("version.py")) if spec and spec.origin else ""
    return dict(re.findall(r"""^(\w+)[^=\n]*= *['"]([^'"\n]+)['"]""", source, re.MULTILINE))
