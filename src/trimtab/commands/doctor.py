"""What `trimtab doctor` does."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from trimtab.core.errors import InputError
from trimtab.core.fast_paths import PATHS
from trimtab.doctor.checkup import Checkup, examine, review
from trimtab.doctor.freeing import Claim, StopResult, claims_on, stop
from trimtab.doctor.problems import MachineProblem
from trimtab.hardware.detection import detect
from trimtab.hardware.machine_spec import load_machine
from trimtab.hardware.process import set_allocator_options
from trimtab.hardware.versions import version_of

LIBRARIES = ("peft", "bitsandbytes", "triton")
"""A full checkup also reports the versions of these."""


def run_checkup(described: str | None) -> Checkup:
    return examine(detect()) if described is None else review(load_machine(described))


def run_full_checkup() -> Checkup:
    """The checkup, and each accelerated path on the CPU and on one working GPU of each model."""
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
            fatal=True,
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


def glance() -> Checkup:
    """Readings alone, with no test."""
    return Checkup(detect())


def free_device(index: int, agree: Callable[[Sequence[Claim]], bool]) -> list[StopResult]:
    """`agree` is shown the holders first. Only those that it saw, and that still hold the device, are stopped."""
    claims = _claims(index)
    if not agree(claims):
        return []
    # The question may have waited for hours.
    holding = {claim.holder.pid for claim in _claims(index)}
    left = [claim for claim in claims if claim.process and claim.holder.pid not in holding]
    stopped = stop([claim for claim in claims if claim not in left])
    return [*(StopResult(claim.holder, "no longer holds it", True) for claim in left), *stopped]


def _claims(index: int) -> list[Claim]:
    machine = detect()
    devices = [device for device in machine.devices if device.index == index]
    if not devices:
        ids = sorted({device.index for device in machine.devices})
        hidden = any(device.index == index for device in machine.hidden_devices)
        cause = f"GPU {index} is hidden by {' and '.join(machine.masks)}." if hidden else f"there is no GPU {index}."
        rest = [f"Valid ids: {', '.join(map(str, ids))}."] if ids else machine.notes
        raise InputError(" ".join([f"--free: {cause}", *rest]))
    return [claim for device in devices for claim in claims_on(device)]
