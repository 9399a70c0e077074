"""Runs the self-check of a job's models, and caches its verdicts. Only a check that is not cached imports torch."""

import gc
import inspect
import json
import sys
import time
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any, TypeVar

from trimtab.core.errors import first_line
from trimtab.core.fast_paths import PATHS, PathFault, SelfCheckVerdict, with_dependents
from trimtab.cpu_kernels.build import library_path
from trimtab.hardware.machine import Device, Machine
from trimtab.hardware.versions import version_of
from trimtab.job.disk_cache import digest, versioned_folder, write_cache_file
from trimtab.job.job import Job, ModelRole
from trimtab.models.files import model_types
from trimtab.selfcheck.case import Case, ModelUsage, why_unused

JobT = TypeVar("JobT", bound=Job)
_LORA_MODULE = "peft.tuners.lora.layer"
_STOCK_PACKAGES = {
    "transformers",
    "peft",
    "torch",
    "accelerate",
    "kernels",
    "huggingface_hub",
    *sys.stdlib_module_names,
}


@dataclass(frozen=True)
class SelfCheck:
    """The self-check of one run. It is sent to the Ray workers, each of which runs it on its own device."""

    usages: Mapping[str, ModelUsage]
    """The usage of each model that is checked, by role."""
    times_kernels: bool = True
    """Whether a GPU kernel is also turned off for being slower than the stock operators."""

    @classmethod
    def of(cls, job: Job) -> "SelfCheck":
        """Return a job's check. A critic that starts from the policy's model shares the policy's verdict."""
        recipe, usages = job.recipe, {}
        for role, model in job.roles().items():
            if recipe.resources.fast_path is not False and (role == "policy" or role in job.other_models):
                tuning = model.tuning
                trains_modules = tuning.train_modules or (model.files.adapter_config or {}).get("modules_to_save")
                usages[role] = ModelUsage(
                    dtype=tuning.dtype,
                    method=tuning.method,
                    rank=tuning.rank,
                    trains_base=tuning.method == "full" or bool(trains_modules),
                    samples=role == "policy" and recipe.generates and not recipe.uses_vllm,
                    images=bool(job.row_stats.max_images),
                )
        return cls(usages, times_kernels=not job.keeps_kernels)

    def run(
        self, models: Mapping[str, ModelRole], machine: Machine, device: Device | None, cap: int | None
    ) -> SelfCheckVerdict:
        """Find the faults among the paths that are still on. `cap` is the bytes that torch may take of a GPU."""
        began, cached = time.perf_counter(), True
        faults: list[PathFault] = []
        for role, usage in self.usages.items():
            model = models[role]
            file = _cache_file(model, usage, machine, device)
            if (reasons := _read(file)) is None:
                reasons, cached = _check(model, usage, machine, device, cap, file), False
            if device and device.torch_type == "cuda" and self.times_kernels:
                if (slower := _read(_timing_file(file))) is None:
                    slower, cached = _time(model, usage, machine, device, cap, file, reasons), False
                reasons = slower | reasons
            faults += [PathFault(path, why, role) for path, why in reasons.items() if path not in model.paths_off]
        checked = any(len(models[role].paths_off) < len(PATHS) for role in self.usages)
        return SelfCheckVerdict(tuple(faults), time.perf_counter() - began, cached, checked)


def with_known_faults(job: JobT, machine: Machine) -> JobT:
    """Return the job without the paths that an earlier check turned off on this machine. This runs no check."""
    if job.joins_cluster:
        return job
    models, faults = job.roles(), list(job.faults)
    for role, usage in SelfCheck.of(job).usages.items():
        file = _cache_file(models[role], usage, machine, job.budget.device)
        slower = None if job.keeps_kernels else _read(_timing_file(file))
        reasons = (slower or {}) | (_read(file) or {})
        faults += [PathFault(path, why, role) for path, why in reasons.items() if path not in models[role].paths_off]
    return replace(job, faults=tuple(faults))


def _check(
    model: ModelRole, usage: ModelUsage, machine: Machine, device: Device | None, cap: int | None, file: Path | None
) -> dict[str, str]:
    """Return the reason for each path that fails. A crash, a hang or an OS error may not recur, and is not cached."""
    from trimtab.hardware.memory import trim_heap
    from trimtab.models.spec import read_model_spec
    from trimtab.selfcheck.small_model import case_for
    from trimtab.selfcheck.trials import Trials, find_failures

    spec = read_model_spec(model.files, model.trust_remote_code, model.paths_off)
    try:
        case = case_for(spec, usage)
    except Exception as error:  # A later transformers may have changed the config's fields.
        return {"tree_attention": f"no small model to check could be made from the config ({first_line(error)[:160]})"}
    paths = [name for name in PATHS if not why_unused(name, case, device, machine.host)]
    paths = [name for name in paths if name not in model.paths_off]
    # A child process would not have this one's patches.
    failures = find_failures(Trials([case], device, cap, in_this_process=file is None), paths)
    gc.collect()  # The small models have reference cycles, and the real one needs their memory.
    trim_heap()
    reasons = {path: failure.reason for path, failure in failures.items()}
    if file and not model.paths_off and all(failure.kind == "wrong" for failure in failures.values()):
        write_cache_file(file, reasons)
    return reasons


