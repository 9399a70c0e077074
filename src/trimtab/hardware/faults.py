"""Tells a GPU driver that has failed from a machine that has no GPU, and gives the remedy for each failure."""

import re
from pathlib import Path

from trimtab.hardware.machine import Backend, DriverFault, Machine
from trimtab.hardware.parsing import read_kernel_file
from trimtab.hardware.vendor_tools import ToolError, ToolHungError

# What a vendor's tool or library says when it is installed on a machine without that vendor's GPU or kernel driver.
_NO_GPU = re.compile(
    r"couldn't communicate with the NVIDIA driver|couldn't find libnvidia-ml|stub library"
    r"|drivers?[ _]not[ _](loaded|initiali[sz]ed)|not found in modules|Level Zero Initiali[sz]ation Error"
    r"|no (\w+ )?(devices?|GPUs?) (were |was )?(found|discovered|detected|specified)|unable to detect any"
    r"|could not be started|cannot open shared object file|No module named|Unable to find (amdsmi|the rocm_smi)",
    re.IGNORECASE,
)
_LOST = r"is lost|fallen off|determine the device handle|requires re(set|start)"
"""A tool that has lost its only GPU also says that it found none."""
_REMEDIES = {
    r"version mismatch|\berror 80[34]\b": (
        "The driver was probably updated while the old one was loaded. Restart the machine. "
        "If that does not help, reinstall the driver."
    ),
    _LOST: "Restart the machine. If the GPU is lost again, check its power and cooling, and look for errors in dmesg.",
    r"permission|access blocked": (
        "Give this user access to the GPU's device files, usually by joining the groups video and render. "
        "A container must be started with the GPU."
    ),
    r"\berror 802\b": "Start NVIDIA's fabric manager, which GPUs joined by NVSwitch need.",
    r"unknown error|\berror 999\b": (
        "Restart the container, if this is one, or else the machine. If that does not help, reinstall the driver."
    ),
}
_DEFAULT_REMEDY = "Restart the machine. If that does not help, reinstall the driver."

_PCI_VENDORS: dict[Backend, str] = {"cuda": "0x10de", "rocm": "0x1002", "xpu": "0x8086"}
_PCI_CLASSES = ("0x03", "0x12")
"""Display controllers and processing accelerators."""
_PASSTHROUGH_DRIVERS = ("vfio-pci", "pci-stub")
_CONTAINER_OPTIONS = {"cuda": "--gpus all", "rocm": "--device /dev/kfd --device /dev/dri", "xpu": "--device /dev/dri"}


def remedy_for(message: str) -> str:
    """Return what to do about a driver that reports `message`."""
    matching = (remedy for pattern, remedy in _REMEDIES.items() if re.search(pattern, message, re.IGNORECASE))
    return next(matching, _DEFAULT_REMEDY)


def report_errors(backend: Backend, *errors: ToolError) -> Machine:
    """Return the report of a vendor that listed no GPU: a note per error, and a fault for the first real failure.

    An error that only says that there is no GPU or no driver is not a fault. `find_driverless_gpu` checks whether the
    machine has a GPU nevertheless.
    """
    faults = [
        DriverFault(backend=backend, text=str(error), remedy=remedy_for(f"{error} {error.output}"))
        for error in errors
        if isinstance(error, ToolHungError) or not _only_says_no_gpu(f"{error} {error.output}")
    ]
    return Machine(notes=tuple(map(str, errors)), faults=tuple(faults[:1]))


def find_driverless_gpu(backend: Backend, vendor: str, pci_devices: Path) -> DriverFault | None:
    """Return a fault if Linux shows a GPU on the PCI bus, although its vendor's driver lists none."""
    card = next((path for path in sorted(pci_devices.glob("*")) if _is_card(backend, path)), None)
    if card is None:
        return None
    return DriverFault(
        backend=backend,
        text=f"An {vendor} GPU is fitted at {card.name}, but its driver is missing, not loaded or out of reach.",
        remedy=(
            f"Install {vendor}'s driver and restart the machine. In a container or a batch job, ask for the GPU, "
            f"as with docker run {_CONTAINER_OPTIONS[backend]}."
        ),
    )


def _only_says_no_gpu(message: str) -> bool:
    return bool(_NO_GPU.search(message)) and not re.search(f"{_LOST}|version mismatch", message, re.IGNORECASE)


def _is_card(backend: Backend, path: Path) -> bool:
    """Whether a PCI device is a vendor's GPU. Intel's integrated graphics (on bus 0) and passthrough GPUs are not."""
    return (
        read_kernel_file(path / "vendor") == _PCI_VENDORS.get(backend)
        and read_kernel_file(path / "class").startswith(_PCI_CLASSES)
        and not (backend == "xpu" and path.name.startswith("0000:00:"))
        and (path / "driver").resolve().name not in _PASSTHROUGH_DRIVERS
    )
