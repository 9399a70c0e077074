"""Puts a checkup into words, for the terminal and for the studio's Machine page."""

from collections.abc import Iterator

from trimtab.core.fast_paths import PathResult
from trimtab.core.text import format_bytes, plural
from trimtab.doctor.checkup import Checkup
from trimtab.doctor.freeing import StopCandidate
from trimtab.doctor.problems import describe_gpu_process
from trimtab.hardware.machine import Device, Host, Machine
from trimtab.hardware.selection import describe_masks

LIBRARIES = ("peft", "bitsandbytes", "triton")
"""A full checkup also reports the versions of these."""
_SOFTWARE = {"trimtab": "trimtab", "python": "Python"} | {name: name for name in ("torch", "transformers", *LIBRARIES)}
_GPU_SOFTWARE = {"cuda": "CUDA", "cudnn": "cuDNN", "rocm": "ROCm", "xpu": "XPU"}


def checkup_rows(checkup: Checkup) -> list[tuple[str, str]]:
    """Return the facts about the machine, each with its label. A label may repeat."""
    machine = checkup.machine
    sandbox = ("Sandbox", f"{checkup.sandbox} and seccomp; a trial program ran" if checkup.sandbox else "")
    rows = [*host_rows(machine.host), *_software_rows(machine), sandbox, *_gpu_rows(machine)]
    return [(label, text) for label, text in rows if text]


def other_notes(checkup: Checkup) -> list[str]:
    """Return the notes on the machine that no problem repeats."""
    return [note for note in checkup.machine.notes if all(note != problem.text for problem in checkup.problems)]


def describe_verdict(checkup: Checkup) -> str:
    passed = sorted(index for index, probe in checkup.probes.items() if not probe.fault)
    if checkup.healthy is None:
        return "This is a description: nothing was tested."
    if checkup.healthy:
        target = f"GPU {passed[0]}" if len(passed) == 1 else plural(len(passed), "GPU")
        return f"Healthy: ready to train on {target if passed else 'the CPU'}."
    count = plural(sum(problem.fatal for problem in checkup.problems), "problem")
    some_passed = 0 < len(passed) < len(checkup.machine.devices)
    ready = f" Ready to train: GPU {', '.join(map(str, passed))}." if some_passed else ""
    return f"Unhealthy: {count} to fix.{ready}"


def describe_path_result(result: PathResult) -> str:
    return _join(_join(*result.dtypes), result.reason, between=": ")


def describe_stop_candidate(candidate: StopCandidate) -> str:
    stays = f": stays, as {candidate.spared_because}" if candidate.spared_because else ""
    return f"{describe_gpu_process(candidate.holder)}{stays}"


def host_rows(host: Host) -> Iterator[tuple[str, str]]:
    cores = host.physical_cores and plural(host.physical_cores, "core")
    if cores and host.logical_cores and host.logical_cores != host.physical_cores:
        cores += f" ({host.logical_cores} logical)"
    limited = host.threads and host.threads != host.physical_cores and f"{host.threads} usable"
    load = host.load_percent is not None and f"load {host.load_percent:.0f}%"
    yield "System", _join(host.system, host.processor)
    yield "CPU", _join(_join(cores, limited, load), _join(*host.instructions), between="; ")
    free = "" if host.free_bytes is None else f"{format_bytes(host.free_bytes)} free of "
    yield "Memory", f"{free}{format_bytes(host.memory_bytes)}" if host.memory_bytes else ""
    yield "Disk", "" if host.free_disk_bytes is None else f"{format_bytes(host.free_disk_bytes)} free"


def _software_rows(machine: Machine) -> Iterator[tuple[str, str]]:
    versions = machine.versions
    for label, titles in {"Software": _SOFTWARE, "Runtime": _GPU_SOFTWARE}.items():
        yield label, ", ".join(f"{title} {versions[key]}" for key, title in titles.items() if versions.get(key))
    newest = versions.get("driver_cuda")
    yield "Driver", _join(versions.get("driver"), newest and f"up to CUDA {newest}")


def _gpu_rows(machine: Machine) -> Iterator[tuple[str, str]]:
    if machine.nodes > 1:
        yield "Nodes", f"{machine.nodes}, each as shown"
    # What all GPUs of one model have in common is shown once, which leaves room in the table for readings.
    for model in dict.fromkeys(map(_describe_model, machine.devices)):
        yield "GPU", f"{sum(_describe_model(gpu) == model for gpu in machine.devices)} × {model}"
    if machine.masks:
        visible = len({gpu.index for gpu in machine.devices})
        total = visible + len(machine.hidden_devices)
        yield "Mask", f"{describe_masks(machine)} leaves {visible} of {plural(total, 'GPU')}"


def _describe_model(gpu: Device) -> str:
    capability = gpu.compute_capability
    if capability and gpu.backend == "cuda":
        capability = f"compute {capability}"
    dtypes = [name for name in gpu.precisions or () if name != "float32"] or gpu.precisions or ()
    details = _join(capability, *dtypes, gpu.shared_memory and "shares the host's memory")
    return _join(gpu.name or "unnamed", details, between="; ")


def _join(*parts: object, between: str = ", ") -> str:
    return between.join(str(part) for part in parts if part)
