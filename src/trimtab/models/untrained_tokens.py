"""Finds tokens whose row of the LM head was never trained, as a base model's chat tokens often were not.

Pretraining pushes the rows of all the tokens that it never sees the same way, so they end up nearly equal. Rows that
were added later are zeros, or the mean of the others. While the head is frozen, no hidden state can single one out.
"""

from collections.abc import Collection
from pathlib import Path

import torch

from trimtab.models.files import ModelFiles
from trimtab.models.safetensors_io import read_rows, stored_shapes
from trimtab.models.spec import ModelSpec
from trimtab.models.submodules import embedding_paths

_SAMPLE_SIZE = 256
_SAME_ROW_DISTANCE = 0.05
"""Rows this close count as equal. It is a fraction of a typical row's distance from the mean.

SmolLM2-135M's end-of-turn row is 0.02 from an unused one, and that of its Instruct version 0.20.
"""


def untrained_tokens(
    files: ModelFiles, spec: ModelSpec, tokens: Collection[int], added_tokens: Collection[int]
) -> list[int]:
    """Return those of `tokens` that are untrained. The tokenizer's `added_tokens` supply unused rows to compare."""
    size = spec.text_config.vocab_size
    wanted = sorted(token for token in tokens if token < size)
    if not wanted or (head := _find_head(files, spec)) is None:
        return []
    sampled_tokens = range(0, size, max(1, size // _SAMPLE_SIZE))
    padding = range(max(0, size - 8), size)
    last_added = sorted(token for token in added_tokens if token < size)[-2 * _SAMPLE_SIZE :]
    to_read = sorted({*wanted, *padding, *sampled_tokens, *last_added})
    rows = dict(zip(to_read, read_rows(*head, to_read), strict=True))
    sample = torch.stack([rows[token] for token in sampled_tokens])
    mean = sample.mean(0)
    typical = (sample - mean).norm(dim=1).median()
    # The mean of a sample is about typical / sqrt(its size) away from that of all the rows.
    mean_error = 1.5 * typical / len(sample) ** 0.5

    def is_untrained(token: int) -> bool:
        others = torch.stack([torch.zeros_like(mean), *(row for other, row in rows.items() if other != token)])
        has_duplicate = (others - rows[token]).norm(dim=1).min() < _SAME_ROW_DISTANCE * typical
        return bool(has_duplicate or (rows[token] - mean).norm() < _SAME_ROW_DISTANCE * typical + mean_error)

    return list(filter(is_untrained, wanted))


def _find_head(files: ModelFiles, spec: ModelSpec) -> tuple[Path, str] | None:
    """Return the file and the key of the LM head's weight, or of the embeddings tied to it. An adapter's come first."""
    model = spec.skeleton()
    if (head := model.get_output_embeddings()) is None:
        return None
    paths = [path for path in reversed(embedding_paths(model)) if model.get_submodule(path).weight is head.weight]
    for source in [files, files.base] if files.base else [files]:
        stored = {path: stored_shapes([path]) for path in source.weight_files()}
        for layer in (path.rpartition(".")[2] for path in paths):
            for file, shapes in stored.items():
                for key, shape in shapes.items():
                    if shape == head.weight.shape and layer in key.split("."):
                        return file, key
    return None
