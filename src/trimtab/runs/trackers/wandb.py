"""The Weights & Biases tracker. Its own variables, such as WANDB_MODE and WANDB_PROJECT, choose where a run goes.

W&B cannot take a step back. After a kill it may hold steps that were then trained again, or a step without its
evaluation. So a log of what was sent is kept in the run folder, and a later start compares its metrics with that log.
If they differ, it writes all the metrics to a new W&B run, and tags the old one as superseded.
"""

import json
import logging
import os
import shutil
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from trimtab.runs.trackers import TrackedRun

log = logging.getLogger(__name__)

History = dict[int, dict[str, float]]


class WeightsAndBiases:
    """Sends a run's metrics to W&B, so that its latest run there has the values of `metrics.jsonl`."""

    def __init__(self, run: TrackedRun) -> None:
        self._tracked = run
        # Offline, wandb cannot resume, so the whole run is written again under the same id.
        _remove_local_runs(run.folder, f"offline-run-*-trimtab-{run.id}*")
        sent_logs = (run.folder / "wandb").glob(f"sent-trimtab-{run.id}-*.jsonl")
        self._open(max((int(path.stem.rpartition("-")[2]) for path in sent_logs), default=1))

    def write(self, step: int, values: Mapping[str, float], wall_time: float) -> None:
        if step < self._first_missing:
            self._replayed.setdefault(step, {}).update(values)
        else:
            self._replace_if_stale()
            self._send(step, values)

    def close(self, *, failed: bool) -> None:
        try:
            if not failed:  # A run that failed may not have replayed all its metrics.
                self._replace_if_stale()
        finally:
            self._run.finish(exit_code=int(failed))

    @staticmethod
    def remove_files(folder: Path) -> None:
        for path in folder.glob("wandb/sent-trimtab-*.jsonl"):
            path.unlink()
        _remove_local_runs(folder, "*run-*-trimtab-*")

    def _open(self, attempt: int) -> None:
        self._attempt = attempt
        self._run = _init_run(self._tracked, f"trimtab-{self._tracked.id}" + (f"-{attempt}" if attempt > 1 else ""))
        self._first_missing = self._run.step
        self._sent_log = self._tracked.folder / "wandb" / f"sent-trimtab-{self._tracked.id}-{attempt}.jsonl"
        sent = _read_sent_log(self._sent_log)
        self._on_server = {step: row for step, row in sent.items() if step < self._first_missing}
        self._replayed: History = {}
        self._sent_log.parent.mkdir(exist_ok=True)
        self._sent_log.write_text("".join(f"{json.dumps(pair)}\n" for pair in self._on_server.items()), "utf-8")
        if not self._run.offline:
            log.info("Curves   %s", self._run.url)

    def _send(self, step: int, values: Mapping[str, float]) -> None:
        with self._sent_log.open("a", encoding="utf-8") as file:
            file.write(json.dumps([step, values]) + "\n")
        self._run.log(dict(values), step=step)

    def _replace_if_stale(self) -> None:
        on_server, replayed = self._on_server, self._replayed
        self._on_server, self._replayed = {}, {}
        if on_server != replayed:
            log.info("W&B holds other values than metrics.jsonl, so the curves go to a new run there.")
            self._run.tags = (*(self._run.tags or ()), "superseded")
            self._run.finish()
            self._open(self._attempt + 1)
            for step, values in replayed.items():
                self._send(step, values)


def _init_run(run: TrackedRun, run_id: str) -> Any:
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
    import wandb

    # Only the recipe and the metrics are sent. The rest could hold secrets, and system statistics probe the network.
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
    return wandb.init(
        project=os.environ.get("WANDB_PROJECT", "trimtab"),
        name=os.environ.get("WANDB_NAME", run.name),
        id=run_id,
        dir=run.folder,
        config=dict(run.recipe),
        resume="allow",
        reinit="create_new",
        settings=settings,
    )


def _read_sent_log(path: Path) -> History:
    history: History = {}
    with suppress(OSError, ValueError), path.open(encoding="utf-8") as file:  # A kill may cut the last line short.
        for step, values in map(json.loads, file):
            history.setdefault(step, {}).update(values)
    return history


def _remove_local_runs(folder: Path, pattern: str) -> None:
    for path in (folder / "wandb").glob(pattern):
        shutil.rmtree(path)
    with suppress(OSError):
        (folder / "wandb").rmdir()
