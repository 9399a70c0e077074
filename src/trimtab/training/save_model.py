"""Writes what `model/` needs beside the trained weights, so that stock libraries load exactly what was trained."""

from pathlib import Path

from safetensors.torch import load_file, save_file

from trimtab.export.generation import token_settings
from trimtab.export.model_card import attention_argument, base_lacks_end_tokens, is_dora, resized_vocabulary
from trimtab.job.job import RunnableJob
from trimtab.models.adapter_embeddings import frozen_embeddings
from trimtab.models.files import read_json, write_json
from trimtab.models.loading import tuned_skeleton


def write_model_extras(job: RunnableJob, folder: Path) -> None:
    """Add the tokenizer, the generation config and any other extras to the folder with the learner's weights."""
    files, tuning = job.files, job.recipe.tuning
    job.tokenizer.save(folder)
    _write_generation_config(job, folder)
    if tuning.method == "full":
        if attention := job.spec.stock_attention:
            write_json(folder / "config.json", read_json(folder / "config.json") | {"attn_implementation": attention})
    elif files.base and (embeddings := frozen_embeddings(files, tuned_skeleton(files, job.spec, tuning))):
        path = folder / "adapter_model.safetensors"
        tensors = {key: tensor.clone() for key, tensor in load_file(path).items()}  # They are mapped from the file.
        save_file(tensors | {key: read() for key, read in embeddings.items()}, path, {"format": "pt"})


def code_to_load(job: RunnableJob, folder: Path) -> list[str]:
    """Return the lines of Python that load the trained model from `folder`."""
    recipe, base, spec = job.recipe, job.files.root, job.spec
    is_adapter = recipe.tuning.method != "full"
    trust = ", trust_remote_code=True" if recipe.trust_remote_code else ""
    options = f"{trust}, dtype={recipe.tuning.dtype!r}{attention_argument(spec) if is_adapter else ''}"
    loader = spec.loader_name
    processor = "tokenizer" if job.tokenizer.vision is None else "processor"
    imports = [f"from transformers import {loader}, Auto{processor.title()}"]
    lines = [f"model = {loader}.from_pretrained(path{options})"]
    size = resized_vocabulary(base, spec) if is_adapter else None
    if size or (is_adapter and is_dora(job.files)):
        imports.insert(0, "from peft import PeftModel")
        lines = [
            f"model = {loader}.from_pretrained({str(base.folder)!r}{options})",
            *([f"model.resize_token_embeddings({size})"] if size else []),
            "model = PeftModel.from_pretrained(model, path)",
        ]
    if is_adapter and base_lacks_end_tokens(base, spec, job.tokenizer):
        imports[-1] += ", GenerationConfig"
        lines.append("model.generation_config = GenerationConfig.from_pretrained(path)")
    lines.append(f"{processor} = Auto{processor.title()}.from_pretrained(path{trust})")
    return [*imports, f"path = {str(folder)!r}", *lines]


def _write_generation_config(job: RunnableJob, folder: Path) -> None:
    """Write the base model's generation config, with the end tokens that training used."""
    original = job.files.root.folder / "generation_config.json"
    settings = read_json(original) if original.is_file() else {}
    settings.pop("_from_model_config", None)  # With it, transformers may take the end tokens from config.json again.
    write_json(folder / "generation_config.json", settings | token_settings(job.tokenizer))
