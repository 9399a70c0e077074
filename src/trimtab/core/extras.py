"""Packages that only some features need."""

from importlib.util import find_spec

from trimtab.core.errors import InputError


def require(package: str, extra: str, what: str) -> None:
    if find_spec(package) is None:
        raise InputError(f"{what} needs {package}. Install it: pip install {package} (the extra {extra})")
