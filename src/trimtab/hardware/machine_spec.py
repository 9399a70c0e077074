"""The machine that `--machine` names: a saved file, or cards from the catalogue."""

import os
import re
from dataclasses import replace
from difflib import get_close_matches
from pathlib import Path

from trimtab.core.errors import InputError
from trimtab.hardware import catalogue
from trimtab.hardware.host import read_host
from trimtab.hardware.machine import Host, Machine
from trimtab.hardware.parsing import GIB
from trimtab.hardware.saved import ACCEPTED, read_saved

_COUNTS = re.compile(r"(?:(\d{1,9}) *[x×] *)??(?:(\d{1,9}) *[x×] *)?(?!\d+ *[x×])(.*)", re.IGNORECASE | re.DOTALL)
_MOST_GPUS_IN_A_NODE = 128


def machine_from(text: str) -> Machine:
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
    model, gigabytes = catalogue.model_and_size(name)
    device = catalogue.device_named(name)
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
    names = ["cpu", *(name for name, _ in catalogue.devices())]
    sizes = [name for name in names if catalogue.model_and_size(name)[0] == model]
    if nearest := sizes or get_close_matches(model, names):
        return f"Did you mean {' or '.join(nearest)}? For any other card, give a file saved by trimtab doctor --json."
    return f"Choose from: {', '.join(names)}. {ACCEPTED}"
