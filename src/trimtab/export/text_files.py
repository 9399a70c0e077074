"""What every export carries beside its weights: the tokenizer, the processor, the chat template and the stop tokens."""

import json
import shutil
from pathlib import Path
from typing import Any

from trimtab.export.generation import generation_settings
from trimtab.export.trained_model import TrainedModel
from trimtab.models.files import read_json
from trimtab.recipe.stored import sampling_params


def write_text_files(kept: TrainedModel, folder: Path) -> None:
    kept.codec.save(folder)
    if (others := folder / "additional_chat_templates").is_dir():  # Training used none of them.
        shutil.rmtree(others)
    config = read_json(folder / "tokenizer_config.json")
    write_json(folder / "tokenizer_config.json", without_origin(config, kept))
    # transformers no longer saves SentencePiece's own file, from which Ollama and llama.cpp read such a vocabulary.
    source = (kept.start or kept.frozen).root.folder
    if (source / "tokenizer.model").is_file():
        copy_present(source, folder, "tokenizer.model", "added_tokens.json")
    settings = generation_settings(sampling_params(kept.run.settings.sampling), kept.codec)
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


def write_json(path: Path, content: dict[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8", newline="\n")
