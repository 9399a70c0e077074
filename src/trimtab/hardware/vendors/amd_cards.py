"""What AMD's three sources of facts have in common."""

import re
from dataclasses import replace

from trimtab.hardware.machine import Device
from trimtab.hardware.parsing import text

_APU_TARGETS = re.compile(r"gfx(902|909|90c|1013|103[3567]|1103|115.)")
_APU_NAMES = re.compile(r"MI300A|Radeon(\(TM\))? (\d{3}M|80\d0S|Graphics)\b")


def uuid_of(serial: object) -> str | None:
    """As ROCR_VISIBLE_DEVICES spells it."""
    digits = re.fullmatch(r"0x([0-9a-f]{1,16})", str(serial).lower())
    return f"GPU-{digits[1]:0>16}" if digits and int(digits[1], 16) else None


def target_of(version: object) -> str | None:
    """Some versions of the tools write gfx90a as gfx9010, with its last digit in decimal."""
    target = text(version)
    return {"gfx9010": "gfx90a", "gfx9012": "gfx90c"}.get(target or "", target)


def with_shared_pool(card: Device, pool: int | None, used: int | None) -> Device:
    """An APU computes in the host's memory (GTT), unless the firmware has set a larger part aside for it."""
    target, name = card.compute_capability, card.name or ""
    if not ("MI300A" in name or (_APU_TARGETS.fullmatch(target) if target else _APU_NAMES.search(name))):
        return card
    if pool is None or "MI300A" in name:
        return replace(card, shared_memory=True)
    if pool <= (card.memory_bytes or 0):
        return card
    return replace(card, shared_memory=True, memory_bytes=pool, used_bytes=used, free_bytes=None)
