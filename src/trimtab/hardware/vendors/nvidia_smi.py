"""Parses each output format of nvidia-smi: XML, CSV, the list of `-L` and the plain table."""

import csv
import re
from dataclasses import replace
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

from trimtab.hardware.catalog import ALL_PRECISIONS, NO_BFLOAT16
from trimtab.hardware.machine import Device, GpuProcess, Machine
from trimtab.hardware.parsing import as_bytes, as_int, as_number, as_pci_address, as_text, coalesce

_SHARED = re.compile(r"\[?(N/A|Not Supported)\]?", re.IGNORECASE)
"""What nvidia-smi prints as the memory of a GPU that shares the host's."""
_PRECISIONS = {
    **dict.fromkeys(("Volta", "Turing"), NO_BFLOAT16),
    **dict.fromkeys(("Ampere", "Ada Lovelace", "Hopper", "Blackwell"), ALL_PRECISIONS),
}
_CSV_HEADER = re.compile(r'(?im)^(?:.*[,;\t])?[ "]*(?:memory\.total|compute_cap)(?: *\[\w+\])?[ "]*(?:[,;\t].*)?$')
_TABLE_CARD = re.compile(
    r"^ *\| +(?P<index>\d+) +(?P<name>[^|\n]+?) +(?:On|Off|TCC|WDDM|MCDM|N/A) *\| *(?P<address>\S+:\S+)[^\n]*\n"
    r" *\|(?P<state>[^|\n]*)\|(?P<memory>[^|\n]*)\| *(?P<load>\S+)",
    re.MULTILINE,
)


def parse_nvidia_smi(output: str) -> Machine | None:
    return _parse_xml(output) or _parse_table(output) or _parse_list(output) or _parse_csv(output)


def _parse_xml(output: str) -> Machine | None:
    start = output.find("<nvidia_smi_log")
    if start < 0:
        return None
    body, end, _ = output[start:].partition("</nvidia_smi_log>")
    log = ElementTree.fromstring("\n" * output.count("\n", 0, start) + body + end)  # Line numbers stay right.
    versions = {
        "driver": _find_text(log, "driver_version", "kmd_version"),
        "driver_cuda": _find_text(log, "cuda_version", "cuda_umd_version"),
    }
    return Machine(devices=tuple(_xml_device(*card) for card in enumerate(log.findall("gpu"))), versions=versions)


def _find_text(element: Element, *paths: str) -> str | None:
    return coalesce(*(as_text(element.findtext(path)) for path in paths))


def _xml_device(index: int, gpu: Element) -> Device:
    def power(*names: str) -> float | None:
        sections = ("gpu_power_readings", "power_readings")
        return coalesce(*(as_number(gpu.findtext(f"{section}/{name}")) for section in sections for name in names))

    card = Device(
        backend="cuda",
        index=index,
        name=_find_text(gpu, "product_name"),
        precisions=_PRECISIONS.get(_find_text(gpu, "product_architecture") or ""),
        load_percent=as_number(gpu.findtext("utilization/gpu_util")),
        temperature_celsius=as_number(gpu.findtext("temperature/gpu_temp")),
        power_watts=power("power_draw", "average_power_draw", "instant_power_draw"),
        power_limit_watts=power("current_power_limit", "enforced_power_limit", "power_limit"),
        pci_address=as_pci_address(gpu.get("id")),
    )
    processes = gpu.findall("processes/process_info")
    whole = _with_xml_memory(card, gpu, processes)
    if _find_text(gpu, "mig_mode/current_mig") != "Enabled":
        return replace(whole, shared_memory=bool(_SHARED.fullmatch(gpu.findtext("fb_memory_usage/total", "").strip())))
    instances = []
    for element in gpu.findall("mig_devices/mig_device"):
        own = [process for process in processes if _mig_ids(process) == _mig_ids(element)]
        instances.append(_with_xml_memory(replace(card, name=f"{card.name} MIG"), element, own))
    return replace(whole, mig_instances=tuple(instances))


def _mig_ids(element: Element) -> tuple[str | None, str | None]:
    return _find_text(element, "gpu_instance_id"), _find_text(element, "compute_instance_id")


def _with_xml_memory(device: Device, element: Element, processes: list[Element]) -> Device:
    sizes = (element.findtext(f"fb_memory_usage/{key}") for key in ("total", "used", "free"))
    total, used, free = (as_bytes(size, "mib") for size in sizes)
    holders = tuple(
        GpuProcess(
            pid=pid,
            name=_find_text(process, "process_name"),
            memory_bytes=as_bytes(process.findtext("used_memory"), "mib"),
            graphics="G" in process.findtext("type", ""),
        )
        for process in processes
        if (pid := as_int(process.findtext("pid")))
    )
    uuid = _find_text(element, "uuid")
    return replace(device, uuid=uuid, memory_bytes=total, used_bytes=used, free_bytes=free, holders=holders)


