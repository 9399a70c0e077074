"""The TensorBoard tracker."""

import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from trimtab.runs.trackers import TrackedRun


class TensorBoard:
    """Writes a run's metrics to an event file. Each start replaces that file, so that no step appears twice."""

    def __init__(self, run: TrackedRun) -> None:
        from tensorboard.compat.proto.event_pb2 import Event  # type: ignore[import-untyped]
        from tensorboard.summary.writer.record_writer import RecordWriter  # type: ignore[import-untyped]

        self.remove_files(run.folder)
        path = run.folder / "tensorboard" / f"events.out.tfevents.{time.time_ns()}.trimtab"
        path.parent.mkdir(exist_ok=True)
        # EventFileWriter is not used: it writes from a thread, where the error of a full disk cannot be caught.
        self._event_type, self._records = Event, RecordWriter(path.open("wb"))
        self._records.write(Event(wall_time=time.time(), file_version="brain.Event:2").SerializeToString())

    def write(self, step: int, values: Mapping[str, float], wall_time: float) -> None:
        summary = {"value": [{"tag": name, "simple_value": value} for name, value in values.items()]}
        self._records.write(self._event_type(wall_time=wall_time, step=step, summary=summary).SerializeToString())
        self._records.flush()

    def close(self, *, failed: bool) -> None:
        self._records.close()

    @staticmethod
    def remove_files(folder: Path) -> None:
        for path in folder.glob("tensorboard/events.out.tfevents.*.trimtab"):
            path.unlink()
        with suppress(OSError):
            (folder / "tensorboard").rmdir()
