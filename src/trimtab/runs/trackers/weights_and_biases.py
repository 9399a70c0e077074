"""Weights & Biases. Its own variables, such as WANDB_MODE and WANDB_PROJECT, choose where a run goes."""

import logging
import os
import shutil
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from trimtab.runs.trackers import Tracked

log = logging.getLogger(__name__)


class WeightsAndBiases:
    def __init__(self, run: Tracked) -> None:
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        import wandb

        # Offline, wandb cannot resume, so the whole run is written again under the same id.
        _remove(run.folder, f"offline-run-*-trimtab-{run.id}")
        # Only the recipe and the metrics leave. The rest could hold secrets, and its statistics can probe the network.
        settings = wandb.Settings(
            console="off",
            silent=True,
            symlink=False,
            save_code=False,
            disable_git=True,
            x_disable_meta=True,
            x_disable_stats=True,
            x_disable_machine_info=True,
            x_save_requirements=False,
            finish_timeout=20,
        )
        self._run = wandb.init(
            project=os.environ.get("WANDB_PROJECT", "trimtab"),
            name=os.environ.get("WANDB_NAME", run.name),
            id=f"trimtab-{run.id}",
            dir=run.folder,
            config=dict(run.recipe),
            resume="allow",
            reinit="create_new",
            settings=settings,
        )
        self._first_missing = self._run.step
        if not self._run.offline:
            log.info("Curves   %s", self._run.url)

    def write(self, step: int, values: Mapping[str, float], moment: float) -> None:
        if step >= self._first_missing:
            self._run.log(dict(values), step=step)

    def close(self, *, failed: bool) -> None:
        self._run.finish(exit_code=int(failed))

    @staticmethod
    def remove_files(folder: Path) -> None:
        _remove(folder, "*run-*-trimtab-*")


def _remove(folder: Path, pattern: str) -> None:
    for path in (folder / "wandb").glob(pattern):
        shutil.rmtree(path)
    with suppress(OSError):
        (folder / "wandb").rmdir()
