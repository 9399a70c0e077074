"""What a sweep's child processes report to it. Unpickling these imports no torch."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from trimtab.core.errors import TrimtabError
from trimtab.recipe.user_code import UserFile
from trimtab.sweeps.devices import RunDemand
from trimtab.sweeps.folder import CodeDigests


@dataclass(frozen=True, kw_only=True)
class CheckedRun:
    """What the check of a run found."""

    demand: RunDemand | None
    """None if the run has no work left."""
    code: CodeDigests
    files: Mapping[Path, UserFile]
    """The user's code as it was checked. The run trains with this, even if it is edited while the run waits."""
    score_record: Mapping[str, str]
    """What its held-out score will depend on. It is empty if nothing is held out."""


@dataclass(frozen=True)
class RunFailure:
    """Why a run failed its check or its training."""

    message: str
    exit_status: int = TrimtabError.exit_status


@dataclass(frozen=True)
class StepsDone:
    """How far a run has come."""

    step: int
    steps: int


@dataclass(frozen=True)
class ClusterWait:
    """What a run or its check waits for in a cluster."""

    text: str


@dataclass(frozen=True)
class RunWarning:
    """A warning that a run has logged."""

    text: str
