"""Starting a run over without risking the run that is there.

The new run is written to a hidden folder inside the old one, and replaces it once it has a whole checkpoint. Each part
of that replacement can be repeated, so the next start completes one that a kill has cut short.
"""

import shutil
from pathlib import Path

from trimtab.runs.files import sync
from trimtab.runs.folder import RunFolder

_STAGING = ".restart"


def stage_restart(folder: RunFolder) -> None:
    """Point `folder` at an empty staging folder, so that what is written to it leaves the earlier run whole."""
    staging = folder.path / _STAGING
    staging.mkdir()
    folder.point_at(staging)


def settle_restart(path: Path) -> None:
    """Replace the run at `path` by the staged one if that has a checkpoint. Otherwise, discard the staged one."""
    if not (path / _STAGING).is_dir():
        return
    old, new = RunFolder(path), RunFolder(path / _STAGING)
    old.inspect()
    if steps := new.checkpoints.steps():
        new.inspect()
        old.clear()
        new.copy_records(path)
        new.checkpoints.move(steps[-1], old.checkpoints)
        sync(old.checkpoints.folder)
        old.inspect()
    if old.summary.get("restarting") and old.checkpoints.steps() and (new.path / "summary.json").is_file():
        new.inspect()
        old.summary = {}
        old.update_summary(**new.summary)
        sync(path)
    shutil.rmtree(new.path)


def readable_run(folder: RunFolder) -> RunFolder:
    """Return the run that is whole: `folder`, or the staged one if it is in the middle of replacing `folder`."""
    if not folder.summary.get("restarting") or not (folder.path / _STAGING).is_dir():
        return folder
    new = RunFolder(folder.path / _STAGING)
    new.inspect()
    if not new.checkpoints.steps():  # Its checkpoint has moved already.
        new.checkpoints = folder.checkpoints
    return new
