"""Replaces an attribute of another library for the length of a block."""

from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def replaced_attribute(owner: object, name: str, value: object) -> Iterator[None]:
    """Set an attribute of a module, class or instance inside the block, and restore it afterwards."""
    own = vars(owner)
    was_own, original = name in own, own.get(name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        if was_own:
            setattr(owner, name, original)
        else:  # It was inherited.
            delattr(owner, name)
