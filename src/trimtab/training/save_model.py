"""What `model/` needs beside the trained weights, so that stock libraries load the model that was trained."""

from pathlib import Path

from safetensors.torch import load_file, save_file

from trimtab.export.generation import token_settings
from trimtab.export.model_card import attention_argument, base_lacks_end_tokens, resized_vocabulary
from trimtab.job.job import RunnableJob
from trimtab.models.adapter_embeddings import frozen_embeddings
from trimtab.models.files import read_json, write_json
from trimtab.models.loading import tuned_skeleton


def complete_model(job: RunnableJob, folder: Path) -> None:
    """Add to a folder that the learner has written its weights to."""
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


def loading_lines(job: RunnableJob, folder: Path) -> list[str]:
    """The Python code that loads the result from `folder`."""
    recipe, base, spec = job.recipe, job.files.root, job.spec
    is_adapter = recipe.tuning.method != "full"
    trust = ", trust_remote_code=True" if recipe.trust_remote_code else ""
    options = f"{trust}, dtype={recipe.tuning.dtype!r}{attention_argument(spec) if is_adapter else ''}"
    sees = job.tokenizer.vision is not None
    loader, reader = ("AutoModelForImageTextToText", "processor") if sees else ("AutoModelForCausalLM", "tokenizer")
    imports = [f"from transformers import {loader}, Auto{reader.title()}"]
    lines = [f"model = {loader}.from_pretrained(path{options})"]
    if is_adapter and (size := resized_vocabulary(base, spec)):
        imports.insert(0, "from peft import PeftModel")
        lines = [
            f"model = {loader}.from_pretrained({str(base.folder)!r}{options})",
            f"model.resize_token_embeddings({size})",
            "model = PeftModel.from_pretrained(model, path)",
        ]
    if is_adapter and base_lacks_end_tokens(base, spec, job.tokenizer):
        imports[-1] += ", GenerationConfig"
        lines.append("model.generation_config = GenerationConfig.from_pretrained(path)")
    return [
        *imports,
        f"path = {str(folder)!r}",
        *lines,
        f"{reader} = Auto{reader.title()}.from_pretrained(path{trust})",
    ]


def _write_generation_config(job: RunnableJob, folder: Path) -> None:
    """The base model's settings, with the tokens at which training ended an answer."""
    original = job.files.root.folder / "generation_config.json"
    settings = read_json(original) if original.is_file() else {}
    settings.pop("_from_model_config", None)  # With it, transformers may take the end tokens from config.json again.
    write_json(folder / "generation_config.json", settings | token_settings(job.tokenizer))
