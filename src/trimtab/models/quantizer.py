"""The import of bitsandbytes, which peft also makes for any adapter."""

import logging
import sys
from functools import cache
from importlib import import_module
from importlib.util import find_spec


@cache
def import_bitsandbytes() -> None:
    """On processors with bfloat16 it would download a kernel that we never call, or else warn that it could not."""
    if not find_spec("bitsandbytes"):
        return
    logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)
    downloader = sys.modules.get("kernels")
    sys.modules["kernels"] = None  # type: ignore[assignment]
    try:
        import_module("bitsandbytes")
    finally:
        del sys.modules["kernels"]
        if downloader:
            sys.modules["kernels"] = downloader
