import copy
import dataclasses
import os
import pickle
import subprocess
import sys
import threading
from pathlib import Path
from types import SimpleNamespace

import psutil
import pynvml
import pytest

from tests.hardware import samples
from tests.hardware.fakes import SLEEP, build, fail, write
from tests.hardware.samples import GIB, MIB, nvidia_card, nvidia_xml, uuid
from trimtab import detect
from trimtab.hardware import detection, gpu_processes, host, vendor_tools
from trimtab.hardware.vendors import cuda_order


def indices(machine):
    return [device.index for device in machine.devices]


def test_detection_imports_no_torch():
    code = "import sys, trimtab; assert trimtab.detect().versions['torch']; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_a_machine_without_a_gpu_says_why_and_cannot_be_changed(install):
    machine = detect()
    assert machine.devices == () and "nvidia-smi" in machine.notes[0]
    assert 0 < machine.host.free_bytes <= machine.host.memory_bytes and machine.host.threads >= 1
    with pytest.raises(dataclasses.FrozenInstanceError):
        machine.nodes = 2
    with pytest.raises(TypeError):
        machine.versions["torch"] = "1"
    assert {machine} == {pickle.loads(pickle.dumps(machine)), copy.deepcopy(machine)}


def test_a_card_without_a_driver_is_noticed(install, tmp_path):
    write(tmp_path, {"pci/a/vendor": "0x10de", "pci/a/class": "0x030200"})
    assert "driver is missing" in detect().notes[0]


def test_nvml_gives_what_it_knows_and_leaves_the_rest_unknown(nvml, tmp_path):
    write(tmp_path, {"pci/0000:e1:00.0/numa_node": 1, "pci/0000:e0:00.0/numa_node": -1})
    machine = detect()
    one, two = machine.devices
    assert (two.name, two.uuid, two.precisions) == ("Tesla T4", uuid(1), ("float32", "float16"))
    assert (two.memory_bytes, two.used_bytes, two.free_bytes) == (900, 300, 500)
    assert (two.load_percent, two.temperature_celsius, two.power_watts, two.power_limit_watts) == (0, 50, 26.5, None)
    assert (one.numa_node, two.numa_node, machine.versions["driver_cuda"]) == (None, 1, "13.2")


def test_a_gpu_without_memory_of_its_own_has_the_hosts(nvml):
    nvml(nvmlDeviceGetMemoryInfo=fail(pynvml.NVML_ERROR_NOT_SUPPORTED))
    machine = detect()
    gpu = machine.devices[0]
    assert (gpu.shared_memory, gpu.memory_bytes) == (True, machine.host.memory_bytes)
    assert gpu.free_bytes == machine.host.free_bytes
    nvml(nvmlDeviceGetMemoryInfo=fail(pynvml.NVML_ERROR_NO_PERMISSION))
    assert (detect().devices[0].shared_memory, detect().devices[0].memory_bytes) == (False, None)


def test_nvml_lists_mig_instances_and_skips_empty_slots(nvml):
    nvml(
        nvmlDeviceGetMigMode=lambda handle: [int(handle == 1), 0],
        nvmlDeviceGetMaxMigDeviceCount=lambda handle: 7,
        nvmlDeviceGetMigDeviceHandleByIndex=lambda _, slot: 5 if slot == 2 else fail(pynvml.NVML_ERROR_NOT_FOUND)(),
    )
    whole, split = detect().devices
    assert whole.mig_instances is None and [(part.index, part.uuid) for part in split.mig_instances] == [(1, uuid(5))]


def test_a_lost_card_does_not_renumber_the_others(nvml, monkeypatch):
    nvml(nvmlDeviceGetHandleByIndex=lambda index: index or fail(pynvml.NVML_ERROR_GPU_IS_LOST)())
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1")
    machine = detect()
    assert machine.devices[0].uuid == uuid(1) and "cannot reach GPU 0" in machine.notes[0]


def test_a_driver_that_hangs_or_does_not_start_leaves_a_note(nvml, monkeypatch):
    nvml(nvmlInit=fail(pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH))
    assert "version mismatch" in detect().notes[0]
    release = threading.Event()
    nvml(nvmlInit=lambda: release.wait() and fail(pynvml.NVML_ERROR_UNKNOWN)())
    monkeypatch.setattr(detection, "_TIME_LIMIT_SECONDS", 0.1)
    assert "NVIDIA's driver gave no answer in 0.1 s." in detect().notes
    release.set()


