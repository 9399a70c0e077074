"""Launches a Triton kernel by name. This module imports neither Triton nor torch until a kernel is launched."""

import os
import shutil
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from typing import Any


def why_triton_cannot_run() -> str | None:
    """Return a clause that says what this machine lacks for Triton, or None if it lacks nothing."""
    if not find_spec("triton"):
        return "Triton is not installed"
    if not (os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")):
        return "Triton needs a C compiler, and neither gcc nor clang is installed"
    return None


def launch_kernel(name: str, grid: tuple[int, ...], *arguments: Any, **constants: Any) -> None:
    """Run the kernel `module.function` of `source/`. The first argument is a tensor that it writes."""
    if type(arguments[0]).__name__ != "FakeTensor":
        find_kernel(name)[grid](*arguments, **constants)


@cache
def find_kernel(name: str) -> Any:
    module, function = name.split(".")
    return getattr(import_module(f"trimtab.gpu_kernels.source.{module}"), f"{function}_kernel")


def block_size(size: int, smallest: int = 1) -> int:
    """Return the power of two that covers `size`. Triton's blocks have no other sizes."""
    return max(smallest, 1 << (size - 1).bit_length())


def num_blocks(size: int, block: int) -> int:
    return -(-size // block)
