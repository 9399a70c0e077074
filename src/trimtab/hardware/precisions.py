"""Which floating-point types a GPU computes natively."""

import re

from trimtab.hardware.machine import Device

ALL = ("float32", "bfloat16", "float16")
NO_BFLOAT16 = ("float32", "float16")


def precisions_of(device: Device) -> tuple[str, ...] | None:
    name, capability = device.name or "", device.compute_capability or ""
    if device.backend == "cuda" and re.fullmatch(r"\d+\.\d+", capability):
        if float(capability) >= 8:
            return ALL
        return NO_BFLOAT16 if float(capability) >= 7 or capability in ("5.3", "6.0", "6.2") else ("float32",)
    if device.backend == "rocm" and capability:
        # CDNA, and RDNA from its third generation.
        return ALL if re.fullmatch(r"gfx(908|90a|9[4-9].|1[1-9]..)", capability) else NO_BFLOAT16
    if device.backend == "xpu" and re.search(r"\b(Arc|Max|Flex)\b", name):
        return ALL
    if device.backend == "mps" and name:
        return NO_BFLOAT16 if re.search(r"\bM1\b", name) else ALL
    return None
