"""`trimtab export`: the arguments, the run and the destination are checked before torch is imported."""

import os
import pkgutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from trimtab.core.errors import InputError, TrimtabError, did_you_mean, first_line, is_file_error
from trimtab.core.runtime import Interrupts
from trimtab.core.text import format_bytes
from trimtab.export import TARGETS, TRAINERS
from trimtab.export.destination import Destination
from trimtab.runs.saved_run import SavedRun, open_run


@dataclass(frozen=True)
class ExportReport:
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
    destination = Destination(Path(os.path.realpath(os.path.expanduser(out))), force=force)  # noqa: PTH111
    if to in TRAINERS:
        if step is not None:
            raise InputError(
                "--step: a job starts from the recipe's model. Export that step --to hf, and name it there."
            )
        if dtype is not None:
            raise InputError(f"--dtype: it is for merged weights. For a job, write tuning.dtype={dtype}.")
        from trimtab.commands.export_job import export_job

        with Interrupts(), _explained(destination):
            return ExportReport(*export_job(name, overrides, to, machine, destination))
    if to not in TARGETS:
        raise InputError(f"--to: cannot export to {to}. {did_you_mean(to, [*TARGETS, *TRAINERS])}")
    if machine is not None:
        raise InputError("--machine: exported weights are the same for every machine. Leave it out.")
    if overrides:
        raise InputError(f"{overrides[0]}: weights are exported as they were trained. Leave the override out.")
    return _export_weights(open_run(name, step), to, dtype, destination)


def _export_weights(run: SavedRun, to: str, dtype: str | None, destination: Destination) -> ExportReport:
    destination.check()

    from trimtab.export.model_card import write_card
    from trimtab.export.trained_model import open_trained_model

    with Interrupts(), run.hiding_secrets(), _explained(destination):
        kept = open_trained_model(run)
        if destination.path in [files.folder.resolve() for files in (kept.frozen, kept.start) if files]:
            raise InputError(f"--out: the run started from {destination.path}, and needs it. Choose another folder.")
        with destination.staged(target=to, step=run.step) as folder:
            written = pkgutil.resolve_name(TARGETS[to])(kept, folder, dtype)
            write_card(kept, written, folder)
            size = sum(path.stat().st_size for path in folder.iterdir())
    lines = [f"Exported step {run.step} to {destination.path}: {written.what}, {format_bytes(size)}."]
    lines += [*written.facts, "To use it, from that folder:", *(f"  {line}" for line in written.usage)]
    return ExportReport(run.secrets.hide(lines), run.secrets.hide([*run.warnings, *written.warnings]))


@contextmanager
def _explained(destination: Destination) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if not is_file_error(error):
            raise
        raise TrimtabError(
            f"The export could not be written: {first_line(error)}. {destination.path} is as it was. "
            "Make room, or choose another --out."
        ) from None
