"""Finds the accelerated paths at fault by trials, each of which compares one set of paths with the stock model.

A faulty GPU kernel can hang, or leave the CUDA context unusable for the rest of its process. The run could then not go
on without that kernel, so each trial on a GPU has a process of its own. This module is also that process's program.
"""

import logging
import pickle
import sys
import tempfile
import warnings
from collections.abc import Collection, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

import torch

from trimtab.core.errors import DoesNotFitError, first_line, is_out_of_memory
from trimtab.core.fast_paths import PATHS, with_dependents
from trimtab.core.text import excerpt
from trimtab.gpu_kernels.launch import why_triton_cannot_run
from trimtab.hardware import vendor_tools
from trimtab.hardware.devices import use_device
from trimtab.hardware.machine import Device
from trimtab.selfcheck.case import Case
from trimtab.selfcheck.comparison import Comparison
from trimtab.selfcheck.timing import TOLERATED_SLOWDOWN, KernelTimer, TimingSizes

log = logging.getLogger(__name__)

TIME_LIMIT_SECONDS = 180.0
"""The limit includes importing torch, perhaps from a cold network disk."""
_SECONDS_PER_FURTHER_CASE = 30.0
"""Each model has kernels of its own to compile."""
_PROGRAM = (sys.executable, "-P", "-m", "trimtab.selfcheck.trials")


@dataclass(frozen=True)
class Failure:
    """Why a trial did not pass."""

    kind: Literal["wrong", "crashed", "no_reference", "out_of_memory"]
    """wrong: a path disagreed or raised. crashed: the child died or hung, or the system lacks or refuses something.
    no_reference: the stock model did not run, so there is nothing to compare with."""
    reason: str


@dataclass
class Trials:
    """Runs the cases with one set of paths after another."""

    cases: Sequence[Case]
    device: Device | None
    """The GPU, or None for the CPU."""
    memory_cap: int | None = None
    """The bytes that torch may take of a GPU."""
    in_this_process: bool = False
    """Whether to run in this process even on a GPU."""
    _comparisons: dict[int, Comparison] = field(default_factory=dict, init=False)

    def run(self, paths_off: tuple[str, ...]) -> Failure | None:
        """Return the first failure with all other paths on, or None if every case agrees with the stock model."""
        return self.run_in_child(paths_off) if self.device and not self.in_this_process else self.run_here(paths_off)

    def run_here(self, paths_off: tuple[str, ...]) -> Failure | None:
        with (
            use_device(self.device, self.memory_cap) as device,
            torch.inference_mode(False),
            torch.enable_grad(),
            warnings.catch_warnings(action="ignore"),
        ):
            for number, case in enumerate(self.cases):
                with _without_onednn() if device == "cpu" and case.usage.dtype != "float32" else nullcontext():
                    failure = self._compare(number, device, paths_off)
                if failure:
                    which = f", on a {case.config.model_type} model under {case.usage.method}"
                    return replace(failure, reason=failure.reason + which) if len(self.cases) > 1 else failure
        return None

    def _compare(self, number: int, device: str, paths_off: tuple[str, ...]) -> Failure | None:
        try:
            if number not in self._comparisons:
                self._comparisons[number] = Comparison(self.cases[number], device)
            reason = self._comparisons[number].disagreement(paths_off)
        except Exception as error:
            if is_out_of_memory(error):
                return Failure("out_of_memory", first_line(error))
            raised = f"{type(error).__name__} ({excerpt(first_line(error), 160)})"
            if number not in self._comparisons:
                return Failure("no_reference", f"the stock model to compare with raised {raised}")
            return Failure("crashed" if isinstance(error, OSError) else "wrong", f"it raised {raised}")
        return Failure("wrong", reason) if reason else None

    def run_in_child(self, paths_off: tuple[str, ...]) -> Failure | None:
        return self._call_in_child("run_here", paths_off)

    def find_slower(self, paths: Sequence[str], sizes: TimingSizes) -> dict[str, str] | None:
        """Return a reason for each path that loses to the stock operators, or None if they could not be timed."""
        answer = self._call_in_child("time_here", paths, sizes)
        return None if isinstance(answer, Failure) else answer

    def time_here(self, paths: Sequence[str], sizes: TimingSizes) -> dict[str, str]:
        """A path that cannot be timed, perhaps for lack of memory, stays on. Its results have been checked."""
        reasons = {}
        with use_device(self.device, self.memory_cap) as device, torch.inference_mode(False), torch.enable_grad():
            timer = KernelTimer(sizes, getattr(torch, self.cases[0].usage.dtype), torch.device(device))
            for path in paths:
                try:
                    slowdown = timer.slowdown(path)
                except RuntimeError:
                    log.debug("%s could not be timed.", path, exc_info=True)
                    continue
                if slowdown > TOLERATED_SLOWDOWN:
                    reasons[path] = f"it takes {slowdown:.1f} times as long as the stock operators on this GPU"
        return reasons

    def _call_in_child(self, method: str, *arguments: Any) -> Any:
        """Return the result of one of these methods in a new process, or the `Failure` of that process."""
        with tempfile.TemporaryDirectory() as folder:
            request, answer = Path(folder, "request.pickle"), Path(folder, "answer.pickle")
            request.write_bytes(pickle.dumps((Trials(self.cases, self.device, self.memory_cap), method, arguments)))
            limit = TIME_LIMIT_SECONDS + _SECONDS_PER_FURTHER_CASE * (len(self.cases) - 1)
            try:
                vendor_tools.run_tool([*_PROGRAM, str(request), str(answer)], limit)
            except vendor_tools.ToolHungError:
                return Failure("crashed", f"its check did not finish in {limit:g} s")
            except vendor_tools.ToolError as error:
                return Failure("crashed", f"its check crashed ({str(error).rstrip('.')})")
            if not answer.exists():
                return Failure("crashed", "its check ended without an answer")
            return pickle.loads(answer.read_bytes())