@pytest.mark.parametrize(("opened", "owned"), [("/dev/null", False), ("/dev/nvidia0", True)])
def test_in_a_container_a_hosts_process_id_is_not_taken_for_a_local_one(nvml, tmp_path, monkeypatch, opened, owned):
    nvml(nvmlDeviceGetComputeRunningProcesses=lambda _: [SimpleNamespace(pid=os.getpid(), usedGpuMemory=None)])
    monkeypatch.setattr(gpu_processes, "_PROCESSES", tmp_path)
    for link, target in {"self/ns/pid": "pid:[4026532000]", f"{os.getpid()}/fd/3": opened}.items():
        (tmp_path / link).parent.mkdir(parents=True)
        (tmp_path / link).symlink_to(target)
    assert detect().devices[0].holders[0].user == (psutil.Process().username() if owned else None)


@pytest.mark.parametrize(
    ("mask", "expected"),
    [
        ("0,1,8,2,3", [0, 1]),
        ("0,1,2,3,0", []),
        ("-1", []),
        ("", []),
        ("7, 2", [7, 2]),
        ("1gpu2,2ampere", [1, 2]),
        (f"{uuid(5)},GPU-3a", [5, 3]),
        ("GPU-5a,GPU-", [5]),
        ("GPU-5a,2", [5]),
        (f"GPU-5a,{uuid(5)}", []),
    ],
)
def test_cudas_mask(install, monkeypatch, mask, expected):
    install("nvidia-smi", {"-q -x": nvidia_xml(*map(nvidia_card, range(8)))})
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", mask)
    monkeypatch.setenv("HIP_VISIBLE_DEVICES", "4")
    machine = detect()
    assert [(gpu.position, gpu.index) for gpu in machine.devices] == list(enumerate(expected))
    assert (len(machine.hidden_devices), machine.masks) == (8 - len(expected), {"CUDA_VISIBLE_DEVICES": mask})


@pytest.mark.parametrize(
    ("masks", "expected"),
    [
        ({"ROCR": "2,3", "HIP": "1"}, [3]),
        ({"ROCR": "1", "HIP": "1"}, []),
        ({"HIP": "2", "CUDA": "1"}, [2]),
        ({"ROCR": "3,2", "CUDA": "1"}, [2]),
        ({"ROCR": "GPU-0000000000000ab1"}, [1]),
    ],
)
def test_hip_indexes_what_rocr_leaves(install, monkeypatch, masks, expected):
    install("amd-smi", {"static": samples.amd_static(4)})
    for name, mask in masks.items():
        monkeypatch.setenv(f"{name}_VISIBLE_DEVICES", mask)
    assert indices(detect()) == expected


def test_a_mask_over_mixed_gpus_counts_in_cudas_order(install, monkeypatch, tmp_path):
    install("nvidia-smi", {"-q -x": nvidia_xml(nvidia_card(0, name="Tesla T4"), nvidia_card(1))})
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    monkeypatch.setattr(cuda_order, "__file__", str(tmp_path / "order.py"))
    assert "CUDA_DEVICE_ORDER" in detect().notes[0]
    write(tmp_path, {"order.py": f"print({uuid(1)!r}, {uuid(0)!r})"})
    assert indices(detect()) == [1]
    monkeypatch.setenv("CUDA_DEVICE_ORDER", "PCI_BUS_ID")
    assert indices(detect()) == [0]


def test_a_mig_mask_leaves_that_instance(install, monkeypatch):
    install("nvidia-smi", {"-q -x": nvidia_xml(nvidia_card(0, extra=samples.MIG)), "-L": samples.MIG_LIST})
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "MIG-bb")
    (part,) = detect().devices
    assert (part.uuid, part.position, part.free_bytes) == ("MIG-bbbb", 0, 9720 * MIB)


def test_nvidia_smi_that_only_answers_queries_is_enough(install):
    install("nvidia-smi", {"--query-gpu": samples.NVIDIA_CSV})
    assert [gpu.precisions for gpu in detect().devices] == [("float32",)] * 2


