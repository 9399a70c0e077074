"""Tensors into safetensors files, holding no more than one file's worth."""

import json
from collections.abc import Iterable
from pathlib import Path

from safetensors.torch import save_file
from torch import Tensor

SMALLEST, LARGEST = 2**26, 2**31
"""A file takes an eighth of the model, within these bounds. A larger tensor goes alone."""


def write_shards(tensors: Iterable[tuple[str, Tensor]], folder: Path, expected_bytes: int) -> None:
    limit = min(max(expected_bytes // 8, SMALLEST), LARGEST)
    shards: list[list[str]] = []
    held: dict[str, Tensor] = {}
    size = total = 0

    def flush() -> None:
        nonlocal size
        if held:
            save_file(held, folder / str(len(shards)), {"format": "pt"})
            shards.append(list(held))
            held.clear()
            size = 0

    for key, tensor in tensors:
        if size + tensor.nbytes > limit:
            flush()
        held[key] = tensor.contiguous()
        size, total = size + tensor.nbytes, total + tensor.nbytes
        del tensor
        if size >= limit:
            flush()
    flush()

    count = len(shards)
    names = (
        [f"model-{n + 1:05}-of-{count:05}.safetensors" for n in range(count)] if count > 1 else ["model.safetensors"]
    )
    for number, name in enumerate(names):
        (folder / str(number)).rename(folder / name)
    if count > 1:
        places = {key: name for name, keys in zip(names, shards, strict=True) for key in keys}
        index = {"metadata": {"total_size": total}, "weight_map": places}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))
