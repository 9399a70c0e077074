"""The pictures that samples.jsonl refers to. Each is stored once, under a name that its content gives."""

import hashlib
import shutil
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from trimtab.runs.files import partial_name, sync

_NAME = "[0-9a-f]" * 64 + ".png"


@dataclass(frozen=True)
class Images:
    folder: Path

    def keep(self, content: bytes, as_png: Callable[[bytes], bytes]) -> str:
        """Gives the path from the run folder."""
        path = self.folder / f"{hashlib.sha256(content).hexdigest()}.png"
        if not path.exists():
            self.folder.mkdir(exist_ok=True)
            (partial := partial_name(path)).write_bytes(as_png(content))
            sync(partial)
            partial.replace(path)
        return f"{self.folder.name}/{path.name}"

    def copy_to(self, run: Path) -> None:
        for path in self.folder.glob(_NAME):
            (run / self.folder.name).mkdir(exist_ok=True)
            shutil.copyfile(path, run / self.folder.name / path.name)

    def remove(self) -> None:
        """Anything that a user has put there stays."""
        for path in [*self.folder.glob(_NAME), *self.folder.glob(partial_name(Path(_NAME)).name)]:
            path.unlink()
        with suppress(OSError):
            self.folder.rmdir()
