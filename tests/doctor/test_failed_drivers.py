"""A GPU driver that fails or hangs makes the machine unhealthy, and never becomes a run on the CPU."""

import json
import os
import shlex
import signal
import subprocess
import sys
import threading
from dataclasses import replace
from pathlib import Path

import pynvml
import pytest

import trimtab
from tests.hardware import samples
from tests.hardware.fakes import SLEEP, build, fail, write
from tests.hardware.samples import GIB, nvidia_card, nvidia_xml
from trimtab import detect
from trimtab.cli import main
from trimtab.cluster.resources import common_machine
from trimtab.core.errors import DoesNotFitError
from trimtab.doctor import probe
from trimtab.doctor.preflight import check_gpus
from trimtab.hardware import detection, vendor_tools
from trimtab.hardware.machine_spec import load_machine
from trimtab.hardware.selection import select_gpus
from trimtab.hardware.vendors import cuda_order, nvidia


def says(text, status=1, stream=1):
    return f"echo {shlex.quote(text)} >&{stream}; exit {status}"


MISMATCH = says("Failed to initialize NVML: Driver/library version mismatch\nNVML library version: 580.95", 18)
PCI_VENDORS = {"nvidia-smi": "0x10de", "amd-smi": "0x1002", "rocm-smi": "0x1002", "xpu-smi": "0x8086"}
LOST_ITS_ONLY_GPU = says("Unable to determine the device handle for GPU0: Unknown Error\nNo devices were found", 6)
NO_CARD = [
    ("nvidia-smi", says("NVIDIA-SMI has failed because it couldn't communicate with the NVIDIA driver.", 9)),
    ("nvidia-smi", says("NVIDIA-SMI couldn't find libnvidia-ml.so library in your system.", 12)),
    ("nvidia-smi", says("No devices were found", 6)),
    ("amd-smi", says("ERROR:root:Unable to detect any GPU devices, check amdgpu version and module status", 255, 2)),
    ("rocm-smi", says("ERROR:root:Driver not initialized (amdgpu not found in modules)", 0, 2)),
    ("xpu-smi", says("Error: Level Zero Initialization Error")),
]


@pytest.fixture
def command(install, capsys, monkeypatch):
    """Runs a command, and gives its status and all that it printed, as one line."""
    monkeypatch.setattr("trimtab.hardware.host.free_disk", lambda folder: 100 * GIB)
    probe_says(monkeypatch, None)

    def run(*arguments):
        status = 0
        try:
            main([*map(str, arguments)])
        except SystemExit as stop:
            status = stop.code
        return status, " ".join("".join(capsys.readouterr()).split())

    return run


def probe_says(monkeypatch, fault):
    monkeypatch.setattr(probe, "_PROGRAM", (sys.executable, "-S", "-c", f"print({json.dumps({'fault': fault})!r})"))


def fit_card(tmp_path, vendor, address="0000:3b:00.0"):
    write(tmp_path / "pci" / address, {"vendor": vendor, "class": "0x030200"})


def refusal(*choice):
    with pytest.raises(DoesNotFitError, match="To use the CPU instead") as caught:
        check_gpus(detect(), *choice)
    return str(caught.value)


@pytest.mark.parametrize("tool", PCI_VENDORS)
@pytest.mark.parametrize(
    ("script", "expected_text"),
    [
        ("exit 1", "failed with status 1"),
        ("kill -SEGV $$", "failed with status -11"),
        (says("Permission denied", 4, 2), "video and render"),
        (r"printf '\033[2J\377'", r'printed something unexpected: "\x1b[2J'),
    ],
)
def test_a_tool_that_fails_or_prints_garbage_is_a_fault(install, tool, script, expected_text):
    install(tool, script)
    assert expected_text in refusal()
    assert check_gpus(detect(), "cpu") == ()


@pytest.mark.parametrize("tool", PCI_VENDORS)
def test_a_tool_that_hangs_is_a_fault(install, monkeypatch, tool):
    install(tool, f"{SLEEP} 60")
    monkeypatch.setattr(vendor_tools, "TIME_LIMIT_SECONDS", 0.1)
    assert f"{tool} gave no answer in 0.1 s. Restart the machine" in refusal()


