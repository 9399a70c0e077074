"""Tells installed code from the user's own. An editable install counts as the user's own."""

import os
import site
import sysconfig
from functools import cache
from pathlib import Path, PurePath


def is_packages_folder(path: str | PurePath) -> bool:
    """Any site-packages folder counts, since a `.pth` file or `PYTHONPATH` may add those of other environments."""
    return PurePath(path).name in ("site-packages", "dist-packages") or str(path) in _site_folders()


@cache
def is_installed_file(path: str) -> bool:
    """Whether a file belongs to Python, to trimtab or to an installed package."""
    own_folders = (sysconfig.get_path("stdlib"), Path(__file__).parents[1])
    prefixes = ("<frozen ", *(f"{folder}{os.sep}" for folder in own_folders))
    return path.startswith(prefixes) or any(map(is_packages_folder, PurePath(path).parents))


@cache
def _site_folders() -> set[str]:
    return {*site.getsitepackages(), site.getusersitepackages()}
