"""The output of nvidia-smi: XML, CSV, the list and the plain table."""

import csv
import re
from dataclasses import replace
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

from trimtab.hardware import precisions
from trimtab.hardware.machine import Device, GpuProcess, Machine
from trimtab.hardware.parsing import first, integer, number, pci_address, size, text

_SHARED = re.compile(r"\[?(N/A|Not Supported)\]?", re.IGNORECASE)
"""What stands for the memory of a GPU that has none of its own."""
_PRECISIONS = {
    **dict.fromkeys(("Volta", "Turing"), precisions.NO_BFLOAT16),
    **dict.fromkeys(("Ampere", "Ada Lovelace", "Hopper", "Blackwell"), precisions.ALL),
}


def parse(output: str) -> Machine | None:
    return _xml(output) or _table(output) or _list(output) or _csv(output)


def _xml(output: str) -> Machine | None:
    start = output.find("<nvidia_smi_log")
    if start < 0:
        return None
    body, end, _ = output[start:].partition("</nvidia_smi_log>")
    log = ElementTree.fromstring("\n" * output.count("\n", 0, start) + body + end)  # An error names the right line.
    versions = {
        "driver": _leaf(log, "driver_version", "kmd_version"),
        "driver_cuda": _leaf(log, "cuda_version", "cuda_umd_version"),
    }
    return Machine(devices=tuple(_xml_card(*card) for card in enumerate(log.findall("gpu"))), versions=versions)


def _leaf(element: Element, *paths: str) -> str | None:
    return first(*(text(element.findtext(path)) for path in paths))


def _xml_card(index: int, gpu: Element) -> Device:
    def power(*names: str) -> float | None:
        sections = ("gpu_power_readings", "power_readings")
        return first(*(number(gpu.findtext(f"{section}/{name}")) for section in sections for name in names))

    card = Device(
        backend="cuda",
        index=index,
        name=_leaf(gpu, "product_name"),
        precisions=_PRECISIONS.get(_leaf(gpu, "product_architecture") or ""),
        load_percent=number(gpu.findtext("utilization/gpu_util")),
        temperature_celsius=number(gpu.findtext("temperature/gpu_temp")),
        power_watts=power("power_draw", "average_power_draw", "instant_power_draw"),
        power_limit_watts=power("current_power_limit", "enforced_power_limit", "power_limit"),
        pci_address=pci_address(gpu.get("id")),
    )
    processes = gpu.findall("processes/process_info")
    whole = _xml_contents(card, gpu, processes)
    if _leaf(gpu, "mig_mode/current_mig") != "Enabled":
        return replace(whole, shared_memory=bool(_SHARED.fullmatch(gpu.findtext("fb_memory_usage/total", "").strip())))
    parts = tuple(
        _xml_contents(
            replace(card, name=f"{card.name} MIG"), part, [one for one in processes if _ids(one) == _ids(part)]
        )
        for part in gpu.findall("mig_devices/mig_device")
    )
    return replace(whole, mig_instances=parts)


def _ids(element: Element) -> tuple[str | None, str | None]:
    return _leaf(element, "gpu_instance_id"), _leaf(element, "compute_instance_id")


def _xml_contents(device: Device, element: Element, processes: list[Element]) -> Device:
    total, used, free = (size(element.findtext(f"fb_memory_usage/{key}"), "mib") for key in ("total", "used", "free"))
    holders = tuple(
        GpuProcess(
            pid=pid,
            name=_leaf(process, "process_name"),
            memory_bytes=size(process.findtext("used_memory"), "mib"),
            graphics="G" in process.findtext("type", ""),
        )
        for process in processes
        if (pid := integer(process.findtext("pid")))
    )
    uuid = _leaf(element, "uuid")
    return replace(device, uuid=uuid, memory_bytes=total, used_bytes=used, free_bytes=free, holders=holders)