def test_a_tool_that_cannot_be_killed_is_left_behind(install, monkeypatch):
    install("nvidia-smi", f"exec {SLEEP} 60")
    monkeypatch.setattr(vendor_tools, "TIME_LIMIT_SECONDS", 0.1)
    survivors = []
    monkeypatch.setattr(subprocess.Popen, "kill", lambda process: survivors.append(process))
    assert "gave no answer" in refusal()
    (survivor,) = survivors
    assert survivor.poll() is None
    survivor.terminate()
    survivor.communicate()


def test_a_tool_that_prints_without_end_is_stopped(install, monkeypatch):
    install("nvidia-smi", "while :; do echo more; done")
    monkeypatch.setattr(vendor_tools, "_MAX_OUTPUT_BYTES", 100)
    assert "printed without end" in refusal()


def test_a_child_that_keeps_the_pipe_open_does_not_hide_a_tools_answer(install):
    install("tool", f"{SLEEP} 60 & echo $!")
    os.kill(int(vendor_tools.run_tool(["tool"], 30)), signal.SIGKILL)
    install("tool", f"{SLEEP} 60 & echo $! > child; {MISMATCH}")
    with pytest.raises(vendor_tools.ToolError, match=r"status 18: .*version mismatch"):
        vendor_tools.run_tool(["tool"], 30)
    os.kill(int(Path("child").read_text()), signal.SIGKILL)


def test_a_tool_that_has_lost_its_only_gpu_is_a_fault(install):
    install("nvidia-smi", LOST_ITS_ONLY_GPU)
    assert "power and cooling" in refusal()


@pytest.mark.parametrize(("tool", "script"), NO_CARD)
def test_a_tool_without_a_driver_is_a_fault_only_if_a_card_is_fitted(install, tmp_path, tool, script):
    install(tool, script)
    assert check_gpus(detect()) == ()
    fit_card(tmp_path, PCI_VENDORS[tool])
    assert "GPU is fitted at 0000:3b:00.0" in refusal()


def test_a_cuda_container_on_a_host_without_a_gpu_is_healthy(command, install, monkeypatch, tmp_path):
    build(monkeypatch, cuda="13.0")
    monkeypatch.setattr(pynvml, "nvmlInit", fail(pynvml.NVML_ERROR_DRIVER_NOT_LOADED))
    install("nvidia-smi", "")
    (tmp_path / "bin/nvidia-smi").write_text("")  # What an image keeps of a mount that it was built with.
    install("xpu-smi", says('{"device_list": null}', 0))
    status, printed = command("doctor")
    assert status == 0
    assert printed.endswith("Healthy: ready to train on the CPU.")


def test_graphics_that_are_not_for_this_machines_runs_are_no_fault(install, tmp_path):
    install(*NO_CARD[-1])
    fit_card(tmp_path, "0x8086", "0000:00:02.0")
    fit_card(tmp_path, "0x1002", "0000:05:00.0")
    fit_card(tmp_path, "0x10de")
    (tmp_path / "pci/0000:3b:00.0/driver").symlink_to("../drivers/vfio-pci")
    assert detect().faults == ()


@pytest.mark.parametrize(
    ("code", "remedy"),
    [
        (pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH, "updated while the old one was loaded"),
        (pynvml.NVML_ERROR_NO_PERMISSION, "video and render"),
        (pynvml.NVML_ERROR_GPU_IS_LOST, "power and cooling"),
        (pynvml.NVML_ERROR_UNKNOWN, "Restart the container"),
    ],
)
def test_each_failure_of_nvml_has_its_remedy(install, monkeypatch, code, remedy):
    monkeypatch.setattr(pynvml, "nvmlInit", fail(code))
    assert remedy in refusal()


def test_nvml_that_hangs_is_a_fault(install, monkeypatch):
    release = threading.Event()
    monkeypatch.setattr(pynvml, "nvmlInit", lambda: release.wait() and fail(pynvml.NVML_ERROR_UNKNOWN)())
    monkeypatch.setattr(detection, "_TIME_LIMIT_SECONDS", 0.2)
    assert "NVIDIA's driver gave no answer in 0.2 s" in refusal()
    release.set()


