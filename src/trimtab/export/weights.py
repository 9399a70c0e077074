"""Writes `--to hf`, a merged model for transformers and vLLM, and `--to adapter`, a LoRA adapter for peft."""

import shutil
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

from trimtab.core.errors import InputError
from trimtab.export import ExportOptions, ModelExport
from trimtab.export.base_weights import BaseWeights
from trimtab.export.generation import generation_settings
from trimtab.export.merge import MergedWeights, narrowest_dtype
from trimtab.export.model_card import base_model_and_commit, usage_lines
from trimtab.export.rounding import NOT_MEASURED, RoundingLoss
from trimtab.export.trained_model import TrainedModel
from trimtab.export.weight_update import by_parameter_id
from trimtab.models.adapter_embeddings import frozen_embeddings
from trimtab.models.files import read_json, write_json
from trimtab.models.pretrained import adapter_state
from trimtab.models.safetensors_io import write_shards
from trimtab.recipe.schema import sampling_params


def write_hf(trained: TrainedModel, folder: Path, options: ExportOptions) -> ModelExport:
    dtype = options.dtype or narrowest_dtype(trained)
    write_tokenizer_files(trained, folder)
    loss = RoundingLoss(dtype)
    facts, warnings = write_merged(trained, folder, dtype, loss, "--dtype float32 keeps all of it.")
    training_dtype = trained.tuning.dtype
    if dtype not in (training_dtype, "bfloat16") and training_dtype != "float32":
        advice = f"Load it in {dtype} (in vLLM, --dtype {dtype}). Loading it in {training_dtype} would round it again."
        facts += (advice,)
    return ModelExport(
        description=f"a whole model in {dtype}",
        library="transformers",
        usage=usage_lines(trained, is_adapter=False),
        takes_images=bool(trained.tokenizer.vision),
        is_as_scored=loss.is_small,
        facts=facts,
        warnings=warnings,
    )


def write_adapter(trained: TrainedModel, folder: Path, options: ExportOptions) -> ModelExport:
    if not trained.has_adapter:
        problem = "this run tuned every weight, so it has no adapter."
        raise InputError(problem, key="--to adapter", remedy="Use --to hf.")
    if options.dtype not in (None, "float32"):
        problem = "applies to merged weights, and an adapter stays in float32."
        raise InputError(problem, key="--dtype", remedy="Leave it out.")
    tuned = trained.apply_tuning(trained.spec.skeleton())
    readers, state = by_parameter_id(tuned, trained.trained_weights(tuned)), adapter_state(tuned)
    tensors = {key: readers[id(tensor)]() for key, tensor in state.items() if id(tensor) in readers}
    # peft also expects the buffers of fully trained modules, which come from the base model.
    if buffers := {key.removeprefix("base_model.model."): key for key in state.keys() - tensors.keys()}:
        for group in BaseWeights(trained.frozen, trained.spec).groups:
            if group.names & buffers.keys():
                tensors |= {buffers[name]: tensor for name, tensor in group.read().items() if name in buffers}
    tensors |= {key: read() for key, read in frozen_embeddings(trained.adapter, tuned).items()}
    save_file(tensors, folder / "adapter_model.safetensors", {"format": "pt"})

    config = tuned.peft_config["default"]
    config.base_model_name_or_path, config.revision = base_model_and_commit(trained)
    config.inference_mode = True
    config.save_pretrained(folder)
    write_tokenizer_files(trained, folder)

    is_portable = config.revision and "${" not in config.base_model_name_or_path
    local_base = (
        "adapter_config.json names the base model as this machine knows it, which an upload would show. Elsewhere, "
        "load the base first and use peft.PeftModel.from_pretrained, or export --to hf."
    )
    quantized = "It was trained on a base in 4 bits (NF4, double quantization), and does best on one."
    return ModelExport(
        description=f"a LoRA adapter of rank {config.r}",
        library="peft",
        usage=usage_lines(trained, is_adapter=True),
        tags=("lora",),
        takes_images=bool(trained.tokenizer.vision),
        facts=(quantized,) if trained.tuning.method == "qlora" else (),
        warnings=() if is_portable else (local_base,),
    )


def write_merged(
    trained: TrainedModel, folder: Path, dtype: str, loss: RoundingLoss, remedy: str
) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """Write the merged weights and config.json. Return facts and warnings, with `remedy` if rounding loses much."""
    merged = MergedWeights(trained, dtype, [loss])
    write_shards(merged, folder, trained.spec.parameters * getattr(torch, dtype).itemsize)
    # The base model's own file is edited, since transformers would write keys that other programs do not know.
    config = _make_portable(read_json(trained.frozen.folder / "config.json"), trained.run.trust_remote_code)
    _set_dtype(config, dtype)
    config["dtype"] = dtype
    config.pop("quantization_config", None)  # Experts that were stored in MXFP4 are written in `dtype` too.
    if trained.adapter:
        config.get("text_config", config)["vocab_size"] = trained.spec.text_config.vocab_size
    if attention := trained.spec.stock_attention:
        config["attn_implementation"] = attention
    if merged.unties:
        for part in (config, config.get("text_config", {})):
            part["tie_word_embeddings"] = False
    write_json(folder / "config.json", config)
    if not trained.tokenizer.vision:  # Otherwise the run's own processor is saved with the tokenizer.
        _copy_files(trained.frozen.folder, folder, "*processor_config.json")
    if trained.run.trust_remote_code:
        _copy_files(trained.frozen.folder, folder, "*.py")

    if trained.is_whole_model:
        return (NOT_MEASURED,), ()
    facts = loss.facts()
    if merged.unties:
        facts += ("The output layer is no longer tied to the embeddings, since training changed them apart.",)
    return facts, loss.warnings(remedy)


def write_tokenizer_files(trained: TrainedModel, folder: Path) -> None:
    """Write the tokenizer, the image processor, the chat template and the generation config."""
    trained.tokenizer.save(folder)
    if (unused_templates := folder / "additional_chat_templates").is_dir():
        shutil.rmtree(unused_templates)
    path = folder / "tokenizer_config.json"
    write_json(path, _make_portable(read_json(path), trained.run.trust_remote_code))
    # transformers no longer saves SentencePiece's own file, from which llama.cpp's converter reads a vocabulary.
    source = (trained.start or trained.frozen).root.folder
    if (source / "tokenizer.model").is_file():
        _copy_files(source, folder, "tokenizer.model", "added_tokens.json")
    settings = generation_settings(sampling_params(trained.run.settings.sampling), trained.tokenizer)
    write_json(folder / "generation_config.json", settings)


def _make_portable(config: dict[str, Any], trusts_code: bool) -> dict[str, Any]:
    """Remove this machine's paths from a config, and any pointer to code that the user has not trusted."""
    dropped = {"_name_or_path", "name_or_path", "is_local", "local_files_only"}
    if not trusts_code:
        dropped.add("auto_map")
    return {
        key: _make_portable(value, trusts_code) if key.endswith("_config") and isinstance(value, dict) else value
        for key, value in config.items()
        if key not in dropped and not (key.endswith("_file") and isinstance(value, str))
    }


def _set_dtype(config: dict[str, Any], dtype: str) -> None:
    for key, value in config.items():
        if key in ("dtype", "torch_dtype"):
            config[key] = dtype
        elif key.endswith("_config") and isinstance(value, dict):
            _set_dtype(value, dtype)


def _copy_files(source: Path, folder: Path, *patterns: str) -> None:
    for pattern in patterns:
        for path in source.glob(pattern):
            shutil.copyfile(path, folder / path.name)
