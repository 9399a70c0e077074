"""Runs `trimtab export`. The arguments, the run and the destination are checked before torch is imported."""

import os
import pkgutil
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path

from trimtab.core.errors import InputError, did_you_mean, explain_file_errors
from trimtab.core.runtime import Interrupts
from trimtab.core.text import format_bytes
from trimtab.export import GGUF_TARGETS, GGUF_TYPE_OF_DTYPE, GGUF_TYPES, TARGETS, TRAINERS, ExportOptions
from trimtab.export.destination import Destination, GgufDestination, default_destination
from trimtab.runs.saved_run import SavedRun, open_run

_CHECK_ANSWERS = (
    "To check it, compare its answers to held-out prompts with those that trimtab generate gives for the run."
)


@dataclass(frozen=True)
class ExportReport:
    """What to tell the user after an export."""

    lines: list[str]
    warnings: list[str]
    path: Path
    """The folder that was written, or the file if `out` named a GGUF file."""
    is_as_scored: bool = True
    """Whether exported weights are close enough to the trained ones for the run's held-out score to stand for them."""


def run_export(
    name: str,
    *,
    to: str,
    out: str | None = None,
    step: str | None = None,
    dtype: str | None = None,
    quantize: str | None = None,
    force: bool = False,
    accept_changes: bool | None = None,
    machine: str | None = None,
    overrides: Sequence[str] = (),
    recipe_text: str | None = None,
    on_progress: Callable[[float], None] = lambda _: None,
) -> ExportReport:
    """Export a run's weights or a job for another trainer, whichever `to` names.

    `force` replaces an earlier export. It also accepts the changes that a job needs, unless `accept_changes` is given.
    `recipe_text` stands in for the content of the recipe file `name`.
    """
    if to not in TARGETS and to not in TRAINERS:
        raise InputError(f"cannot export to {to}.", key="--to", remedy=did_you_mean(to, [*TARGETS, *TRAINERS]))
    quantize = _gguf_type(to, quantize, dtype)
    destination = _destination(name, to, out, force=force)
    if to in TRAINERS:
        if step is not None:
            remedy = "Export that step --to hf, and name it there."
            raise InputError("a job starts from the recipe's model.", key="--step", remedy=remedy)
        if dtype is not None:
            remedy = f"For a job, write tuning.dtype={dtype}."
            raise InputError("it is for merged weights.", key="--dtype", remedy=remedy)
        from trimtab.commands.export_job import export_job, load_job_recipe

        accepts = force if accept_changes is None else accept_changes
        with Interrupts(), _explain_write_errors(destination):
            recipe = load_job_recipe(name, overrides, recipe_text)
            lines, warnings = export_job(recipe, to, machine, destination, accept_changes=accepts)
        return ExportReport(lines, [*warnings, *destination.warnings], destination.path)
    if machine is not None:
        raise InputError("exported weights are the same for every machine.", key="--machine", remedy="Leave it out.")
    if overrides:
        problem = f"{overrides[0]}: weights are exported as they were trained."
        raise InputError(problem, remedy="Leave the override out.")
    file_name = destination.path.name if isinstance(destination, GgufDestination) else None
    options = ExportOptions(dtype=dtype, quantize=quantize, file_name=file_name, on_progress=on_progress)
    return _export_weights(open_run(name, step), to, options, destination)


def _gguf_type(to: str, quantize: str | None, dtype: str | None) -> str | None:
    """Return the GGUF type that `--quantize` or `--dtype` asks for, in lower case."""
    if dtype is not None and dtype not in GGUF_TYPE_OF_DTYPE:
        raise InputError(f"it cannot be {dtype}.", key="--dtype", remedy=did_you_mean(dtype, GGUF_TYPE_OF_DTYPE))
    if quantize is None:
        return GGUF_TYPE_OF_DTYPE[dtype] if dtype else None
    if to not in GGUF_TARGETS:
        remedy = "Use --to gguf or --to ollama, or leave it out."
        raise InputError(f"it is for a GGUF file, and --to {to} writes none.", key="--quantize", remedy=remedy)
    if dtype is not None:
        raise InputError("it sets the weights' type, and so does --dtype.", key="--quantize", remedy="Keep one.")
    if quantize.lower() not in GGUF_TYPES:
        remedy = f"Choose from: {', '.join(GGUF_TYPES)}. llama-quantize makes other types from an f32 file."
        raise InputError(f"trimtab does not write {quantize}.", key="--quantize", remedy=remedy)
    return quantize.lower()


def _destination(name: str, to: str, out: str | None, *, force: bool) -> Destination:
    out = default_destination(name, to) if out is None else out
    path = Path(os.path.realpath(os.path.expanduser(out)))  # noqa: PTH111
    names_a_file = path.suffix.lower() == ".gguf" and not os.path.isdir(path)  # noqa: PTH112
    if names_a_file and to != "gguf":
        problem = f"{path.name} names a GGUF file, and --to {to} writes a folder."
        raise InputError(problem, key="--out", remedy="Name a folder, or use --to gguf for the file alone.")
    return (GgufDestination if names_a_file else Destination)(path, force=force)


def _export_weights(run: SavedRun, to: str, options: ExportOptions, destination: Destination) -> ExportReport:
    destination.check()

    from trimtab.export.model_card import write_model_card
    from trimtab.export.trained_model import open_trained_model

    with Interrupts(), run.hiding_secrets(), _explain_write_errors(destination):
        trained = open_trained_model(run)
        if destination.path in [files.folder.resolve() for files in (trained.frozen, trained.start) if files]:
            problem = f"the run started from {destination.path}, and needs it."
            raise InputError(problem, key="--out", remedy="Choose another folder.")
        with destination.stage(target=to, step=run.step) as folder:
            export = pkgutil.resolve_name(TARGETS[to])(trained, folder, options)
            if options.file_name is None:
                write_model_card(trained, export, folder)
            size = sum(path.stat().st_size for path in folder.iterdir())
    lines = [f"Exported step {run.step} to {destination.path}: {export.description}, {format_bytes(size)}."]
    where = "its" if options.file_name else "that"
    lines += [*export.facts, *([] if export.is_as_scored else [_CHECK_ANSWERS])]
    lines += [f"To use it, from {where} folder:", *(f"  {line}" for line in export.usage)]
    warnings = [*run.warnings, *export.warnings, *destination.warnings]
    return ExportReport(run.secrets.hide(lines), run.secrets.hide(warnings), destination.path, export.is_as_scored)


def _explain_write_errors(destination: Destination) -> AbstractContextManager[None]:
    remedy = f"Nothing in {destination.path} was changed. Make room, or choose another --out."
    return explain_file_errors(resumable=False, remedy=remedy)
