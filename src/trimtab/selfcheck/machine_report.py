"""Checks every accelerated path on small random models of each text family, for `trimtab doctor --full`."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from trimtab.core.fast_paths import PATHS, PathResult, with_dependents
from trimtab.hardware.machine import Device, Host
from trimtab.hardware.versions import version_of
from trimtab.models.families import FAMILIES
from trimtab.models.spec import ModelSpec
from trimtab.selfcheck.case import Case, ModelUsage, why_unused
from trimtab.selfcheck.small_config import small_config
from trimtab.selfcheck.trials import Failure, Trials, find_failures

_BYTES_PER_TRIAL = 4 * 2**30


def check_device(device: Device | None, host: Host) -> list[PathResult]:
    """Return each path's result over all the dtypes of a GPU, or of the CPU for None. Nothing is cached."""
    dtypes = (device.precisions or ("float32", "bfloat16")) if device else ("float32", "bfloat16")
    cases = {dtype: _cases(dtype) for dtype in dtypes}
    unused = {dtype: {path: _why_no_case_uses(path, cases[dtype], device, host) for path in PATHS} for dtype in dtypes}

    def check(dtype: str) -> dict[str, Failure]:
        return find_failures(Trials(cases[dtype], device), [path for path in PATHS if not unused[dtype][path]])

    # A GPU's trials are child processes that spend most of their time compiling kernels, so they run side by side.
    processes = min((host.threads or 1) // 2, (host.free_bytes or 0) // _BYTES_PER_TRIAL) if device else 1
    with ThreadPoolExecutor(max(1, processes)) as pool:
        failures = dict(zip(dtypes, (pool.map if processes > 1 else map)(check, dtypes), strict=True))

    name = f"GPU {device.index}" if device else "CPU"
    results = []
    for path in PATHS:
        failed = tuple(dtype for dtype in dtypes if path in failures[dtype])
        used = [dtype for dtype in dtypes if not unused[dtype][path]]
        tried = tuple(dtype for dtype in used if path not in with_dependents(failures[dtype]))
        if failed:
            results.append(PathResult(path, name, "failed", failed, failures[failed[0]][path].reason))
        elif tried:
            results.append(PathResult(path, name, "passed", tried))
        else:
            reason = "it needs a path that failed" if used else unused[dtypes[0]][path]
            results.append(PathResult(path, name, "does not apply", reason=reason))
    return results


def _why_no_case_uses(path: str, cases: Sequence[Case], device: Device | None, host: Host) -> str | None:
    reasons = [why_unused(path, case, device, host) for case in cases]
    return reasons[0] if all(reasons) else None


def _cases(dtype: str) -> Sequence[Case]:
    """Return each family with LoRA, and Llama with the other methods."""
    runs = [(name, "lora") for name, family in FAMILIES.items() if family.small_shape and not family.images]
    runs.append(("llama", "full"))
    if version_of("bitsandbytes"):
        runs.append(("llama", "qlora"))
    cases = []
    for name, method in runs:
        spec = ModelSpec(small_config(name, dtype), trust_remote_code=False, parameters=0)
        cases.append(Case(spec.config, ModelUsage(dtype=dtype, method=method, samples=True), spec.capabilities))
    return cases
