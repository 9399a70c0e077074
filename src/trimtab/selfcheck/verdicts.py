"""The self-check of a run's models, and the cache of its verdicts. Only a check that is not cached imports torch."""

import gc
import json
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeVar

from trimtab.core.errors import first_line
from trimtab.core.fast_paths import PATHS, PathFault, SelfCheckVerdict
from trimtab.hardware.machine import Device, Machine
from trimtab.hardware.versions import version_of
from trimtab.job.disk_cache import digest, versioned_folder
from trimtab.job.job import Job, ModelRole
from trimtab.models.files import read_json
from trimtab.selfcheck.case import Usage, why_unused
from trimtab.selfcheck.stock_code import is_patched, modeling_sources

JobT = TypeVar("JobT", bound=Job)


@dataclass(frozen=True)
class SelfCheck:
    """The check of one run. It travels to the Ray workers, each of which runs it on its own device."""

    usages: Mapping[str, Usage]
    """By the role of each model that is checked."""

    @classmethod
    def of(cls, job: Job) -> "SelfCheck":
        """A critic that starts from the policy's model shares the policy's verdict."""
        recipe, usages = job.recipe, {}
        for role, subject in job.roles().items():
            if recipe.resources.fast_path is not False and (role == "policy" or role in job.other_models):
                tuning = subject.tuning
                trains_modules = tuning.train_modules or (subject.files.adapter_config or {}).get("modules_to_save")
                usages[role] = Usage(
                    dtype=tuning.dtype,
                    method=tuning.method,
                    rank=tuning.rank,
                    trains_base=tuning.method == "full" or bool(trains_modules),
                    samples=role == "policy" and recipe.algorithm.uses_rollouts and not job.recipe.uses_vllm,
                    images=bool(job.row_stats.max_images),
                )
        return cls(usages)

    def run(
        self, subjects: Mapping[str, ModelRole], machine: Machine, device: Device | None, cap: int | None
    ) -> SelfCheckVerdict:
        """The faults among the paths that are still on. `cap` is the bytes that torch may take of a GPU."""
        began, cached = time.perf_counter(), True
        faults: list[PathFault] = []
        for role, usage in self.usages.items():
            subject = subjects[role]
            file = _cache_file(subject, usage, machine, device)
            if (reasons := _read(file)) is None:
                reasons, cached = _check(subject, usage, machine, device, cap, file), False
            faults += [PathFault(path, why, role) for path, why in reasons.items() if path not in subject.paths_off]
        checked = any(len(subjects[role].paths_off) < len(PATHS) for role in self.usages)
        return SelfCheckVerdict(tuple(faults), time.perf_counter() - began, cached, checked)


def with_known_faults(job: JobT, machine: Machine) -> JobT:
    """The problem without the paths that an earlier check turned off on this machine. It runs no check."""
    if job.joins_cluster:
        return job
    subjects = job.roles()
    faults = [
        PathFault(path, reason, role)
        for role, usage in SelfCheck.of(job).usages.items()
        for path, reason in (_read(_cache_file(subjects[role], usage, machine, job.budget.device)) or {}).items()
    ]
    return replace(job, faults=tuple(faults))


def _check(
    subject: ModelRole, usage: Usage, machine: Machine, device: Device | None, cap: int | None, file: Path | None
) -> dict[str, str]:
    """The reason for each path that fails. A crash, a hang or the system's error may not recur, so it is not cached."""
    from trimtab.hardware.memory import trim_heap
    from trimtab.models.spec import read_model_spec
    from trimtab.selfcheck.diagnosis import find_failures
    from trimtab.selfcheck.small_model import case_for
    from trimtab.selfcheck.trials import Trials

    spec = read_model_spec(subject.files, subject.trust_remote_code, subject.paths_off)
    try:
        case = case_for(spec, usage)
    except Exception as error:  # A later transformers may have changed the config's fields.
        return {"tree_attention": f"no small model to check could be made from the config ({first_line(error)[:160]})"}
    paths = [name for name in PATHS if not why_unused(name, case, device, machine.host)]
    paths = [name for name in paths if name not in subject.paths_off]
    # A child process would not have this one's patches.
    failures = find_failures(Trials([case], device, cap, in_this_process=file is None), paths)
    gc.collect()  # The small models refer to themselves, and the real one needs their room.
    trim_heap()
    reasons = {path: failure.reason for path, failure in failures.items()}
    if file and not subject.paths_off and all(failure.kind == "wrong" for failure in failures.values()):
        with suppress(OSError):
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_text(json.dumps(reasons), encoding="utf-8")
    return reasons


def _read(file: Path | None) -> dict[str, str] | None:
    """None if there is no verdict, or it is damaged."""
    with suppress(OSError, ValueError, RecursionError):
        reasons = file and json.loads(file.read_bytes())
        if isinstance(reasons, dict) and reasons.keys() <= PATHS.keys():
            return {path: str(reason) for path, reason in reasons.items()}
    return None


def _cache_file(subject: ModelRole, usage: Usage, machine: Machine, device: Device | None) -> Path | None:
    """None if this process has patched the model's code, since a verdict then holds for no other.

    The folder's name stands for trimtab's source and the versions of torch, transformers and peft.
    """
    config = read_json(subject.files.root.folder / "config.json")
    if is_patched(config):
        return None
    hardware = (device.backend, device.name, device.compute_capability) if device else None
    key = digest(
        config,
        usage,
        (hardware, machine.host.processor, machine.host.instructions),
        (sorted(machine.versions.items()), version_of("bitsandbytes"), version_of("triton")),
        modeling_sources(config),
    )
    return versioned_folder() / f"self-check-{key}.json"
