"""Fixtures that hide the real machine's GPUs, and put fake ones in their place."""

import os
import shlex
import shutil
from types import SimpleNamespace

import pynvml
import pytest

from tests.hardware.samples import uuid
from trimtab.hardware import detection
from trimtab.hardware.vendors import amd, cuda_order, nvidia

CAT, SLEEP = shutil.which("cat"), shutil.which("sleep")
MASKS = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "ZE_AFFINITY_MASK", "CUDA_DEVICE_ORDER")


def fail(code):
    def call(*_):
        raise pynvml.NVMLError(code)

    return call


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Puts a tool on an otherwise empty PATH. It prints the text for its arguments, or runs a line of shell."""
    if os.name == "nt":
        pytest.skip("The fake tools are shell scripts.")
    folder = tmp_path / "bin"
    folder.mkdir()
    monkeypatch.setenv("PATH", str(folder))
    for name in MASKS:
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(pynvml, "nvmlInit", fail(pynvml.NVML_ERROR_LIBRARY_NOT_FOUND))
    monkeypatch.setattr("platform.system", lambda: "Linux")
    monkeypatch.setattr(amd, "_SYS", tmp_path / "sys")
    monkeypatch.setattr(amd, "_DEV", tmp_path / "dev")
    monkeypatch.setattr(nvidia, "_DEVICE_TREE", tmp_path / "device-tree")
    monkeypatch.setattr(detection, "_PCI_DEVICES", tmp_path / "pci")
    monkeypatch.setattr(cuda_order, "__file__", str(tmp_path / "no-cuda.py"))
    build(monkeypatch)

    def install(name, answers):
        if isinstance(answers, dict):
            cases = ""
            for number, (start, text) in enumerate(answers.items()):
                (saved := folder / f"{name}.{number}").write_text(text)
                cases += f"{shlex.quote(start)}*) {CAT} {shlex.quote(str(saved))};;\n"
            answers = f'case "$*" in\n{cases}*) echo "unknown option" >&2; exit 2;;\nesac'
        (folder / name).write_text(f"#!/bin/sh\n{answers}\n")
        (folder / name).chmod(0o755)

    return install


@pytest.fixture
def nvml(install, monkeypatch):
    """Two cards, behind the real bindings' names. Whatever is not given is not supported."""
    answers = {
        "nvmlInit": lambda: None,
        "nvmlShutdown": lambda: None,
        "nvmlSystemGetDriverVersion": lambda: "580.95.05",
        "nvmlSystemGetCudaDriverVersion": lambda: 13020,
        "nvmlDeviceGetCount": lambda: 2,
        "nvmlDeviceGetHandleByIndex": lambda index: index,
        "nvmlDeviceGetName": lambda handle: "Tesla T4",
        "nvmlDeviceGetUUID": uuid,
        "nvmlDeviceGetPciInfo": lambda handle: SimpleNamespace(busId=f"00000000:E{handle}:00.0"),
        "nvmlDeviceGetMemoryInfo": lambda handle, version=None: pynvml.c_nvmlMemory_t(total=900, free=500, used=300),
        "nvmlDeviceGetCudaComputeCapability": lambda handle: (7, 5),
        "nvmlDeviceGetUtilizationRates": lambda handle: pynvml.c_nvmlUtilization_t(gpu=0),
        "nvmlDeviceGetTemperature": lambda handle, sensor: 50,
        "nvmlDeviceGetPowerUsage": lambda handle: 26500,
    }
    for name in dir(pynvml):
        if name.startswith(("nvmlDeviceGet", "nvmlSystemGet")):
            monkeypatch.setattr(pynvml, name, fail(pynvml.NVML_ERROR_NOT_SUPPORTED))

    def change(**functions):
        for name, function in functions.items():
            monkeypatch.setattr(pynvml, name, function)

    change(**answers)
    return change


def build(monkeypatch, **backends):
    """Pretends that torch was built for these, such as cuda="13.0"."""
    monkeypatch.setattr("trimtab.hardware.versions._torch_build", lambda: {"__version__": "2.13.0", **backends})


def write(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(str(text))
