"""A machine in a file: trimtab's own JSON, or the output of a vendor's tool. The content tells which."""

import json
import re
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from trimtab.core.errors import InputError, first_line
from trimtab.hardware.device_defaults import completed
from trimtab.hardware.machine import Machine
from trimtab.hardware.parsing import MIB, json_in
from trimtab.hardware.vendor_tools import MALFORMED
from trimtab.hardware.vendors import amd_smi, apple, intel, jetson, nvidia_smi, rocm_smi
from trimtab.hardware.visibility import visible

FORMAT = 1
ACCEPTED = (
    "A file may hold the output of:\n"
    "  trimtab doctor --json\n"
    "  nvidia-smi -q -x\n"
    "  nvidia-smi --query-gpu=name,memory.total --format=csv\n"
    "  amd-smi static --json\n"
    "  rocm-smi --showproductname --showmeminfo vram --json\n"
    "  xpu-smi discovery -d 0 -j\n"
    "  sysctl hw machdep.cpu\n"
    "  tegrastats"
)
_PARSERS = (rocm_smi.parse, amd_smi.parse, intel.parse, apple.parse, jetson.parse, nvidia_smi.parse)
_LARGEST_BYTES = 16 * MIB


def as_json(machine: Machine) -> dict[str, Any]:
    return {"format": FORMAT, **asdict(machine)}


def read_saved(path: Path) -> Machine:
    try:
        with path.open("rb") as file:
            raw = file.read(_LARGEST_BYTES + 1)
        if len(raw) > _LARGEST_BYTES:
            raise ValueError("it is larger than 16 MiB")
        text = re.sub("\r\n?", "\n", raw.decode("utf-8-sig"))
        return _own(text) or _vendors(text)
    except OSError as error:
        cause = error.strerror or "it cannot be opened"
    except UnicodeDecodeError:
        cause = "it is not UTF-8 text. Save it as UTF-8"
    except (ValueError, SyntaxError) as error:
        cause = first_line(error)
    except MALFORMED:
        cause = "it is not laid out as the tool writes it"
    raise InputError(f"--machine: cannot read {path}: {cause}. {ACCEPTED}")


def _own(text: str) -> Machine | None:
    if not (re.search(r'"format"\s*:', text) and re.search(r'"devices"\s*:', text)):
        return None
    from pydantic import TypeAdapter, ValidationError  # It takes longer to import than detection takes to run.

    report = json_in(text)
    if report["format"] != FORMAT:
        raise ValueError(f"its format is {report['format']!r}, and this trimtab reads {FORMAT}. Upgrade trimtab")
    try:
        machine = TypeAdapter(Machine).validate_json(json.dumps(report), strict=True)
    except ValidationError as error:
        problem = error.errors()[0]
        raise ValueError(f"{'.'.join(map(str, problem['loc']))}: {problem['msg']}") from None
    _check_numbers(asdict(machine), "")
    if not machine.nodes:
        raise ValueError("nodes is 0")
    return machine


def _check_numbers(value: object, place: str) -> None:
    if isinstance(value, dict | tuple):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            _check_numbers(item, f"{place}.{key}" if place else str(key))
    elif isinstance(value, int | float) and not (-274 if place.endswith("celsius") else 0) <= value < 2**63:
        raise ValueError(f"{place} cannot be {value}")


def _vendors(text: str) -> Machine:
    found = next(filter(None, (parse(text) for parse in _PARSERS)), None)
    if found is None:
        raise ValueError("it is of no known kind" if text.strip() else "it is empty")
    if not found.devices and not found.host.memory_bytes:
        raise ValueError("it lists no GPU")
    devices = visible([completed(device, found.host) for device in found.devices], {})
    notes = (
        "The file does not state the size of the memory that the GPU shares with the host."
        if device.shared_memory
        else "The file does not state the size of the GPU's memory."
        for device in devices
        if device.memory_bytes is None
    )
    return replace(found, devices=devices, notes=(*found.notes, *dict.fromkeys(notes)))