def _csv(output: str) -> Machine | None:
    header = re.search(
        r"""(?im)^(?:.*[,;\t])?[ "]*(?:memory\.total|compute_cap)(?: *\[\w+\])?[ "]*(?:[,;\t].*)?$""", output
    )
    if not header:
        return None
    lines = output[header.start() :].splitlines()
    delimiter = max(",;\t", key=lines[0].count)
    titles, *rows = (
        [cell.strip() for cell in row] for row in csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    )
    keys = [title.partition("[")[0].strip().lower() for title in titles]
    needed = max(place for place, key in enumerate(keys, start=1) if key)
    cards: dict[int, Device] = {}
    driver, notes = None, []
    for line, cells in enumerate(rows, start=output.count("\n", 0, header.start()) + 2):
        if not any(cells) or cells == titles or cells[0].startswith("```"):
            continue
        if len(cells) < needed or any(cells[needed:]):
            raise ValueError(f"line {line} has {len(cells)} of the header's {needed} fields")
        row = dict(zip(keys, cells, strict=False))
        card = _csv_card(row, cards)
        cards[card.index], driver = card, text(row.get("driver_version"))
        if row.get("mig.mode.current") == "Enabled":
            notes.append(
                f"GPU {card.index} has MIG on. CSV gives the whole card; nvidia-smi -q -x gives its instances."
            )
    return Machine(devices=tuple(cards.values()), versions={"driver": driver}, notes=tuple(dict.fromkeys(notes)))


def _csv_card(row: dict[str, str], earlier: dict[int, Device]) -> Device:
    uuid = text(row.get("uuid", row.get("gpu_uuid")))
    address = pci_address(row.get("pci.bus_id", row.get("gpu_bus_id")))
    # With --loop, each card comes again and again.
    again = (
        card.index
        for card in earlier.values()
        if (uuid or address) and (card.uuid, card.pci_address) == (uuid, address)
    )
    total = row.get("memory.total", "")
    if text(total) and size(total, "mib") is None:
        raise ValueError(f'"{total}" is not a size such as 8192 MiB')
    return Device(
        backend="cuda",
        index=first(integer(row.get("index")), *again, len(earlier)) or 0,
        name=text(row.get("name", row.get("gpu_name"))),
        uuid=uuid,
        memory_bytes=size(total, "mib"),
        used_bytes=size(row.get("memory.used"), "mib"),
        free_bytes=size(row.get("memory.free"), "mib"),
        shared_memory=bool(_SHARED.fullmatch(total)) and row.get("mig.mode.current") != "Enabled",
        compute_capability=text(row.get("compute_cap")),
        load_percent=number(row.get("utilization.gpu")),
        temperature_celsius=number(row.get("temperature.gpu")),
        power_watts=first(*(number(row.get(f"power.draw{kind}")) for kind in ("", ".average", ".instant"))),
        power_limit_watts=first(number(row.get("enforced.power.limit")), number(row.get("power.limit"))),
        pci_address=address,
    )


def _list(output: str) -> Machine | None:
    cards: list[Device] = []
    for line in output.splitlines():
        if found := re.match(r"\s*GPU (\d+): (.+) \(UUID: (\S+)\)", line):
            cards.append(Device(backend="cuda", index=int(found[1]), name=found[2], uuid=found[3]))
        elif cards and (found := re.match(r"\s*(MIG \S+)\s+Device\s+\d+: \(UUID: (\S+)\)", line)):
            card = cards[-1]
            part = replace(card, name=f"{card.name} {found[1]}", uuid=found[2], mig_instances=None)
            cards[-1] = replace(card, mig_instances=(*(card.mig_instances or ()), part))
    return Machine(devices=tuple(cards)) if cards else None


_TABLE_CARD = re.compile(
    r"^ *\| +(?P<index>\d+) +(?P<name>[^|\n]+?) +(?:On|Off|TCC|WDDM|MCDM|N/A) *\| *(?P<address>\S+:\S+)[^\n]*\n"
    r" *\|(?P<state>[^|\n]*)\|(?P<memory>[^|\n]*)\| *(?P<load>\S+)",
    re.MULTILINE,
)


def _table(output: str) -> Machine | None:
    if not re.search(r"\| *NVIDIA-SMI ", output):
        return None
    cards = []
    for found in _TABLE_CARD.finditer(output):
        used, _, total = found["memory"].partition("/ ")
        state = found["state"].split()
        card = Device(
            backend="cuda",
            index=int(found["index"]),
            name=found["name"],
            memory_bytes=size(total),
            used_bytes=size(used),
            shared_memory=bool(_SHARED.fullmatch(found["memory"].strip())),
            load_percent=number(found["load"]),
            temperature_celsius=number(state[1]),
            power_watts=number(state[-3]),
            power_limit_watts=number(state[-1]),
            pci_address=pci_address(found["address"]),
        )
        cards.append(card)
    versions = {
        key: found[1]
        for key, title in (("driver", "(?:Driver|KMD)"), ("driver_cuda", "CUDA(?: UMD)?"))
        for found in re.finditer(rf"{title} Version: ([\d.]+)", output)
    }
    return Machine(devices=tuple(cards), versions=versions)
