"""Writes `--to ollama`: a GGUF file and a Modelfile, with which Ollama prompts and stops the model as training did.

A family that trimtab cannot write as GGUF goes through llama.cpp's converter, if that is installed.
"""

import shutil
import subprocess
from pathlib import Path

from trimtab.core.errors import InputError, TrimtabError
from trimtab.core.records import Message, SamplingParams
from trimtab.export import GGUF_TYPE_OF_DTYPE, ExportOptions, ModelExport
from trimtab.export.gguf import CONVERTER
from trimtab.export.gguf.architectures import ARCHITECTURES
from trimtab.export.gguf.model_file import GgufModel, chat_template
from trimtab.export.gguf.serving import serving_context, serving_params
from trimtab.export.go_template import derive_chat_format
from trimtab.export.merge import narrowest_dtype
from trimtab.export.rounding import RoundingLoss
from trimtab.export.trained_model import TrainedModel
from trimtab.export.weights import write_merged, write_tokenizer_files
from trimtab.models.files import read_json, write_json

CONVERTED_AS_TEXT = ("qwen3_5", "qwen3_5_moe", "qwen3_vl_moe", "gemma4")
"""The vision models that are mostly trained on text. They go through llama.cpp's converter without their encoders."""
_GGUF_FILE = "model.gguf"
_DTYPE_OF_GGUF_TYPE = {name: dtype for dtype, name in GGUF_TYPE_OF_DTYPE.items()}


def write_ollama(trained: TrainedModel, folder: Path, options: ExportOptions) -> ModelExport:
    if trained.spec.config.model_type in ARCHITECTURES:
        model = GgufModel(trained, for_ollama=True)
        modelfile, warnings = _modelfile(
            trained, model.chat_template, model.serving_context, adds_bos=model.vocabulary.adds_bos
        )
        if unusual := " and ".join(model.differences_in_old_ollama()):
            modelfile += "REQUIRES 0.30.0\n"
            warnings.append(f"This needs Ollama 0.30 or later. Earlier versions get the model's {unusual} wrong.")
        quantize = options.quantize or model.default_type()
        loss = RoundingLoss(quantize)
        facts, rounding_warnings = model.write(folder / _GGUF_FILE, loss, options.on_progress)
        takes_images = model.takes_images
    else:
        converter = _find_converter(trained, options.quantize)
        context = serving_context(trained.run, trained.spec.text_config, trained.spec.context_length)
        modelfile, warnings = _modelfile(trained, chat_template(trained), context, adds_bos=False)
        quantize = options.quantize or GGUF_TYPE_OF_DTYPE[narrowest_dtype(trained)]
        loss = RoundingLoss(_DTYPE_OF_GGUF_TYPE[quantize])
        facts, rounding_warnings = _convert(converter, trained, folder, loss)
        takes_images = False
    if trained.tokenizer.vision:
        effect = "are prepared by Ollama, not as in training" if takes_images else "are left out of the GGUF file"
        warnings.append(f"Images {effect}. To serve them as they were trained, use --to hf.")
    (folder / "Modelfile").write_text(modelfile, encoding="utf-8", newline="\n")
    return ModelExport(
        description=f"a model for Ollama in {quantize}",
        library="gguf",
        usage=("ollama create my-model", "ollama run my-model"),
        tags=("gguf", "ollama"),
        takes_images=takes_images,
        is_as_scored=not warnings and loss.is_small and quantize in _DTYPE_OF_GGUF_TYPE,
        facts=(*facts, _describe_sampling(serving_params(trained.run))),
        warnings=(*warnings, *rounding_warnings),
    )


def _modelfile(trained: TrainedModel, template: str | None, context: int, *, adds_bos: bool) -> tuple[str, list[str]]:
    """Return a Modelfile and any warnings. If the GGUF file `adds_bos`, the template leaves its own BOS token out."""
    tokenizer, sampling = trained.tokenizer, serving_params(trained.run)
    lines = [f"FROM ./{_GGUF_FILE}"]
    warnings: list[str] = []
    if template:
        hf_tokenizer = tokenizer.hf_tokenizer

        def render(messages: list[Message]) -> str:
            options = {"chat_template": template, "add_generation_prompt": True, "tokenize": False}
            text: str = hf_tokenizer.apply_chat_template(messages, **options)
            return text.removeprefix(hf_tokenizer.bos_token) if adds_bos else text

        chat_format, warnings = derive_chat_format(render)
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
    # Ollama's own defaults would truncate the distribution, penalize repetition, and may cut a long prompt.
    settings = {name: getattr(sampling, name) for name in ("temperature", "top_p", "top_k", "min_p")}
    settings |= {"repeat_penalty": 1.0, "num_ctx": context}
    if sampling.temperature == 0:
        settings["top_k"] = 1
        lines.append("# top_k 1 keeps /v1 requests greedy, since they ignore this temperature. To sample, set both.")
    lines += [f"PARAMETER {name} {value}" for name, value in settings.items()]
    return "\n".join(lines) + "\n", warnings


