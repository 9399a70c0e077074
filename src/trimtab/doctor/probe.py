"""Trying a device in a child process, so that a hung driver cannot hang the command."""

import json
import sys
from collections.abc import Sequence
from dataclasses import dataclass

from trimtab.core.runtime import in_background
from trimtab.hardware import vendor_tools
from trimtab.hardware.machine import Device

TIME_LIMIT_SECONDS = 90.0
"""It includes importing torch, perhaps from a cold network disk."""
_PROGRAM = (sys.executable, "-P", "-m", "trimtab.doctor.multiply")
_AT_ONCE = 8


@dataclass(frozen=True)
class ProbeResult:
    fault: str | None = None
    """Why it failed, in a few words."""
    cudnn: str | None = None


def probe(device: Device | None) -> ProbeResult:
    """None is the CPU."""
    if device and not (device.name or device.uuid or device.memory_bytes):  # Another card might answer in its place.
        return ProbeResult("its driver cannot reach it")
    identity = device and {key: getattr(device, key) for key in ("backend", "index", "position", "uuid", "pci_address")}
    try:
        output = vendor_tools.run_tool([*_PROGRAM, json.dumps(identity)], TIME_LIMIT_SECONDS)
        return ProbeResult(**json.loads(output.splitlines()[-1]))
    except vendor_tools.ToolHungError:
        return ProbeResult(f"no answer in {TIME_LIMIT_SECONDS:g} s")
    except vendor_tools.ToolError as error:
        return ProbeResult(str(error).rstrip("."))
    except vendor_tools.MALFORMED:
        return ProbeResult("it ended without an answer")


def probe_each(devices: Sequence[Device]) -> dict[int, ProbeResult]:
    """By physical index."""
    results: dict[int, ProbeResult] = {}
    for start in range(0, len(devices), _AT_ONCE):
        running = {device.index: in_background(probe, device) for device in devices[start : start + _AT_ONCE]}
        results |= {index: future.result() for index, future in running.items()}
    return results
