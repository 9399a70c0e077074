"""Running a stock decoder over one packed row."""

from contextlib import ExitStack
from functools import partial
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from trimtab.models.attention import Layout
from trimtab.models.packed_inputs import PackedRow
from trimtab.models.vision_encoder import Tower


def run_decoder(decoder: nn.Module, positions: Tensor, layout: Layout, **inputs: Tensor) -> Tensor:
    """`input_ids` [tokens] or `inputs_embeds` [tokens, width] → hidden states [tokens, width]."""
    batch = {name: tensor[None] for name, tensor in inputs.items()}
    output = decoder(**batch, position_ids=positions.unsqueeze(-2), use_cache=False, trimtab_layout=layout)
    return output.last_hidden_state.squeeze(0)


def run_row(decoder: Any, tower: Tower | None, row: PackedRow, layout: Layout, device: torch.device) -> Tensor:
    ids, positions = (torch.from_numpy(array).to(device) for array in (row.keys.clip(0), row.positions))
    if not row.images:
        return run_decoder(decoder, positions, layout, input_ids=ids)
    assert tower is not None, "Rows with images are refused for a model that takes none."
    found = [tower.embeddings(image, device) for image in row.images.values()]
    starts = dict(zip(row.images, accumulate((part.shape[1] for part in found), initial=0), strict=False))
    where = np.flatnonzero(row.keys < 0)
    sources = np.array([starts[key] for key in row.keys[where]]) + row.parts[where]
    places = torch.from_numpy(where).to(device)
    embeddings = decoder.get_input_embeddings()(ids)
    first, *deeper = torch.cat(found, dim=1).index_select(1, torch.from_numpy(sources).to(device)).to(embeddings.dtype)
    with ExitStack() as hooks:
        # Qwen3-VL's own way of adding these goes through a mask, which makes the device wait and cannot be traced.
        for layer, added in zip(decoder.layers, deeper, strict=False):
            hooks.enter_context(layer.register_forward_hook(partial(_add, places, added)))
        return run_decoder(decoder, positions, layout, inputs_embeds=embeddings.index_put((places,), first))


def _add(places: Tensor, added: Tensor, _layer: nn.Module, _inputs: Any, hidden: Tensor) -> Tensor:
    return hidden.index_add(1, places, added[None].to(hidden.dtype))