def _parse_csv(output: str) -> Machine | None:
    header = _CSV_HEADER.search(output)
    if not header:
        return None
    lines = output[header.start() :].splitlines()
    delimiter = max(",;\t", key=lines[0].count)
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    titles, *rows = ([cell.strip() for cell in row] for row in reader)
    keys = [title.partition("[")[0].strip().lower() for title in titles]
    needed = max(number for number, key in enumerate(keys, start=1) if key)
    cards: dict[int, Device] = {}
    driver, notes = None, []
    for line, cells in enumerate(rows, start=output.count("\n", 0, header.start()) + 2):
        if not any(cells) or cells == titles or cells[0].startswith("```"):
            continue
        if len(cells) < needed or any(cells[needed:]):
            raise ValueError(f"line {line} has {len(cells)} of the header's {needed} fields")
        row = dict(zip(keys, cells, strict=False))
        card = _csv_device(row, cards)
        cards[card.index], driver = card, as_text(row.get("driver_version"))
        if row.get("mig.mode.current") == "Enabled":
            notes.append(f"GPU {card.index} has MIG on. CSV gives the whole GPU; nvidia-smi -q -x gives its instances.")
    return Machine(devices=tuple(cards.values()), versions={"driver": driver}, notes=tuple(dict.fromkeys(notes)))


def _csv_device(row: dict[str, str], earlier: dict[int, Device]) -> Device:
    uuid = as_text(row.get("uuid", row.get("gpu_uuid")))
    address = as_pci_address(row.get("pci.bus_id", row.get("gpu_bus_id")))
    # With --loop, each GPU is listed many times.
    same = [index for index, card in earlier.items() if (card.uuid, card.pci_address) == (uuid, address)]
    repeated = same if uuid or address else []
    total = row.get("memory.total", "")
    if as_text(total) and as_bytes(total, "mib") is None:
        raise ValueError(f'"{total}" is not a size such as 8192 MiB')
    return Device(
        backend="cuda",
        index=coalesce(as_int(row.get("index")), *repeated, len(earlier)) or 0,
        name=as_text(row.get("name", row.get("gpu_name"))),
        uuid=uuid,
        memory_bytes=as_bytes(total, "mib"),
        used_bytes=as_bytes(row.get("memory.used"), "mib"),
        free_bytes=as_bytes(row.get("memory.free"), "mib"),
        shared_memory=bool(_SHARED.fullmatch(total)) and row.get("mig.mode.current") != "Enabled",
        compute_capability=as_text(row.get("compute_cap")),
        load_percent=as_number(row.get("utilization.gpu")),
        temperature_celsius=as_number(row.get("temperature.gpu")),
        power_watts=coalesce(*(as_number(row.get(f"power.draw{kind}")) for kind in ("", ".average", ".instant"))),
        power_limit_watts=coalesce(as_number(row.get("enforced.power.limit")), as_number(row.get("power.limit"))),
        pci_address=address,
    )


def _parse_list(output: str) -> Machine | None:
    cards: list[Device] = []
    for line in output.splitlines():
        if match := re.match(r"\s*GPU (\d+): (.+) \(UUID: (\S+)\)", line):
            cards.append(Device(backend="cuda", index=int(match[1]), name=match[2], uuid=match[3]))
        elif cards and (match := re.match(r"\s*(MIG \S+)\s+Device\s+\d+: \(UUID: (\S+)\)", line)):
            card = cards[-1]
            instance = replace(card, name=f"{card.name} {match[1]}", uuid=match[2], mig_instances=None)
            cards[-1] = replace(card, mig_instances=(*(card.mig_instances or ()), instance))
    return Machine(devices=tuple(cards)) if cards else None


def _parse_table(output: str) -> Machine | None:
    if not re.search(r"\| *NVIDIA-SMI ", output):
        return None
    cards = []
    for match in _TABLE_CARD.finditer(output):
        used, _, total = match["memory"].partition("/ ")
        state = match["state"].split()
        card = Device(
            backend="cuda",
            index=int(match["index"]),
            name=match["name"],
            memory_bytes=as_bytes(total),
            used_bytes=as_bytes(used),
            shared_memory=bool(_SHARED.fullmatch(match["memory"].strip())),
            load_percent=as_number(match["load"]),
            temperature_celsius=as_number(state[1]),
            power_watts=as_number(state[-3]),
            power_limit_watts=as_number(state[-1]),
            pci_address=as_pci_address(match["address"]),
        )
        cards.append(card)
    versions = {
        key: match[1]
        for key, title in (("driver", "(?:Driver|KMD)"), ("driver_cuda", "CUDA(?: UMD)?"))
        for match in re.finditer(rf"{title} Version: ([\d.]+)", output)
    }
    return Machine(devices=tuple(cards), versions=versions)
