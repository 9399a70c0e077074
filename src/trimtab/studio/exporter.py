"""Runs an export in a process of its own, and keeps its outcome, so a page can close while it runs."""

import asyncio
from dataclasses import dataclass, field
from typing import Any

from trimtab.core.errors import TrimtabError
from trimtab.studio.worker import TaskWorker


@dataclass(frozen=True)
class ExportStatus:
    """How far an export is, or how it ended."""

    is_running: bool = False
    fraction: float | None = None
    """How much of a GGUF file has been written."""
    lines: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    error: str | None = None


class Exporter:
    """Runs one export at a time."""

    def __init__(self) -> None:
        self.status = ExportStatus()
        self._task: asyncio.Task[None] | None = None

    def start(self, **arguments: Any) -> None:
        """Start `run_export` with these arguments, unless an export is running."""
        if not self.status.is_running:
            self.status = ExportStatus(is_running=True)
            self._task = asyncio.create_task(self._export(arguments))

    async def _export(self, arguments: dict[str, Any]) -> None:
        def on_progress(fraction: float) -> None:
            self.status = ExportStatus(is_running=True, fraction=round(fraction, 2))

        worker = TaskWorker()  # A new process reads the user's files as they are now, and gives its memory back.
        try:
            task = "trimtab.studio.model_tasks:export_for_page"
            lines, warnings = await worker.call(task, arguments, on_update=on_progress)
            self.status = ExportStatus(lines=lines, warnings=warnings)
        except TrimtabError as error:
            self.status = ExportStatus(error=str(error))
        finally:
            worker.kill()
