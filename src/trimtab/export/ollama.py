"""Writes `--to ollama`: a folder from which `ollama create` makes a model that is prompted and stopped as in training.

Ollama imports a few model families from safetensors. Any other goes through llama.cpp's GGUF converter.
"""

import shutil
import subprocess
from functools import partial
from pathlib import Path
from typing import Any

from trimtab.core.errors import InputError, TrimtabError
from trimtab.export import ModelExport
from trimtab.export.go_template import derive_chat_format
from trimtab.export.merge import RoundingLoss, narrowest_dtype
from trimtab.export.trained_model import TrainedModel
from trimtab.export.weights import write_merged, write_tokenizer_files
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
"""The model types that Ollama imports from safetensors, with the kinds of RoPE scaling that it then gets right."""
_CONVERTED_AS_TEXT = ("qwen3_5", "qwen3_5_moe", "qwen3_vl_moe", "gemma4")
"""The vision models that are mostly trained on text. They go through llama.cpp's converter without their encoders."""
_TIED_HEAD_ONLY = {"gemma2": "Gemma 2"}
"""The model types that Ollama runs only with tied embeddings, with their names for the message."""
_CONVERTER = "convert_hf_to_gguf.py"
_GGUF_FILE = "model.gguf"
_GGUF_TYPES = {"float32": "f32", "float16": "f16", "bfloat16": "bf16"}


def write_ollama(trained: TrainedModel, folder: Path, dtype: str | None) -> ModelExport:
    model_type, tokenizer = trained.spec.config.model_type, trained.tokenizer
    if trained.spec.takes_images and model_type not in (*_IMPORTED, *_CONVERTED_AS_TEXT):
        problem = f"trimtab cannot give Ollama the vision encoder of a {model_type} model, so it could not see images."
        raise InputError(problem, key="--to ollama", remedy="Use --to hf.")
    merged = folder / "merged"
    merged.mkdir()
    write_tokenizer_files(trained, merged)
    _set_add_bos_token(tokenizer, merged)
    rope = _legacy_rope_keys(trained.spec.text_config)
    scaling = rope.get("rope_scaling", {}).get("rope_type", "default")
    can_import = scaling in _IMPORTED.get(model_type, ()) and _has_readable_vocabulary(merged)
    converter = None if can_import else _find_converter(model_type)
    template = (merged / "chat_template.jinja").read_text(encoding="utf-8") if tokenizer.has_template else None
    source = f"./{_GGUF_FILE}" if converter else "."
    modelfile, warnings = _modelfile(source, template, tokenizer, trained.run.settings.sampling)
    if tokenizer.vision:
        effect = "are left out of the GGUF file" if converter else "are prepared by Ollama, not as in training"
        warnings.append(f"Images {effect}. To serve them as they were trained, use --to hf.")

    dtype = dtype or narrowest_dtype(trained)
    served = "float16" if dtype == "float32" and not converter else dtype
    remedy = "--dtype float16 keeps more of it." if served == "bfloat16" else "Check the answers that Ollama gives."
    facts, rounding_warnings = write_merged(trained, merged, dtype, RoundingLoss(served), remedy)
    config = read_json(merged / "config.json")
    if model_type in _TIED_HEAD_ONLY and config.get("tie_word_embeddings") is False:
        problem = f"Ollama runs {_TIED_HEAD_ONLY[model_type]} only with its LM head tied to its embeddings."
        raise InputError(problem, key="--to ollama", remedy="Use --to hf.")
    if converter:
        _convert_to_gguf(converter, merged, folder / _GGUF_FILE, dtype)
    else:
        config.get("text_config", config).update(rope)
        write_json(merged / "config.json", config)
        for path in list(merged.iterdir()):
            path.rename(folder / path.name)
        facts = ("Ollama converts the weights to 16 bits, so its answers may differ from transformers'.", *facts)
    shutil.rmtree(merged)
    (folder / "Modelfile").write_text(modelfile, encoding="utf-8", newline="\n")
    return ModelExport(
        description=f"a model for Ollama in {dtype}",
        library="gguf" if converter else "transformers",
        usage=("ollama create my-model", "ollama run my-model"),
        facts=facts,
        warnings=(*warnings, *rounding_warnings),
    )


