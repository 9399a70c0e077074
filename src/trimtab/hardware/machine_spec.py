"""Loads the machine that `--machine` names: GPUs from the catalog, or a file with the saved output of a tool."""

import json
import os
import re
from dataclasses import asdict, replace
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from trimtab.core.errors import InputError, first_line
from trimtab.hardware.catalog import catalog_devices, complete_device, find_device, parse_gpu_name
from trimtab.hardware.host import read_host
from trimtab.hardware.machine import Host, Machine
from trimtab.hardware.parsing import GIB, MIB, find_json
from trimtab.hardware.selection import apply_masks
from trimtab.hardware.vendor_tools import PARSE_ERRORS
from trimtab.hardware.vendors import amd, apple, intel, nvidia, nvidia_smi

_COUNTS = re.compile(r"(?:(\d{1,9}) *[x×] *)??(?:(\d{1,9}) *[x×] *)?(?!\d+ *[x×])(.*)", re.IGNORECASE | re.DOTALL)
_MAX_GPUS_PER_NODE = 128
_JSON_FORMAT = 1
_ACCEPTED_FILES = (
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
_PARSERS = (
    amd.parse_rocm_smi,
    amd.parse_amd_smi,
    intel.parse_xpu_smi,
    apple.parse_macos,
    nvidia.parse_tegrastats,
    nvidia_smi.parse_nvidia_smi,
)
_MAX_FILE_BYTES = 16 * MIB


def load_machine(text: str) -> Machine:
    """Return the machine for a name such as 2x8xh100, or for the path of a file."""
    path = Path(os.path.expanduser(text))  # noqa: PTH111 (Path's raises for an unknown user)
    if os.path.exists(path) and not path.is_dir():  # noqa: PTH110 (Path's raises for a name that is too long)
        return _read_file(path)
    if re.search(r"[/\\]|\.[a-z]+$", text, re.IGNORECASE):
        raise InputError(f"{text} is not a file.", key="--machine", remedy=_ACCEPTED_FILES)
    return _from_catalog(text)


def _from_catalog(text: str) -> Machine:
    match = _COUNTS.fullmatch(text.strip())
    nodes, count, name = (int(match[1] or 1), int(match[2] or 1), match[3]) if match else (1, 1, text)
    if not nodes or not 1 <= count <= _MAX_GPUS_PER_NODE:
        problem = f"{text} needs at least one node, and 1 to {_MAX_GPUS_PER_NODE} GPUs in each."
        raise InputError(problem, key="--machine", remedy="Nodes come first, as in 2x8xh100.")
    model, gigabytes = parse_gpu_name(name)
    device = find_device(name)
    if gigabytes == 0 or not (device or model == "cpu"):
        problem = f'"{text}" is neither a file nor a known machine.'
        raise InputError(problem, key="--machine", remedy=_suggest_name(model))
    if count > 1 and (device is None or device.shared_memory):
        remedy = f"For {count} nodes, write {count}x1x{name}."
        raise InputError(f"a node has only one {name}.", key="--machine", remedy=remedy)
    if device is None:
        host = read_host()
        memory = gigabytes * GIB if gigabytes else host.memory_bytes
        return Machine(host=replace(host, memory_bytes=memory, free_bytes=memory), nodes=nodes)
    shared_bytes = device.memory_bytes if device.shared_memory else None
    host = Host(system="macOS" if device.backend == "mps" else None, memory_bytes=shared_bytes, free_bytes=shared_bytes)
    return Machine(host=host, devices=tuple(replace(device, index=n, position=n) for n in range(count)), nodes=nodes)


def _suggest_name(model: str) -> str:
    if re.fullmatch(r"m\d(pro|max|ultra)?", model):
        return f"Give the chip's memory too, as in {model}-32gb."
    names = ["cpu", *(name for name, _ in catalog_devices())]
    sizes = [name for name in names if parse_gpu_name(name)[0] == model]
    if nearest := sizes or get_close_matches(model, names):
        return f"Did you mean {' or '.join(nearest)}? For any other card, give a file saved by trimtab doctor --json."
    return f"Choose from: {', '.join(names)}. {_ACCEPTED_FILES}"


def machine_to_json(machine: Machine) -> dict[str, Any]:
    return {"format": _JSON_FORMAT, **asdict(machine)}


def _read_file(path: Path) -> Machine:
    """Read the output of `trimtab doctor --json` or of a vendor's tool. Its content tells which it is."""
    try:
        with path.open("rb") as file:
            raw = file.read(_MAX_FILE_BYTES + 1)
        if len(raw) > _MAX_FILE_BYTES:
            raise ValueError("it is larger than 16 MiB")
        text = re.sub("\r\n?", "\n", raw.decode("utf-8-sig"))
        return _parse_doctor_json(text) or _parse_vendor_output(text)
    except OSError as error:
        cause = error.strerror or "it cannot be opened"
    except UnicodeDecodeError:
        cause = "it is not UTF-8 text. Save it as UTF-8"
    except (ValueError, SyntaxError) as error:
        cause = first_line(error)
    except PARSE_ERRORS:
        cause = "it is not laid out as the tool writes it"
    raise InputError(f"cannot read {path}: {cause}.", key="--machine", remedy=_ACCEPTED_FILES)


def _parse_doctor_json(text: str) -> Machine | None:
    if not (re.search(r'"format"\s*:', text) and re.search(r'"devices"\s*:', text)):
        return None
    from pydantic import TypeAdapter, ValidationError  # Importing it takes longer than detection does.

    report = find_json(text)
    if report["format"] != _JSON_FORMAT:
        raise ValueError(f"its format is {report['format']!r}, and this trimtab reads {_JSON_FORMAT}. Upgrade trimtab")
    try:
        machine = TypeAdapter(Machine).validate_json(json.dumps(report), strict=True)
    except ValidationError as error:
        problem = error.errors()[0]
        raise ValueError(f"{'.'.join(map(str, problem['loc']))}: {problem['msg']}") from None
    _check_numbers(asdict(machine), "")
    if not machine.nodes:
        raise ValueError("nodes is 0")
    return machine


def _check_numbers(value: object, path: str) -> None:
    if isinstance(value, dict | tuple):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            _check_numbers(item, f"{path}.{key}" if path else str(key))
    elif isinstance(value, int | float) and not (-274 if path.endswith("celsius") else 0) <= value < 2**63:
        raise ValueError(f"{path} cannot be {value}")


def _parse_vendor_output(text: str) -> Machine:
    machine = next(filter(None, (parse(text) for parse in _PARSERS)), None)
    if machine is None:
        raise ValueError("it is of no known kind" if text.strip() else "it is empty")
    if not machine.devices and not machine.host.memory_bytes:
        raise ValueError("it lists no GPU")
    devices = apply_masks([complete_device(device, machine.host) for device in machine.devices], {})
    whose = {True: "the memory that the GPU shares with the host", False: "the GPU's memory"}
    unsized = [device for device in devices if device.memory_bytes is None]
    notes = (f"The file does not state the size of {whose[device.shared_memory]}." for device in unsized)
    return replace(machine, devices=devices, notes=(*machine.notes, *dict.fromkeys(notes)))
