"""`--to hf`: one merged model, as transformers and vLLM load it."""

from pathlib import Path
from typing import Any

import torch

from trimtab.export import Written
from trimtab.export.card import loading_lines
from trimtab.export.merge import Merge, narrowest_dtype
from trimtab.export.rounding import Rounding
from trimtab.export.text_files import copy_present, without_origin, write_json, write_text_files
from trimtab.export.trained_model import TrainedModel
from trimtab.models.files import read_json
from trimtab.models.shards import write_shards


def write_hf(kept: TrainedModel, folder: Path, dtype: str | None) -> Written:
    dtype = dtype or narrowest_dtype(kept)
    write_text_files(kept, folder)
    facts, warnings = write_merged(kept, folder, dtype, Rounding(dtype), "--dtype float32 keeps all of it.")
    if dtype not in (trained := kept.run.settings.tuning.dtype, "bfloat16") and trained != "float32":
        facts += (f"Load it in {dtype} (in vLLM, --dtype {dtype}). Loading it in {trained} would round it again.",)
    return Written(
        what=f"a whole model in {dtype}",
        library="transformers",
        usage=loading_lines(kept, "transformers.AutoModelForCausalLM"),
        facts=facts,
        warnings=warnings,
    )


def write_merged(
    kept: TrainedModel, folder: Path, dtype: str, rounding: Rounding, remedy: str
) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """The weights and their configuration. Gives facts and warnings. `remedy` is for when rounding loses much."""
    merge = Merge(kept, dtype, [rounding])
    write_shards(merge.tensors(), folder, kept.spec.parameters * getattr(torch, dtype).itemsize)
    # The base's own file, since transformers would rewrite it with keys that other programs do not know.
    config = without_origin(read_json(kept.frozen.folder / "config.json"), kept)
    _set_dtype(config, dtype)
    config["dtype"] = dtype
    if kept.adapter:
        config.get("text_config", config)["vocab_size"] = kept.spec.text.vocab_size
    if attention := kept.spec.stock_attention:
        config["attn_implementation"] = attention
    if merge.unties:
        for part in (config, config.get("text_config", {})):
            part["tie_word_embeddings"] = False
    write_json(folder / "config.json", config)
    processor = [] if kept.codec.vision else ["*processor_config.json"]  # Otherwise the codec saves the run's own.
    copy_present(kept.frozen.folder, folder, *processor, *["*.py"] * kept.run.trust_remote_code)

    if kept.frozen.folder == kept.run.saved:
        return ("What rounding lost is not measured: that needs the base model and the step's checkpoint.",), ()
    untied = ("The output layer is no longer tied to the embeddings, since training changed them apart.",)
    return rounding.facts() + untied * merge.unties, rounding.warnings(remedy)


def _set_dtype(config: dict[str, Any], dtype: str) -> None:
    for key, value in config.items():
        if key in ("dtype", "torch_dtype"):
            config[key] = dtype
        elif key.endswith("_config") and isinstance(value, dict):
            _set_dtype(value, dtype)