def _legacy_rope_keys(text_config: Any) -> dict[str, Any]:
    """Return the RoPE settings under their older keys, because Ollama silently ignores `rope_parameters`."""
    parameters = getattr(text_config, "rope_parameters", None) or {}
    scaling = dict(parameters.get("full_attention", parameters))
    keys = {"rope_theta": scaling.pop("rope_theta", None)}
    if "sliding_attention" in parameters:
        keys["rope_local_base_freq"] = parameters["sliding_attention"]["rope_theta"]
    return keys if scaling.get("rope_type", "default") == "default" else keys | {"rope_scaling": scaling}


def _has_readable_vocabulary(folder: Path) -> bool:
    """Without SentencePiece's file, Ollama assumes that a tokenizer is byte-level."""
    if (folder / "tokenizer.model").is_file():
        return True
    return (folder / "tokenizer.json").is_file() and "ByteLevel" in str(read_json(folder / "tokenizer.json")["decoder"])


def _set_add_bos_token(tokenizer: ChatTokenizer, folder: Path) -> None:
    """Tell Ollama to add a BOS token only to raw text, since a chat template writes its own."""
    hf_tokenizer, path = tokenizer.hf_tokenizer, folder / "tokenizer_config.json"
    adds_bos = not tokenizer.has_template and hf_tokenizer.encode("a")[0] == hf_tokenizer.bos_token_id
    write_json(path, read_json(path) | {"add_bos_token": adds_bos, "add_eos_token": False})


def _modelfile(
    source: str, jinja_template: str | None, tokenizer: ChatTokenizer, sampling: SamplingConfig
) -> tuple[str, list[str]]:
    """Return a Modelfile with the template, stop tokens and sampling settings of training, and any warnings."""
    lines = [f"FROM {source}"]
    warnings: list[str] = []
    if jinja_template is not None:
        options = {"chat_template": jinja_template, "add_generation_prompt": True, "tokenize": False}
        chat_format, warnings = derive_chat_format(partial(tokenizer.hf_tokenizer.apply_chat_template, **options))
        lines.append(f'TEMPLATE """{chat_format.go_template()}"""')
        # A default system prompt that cannot be quoted still applies, since the template holds it too.
        if system := _quote(chat_format.default_system or ""):
            lines.append(f"SYSTEM {system}")
    else:
        lines += ['TEMPLATE """{{ .Prompt }}"""', f"PARAMETER num_predict {sampling.max_new_tokens}"]
    for stop in dict.fromkeys([*(tokenizer.decode([token]) for token in sorted(tokenizer.end_ids)), *sampling.stop]):
        if quoted := _quote(stop):
            lines.append(f"PARAMETER stop {quoted}")
        elif stop:
            warnings.append(f"A Modelfile cannot hold the stop string {stop!r}. Pass it in a request's options.")
    # Ollama's own defaults would truncate the distribution, and penalize repetition.
    settings = sampling.model_dump(include={"temperature", "top_p", "top_k", "min_p"}) | {"repeat_penalty": 1.0}
    lines += [f"PARAMETER {name} {value}" for name, value in settings.items()]
    return "\n".join(lines) + "\n", warnings


def _quote(text: str) -> str | None:
    """Quote text if Ollama would read it back. A Modelfile has no escapes, and loses unprintable characters."""
    if not text or '"""' in text or not all(char.isprintable() or char in "\n\t" for char in text):
        return None
    return f'"""{text}"""' if '"' in text or "\n" in text else f'"{text}"'


def _find_converter(model_type: str) -> str:
    if path := shutil.which(_CONVERTER):
        return path
    raise InputError(
        f"Ollama cannot import this {model_type} model by itself, and llama.cpp's {_CONVERTER} is not on PATH.",
        key="--to ollama",
        remedy="Install it, and export again:\n"
        "  git clone --depth 1 https://github.com/ggml-org/llama.cpp\n"
        "  pip install sentencepiece protobuf\n"
        '  export PATH="$PWD/llama.cpp:$PATH"',
    )


def _convert_to_gguf(converter: str, source: Path, target: Path, dtype: str) -> None:
    command = [converter, str(source), "--outfile", str(target), "--outtype", _GGUF_TYPES[dtype]]
    result = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace")
    if result.returncode or not target.is_file():
        last_lines = "".join(f"\n  {line}" for line in result.stderr.strip().splitlines()[-3:])
        problem = f"{converter} failed, so nothing was exported.{last_lines}"
        raise TrimtabError(problem, remedy="Update llama.cpp and install what it needs, or use --to hf.")
