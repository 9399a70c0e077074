"""What is known about GPU models: their memory, speed and precisions, from vendors' figures and drivers' output.

The catalog gives `--machine` its names, and fills in what a driver does not report.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from trimtab.hardware.machine import Backend, Device, Host
from trimtab.hardware.parsing import GIB, MIB, coalesce, remainder

# On Windows these GPUs report a memory size, although it is a part of the host's memory.
_SHARED_NAMES = re.compile(r"\b(GB10|RTX Spark)\b")
ALL_PRECISIONS = ("float32", "bfloat16", "float16")
NO_BFLOAT16 = ("float32", "float16")


@dataclass(frozen=True)
class PeakSpeed:
    """A GPU's theoretical peak rates."""

    bytes_per_second: float
    flops: float | None
    """The rate for dense 16-bit matrix products."""


class _Card(NamedTuple):
    model: str
    name: str
    backend: Backend
    gigabytes: int
    """The size that it is sold with."""
    mebibytes: int | None = None
    """The size that its driver reports, if that is known and differs."""
    gigabytes_per_second: int | None = None
    teraflops: float | None = None
    capability: str | None = None


# A model's first row is what its bare name means. For Apple's chips that is the least memory that they were sold with.
_CARDS = (
    _Card("rtx3060", "NVIDIA GeForce RTX 3060", "cuda", 12, None, 360, None, "8.6"),
    _Card("rtx3060", "NVIDIA GeForce RTX 3060", "cuda", 8, None, None, None, "8.6"),
    _Card("rtx3070", "NVIDIA GeForce RTX 3070", "cuda", 8, None, 448, None, "8.6"),
    _Card("rtx3080", "NVIDIA GeForce RTX 3080", "cuda", 10, None, 760, None, "8.6"),
    _Card("rtx3080", "NVIDIA GeForce RTX 3080", "cuda", 12, None, None, None, "8.6"),
    _Card("rtx3090", "NVIDIA GeForce RTX 3090", "cuda", 24, None, 936, 71, "8.6"),
    _Card("rtx4080-super", "NVIDIA GeForce RTX 4080 SUPER", "cuda", 16, 16376, 736, None, "8.9"),
    _Card("rtx4090", "NVIDIA GeForce RTX 4090", "cuda", 24, None, 1008, 165.2, "8.9"),
    _Card("rtx5090", "NVIDIA GeForce RTX 5090", "cuda", 32, 32607, 1792, 209.5, "12.0"),
    _Card("rtx-a6000", "NVIDIA RTX A6000", "cuda", 48, None, 768, None, "8.6"),
    _Card("rtx-pro-6000", "NVIDIA RTX PRO 6000 Blackwell Server Edition", "cuda", 96, 97887, 1792, 467.8, "12.0"),
    _Card("t4", "Tesla T4", "cuda", 16, 15360, 320, 65, "7.5"),
    _Card("v100", "Tesla V100-SXM2-16GB", "cuda", 16, None, 900, 125, "7.0"),
    _Card("v100", "Tesla V100-SXM2-32GB", "cuda", 32, None, 900, 125, "7.0"),
    _Card("a10g", "NVIDIA A10G", "cuda", 24, 23028, 600, None, "8.6"),
    _Card("l4", "NVIDIA L4", "cuda", 24, 23034, 300, 121, "8.9"),
    _Card("l40s", "NVIDIA L40S", "cuda", 48, 46068, 864, 362, "8.9"),
    _Card("a100", "NVIDIA A100-SXM4-80GB", "cuda", 80, None, 2039, 312, "8.0"),
    _Card("a100", "NVIDIA A100 40GB", "cuda", 40, None, 1555, 312, "8.0"),
    _Card("a100-pcie", "NVIDIA A100 80GB PCIe", "cuda", 80, None, 1935, 312, "8.0"),
    _Card("h100", "NVIDIA H100 80GB HBM3", "cuda", 80, 81559, 3350, 989, "9.0"),
    _Card("h100-pcie", "NVIDIA H100 PCIe", "cuda", 80, None, 2000, 756, "9.0"),
    _Card("h200", "NVIDIA H200", "cuda", 141, 143771, 4800, 989, "9.0"),
    _Card("b200", "NVIDIA B200", "cuda", 180, None, 7700, 2250, "10.0"),
    _Card("gb10", "NVIDIA GB10", "cuda", 128, None, 273, None, "12.1"),
    _Card("mi210", "AMD Instinct MI210", "rocm", 64, 65520, 1638, 181, "gfx90a"),
    _Card("mi250", "AMD Instinct MI250", "rocm", 128, None, 3277, 362, "gfx90a"),
    _Card("mi300x", "AMD Instinct MI300X", "rocm", 192, 196592, 5300, 1307, "gfx942"),
    _Card("rx7900xtx", "AMD Radeon RX 7900 XTX", "rocm", 24, None, 960, 122.8, "gfx1100"),
    _Card("arc-a770", "Intel Arc A770", "xpu", 16, 16288, None, None),
    _Card("arc-a770", "Intel Arc A770", "xpu", 8, None, None, None),
    _Card("arc-pro-b60", "Intel Arc Pro B60", "xpu", 24, 24480, 456, 98.3),
    _Card("max-1100", "Intel Data Center GPU Max 1100", "xpu", 48, 49136, None, None),
    _Card("m1-max", "Apple M1 Max", "mps", 32, None, 400, 10.4),
    _Card("m2-ultra", "Apple M2 Ultra", "mps", 64, None, 800, 27.2),
    _Card("m4", "Apple M4", "mps", 16, None, 120, 4.6),
    _Card("m4-max", "Apple M4 Max", "mps", 36, None, 546, 18.4),
)

