"""Runs `trimtab doctor`, with its `--full` and `--free` options."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from trimtab.core.errors import InputError
from trimtab.core.fast_paths import PATHS
from trimtab.doctor.checkup import Checkup, check_described_machine, check_this_machine
from trimtab.doctor.description import LIBRARIES
from trimtab.doctor.freeing import StopCandidate, StopResult, stop_candidates, stop_processes
from trimtab.doctor.problems import MachineProblem
from trimtab.hardware.detection import detect
from trimtab.hardware.machine_spec import load_machine
from trimtab.hardware.process import set_allocator_options
from trimtab.hardware.versions import version_of


def run_checkup(machine_spec: str | None) -> Checkup:
    """Check this machine, or the one that `--machine` names."""
    return check_this_machine(detect()) if machine_spec is None else check_described_machine(load_machine(machine_spec))


def run_full_checkup() -> Checkup:
    """Check this machine, and test each accelerated path on the CPU and on one working GPU of each model."""
    from trimtab.selfcheck.machine_report import check_device

    checkup = run_checkup(None)
    machine = checkup.machine
    working = {gpu.name: gpu for gpu in reversed(machine.devices) if checkup.health_of(gpu) == "ok"}
    set_allocator_options(machine)
    paths = tuple(result for device in (*working.values(), None) for result in check_device(device, machine.host))
    failed = [
        MachineProblem(
            f"On {result.device}, {PATHS[result.path].title} failed the check against stock transformers.",
            "A run checks its own model, and goes on without a path that fails. Please paste this into a bug report.",
        )
        for result in paths
        if result.status == "failed"
    ]
    return replace(
        checkup,
        machine=replace(machine, versions={**machine.versions, **{name: version_of(name) for name in LIBRARIES}}),
        problems=(*checkup.problems, *failed),
        healthy=checkup.healthy and not failed,
        paths=paths,
    )


def free_device(index: int, confirm: Callable[[Sequence[StopCandidate]], bool]) -> list[StopResult]:
    """Stop the user's processes on a GPU if `confirm` agrees, but only those that it saw and that are still there."""
    candidates = _candidates(index)
    if not confirm(candidates):
        return []
    # The user may have taken hours to answer.
    holding = {candidate.holder.pid for candidate in _candidates(index)}
    released = [candidate for candidate in candidates if candidate.process and candidate.holder.pid not in holding]
    stopped = stop_processes([candidate for candidate in candidates if candidate not in released])
    return [*(StopResult(candidate.holder, "no longer holds it", gone=True) for candidate in released), *stopped]


def _candidates(index: int) -> list[StopCandidate]:
    machine = detect()
    devices = [device for device in machine.devices if device.index == index]
    if not devices:
        ids = sorted({device.index for device in machine.devices})
        hidden = any(device.index == index for device in machine.hidden_devices)
        cause = f"GPU {index} is hidden by {' and '.join(machine.masks)}." if hidden else f"there is no GPU {index}."
        remedy = f"Valid ids: {', '.join(map(str, ids))}." if ids else " ".join(machine.notes)
        raise InputError(cause, key="--free", remedy=remedy)
    return [candidate for device in devices for candidate in stop_candidates(device)]
