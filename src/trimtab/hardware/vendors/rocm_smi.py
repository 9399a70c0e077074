"""The JSON of rocm-smi, whose keys change their case and wording between versions."""

import re
from typing import Any

from trimtab.hardware.machine import Device, Machine
from trimtab.hardware.parsing import first, get_nested, integer, json_in, number, pci_address, size, text
from trimtab.hardware.vendors.amd_cards import target_of, uuid_of, with_shared_pool


def parse(output: str) -> Machine | None:
    if not re.search(r'"card\d+"\s*:', output):
        return None
    report = json_in(output)
    cards = [_card(int(key[4:]), facts) for key, facts in report.items() if re.fullmatch(r"card\d+", key)]
    driver = text(get_nested(report, "system", "Driver version"))
    return Machine(devices=tuple(sorted(cards, key=lambda card: card.index)), versions={"driver": driver})


def _card(index: int, written: dict[str, Any]) -> Device:
    facts = {key.lower(): value for key, value in written.items()}

    def reading(*keys: str) -> float | None:
        return first(*(number(facts.get(key)) for key in keys))

    names = [text(facts.get(key)) for key in ("card series", "device name", "card model")]
    card = Device(
        backend="rocm",
        index=index,
        # Without a table of PCI names it gives only numbers.
        name=next((name for name in names if name and not name.startswith("0x")), names[0]),
        uuid=uuid_of(facts.get("unique id")),
        memory_bytes=size(facts.get("vram total memory (b)")),
        used_bytes=size(facts.get("vram total used memory (b)")),
        compute_capability=target_of(facts.get("gfx version")),
        load_percent=reading("gpu use (%)"),
        temperature_celsius=reading("temperature (sensor edge) (c)", "temperature (sensor junction) (c)"),
        power_watts=reading("average graphics package power (w)", "current socket graphics package power (w)"),
        power_limit_watts=reading("max graphics package power (w)"),
        pci_address=pci_address(facts.get("pci bus")),
        numa_node=integer(facts.get("(topology) numa node")),
    )
    return with_shared_pool(card, size(facts.get("gtt total memory (b)")), size(facts.get("gtt total used memory (b)")))
