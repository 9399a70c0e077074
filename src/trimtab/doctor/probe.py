"""Tests a device in a child process, so that a hung driver cannot hang the command."""

import json
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from trimtab.core.runtime import in_background
from trimtab.hardware import vendor_tools
from trimtab.hardware.machine import Device

TIME_LIMIT_SECONDS = 90.0
"""This includes importing torch, perhaps from a cold network disk."""
_PROGRAM = (sys.executable, "-P", "-m", "trimtab.doctor.multiply")
_MAX_PARALLEL = 8


@dataclass(frozen=True)
class ProbeResult:
    """The result of testing one device."""

    fault: str | None = None
    """Why the test failed, or None if it passed."""
    cause: Literal["oom", "wrong_build", "not_visible"] | None = None
    """The kind of failure, if it has a remedy of its own."""
    cudnn: str | None = None


def probe(device: Device | None) -> ProbeResult:
    """Run `multiply.py` on a GPU, or on the CPU if `device` is None."""
    if device and not (device.name or device.uuid or device.memory_bytes):  # Another GPU might answer in its place.
        return ProbeResult("its driver cannot reach it")
    identity = device and {key: getattr(device, key) for key in ("backend", "index", "position", "uuid", "pci_address")}
    try:
        output = vendor_tools.run_tool([*_PROGRAM, json.dumps(identity)], TIME_LIMIT_SECONDS)
        return ProbeResult(**json.loads(output.splitlines()[-1]))
    except vendor_tools.ToolHungError:
        return ProbeResult(f"no answer in {TIME_LIMIT_SECONDS:g} s")
    except vendor_tools.ToolError as error:
        return ProbeResult(str(error).rstrip("."))
    except vendor_tools.PARSE_ERRORS:
        return ProbeResult("it ended without an answer")


def probe_all(devices: Sequence[Device]) -> dict[int, ProbeResult]:
    """Test GPUs in parallel, and return the results by physical index."""
    results: dict[int, ProbeResult] = {}
    for start in range(0, len(devices), _MAX_PARALLEL):
        running = {device.index: in_background(probe, device) for device in devices[start : start + _MAX_PARALLEL]}
        results |= {index: future.result() for index, future in running.items()}
    return results
