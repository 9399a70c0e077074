"""The first of several workers that compute one micro-batch together, with nobody at the other end."""

from collections.abc import Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch.distributed as dist

from trimtab.core.settings import ParallelDims
from trimtab.parallel.mesh import Mesh


@contextmanager
def lone_mesh(dims: ParallelDims) -> Iterator[Mesh]:
    """Collectives fill buffers that their caller made, so without them the same memory is taken.

    torch's own fake process group would replace any that the user's program has.
    """
    silent: dict[str, Any] = dict.fromkeys(
        ("all_reduce", "all_to_all_single", "all_gather_object"), lambda *_, **__: None
    )
    with patch.multiple(
        dist,
        get_world_size=lambda *_: dims.workers,
        get_rank=lambda *_: 0,
        new_subgroups_by_enumeration=lambda *_, **__: (None, None),
        group=SimpleNamespace(WORLD=None),
        **silent,
    ):
        yield Mesh(dims, "cpu")
