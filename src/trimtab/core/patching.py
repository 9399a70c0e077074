"""Changes the objects of other libraries: an attribute for the length of a block, or an instance's class."""

from collections.abc import Iterator
from contextlib import contextmanager

_MIXED: dict[tuple[type, type], type] = {}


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


def with_mixin(mixin: type, stock: type) -> type:
    """Return a subclass of `stock` in which the mixin's methods come first. It is made once for each pair."""
    if (mixin, stock) not in _MIXED:
        _MIXED[mixin, stock] = type(f"{mixin.__name__}Of{stock.__name__}", (mixin, stock), {})
    return _MIXED[mixin, stock]