def _describe_sampling(sampling: SamplingParams) -> str:
    """Ollama's OpenAI routes replace the Modelfile's temperature and top_p with 1, and keep its top_k."""
    if sampling.temperature == 0:
        return "It answers greedily, whatever a request's temperature. To sample, change top_k 1 in the Modelfile."
    wanted = f"temperature {sampling.temperature:g} and top_p {sampling.top_p:g}"
    return f"Ollama's /v1 routes ignore the Modelfile's {wanted}, so send those in each request."


def _quote(text: str) -> str | None:
    """Quote text if Ollama would read it back. A Modelfile has no escapes, and loses unprintable characters."""
    if not text or '"""' in text or not all(char.isprintable() or char in "\n\t" for char in text):
        return None
    return f'"""{text}"""' if '"' in text or "\n" in text else f'"{text}"'


def _find_converter(trained: TrainedModel, quantize: str | None) -> str:
    """Return the path of llama.cpp's converter, or refuse an export that it cannot make."""
    model_type = trained.spec.config.model_type
    if trained.spec.takes_images and model_type not in CONVERTED_AS_TEXT:
        problem = f"trimtab cannot give Ollama the vision encoder of a {model_type} model, so it could not see images."
        raise InputError(problem, key="--to ollama", remedy="Use --to hf.")
    if quantize not in (None, *_DTYPE_OF_GGUF_TYPE):
        raise InputError(
            f"a {model_type} model goes through llama.cpp's converter, which trimtab does not ask to quantize.",
            key="--quantize",
            remedy=f"Export it with --quantize f16, and run: ollama create my-model --quantize {quantize}",
        )
    if path := shutil.which(CONVERTER):
        return path
    raise InputError(
        f"trimtab cannot write a {model_type} model as GGUF by itself, and llama.cpp's {CONVERTER} is not on PATH.",
        key="--to ollama",
        remedy="Use --to hf, or install the converter. Skip its requirements.txt, which downgrades transformers:\n"
        "  git clone --depth 1 https://github.com/ggml-org/llama.cpp\n"
        "  pip install sentencepiece protobuf\n"
        '  export PATH="$PWD/llama.cpp:$PATH"',
    )


def _convert(
    converter: str, trained: TrainedModel, folder: Path, loss: RoundingLoss
) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """Write the GGUF file with llama.cpp's converter, and return facts and warnings about it."""
    merged, target = folder / "merged", folder / _GGUF_FILE
    merged.mkdir()
    write_tokenizer_files(trained, merged)
    (merged / "chat_template.jinja").unlink(missing_ok=True)  # Ollama could prefer it to the Modelfile's.
    hf_tokenizer, path = trained.tokenizer.hf_tokenizer, merged / "tokenizer_config.json"
    adds_bos = not trained.tokenizer.has_template and hf_tokenizer.encode("a")[0] == hf_tokenizer.bos_token_id
    write_json(path, read_json(path) | {"add_bos_token": adds_bos, "add_eos_token": False})
    facts, warnings = write_merged(trained, merged, loss.dtype, loss, "--quantize f32 keeps all of it.")
    command = [converter, str(merged), "--outfile", str(target), "--outtype", GGUF_TYPE_OF_DTYPE[loss.dtype]]
    result = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace")
    if result.returncode or not target.is_file():
        last_lines = "".join(f"\n  {line}" for line in result.stderr.strip().splitlines()[-3:])
        problem = f"{CONVERTER} failed, so nothing was exported.{last_lines}"
        raise TrimtabError(problem, remedy="Update llama.cpp and install what it needs, or use --to hf.")
    shutil.rmtree(merged)
    return (*facts, f"llama.cpp's {CONVERTER} wrote the file, so trimtab has not checked its tokenizer."), warnings