@pytest.mark.parametrize("tool", ["nvidia-smi", "amd-smi", "rocm-smi", "xpu-smi"])
@pytest.mark.parametrize(
    ("script", "expected_text"),
    [
        ("echo 'no permission' >&2; exit 9", "failed with status 9: no permission"),
        (r"printf '\033[2J\377'", r'printed something unexpected: "\x1b[2J'),
        ("""echo '{"gpu_data": 3, "card0": 3, "device_list": 3}'""", "printed something unexpected"),
    ],
)
def test_a_broken_tool_gives_one_line(install, tool, script, expected_text):
    install(tool, script)
    machine = detect()
    assert machine.devices == () and len(machine.notes) == 1 and machine.notes[0].startswith(f"{tool} {expected_text}")


def test_a_hung_tool_is_ended_with_its_children(install, monkeypatch):
    install("nvidia-smi", f"{SLEEP} 60 & echo $! > child; wait")
    monkeypatch.setattr(vendor_tools, "TIME_LIMIT_SECONDS", 0.5)
    assert detect().notes == ("nvidia-smi gave no answer in 0.5 s.",)
    pid = int(Path("child").read_text())
    assert all(p.info["status"] == "zombie" for p in psutil.process_iter(["status"]) if p.pid == pid)


def test_amd_smis_three_answers_are_joined(install):
    install("amd-smi", {"static": samples.amd_static(2), "metric": samples.AMD_METRIC, "process": samples.AMD_PROCESS})
    one, two = detect().devices
    assert (one.backend, one.torch_type, one.free_bytes) == ("rocm", "cuda", (262128 - 1024) * MIB)
    assert (one.load_percent, one.temperature_celsius, one.power_watts, one.power_limit_watts) == (55, 61, 410, 1000)
    assert [holder.memory_bytes for holder in one.holders] == [512 * MIB]
    assert (two.used_bytes, two.free_bytes, two.holders) == (None, None, ())


def test_an_apu_has_the_shared_pool_rather_than_its_small_slice(install):
    install("amd-smi", "exit 1")
    install("rocm-smi", {"--show": samples.ROCM_APU})
    (gpu,) = detect().devices
    assert (gpu.shared_memory, gpu.memory_bytes) == (True, 2 * GIB)


def test_the_kernel_shows_amds_cards_and_their_order(install, tmp_path, monkeypatch):
    nodes = "sys/class/kfd/kfd/topology/nodes"
    write(tmp_path, {f"{nodes}/0/properties": "simd_count 0", "sys/class/kfd/kfd/proc/4999999/vram_72": 64})
    for node, bus in ((2, 0xE1), (10, 0xE0), (11, 0xE2)):
        facts = f"simd_count 416\ngfx_target_version 90010\ndrm_render_minor {node}\nlocation_id {bus << 8}\ndomain 0"
        write(tmp_path, {f"{nodes}/{node}/properties": facts, f"{nodes}/{node}/gpu_id": f"7{node}"})
        files = {"mem_info_vram_total": 900, "mem_info_vram_used": 100, "hwmon/hwmon3/power1_average": 42_000_000}
        write(tmp_path / f"sys/class/drm/renderD{node}/device", files)
    write(tmp_path, {"dev/dri/renderD2": "", "dev/dri/renderD10": ""})
    one, _ = detect().devices
    assert (one.compute_capability, one.free_bytes, one.power_watts) == ("gfx90a", 800, 42)
    assert [holder.pid for holder in one.holders] == [4999999]
    install("amd-smi", {"static": samples.amd_static(3)})
    monkeypatch.setenv("ROCR_VISIBLE_DEVICES", "0")
    assert indices(detect()) == [1]


def test_intel(install, monkeypatch):
    answers = {"discovery -j": samples.XPU_LIST, "discovery -d 0": samples.XPU_DEVICE, "stats": samples.XPU_STATS}
    install("xpu-smi", answers | {"ps": samples.XPU_PS})
    (gpu,) = detect().devices
    assert (gpu.memory_bytes, gpu.used_bytes, gpu.power_watts) == (12 * GIB, 200 * MIB, 35.5)
    assert [(holder.name, holder.memory_bytes) for holder in gpu.holders] == [("python", 2 * MIB)]
    monkeypatch.setenv("ZE_AFFINITY_MASK", "1")
    assert detect().devices == ()


