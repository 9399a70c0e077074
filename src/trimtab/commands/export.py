"""Runs `trimtab export`. The arguments, the run and the destination are checked before torch is imported."""

import os
import pkgutil
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path

from trimtab.core.errors import InputError, did_you_mean, explain_file_errors
from trimtab.core.runtime import Interrupts
from trimtab.core.text import format_bytes
from trimtab.export import TARGETS, TRAINERS
from trimtab.export.destination import Destination
from trimtab.runs.saved_run import SavedRun, open_run


@dataclass(frozen=True)
class ExportReport:
    """What to tell the user after an export."""

    lines: list[str]
    warnings: list[str]


def run_export(
    name: str,
    *,
    to: str,
    out: str,
    step: str | None = None,
    dtype: str | None = None,
    force: bool = False,
    machine: str | None = None,
    overrides: Sequence[str] = (),
) -> ExportReport:
    """Export a run's weights or a job for another trainer, whichever `to` names."""
    destination = Destination(Path(os.path.realpath(os.path.expanduser(out))), force=force)  # noqa: PTH111
    if to in TRAINERS:
        if step is not None:
            remedy = "Export that step --to hf, and name it there."
            raise InputError("a job starts from the recipe's model.", key="--step", remedy=remedy)
        if dtype is not None:
            remedy = f"For a job, write tuning.dtype={dtype}."
            raise InputError("it is for merged weights.", key="--dtype", remedy=remedy)
        from trimtab.commands.export_job import export_job

        with Interrupts(), _explain_write_errors(destination):
            return ExportReport(*export_job(name, overrides, to, machine, destination))
    if to not in TARGETS:
        raise InputError(f"cannot export to {to}.", key="--to", remedy=did_you_mean(to, [*TARGETS, *TRAINERS]))
    if machine is not None:
        raise InputError("exported weights are the same for every machine.", key="--machine", remedy="Leave it out.")
    if overrides:
        problem = f"{overrides[0]}: weights are exported as they were trained."
        raise InputError(problem, remedy="Leave the override out.")
    return _export_weights(open_run(name, step), to, dtype, destination)


def _export_weights(run: SavedRun, to: str, dtype: str | None, destination: Destination) -> ExportReport:
    destination.check()

    from trimtab.export.model_card import write_model_card
    from trimtab.export.trained_model import open_trained_model

    with Interrupts(), run.hiding_secrets(), _explain_write_errors(destination):
        trained = open_trained_model(run)
        if destination.path in [files.folder.resolve() for files in (trained.frozen, trained.start) if files]:
            problem = f"the run started from {destination.path}, and needs it."
            raise InputError(problem, key="--out", remedy="Choose another folder.")
        with destination.stage(target=to, step=run.step) as folder:
            export = pkgutil.resolve_name(TARGETS[to])(trained, folder, dtype)
            write_model_card(trained, export, folder)
            size = sum(path.stat().st_size for path in folder.iterdir())
    lines = [f"Exported step {run.step} to {destination.path}: {export.description}, {format_bytes(size)}."]
    lines += [*export.facts, "To use it, from that folder:", *(f"  {line}" for line in export.usage)]
    return ExportReport(run.secrets.hide(lines), run.secrets.hide([*run.warnings, *export.warnings]))


def _explain_write_errors(destination: Destination) -> AbstractContextManager[None]:
    remedy = f"Nothing in {destination.path} was changed. Make room, or choose another --out."
    return explain_file_errors(resumable=False, remedy=remedy)