def _without_onednn() -> AbstractContextManager[None]:
    """oneDNN never frees the code for a shape of 16-bit matmul, so the check would cost the run about 90 MiB."""
    return torch.backends.mkldnn.flags(enabled=False, deterministic=None, allow_tf32=None, fp32_precision=None)


def find_failures(trials: Trials, paths: Sequence[str]) -> dict[str, Failure]:
    """Return the failures among `paths`. A path that needs a failed one is neither tried nor listed.

    All the paths are tried together first, which is one trial on a healthy machine. If that fails, they are turned on
    one at a time, and each that makes the trial fail is left off.
    """

    def try_with(on: Collection[str]) -> Failure | None:
        failure = trials.run(with_dependents(name for name in PATHS if name not in on))
        if failure and failure.kind == "out_of_memory":
            problem = f"The self-check ran out of memory before any weight was loaded ({failure.reason[:160]})."
            remedy = "Free some memory (see trimtab doctor), or raise resources.memory_limit."
            raise DoesNotFitError(problem, remedy=remedy)
        return failure

    failures: dict[str, Failure] = {}
    if (triton_paths := [name for name in paths if PATHS[name].is_triton]) and (lacking := why_triton_cannot_run()):
        failures = dict.fromkeys(triton_paths, Failure("crashed", lacking))
        paths = [name for name in paths if name not in failures]
    if not paths or not (together := try_with(paths)):
        return failures
    passed: list[str] = []
    for name in paths:
        if name in with_dependents(failures):
            continue
        failure = together if together.kind == "no_reference" else try_with([*passed, name])
        if failure:
            failures[name] = failure
        else:
            passed.append(name)
    return failures


if __name__ == "__main__":
    trials, method, arguments = pickle.loads(Path(sys.argv[1]).read_bytes())
    Path(sys.argv[2]).write_bytes(pickle.dumps(getattr(trials, method)(*arguments)))