@pytest.mark.parametrize(("mask", "is_cpu"), [("", True), ("-1", True), ("0", False), ("GPU-ab", False)])
@pytest.mark.parametrize("tool", ["nvidia-smi", "xpu-smi"])
def test_a_mask_that_hides_every_gpu_asks_for_the_cpu(install, monkeypatch, tool, mask, is_cpu):
    install(tool, MISMATCH)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", mask)
    machine = detect()
    assert (machine.faults == ()) == is_cpu
    assert "version mismatch" in machine.notes[0]


@pytest.mark.parametrize("query", ["nvmlDeviceGetHandleByIndex", "nvmlDeviceGetMemoryInfo"])
def test_a_lost_card_is_left_out_with_a_warning_unless_it_is_needed(command, nvml, monkeypatch, caplog, query):
    build(monkeypatch, cuda="13.0")
    working = getattr(pynvml, query)
    nvml(**{query: lambda card, *rest: working(card, *rest) if card else fail(pynvml.NVML_ERROR_GPU_IS_LOST)()})
    assert [gpu.index for gpu in check_gpus(detect())] == [1]
    assert "cannot reach GPU 0" in caplog.text
    assert "cannot reach GPU 0" in refusal(None, [0, 1])
    status, printed = command("doctor")
    assert status == 3
    assert printed.endswith("Unhealthy: 1 problem to fix. Ready to train: GPU 1.")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    assert "cannot reach GPU 0" in refusal()
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1")
    assert command("doctor")[0] == 0


def test_another_vendors_failure_matters_only_without_a_gpu_that_torch_can_use(install, monkeypatch):
    build(monkeypatch, cuda="12.6")
    install("nvidia-smi", {"-q -x": nvidia_xml(nvidia_card(0))})
    install("amd-smi", "exit 1")
    assert len(check_gpus(detect())) == 1
    install("nvidia-smi", MISMATCH)
    install("amd-smi", {"static": samples.amd_static(1)})
    assert "version mismatch" in refusal()


def test_a_card_that_torch_is_not_built_for_is_refused_and_integrated_graphics_are_warned_of(
    install, monkeypatch, caplog
):
    install("rocm-smi", {"--show": samples.ROCM_APU})
    assert check_gpus(detect()) == ()
    assert "CPU build" in caplog.text
    install("nvidia-smi", {"-q -x": nvidia_xml(nvidia_card(0))})
    assert "pip install --force-reinstall torch" in refusal()
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert check_gpus(detect()) == ()


def test_a_mask_that_hides_every_gpu_by_mistake_is_warned_of(install, monkeypatch, caplog):
    install("nvidia-smi", {"-q -x": nvidia_xml(nvidia_card(0))})
    for mask in ("-1", "1"):
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", mask)
        assert check_gpus(detect()) == ()
    assert [message.partition(".")[0] for message in caplog.messages] == ["CUDA_VISIBLE_DEVICES=1 hides every GPU"]


def test_a_card_with_mig_on_and_no_instance_is_refused(install, monkeypatch):
    build(monkeypatch, cuda="12.6")
    empty = "<mig_mode><current_mig>Enabled</current_mig></mig_mode>"
    install("nvidia-smi", {"-q -x": nvidia_xml(nvidia_card(0, extra=empty))})
    assert "MIG on and no instance" in refusal()


@pytest.mark.parametrize(
    ("program", "expected_text"),
    [("raise SystemExit('CUDA error 802')", "fabric manager"), ("import time; time.sleep(60)", "did not start CUDA")],
)
def test_cuda_that_does_not_start_is_found_without_torch(install, monkeypatch, tmp_path, program, expected_text):
    build(monkeypatch, cuda="12.6")
    install("nvidia-smi", {"-q -x": nvidia_xml(nvidia_card(0))})
    write(tmp_path, {"start.py": program})
    monkeypatch.setattr(cuda_order, "__file__", str(tmp_path / "start.py"))
    monkeypatch.setattr(nvidia, "START_LIMIT_SECONDS", 0.3 if "sleep" in program else 60)
    assert expected_text in refusal()


