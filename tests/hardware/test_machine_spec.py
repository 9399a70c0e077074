import json
from pathlib import Path

import pytest

from tests.hardware import samples
from tests.hardware.samples import GIB, MIB, nvidia_card, nvidia_xml
from trimtab import InputError
from trimtab.hardware import catalog
from trimtab.hardware.machine import Device
from trimtab.hardware.machine_spec import load_machine, machine_to_json

CAPTURES = Path(__file__).parents[3] / "shared/data/device-output"


def saved(content):
    Path("saved").write_bytes(content if isinstance(content, bytes) else content.encode())
    return load_machine("saved")


@pytest.mark.parametrize(
    ("text", "nodes", "count", "name", "mebibytes"),
    [
        ("rtx3070", 1, 1, "RTX 3070", 8192),
        (" 2 x NVIDIA GeForce RTX 3070", 1, 2, "RTX 3070", 8192),
        ("8xh100", 1, 8, "H100 80GB HBM3", 81559),
        ("2X8xH100", 2, 8, "H100 80GB HBM3", 81559),
        ("4x4090", 1, 4, "RTX 4090", 24576),
        ("a100", 1, 1, "A100", 81920),
        ("a100_40GB", 1, 1, "A100", 40960),
        ("2xrx7900xtx", 1, 2, "7900 XTX", 24576),
        ("m4-max", 1, 1, "Apple M4 Max", 36 * 1024),
        ("M3 Pro 18 GB", 1, 1, "Apple M3 Pro", 18 * 1024),
    ],
)
def test_names(text, nodes, count, name, mebibytes):
    machine = load_machine(text)
    assert (machine.nodes, [gpu.index for gpu in machine.devices]) == (nodes, list(range(count)))
    assert all(name in gpu.name and gpu.free_bytes == gpu.memory_bytes == mebibytes * MIB for gpu in machine.devices)


def test_only_a_shared_pool_or_the_cpu_gives_the_host_a_size():
    sizes = {name: load_machine(name).host.memory_bytes for name in ("h100", "gb10", "m4-max-64gb", "cpu-16gb")}
    assert sizes == {"h100": None, "gb10": 128 * GIB, "m4-max-64gb": 64 * GIB, "cpu-16gb": 16 * GIB}
    assert load_machine("cpu").devices == ()


def test_every_card_is_found_by_its_short_name_and_by_its_drivers():
    for name, device in catalog.catalog_devices():
        assert load_machine(name).devices == (device,)
        assert load_machine(device.name).devices[0].name == device.name


@pytest.mark.parametrize(
    ("text", "expected_text"),
    [
        ("h10", "Did you mean h100"),
        ("a100-20gb", "a100 or a100-40gb"),
        ("m3-pro", "memory too"),
        ("0xh100", "1 to 128 GPUs"),
        ("999999999xh100", "1 to 128 GPUs"),
        ("2xgb10", "2x1xgb10"),
        ("cpu-0gb", "neither"),
        ("", "Choose from"),
        ("x" * 5000, "Choose from"),
        ("gone.json", "not a file"),
    ],
)
def test_a_wrong_name_gets_advice(text, expected_text):
    with pytest.raises(InputError, match=expected_text):
        load_machine(text)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("NVIDIA H100 80GB HBM3", catalog.PeakSpeed(3350e9, 989e12)),
        ("NVIDIA H100 PCIe", catalog.PeakSpeed(2000e9, 756e12)),
        ("NVIDIA A100-PCIE-40GB", catalog.PeakSpeed(1555e9, 312e12)),
        ("NVIDIA GeForce RTX 3070", catalog.PeakSpeed(448e9, None)),
        ("NVIDIA GeForce RTX 4090 Laptop GPU", None),
        ("NVIDIA L40", None),
        ("NVIDIA H100 80GB HBM3 MIG 1g.10gb", None),
        (None, None),
    ],
)
def test_speed_is_that_of_the_very_model(name, expected):
    assert catalog.peak_speed(Device(backend="cuda", index=0, name=name)) == expected