def _time(
    model: ModelRole,
    usage: ModelUsage,
    machine: Machine,
    device: Device,
    cap: int | None,
    file: Path | None,
    failed: Collection[str],
) -> dict[str, str]:
    """Return the reason for each GPU kernel that is right, but slower than the stock operators."""
    from trimtab.models.spec import read_model_spec
    from trimtab.selfcheck.timing import TimingSizes
    from trimtab.selfcheck.trials import Trials

    paths_off = with_dependents([*model.paths_off, *failed])
    spec = read_model_spec(model.files, model.trust_remote_code, paths_off)
    case = Case(spec.config, usage, spec.capabilities)
    timed = [name for name, path in PATHS.items() if (path.is_timed or path.is_triton) and name not in paths_off]
    if not (paths := [name for name in timed if not why_unused(name, case, device, machine.host)]):
        return {}
    trials = Trials([replace(case, config=None)], device, cap)  # The child need not unpickle a model's own code.
    reasons = trials.find_slower(paths, TimingSizes.of(spec.text_config))
    if reasons is not None and (timing_file := _timing_file(file)):
        write_cache_file(timing_file, reasons)
    return reasons or {}


def _timing_file(file: Path | None) -> Path | None:
    return file and file.with_suffix(".timing.json")


def _read(file: Path | None) -> dict[str, str] | None:
    """Return the cached reason for each path that failed, or None if the file is missing or damaged."""
    with suppress(OSError, ValueError, RecursionError):
        reasons = file and json.loads(file.read_bytes())
        if isinstance(reasons, dict) and reasons.keys() <= PATHS.keys():
            return {path: str(reason) for path, reason in reasons.items()}
    return None


def _cache_file(model: ModelRole, usage: ModelUsage, machine: Machine, device: Device | None) -> Path | None:
    """Return the verdict's file, or None if this process has patched the model's code, which no other would share."""
    config = model.files.read_config()
    if is_patched(config):
        return None
    hardware = (device.backend, device.name, device.compute_capability) if device else None
    key = digest(
        config,
        usage,
        (hardware, machine.host.processor, machine.host.instructions),
        (sorted(machine.versions.items()), version_of("bitsandbytes"), version_of("triton")),
        _modeling_sources(config),
        device is None and library_path() is not None,
    )
    return versioned_folder() / f"self-check-{key}.json"


def _modeling_sources(config: dict[str, Any]) -> list[bytes]:
    """Return the model class's source. In an installation from git, it can change while the version does not."""
    spec = find_spec("transformers")
    models = Path(spec.origin).parent / "models" if spec and spec.origin else Path()
    return [file.read_bytes() for name in _families(config) for file in models.glob(f"{name}/modeling_{name}.py")]


def is_patched(config: dict[str, Any]) -> bool:
    """Whether a notebook, or a library such as Liger, has replaced a function or a layer of this model or of LoRA."""
    names = [_LORA_MODULE, *(f"transformers.models.{name}.modeling_{name}" for name in _families(config))]
    modules = [sys.modules[name] for name in names if name in sys.modules]
    return any(_package_of(function) not in _STOCK_PACKAGES for module in modules for function in _functions(module))


def _families(config: dict[str, Any]) -> list[str]:
    """Return transformers' names for the model and for its decoder."""
    return [name.removesuffix("_text") for name in model_types(config) if name.isidentifier()]


def _functions(module: Any) -> Iterator[Any]:
    """Yield the module's functions, and the `forward` of each of its classes."""
    for attribute in list(vars(module).values()):
        value = vars(attribute).get("trimtab_wrapped", attribute) if inspect.isfunction(attribute) else attribute
        if inspect.isfunction(value):
            yield value
        elif inspect.isclass(value) and "forward" in vars(value):
            forward = vars(value)["forward"]
            yield forward.__func__ if isinstance(forward, staticmethod) else forward


def _package_of(function: Any) -> str:
    """Read the package from the globals, since `functools.wraps` gives a replacement the original's `__module__`."""
    return str(getattr(function, "__globals__", {}).get("__name__")).partition(".")[0]
