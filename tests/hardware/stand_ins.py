"""Fixtures that hide the real machine's GPUs, and put stand-ins in their place."""

import os
import shlex
import shutil

import pynvml
import pytest

from trimtab.hardware import detection
from trimtab.hardware.vendors import amd_sysfs, jetson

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
        pytest.skip("The stand-ins are shell scripts.")
    folder = tmp_path / "bin"
    folder.mkdir()
    monkeypatch.setenv("PATH", str(folder))
    for name in MASKS:
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(pynvml, "nvmlInit", fail(pynvml.NVML_ERROR_LIBRARY_NOT_FOUND))
    monkeypatch.setattr("platform.system", lambda: "Linux")
    monkeypatch.setattr(amd_sysfs, "SYS", tmp_path / "sys")
    monkeypatch.setattr(amd_sysfs, "DEV", tmp_path / "dev")
    monkeypatch.setattr(jetson, "_DEVICE_TREE", tmp_path / "device-tree")
    monkeypatch.setattr(detection, "_PCI_DEVICES", tmp_path / "pci")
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


def build(monkeypatch, **backends):
    """Pretends that torch was built for these, such as cuda="13.0"."""
    monkeypatch.setattr("trimtab.hardware.versions._torch_build", lambda: {"__version__": "2.13.0", **backends})


def write(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(str(text))
