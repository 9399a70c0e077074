"""`--to ollama`: a folder from which `ollama create` makes a model that is prompted and stopped as in training."""

import shutil
from functools import partial
from pathlib import Path
from typing import Any

from trimtab.core.errors import InputError
from trimtab.export import Written, gguf
from trimtab.export.go_template import derive_joints
from trimtab.export.merge import Rounding, narrowest_dtype
from trimtab.export.trained_model import TrainedModel
from trimtab.export.weights import write_merged, write_text_files
from trimtab.models.files import read_json, write_json
from trimtab.recipe.schema import SamplingConfig
from trimtab.tokenization.chat_tokenizer import ChatTokenizer

_IMPORTED = {
    "llama": ("default", "llama3"),
    "qwen2": ("default",),
    "gemma2": ("default",),
    "gemma3_text": ("default",),
    "gemma3": ("default", "linear"),
}
"""What Ollama imports from safetensors, with the kinds of rotary scaling that it then gets right."""
_TIED_HEAD_ONLY = {"gemma2": "Gemma 2"}
"""The families that Ollama runs only with tied embeddings, with their names for the message."""


def write_ollama(kept: TrainedModel, folder: Path, dtype: str | None) -> Written:
    kind = kept.spec.config.model_type
    if kept.spec.takes_images and kind not in _IMPORTED:
        raise InputError(
            f"--to ollama: trimtab cannot give Ollama the vision tower of a {kind} model, and without it the model "
            "would be blind. Use --to hf."
        )
    weights = folder / "merged"
    weights.mkdir()
    write_text_files(kept, weights)
    _settle_first_token(kept, weights)
    rope = _rope_keys(kept.spec.text_config)
    scaling = rope.get("rope_scaling", {}).get("rope_type", "default")
    imports = scaling in _IMPORTED.get(kind, ()) and _has_readable_vocabulary(weights)
    converter = None if imports else gguf.find_converter(kind)
    template = (weights / "chat_template.jinja").read_text(encoding="utf-8") if kept.tokenizer.has_template else None
    source = f"./{gguf.FILE}" if converter else "."
    text, warnings = modelfile(source, template, kept.tokenizer, kept.run.settings.sampling)

    if kept.tokenizer.vision:
        fate = "are left out of the GGUF file" if converter else "are prepared by Ollama, not as in training"
        warnings.append(f"Images {fate}. To serve them as they were trained, use --to hf.")

    dtype = dtype or narrowest_dtype(kept)
    served = "float16" if dtype == "float32" and not converter else dtype
    remedy = "--dtype float16 keeps more of it." if served == "bfloat16" else "Check the answers that Ollama gives."
    facts, rounded = write_merged(kept, weights, dtype, Rounding(served), remedy)
    config = read_json(weights / "config.json")
    if kind in _TIED_HEAD_ONLY and config.get("tie_word_embeddings") is False:
        raise InputError(
            f"--to ollama: {_TIED_HEAD_ONLY[kind]} runs there only with its output layer tied to its embeddings. "
            "Use --to hf."
        )
    if converter:
        gguf.convert(converter, weights, folder, dtype)
    else:
        config.get("text_config", config).update(rope)
        write_json(weights / "config.json", config)
        for path in list(weights.iterdir()):
            path.rename(folder / path.name)
        facts = ("Ollama converts the weights to 16 bits, so its answers may differ from transformers'.", *facts)
    shutil.rmtree(weights)
    (folder / "Modelfile").write_text(text, encoding="utf-8", newline="\n")
    return Written(
        what=f"a model for Ollama in {dtype}",
        library="gguf" if converter else "transformers",
        usage=("ollama create my-model", "ollama run my-model"),
        facts=facts,
        warnings=(*warnings, *rounded),
    )


def _rope_keys(text_config: Any) -> dict[str, Any]:
    """Ollama passes over `rope_parameters` in silence, and reads the keys that came before it."""
    parameters = getattr(text_config, "rope_parameters", None) or {}
    scaling = dict(parameters.get("full_attention", parameters))
    keys = {"rope_theta": scaling.pop("rope_theta", None)}
    if "sliding_attention" in parameters:
        keys["rope_local_base_freq"] = parameters["sliding_attention"]["rope_theta"]
    return keys if scaling.get("rope_type", "default") == "default" else keys | {"rope_scaling": scaling}


def _has_readable_vocabulary(folder: Path) -> bool:
    """Without SentencePiece's file, Ollama takes any tokenizer for a byte-level one."""
    if (folder / "tokenizer.model").is_file():
        return True
    return (folder / "tokenizer.json").is_file() and "ByteLevel" in str(read_json(folder / "tokenizer.json")["decoder"])


def _settle_first_token(kept: TrainedModel, folder: Path) -> None:
    """Ollama adds a start token if this file says so. A chat template brings its own, and raw text needs one."""
    tokenizer = kept.tokenizer.hf_tokenizer
    adds = not kept.tokenizer.has_template and tokenizer.encode("a")[0] == tokenizer.bos_token_id
    path = folder / "tokenizer_config.json"
    write_json(path, read_json(path) | {"add_bos_token": adds, "add_eos_token": False})


def modelfile(
    source: str, template: str | None, tokenizer: ChatTokenizer, sampling: SamplingConfig
) -> tuple[str, list[str]]:
    """Its text, and warnings. `template` is the Jinja one, with the recipe's `chat` settings as its defaults."""
    lines = [f"FROM {source}"]
    warnings: list[str] = []
    if template is not None:
        options = {"chat_template": template, "add_generation_prompt": True, "tokenize": False}
        joints, warnings = derive_joints(partial(tokenizer.hf_tokenizer.apply_chat_template, **options))
        lines.append(f'TEMPLATE """{joints.go()}"""')
        # A default that cannot be written here still applies, since the template holds it too.
        if system := _quoted(joints.default_system or ""):
            lines.append(f"SYSTEM {system}")
    else:
        lines += ['TEMPLATE """{{ .Prompt }}"""', f"PARAMETER num_predict {sampling.max_new_tokens}"]
    for stop in dict.fromkeys([*(tokenizer.decode([token]) for token in sorted(tokenizer.end_ids)), *sampling.stop]):
        if quoted := _quoted(stop):
            lines.append(f"PARAMETER stop {quoted}")
        elif stop:
            warnings.append(f"A Modelfile cannot hold the stop string {stop!r}. Pass it in a request's options.")
    # Ollama's own defaults would cut the distribution short, and penalize repetition.
    settings = sampling.model_dump(include={"temperature", "top_p", "top_k", "min_p"}) | {"repeat_penalty": 1.0}
    lines += [f"PARAMETER {name} {value}" for name, value in settings.items()]
    return "\n".join(lines) + "\n", warnings


def _quoted(text: str) -> str | None:
    """None for what Ollama would not read back: it has no escapes, and drops characters that do not print."""
    if not text or '"""' in text or not all(c.isprintable() or c in "\n\t" for c in text):
        return None
    return f'"""{text}"""' if '"' in text or "\n" in text else f'"{text}"'