_SIZE = re.compile(r"(?:^|[\s_-])(\d{1,5}) ?gi?b\b")
_IGNORED_WORDS = re.compile(
    r"\((r|tm)\)|nvidia|geforce|tesla|amd|radeon|instinct|intel|apple|data.?center|gpu|graphics"
    r"|blackwell|server|edition|sxm\d?|hbm\de?|oam|[^a-z0-9]"
)


def parse_gpu_name(name: str) -> tuple[str, int | None]:
    """Reduce a name from a driver or a user to the part that identifies the model, and its size in GB if it has one."""
    name = name.lower()
    size = _SIZE.search(name)
    return _IGNORED_WORDS.sub("", _SIZE.sub(" ", name)), int(size[1]) if size else None


def catalog_devices() -> Iterator[tuple[str, Device]]:
    """Yield every GPU in the catalog, with the name that `--machine` takes for it."""
    seen = set()
    for card in _CARDS:
        yield f"{card.model}-{card.gigabytes}gb" if card.model in seen else card.model, _device(card)
        seen.add(card.model)


def find_device(name: str) -> Device | None:
    model, gigabytes = parse_gpu_name(name)
    if gigabytes and (chip := re.fullmatch(r"(m\d)(pro|max|ultra)?", model)):
        title = " ".join(filter(None, ("apple", *chip.groups()))).title()
        return _device(_Card(model, title, "mps", gigabytes))
    return next((_device(card) for card in _cards_of(model) if gigabytes in (None, card.gigabytes)), None)


def peak_speed(device: Device) -> PeakSpeed | None:
    """Return a GPU's speed, or None for a MIG instance or a model that is not listed."""
    card = _closest_card(device)
    if card is None or card.gigabytes_per_second is None:
        return None
    return PeakSpeed(card.gigabytes_per_second * 1e9, card.teraflops and card.teraflops * 1e12)


def _cards_of(model: str) -> list[_Card]:
    spellings = (model, f"rtx{model}", f"arc{model}", f"arcpro{model}", model.replace("pcie", ""))
    return [card for spelling in spellings for card in _CARDS if card.model.replace("-", "") == spelling]


def _closest_card(device: Device) -> _Card | None:
    model, gigabytes = parse_gpu_name(device.name or "")
    cards = [card for card in _cards_of(model) if card.backend == device.backend]
    memory = gigabytes * GIB if gigabytes else device.memory_bytes
    return min(cards, key=lambda card: abs(card.gigabytes * GIB - memory) if memory else 0, default=None)


def _device(card: _Card) -> Device:
    memory = card.mebibytes * MIB if card.mebibytes else card.gigabytes * GIB
    device = Device(
        backend=card.backend,
        index=0,
        position=0,
        name=card.name,
        memory_bytes=memory,
        used_bytes=0,
        free_bytes=memory,
        shared_memory=card.backend == "mps" or card.model == "gb10",
        compute_capability=card.capability,
    )
    return replace(device, precisions=native_precisions(device))


def complete_device(device: Device, host: Host) -> Device:
    """Fill in the fields that follow from those that the vendor reported."""
    card = _closest_card(device)
    device = replace(
        device,
        memory_bytes=device.memory_bytes or None,
        compute_capability=device.compute_capability or (card.capability if card else None),
        shared_memory=device.shared_memory or bool(_SHARED_NAMES.search(device.name or "")),
    )
    total = device.memory_bytes
    free = coalesce(device.free_bytes, remainder(total, device.used_bytes))
    if device.shared_memory:
        total, free = _smallest(total, host.memory_bytes), _smallest(free, host.free_bytes)
    instances = device.mig_instances and tuple(
        complete_device(replace(instance, compute_capability=device.compute_capability), host)
        for instance in device.mig_instances
    )
    return replace(
        device,
        memory_bytes=total,
        used_bytes=coalesce(device.used_bytes, remainder(total, free)),
        free_bytes=free,
        precisions=native_precisions(device) or device.precisions,
        mig_instances=instances,
    )


def _smallest(*sizes: int | None) -> int | None:
    return min((size for size in sizes if size is not None), default=None)


def native_precisions(device: Device) -> tuple[str, ...] | None:
    """Return the dtypes that a GPU computes in natively, or None if they are unknown."""
    name, capability = device.name or "", device.compute_capability or ""
    if device.backend == "cuda" and re.fullmatch(r"\d+\.\d+", capability):
        if float(capability) >= 8:
            return ALL_PRECISIONS
        return NO_BFLOAT16 if float(capability) >= 7 or capability in ("5.3", "6.0", "6.2") else ("float32",)
    if device.backend == "rocm" and capability:
        # CDNA, and RDNA from its third generation.
        return ALL_PRECISIONS if re.fullmatch(r"gfx(908|90a|9[4-9].|1[1-9]..)", capability) else NO_BFLOAT16
    if device.backend == "xpu" and re.search(r"\b(Arc|Max|Flex)\b", name):
        return ALL_PRECISIONS
    if device.backend == "mps" and name:
        return NO_BFLOAT16 if re.search(r"\bM1\b", name) else ALL_PRECISIONS
    return None