@pytest.mark.parametrize(
    ("text", "count", "mebibytes", "shared"),
    [
        (
            nvidia_xml(nvidia_card(0, processes=[(7, "C", "python", 9)]), nvidia_card(1, extra=samples.MIG)),
            2,
            46068,
            False,
        ),
        (samples.NVIDIA_CSV, 2, 24576, False),
        ("memory.total [MiB];name;\n\n8192;A;\n", 1, 8192, False),
        ("index, memory.total [MiB]\n0, 8192 MiB\n0, 8192 MiB\n", 1, 8192, False),
        ("name, memory.total [MiB]\nNVIDIA Thor, [N/A]\n", 1, None, True),
        ("name, memory.total [MiB]\nNVIDIA A30, [Insufficient Permissions]\n", 1, None, False),
        (samples.NVIDIA_TABLE, 1, 12282, False),
        (samples.MIG_LIST, 1, None, False),
        (samples.amd_static(3), 3, 262128, False),
        ('[{"gpu": 0, "vram": {"size": "16368 MB"}}]', 1, 16368, False),
        (samples.ROCM_APU, 1, 2048, True),
        (samples.XPU_DEVICE, 1, 12288, False),
        (samples.SYSCTL, 1, 2048, True),
        (samples.TEGRASTATS, 1, 30536, True),
    ],
)
def test_a_tools_output_is_known_by_its_content(text, count, mebibytes, shared):
    machine = saved(text)
    expected = [(mebibytes and mebibytes * MIB, shared)] * count
    assert [(gpu.memory_bytes, gpu.shared_memory) for gpu in machine.devices] == expected
    assert bool(machine.notes) == (mebibytes is None)
    assert saved("\ufeff$ the command\r\n" + text.replace("\n", "\r\n")) == machine
    assert saved(json.dumps(machine_to_json(machine) | {"a later key": 1})) == machine


@pytest.mark.parametrize(
    ("content", "expected_text"),
    [
        ("", "it is empty"),
        ("model: x", "no known kind"),
        (samples.NVIDIA_CSV.encode("utf-16"), "Save it as UTF-8"),
        (nvidia_xml(nvidia_card(0))[:300], "line 4"),
        (nvidia_xml(), "lists no GPU"),
        (samples.NVIDIA_CSV + "Tesla P40\n", "line 4 has 1"),
        ("name, memory.total\nA, lots\n", '"lots" is not a size'),
        ('{"card0": []}', "not laid out"),
        ('{"format": 2, "devices": []}', "Upgrade"),
        ('{"format": 1, "devices": [{"backend": "tpu", "index": 0}]}', "devices.0.backend"),
        (
            '{"format": 1, "devices": [{"backend": "cuda", "index": 0, "memory_bytes": -1}]}',
            "memory_bytes cannot be -1",
        ),
    ],
)
def test_an_unreadable_file_gets_its_cause_and_the_kinds_accepted(content, expected_text):
    with pytest.raises(InputError, match=expected_text) as caught:
        saved(content)
    assert "amd-smi static --json" in str(caught.value)


@pytest.mark.skipif(not CAPTURES.exists(), reason="The captures of real tools are not part of the repository.")
@pytest.mark.parametrize(
    ("file", "count", "mebibytes"),
    [
        ("amd-smi/mi210-static.json", 1, 65520),
        ("macos/sysctl-m4-max.txt", 1, 65536),
        ("macos/system_profiler-m2-pro.json", 1, None),
        ("nvidia-smi/8x-h100.xml", 8, 81559),
        ("nvidia-smi/a100-sxm4-v12.xml", 1, 81920),
        ("nvidia-smi/gb10.csv", 1, None),
        ("nvidia-smi/gtx-1660-ti.xml", 1, 5912),
        ("nvidia-smi/h100-mig.csv", 1, 81559),
        ("nvidia-smi/rtx-2080-super-windows.csv", 1, 8192),
        ("nvidia-smi/rtx-3080-v13.xml", 1, 10240),
        ("nvidia-smi/rtx-spark-wsl.csv", 1, 98240),
        ("rocm-smi/mi100_rocm602.json", 4, 32752),
        ("rocm-smi/rx6700xt_rocm430.json", 1, 12272),
        ("rocm-smi/vega-10-XT.json", 1, 16368),
        ("tegrastats/orin-nano.txt", 1, 7620),
        ("xpu-smi/max-1100-discovery-d0.json", 1, 49136),
        ("xpu-smi/max-1100-discovery.json", 2, None),
    ],
)
def test_captures_of_real_tools(file, count, mebibytes):
    devices = load_machine(str(CAPTURES / file)).devices
    assert [gpu.memory_bytes for gpu in devices] == [mebibytes and mebibytes * MIB] * count
