"""Where trimtab keeps what it can make again. The folder is always safe to delete."""

import os
from pathlib import Path


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "trimtab")
