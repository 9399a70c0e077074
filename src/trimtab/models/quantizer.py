"""The import of bitsandbytes, which peft also makes for any adapter."""

import logging
from importlib import import_module
from importlib.util import find_spec

from trimtab.models.hub_kernels import block_hub_kernels


def import_bitsandbytes() -> None:
    """Import bitsandbytes, if it is installed, without letting it download kernels.

    It asks for one when it is imported on a processor with bfloat16, and for another on first use on a recent Mac.
    It works without either, so its warning about the first is silenced.
    """
    block_hub_kernels()
    if find_spec("bitsandbytes"):
        logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)
        import_module("bitsandbytes")
