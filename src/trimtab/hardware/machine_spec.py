"""The machine that `--machine` names: a saved file, or cards from the catalogue."""

import json
import os
import re
from dataclasses import asdict, replace
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from trimtab.core.errors import InputError, first_line
from trimtab.hardware import catalog
from trimtab.hardware.device_defaults import completed
from trimtab.hardware.host import read_host
from trimtab.hardware.machine import Host, Machine
from trimtab.hardware.parsing import GIB, MIB, json_in
from trimtab.hardware.selection import visible
from trimtab.hardware.vendor_tools import MALFORMED
from trimtab.hardware.vendors import amd_smi, apple, intel, jetson, nvidia_smi, rocm_smi

_COUNTS = re.compile(r"(?:(\d{1,9}) *[x×] *)??(?:(\d{1,9}) *[x×] *)?(?!\d+ *[x×])(.*)", re.IGNORECASE | re.DOTALL)
_MOST_GPUS_IN_A_NODE = 128


def load_machine(text: str) -> Machine:
    path = Path(os.path.expanduser(text))  # noqa: PTH111 (Path's raises for an unknown user)
    if os.path.exists(path) and not path.is_dir():  # noqa: PTH110 (Path's raises for a name that is too long)
        return read_saved(path)
    if re.search(r"[/\\]|\.[a-z]+$", text, re.IGNORECASE):
        raise InputError(f"--machine: {text} is not a file. {ACCEPTED}")
    return _from_catalogue(text)


def _from_catalogue(text: str) -> Machine:
    parts = _COUNTS.fullmatch(text.strip())
    nodes, count, name = (int(parts[1] or 1), int(parts[2] or 1), parts[3]) if parts else (1, 1, text)
    if not nodes or not 1 <= count <= _MOST_GPUS_IN_A_NODE:
        raise InputError(
            f"--machine: {text} needs at least one node, and 1 to {_MOST_GPUS_IN_A_NODE} GPUs in each. "
            "Nodes come first, as in 2x8xh100."
        )
    model, gigabytes = catalog.model_and_size(name)
    device = catalog.device_named(name)
    if gigabytes == 0 or not (device or model == "cpu"):
        raise InputError(f'--machine: "{text}" is neither a file nor a known machine. {_nearest(model)}')
    if count > 1 and (device is None or device.shared_memory):
        raise InputError(f"--machine: a node has only one {name}. For {count} nodes, write {count}x1x{name}.")
    if device is None:
        host = read_host()
        memory = gigabytes * GIB if gigabytes else host.memory_bytes
        return Machine(host=replace(host, memory_bytes=memory, free_bytes=memory), nodes=nodes)
    pool = device.memory_bytes if device.shared_memory else None
    host = Host(system="macOS" if device.backend == "mps" else None, memory_bytes=pool, free_bytes=pool)
    return Machine(host=host, devices=tuple(replace(device, index=n, position=n) for n in range(count)), nodes=nodes)


def _nearest(model: str) -> str:
    if re.fullmatch(r"m\d(pro|max|ultra)?", model):
        return f"Give the chip's memory too, as in {model}-32gb."
    names = ["cpu", *(name for name, _ in catalog.catalog_devices())]
    sizes = [name for name in names if catalog.model_and_size(name)[0] == model]
    if nearest := sizes or get_close_matches(model, names):
        return f"Did you mean {' or '.join(nearest)}? For any other card, give a file saved by trimtab doctor --json."
    return f"Choose from: {', '.join(names)}. {ACCEPTED}"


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


def machine_to_json(machine: Machine) -> dict[str, Any]:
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
