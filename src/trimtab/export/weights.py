"""`--to hf`: one merged model, as transformers and vLLM load it."""

import shutil
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

from trimtab.core.errors import InputError
from trimtab.export import Written
from trimtab.export.generation import generation_settings
from trimtab.export.merge import BaseWeights, Merge, Rounding, narrowest_dtype
from trimtab.export.model_card import base_name, usage_lines
from trimtab.export.trained_model import TrainedModel
from trimtab.models.adapter_embeddings import frozen_embeddings
from trimtab.models.files import read_json, write_json
from trimtab.models.pretrained import adapter_state
from trimtab.models.safetensors_io import write_shards
from trimtab.recipe.schema import sampling_params


def write_hf(kept: TrainedModel, folder: Path, dtype: str | None) -> Written:
    dtype = dtype or narrowest_dtype(kept)
    write_text_files(kept, folder)
    facts, warnings = write_merged(kept, folder, dtype, Rounding(dtype), "--dtype float32 keeps all of it.")
    if dtype not in (trained := kept.run.settings.tuning.dtype, "bfloat16") and trained != "float32":
        facts += (f"Load it in {dtype} (in vLLM, --dtype {dtype}). Loading it in {trained} would round it again.",)
    return Written(
        what=f"a whole model in {dtype}",
        library="transformers",
        usage=usage_lines(kept, "transformers.AutoModelForCausalLM"),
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
        config.get("text_config", config)["vocab_size"] = kept.spec.text_config.vocab_size
    if attention := kept.spec.stock_attention:
        config["attn_implementation"] = attention
    if merge.unties:
        for part in (config, config.get("text_config", {})):
            part["tie_word_embeddings"] = False
    write_json(folder / "config.json", config)
    processor = [] if kept.tokenizer.vision else ["*processor_config.json"]  # Otherwise the codec saves the run's own.
    copy_present(kept.frozen.folder, folder, *processor, *["*.py"] * kept.run.trust_remote_code)

    if kept.frozen.folder == kept.run.model_dir:
        return ("What rounding lost is not measured: that needs the base model and the step's checkpoint.",), ()
    untied = ("The output layer is no longer tied to the embeddings, since training changed them apart.",)
    return rounding.facts() + untied * merge.unties, rounding.warnings(remedy)


def _set_dtype(config: dict[str, Any], dtype: str) -> None:
    for key, value in config.items():
        if key in ("dtype", "torch_dtype"):
            config[key] = dtype
        elif key.endswith("_config") and isinstance(value, dict):
            _set_dtype(value, dtype)


def write_adapter(kept: TrainedModel, folder: Path, dtype: str | None) -> Written:
    if not kept.has_adapter:
        raise InputError("--to adapter: this run tuned every weight, so it has no adapter. Use --to hf.")
    if dtype not in (None, "float32"):
        raise InputError("--dtype: applies to merged weights, and an adapter stays in float32. Leave it out.")
    tuned = kept.tuned(kept.spec.skeleton())
    trained = {id(tuned.get_parameter(name)): read for name, read in kept.trained_weights(tuned).items()}
    state = adapter_state(tuned)
    tensors = {key: trained[id(tensor)]() for key, tensor in state.items() if id(tensor) in trained}
    # peft also expects the buffers of modules that were trained whole, which are the base model's.
    if buffers := {key.removeprefix("base_model.model."): key for key in state.keys() - tensors.keys()}:
        for group in BaseWeights(kept.frozen, kept.spec).groups:
            if group.names & buffers.keys():
                tensors |= {buffers[name]: tensor for name, tensor in group.read().items() if name in buffers}
    tensors |= {key: read() for key, read in frozen_embeddings(kept.adapter, tuned).items()}
    save_file(tensors, folder / "adapter_model.safetensors", {"format": "pt"})

    config = tuned.peft_config["default"]
    config.base_model_name_or_path, config.revision, config.inference_mode = base_name(kept), kept.frozen.commit, True
    config.save_pretrained(folder)
    write_text_files(kept, folder)

    warnings = []
    if not kept.frozen.commit or "${" in base_name(kept):
        warnings.append(
            "adapter_config.json names the base model as this machine knows it. Elsewhere, load the base first and "
            "use peft.PeftModel.from_pretrained, or export --to hf."
        )
    quantized = "It was trained on a base in 4 bits (NF4, double quantization), and does best on one."
    return Written(
        what=f"a LoRA adapter of rank {config.r}",
        library="peft",
        usage=usage_lines(kept, "peft.AutoPeftModelForCausalLM", is_adapter=True),
        facts=(quantized,) if kept.run.settings.tuning.method == "qlora" else (),
        warnings=tuple(warnings),
    )


def write_text_files(kept: TrainedModel, folder: Path) -> None:
    kept.tokenizer.save(folder)
    if (others := folder / "additional_chat_templates").is_dir():  # Training used none of them.
        shutil.rmtree(others)
    config = read_json(folder / "tokenizer_config.json")
    write_json(folder / "tokenizer_config.json", without_origin(config, kept))
    # transformers no longer saves SentencePiece's own file, from which Ollama and llama.cpp read such a vocabulary.
    source = (kept.start or kept.frozen).root.folder
    if (source / "tokenizer.model").is_file():
        copy_present(source, folder, "tokenizer.model", "added_tokens.json")
    settings = generation_settings(sampling_params(kept.run.settings.sampling), kept.tokenizer)
    write_json(folder / "generation_config.json", settings)


def without_origin(config: dict[str, Any], kept: TrainedModel) -> dict[str, Any]:
    """No path of this machine, and no pointer to code that the user has not trusted."""
    dropped = {"_name_or_path", "name_or_path", "is_local", "local_files_only"}
    if not kept.run.trust_remote_code:
        dropped.add("auto_map")
    return {
        key: without_origin(value, kept) if key.endswith("_config") and isinstance(value, dict) else value
        for key, value in config.items()
        if key not in dropped and not (key.endswith("_file") and isinstance(value, str))
    }


def copy_present(source: Path, folder: Path, *patterns: str) -> None:
    for pattern in patterns:
        for path in source.glob(pattern):
            shutil.copyfile(path, folder / path.name)