def test_apple(install, monkeypatch):
    monkeypatch.setattr("platform.system", lambda: "Darwin")
    install("sysctl", {"hw": samples.SYSCTL})
    install("ioreg", {"-r": samples.IOREG})
    machine = detect()
    (gpu,) = machine.devices
    assert (gpu.backend, gpu.shared_memory, gpu.memory_bytes) == ("mps", True, 2 * GIB)
    assert (gpu.used_bytes, gpu.load_percent) == (4096, 9)
    assert (machine.host.system, machine.host.instructions) == ("macOS", ("neon",))


def test_a_jetson_needs_no_nvml(install, tmp_path):
    write(tmp_path / "device-tree", {"compatible": "nvidia,p3768\0nvidia,tegra234\0", "model": "Jetson Orin Nano\0"})
    machine = detect()
    (gpu,) = machine.devices
    assert (gpu.name, gpu.compute_capability, gpu.memory_bytes) == (
        "Jetson Orin Nano",
        "8.7",
        machine.host.memory_bytes,
    )


def test_of_two_vendors_the_one_that_torch_is_built_for_is_used(install, monkeypatch):
    install("nvidia-smi", {"-q -x": nvidia_xml(nvidia_card(0))})
    install("amd-smi", {"static": samples.amd_static(1)})
    assert detect().devices[0].backend == "cuda"
    build(monkeypatch, __version__="2.13.0+rocm7.2")
    machine = detect()
    assert (machine.devices[0].backend, machine.versions["rocm"]) == ("rocm", "7.2")
    assert "NVIDIA's GPU is left out" in machine.notes[-1]


def test_without_its_tool_an_intel_card_is_found_through_torch(install, monkeypatch, tmp_path):
    module = """from types import SimpleNamespace as N
card = N(name="A", total_memory=8)
xpu = N(device_count=lambda: 1, mem_get_info=lambda i: (6, 8), get_device_properties=lambda i: card)
"""
    write(tmp_path, {"site/torch.py": module})
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"), prepend=os.pathsep)
    monkeypatch.setenv("ZE_AFFINITY_MASK", "3")
    build(monkeypatch, xpu="20250301")
    assert [(gpu.backend, gpu.position, gpu.used_bytes) for gpu in detect().devices] == [("xpu", 0, 2)]


@pytest.mark.parametrize(
    ("membership", "mounts", "files"),
    [
        (
            "0::/job/step",
            "1 1 0:1 / {0} rw - cgroup2 cgroup2 rw",
            {
                "job/step/memory.max": "max",
                "job/step/cpu.max": "max 100000",
                "job/memory.max": 100 * MIB,
                "job/memory.current": 70 * MIB,
                "job/memory.stat": f"anon 1\ninactive_file {30 * MIB}",
                "job/cpu.max": "150000 100000",
            },
        ),
        (
            "4:memory:/docker/abc\n3:cpu,cpuacct:/docker/abc",
            "1 1 0:1 /docker/abc {0}/m rw - cgroup x memory\n2 1 0:2 /docker/abc {0}/c rw - cgroup x cpu,cpuacct",
            {
                "m/memory.limit_in_bytes": 100 * MIB,
                "m/memory.usage_in_bytes": 70 * MIB,
                "m/memory.stat": f"inactive_file 1\ntotal_inactive_file {30 * MIB}",
                "c/cpu.cfs_quota_us": 50000,
                "c/cpu.cfs_period_us": 100000,
            },
        ),
    ],
)
def test_a_containers_limits_bound_memory_and_threads(tmp_path, monkeypatch, membership, mounts, files):
    write(tmp_path, files | {"cgroup": membership, "mountinfo": mounts.format(tmp_path)})
    monkeypatch.setattr(host, "_PROC_SELF", tmp_path)
    limited = host.read_host()
    assert (limited.memory_bytes, limited.free_bytes, limited.threads) == (100 * MIB, 60 * MIB, 1)
    assert limited.free_disk_bytes > 0 and host.free_disk(tmp_path / "not/yet/made") > 0
