"""`trimtab export`: the arguments, the run and the destination are checked before torch is imported."""

import os
import pkgutil
from dataclasses import dataclass
from pathlib import Path

from safetensors import SafetensorError

from trimtab.core.errors import InputError, TrimtabError, first_line
from trimtab.core.interrupts import Interrupts
from trimtab.core.text import format_bytes
from trimtab.export import TARGETS
from trimtab.export.destination import Destination
from trimtab.runs.kept import open_run


@dataclass(frozen=True)
class Report:
    lines: list[str]
    warnings: list[str]


def run_export(name: str, *, to: str, out: str, step: str | None, dtype: str | None, force: bool) -> Report:
    if to not in TARGETS:
        raise InputError(f"--to: this version cannot export to {to}. Choose from: {', '.join(TARGETS)}.")
    run = open_run(name, step)
    destination = Destination(Path(os.path.realpath(os.path.expanduser(out))), force=force)  # noqa: PTH111
    destination.check()

    from trimtab.export.card import model_card
    from trimtab.models.kept_model import open_model

    with Interrupts(), run.hiding_secrets():
        kept = open_model(run)
        if destination.path in [files.folder.resolve() for files in (kept.frozen, kept.start) if files]:
            raise InputError(f"--out: the run started from {destination.path}, and needs it. Choose another folder.")
        try:
            with destination.staged(target=to, step=run.step) as folder:
                written = pkgutil.resolve_name(TARGETS[to])(kept, folder, dtype)
                (folder / "README.md").write_text(model_card(kept, written), encoding="utf-8", newline="\n")
                size = sum(path.stat().st_size for path in folder.iterdir())
        except (OSError, SafetensorError) as error:
            raise TrimtabError(
                f"The export could not be written: {first_line(error)}. {destination.path} is as it was. "
                "Make room, or choose another --out."
            ) from None
    lines = [f"Exported step {run.step} to {destination.path}: {written.what}, {format_bytes(size)}."]
    lines += [*written.facts, "To use it, from that folder:", *(f"  {line}" for line in written.usage)]
    return Report(run.secrets.hide(lines), run.secrets.hide(list(written.warnings)))