def test_a_driver_that_is_too_old_is_refused_unless_torch_runs_on_it(install, monkeypatch):
    build(monkeypatch, cuda="13.0")
    install("nvidia-smi", {"-q -x": nvidia_xml(nvidia_card(0))})
    probe_says(monkeypatch, "The NVIDIA driver on your system is too old")
    assert "560.35.03 is too old" in refusal()
    probe_says(monkeypatch, None)
    assert len(check_gpus(detect())) == 1


def test_a_clusters_node_with_a_failed_driver_does_not_turn_the_run_into_one_on_cpus(install):
    install("nvidia-smi", MISMATCH)
    healthy = replace(load_machine("t4"), host=detect().host)
    cluster = common_machine([(healthy, {"GPU": 1}), (detect(), {"GPU": 1})])
    with pytest.raises(DoesNotFitError, match="version mismatch"):
        select_gpus(cluster, None, None)


def test_doctor_reports_the_fault_and_its_json_reads_back(command, install):
    install("nvidia-smi", MISMATCH)
    status, printed = command("doctor")
    assert (status, printed.count("version mismatch")) == (3, 1)
    status, printed = command("doctor", "--json")
    report = json.loads(printed)
    assert (status, report["healthy"], report["faults"][0]["backend"]) == (3, False, "cuda")
    Path("saved").write_text(printed)
    assert load_machine("saved").faults == detect().faults


@pytest.fixture
def trained(recipe):
    """A run that did not ask for a device, and its recipe in a file."""
    settings = recipe(data={"eval": 0.4}, resources=None, run={"steps": 1})
    Path("recipe.yaml").write_text(json.dumps(settings))
    trimtab.train(settings)
    return settings


@pytest.mark.slow
def test_every_command_exits_3_until_the_user_asks_for_the_cpu(command, trained, install, monkeypatch):
    install("nvidia-smi", MISMATCH)
    monkeypatch.setattr("trimtab.cli.chat_view.run_chat", lambda sessions: None)
    takes_recipe = [("plan", "recipe.yaml"), ("check", "recipe.yaml"), ("train", "recipe.yaml", "run.steps=2")]
    init = ("init", "new.yaml", "--yes", "--model", trained["model"], "--data", "rows.jsonl")
    others = [("eval", "run"), ("chat", "run"), init]
    for arguments in (*takes_recipe, *others):
        status, printed = command(*arguments)
        assert (status, "version mismatch" in printed, "Restart the machine" in printed) == (3, True, True), arguments
    for function in (trimtab.train, trimtab.plan):
        with pytest.raises(DoesNotFitError, match="version mismatch"):
            function(trained)
    assert command("plan", "recipe.yaml", "--machine", "rtx3070")[0] == 0
    for arguments in takes_recipe:
        assert command(*arguments, "resources.device=cpu")[0] == 0, arguments
    assert command("chat", "run")[0] == 0
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    for arguments in (*takes_recipe, *others):
        assert command(*arguments)[0] == 0, arguments


@pytest.mark.slow
def test_a_gpu_on_which_torch_fails_stops_every_command_that_loads_a_model(command, trained, install, monkeypatch):
    build(monkeypatch, cuda="12.6")
    install("nvidia-smi", {"-q -x": nvidia_xml(nvidia_card(0))})
    probe_says(monkeypatch, "CUDA unknown error")
    for arguments in (("check", "recipe.yaml"), ("train", "recipe.yaml"), ("eval", "run"), ("chat", "run")):
        status, printed = command(*arguments)
        assert (status, "GPU 0 failed the test: CUDA unknown error" in printed) == (3, True), (arguments, printed)


def test_init_warns_of_a_gpu_that_it_leaves_out(command, install):
    install("rocm-smi", {"--show": samples.ROCM_APU})
    assert "Warning: torch 2.13.0 is a CPU build" in command("init", "--yes", "--model", "./missing")[1]


def test_the_studio_gets_the_same_refusal_and_verdict(command, install):
    from trimtab.studio import tasks

    install("nvidia-smi", MISMATCH)
    with pytest.raises(DoesNotFitError, match="version mismatch"):
        tasks.plan_draft("{model: org/model, data: {train: org/rows}, reward: exact}", Path.cwd(), None)
    assert tasks.check_machine().healthy is False
