"""Writes `--to gguf`. Every check comes first, and then the weights are merged and encoded one tensor at a time."""

import math
import re
import shlex
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as TensorType
from torch import Tensor

from trimtab.core.errors import InputError
from trimtab.export import GGUF_TYPE_OF_DTYPE, ExportOptions, ModelExport
from trimtab.export.gguf import GGUF_NAME, NoGgufError, gemma3_vision
from trimtab.export.gguf.architectures import ARCHITECTURES, UNUSUAL_PERIOD, rope_tensors
from trimtab.export.gguf.quantize import decode_rows, encode_rows, tensor_type
from trimtab.export.gguf.serving import serving_context, serving_params
from trimtab.export.gguf.vocabulary import read_vocabulary
from trimtab.export.merge import MergedWeights, narrowest_dtype
from trimtab.export.rounding import NOT_MEASURED, RoundingLoss
from trimtab.export.trained_model import TrainedModel
from trimtab.models.spec import short_table_length

_CHUNK_ELEMENTS = 2**18
"""The weights are encoded in chunks that fit in the processor's cache."""
_FILE_TYPES = {
    "f32": gguf.LlamaFileType.ALL_F32,
    "f16": gguf.LlamaFileType.MOSTLY_F16,
    "bf16": gguf.LlamaFileType.MOSTLY_BF16,
    "q8_0": gguf.LlamaFileType.MOSTLY_Q8_0,
    "q4_k_m": gguf.LlamaFileType.MOSTLY_Q4_K_M,
}
_VALUE_TYPES = {int: gguf.GGUFValueType.UINT32, float: gguf.GGUFValueType.FLOAT32, str: gguf.GGUFValueType.STRING}
_PREFERRED_BY_OLLAMA = re.compile("tools|tool_call|</think>")
"""From version 0.30, Ollama uses a file's chat template instead of the Modelfile's if it has one of these."""


def write_gguf(trained: TrainedModel, folder: Path, options: ExportOptions) -> ModelExport:
    model = GgufModel(trained)
    quantize = options.quantize or model.default_type()
    path = folder / (options.file_name or f"model-{quantize.upper()}.gguf")
    loss = RoundingLoss(quantize)
    facts, warnings = model.write(path, loss, options.on_progress)
    is_as_scored = loss.is_small and quantize in GGUF_TYPE_OF_DTYPE.values() and not trained.tokenizer.vision
    if trained.tokenizer.vision:
        warnings += ("The vision encoder is left out, so the file takes no images. For those, use --to hf.",)
    if stop := serving_params(trained.run).stop:
        facts += (f"A GGUF file cannot hold the stop strings {', '.join(map(repr, stop))}. Pass them in a request.",)
    return ModelExport(
        description=f"a GGUF file in {quantize}",
        library="gguf",
        usage=(f"llama-server --model {shlex.quote(path.name)} --ctx-size {model.serving_context}",),
        tags=("gguf", "llama.cpp"),
        is_as_scored=is_as_scored,
        facts=facts,
        warnings=warnings,
    )


@dataclass
class _Slot:
    """A tensor's place in the file, which is filled from its start as the rows arrive."""

    shape: tuple[int, ...]
    kind: TensorType
    position: int = 0

    @property
    def num_bytes(self) -> int:
        return math.prod(gguf.quant_shape_to_byte_shape(self.shape, self.kind))


class GgufModel:
    """A trained model that can be written as GGUF. The constructor raises `NoGgufError` for any other.

    With `for_ollama`, the file also holds Gemma 3's vision encoder, and no chat template that Ollama would prefer.
    """

    def __init__(self, trained: TrainedModel, *, for_ollama: bool = False) -> None:
        self._trained, self._for_ollama = trained, for_ollama
        self._config = config = trained.spec.text_config
        model_type = trained.spec.config.model_type
        if model_type not in ARCHITECTURES:
            raise NoGgufError(f"its type is {model_type}, and trimtab writes {', '.join(sorted(ARCHITECTURES))}")
        if not type(config).__module__.startswith("transformers."):
            raise NoGgufError("it comes with its own code, which may compute something else than llama.cpp's")
        self._architecture = architecture = ARCHITECTURES[model_type]
        self._settings = architecture.metadata(config)
        self.takes_images = for_ollama and bool(trained.tokenizer.vision)
        if self.takes_images:
            self._settings |= gemma3_vision.vision_settings(trained.spec.config)
        self.vocabulary = read_vocabulary(trained.tokenizer, config.vocab_size)
        self.chat_template = chat_template(trained)
        if prefix := self.vocabulary.template_prefix:  # Jinja drops the line break after a block.
            self.chat_template = f"{{% if true %}}{{{{ {prefix!r} }}}}{{% endif %}}\n{self.chat_template}"
        self._weights = MergedWeights(trained, "float32", [])
        self._shapes = {
            name: tuple(part.shape)
            for parameter, shape in self._weights.parameter_shapes().items()
            for name, part in self._convert(parameter, torch.empty(shape, device="meta")).items()
        }
        if "output.weight" in self._shapes and not architecture.has_own_head:
            raise NoGgufError(f"llama.cpp runs {model_type} only with its LM head tied to its embeddings")
        self.serving_context = serving_context(trained.run, config, architecture.context_length(config))

    def differences_in_old_ollama(self) -> Iterator[str]:
        """Name what Ollama gets wrong before version 0.30, because it takes that from the family's released models."""
        kinds = self._architecture.ollama_tokenizers
        if kinds and (self.vocabulary.kind not in kinds or self.vocabulary.adds_space):
            yield "tokenizer"
        if UNUSUAL_PERIOD in self._settings:
            yield "sliding-window layers"
        if kinds and self._settings.get("rope.scaling.type") == "yarn":
            yield "YaRN scaling"

    def default_type(self) -> str:
        """Return the narrowest float type whose rounding error is at most 10% of the update."""
        return GGUF_TYPE_OF_DTYPE[narrowest_dtype(self._trained)]

    def write(
        self, path: Path, loss: RoundingLoss, on_progress: Callable[[float], None]
    ) -> tuple[tuple[str, ...], tuple[str, ...]]:
        """Write the file in the GGUF type of `loss`, which measures the rounding. Return facts and warnings."""
        quantize = loss.dtype
        constants = rope_tensors(self._config)
        shapes = self._shapes | {name: tuple(tensor.shape) for name, tensor in constants.items()}
        slots = {name: _Slot(shape, self._tensor_type(quantize, name, shape)) for name, shape in shapes.items()}
        self._write_header(path, quantize, slots)
        end = path.stat().st_size
        for slot in slots.values():
            slot.position = gguf.GGUFWriter.ggml_pad(end, gguf.GGUF_DEFAULT_ALIGNMENT)
            end = slot.position + slot.num_bytes
        written = 0
        with path.open("r+b") as file:
            file.truncate(gguf.GGUFWriter.ggml_pad(end, gguf.GGUF_DEFAULT_ALIGNMENT))
            for name, tensor in constants.items():
                _write_rows(file, name, slots[name], None, tensor, loss)
            for name, before, after in self._tensors():
                written += _write_rows(file, name, slots[name], before, after, loss)
                on_progress(written / end)
        facts = (*self._context_facts(), *self.vocabulary.notes)
        if self._trained.is_whole_model:
            return (NOT_MEASURED, *facts), ()
        return (*loss.facts(), *facts), loss.warnings("--quantize f32 keeps all of it.")

    def _tensors(self) -> Iterator[tuple[str, Tensor | None, Tensor]]:
        """Yield what `MergedWeights.parameters` does, under GGUF's names and in its layout."""
        for parameter, before, after in self._weights.parameters():
            originals = {} if before is None else self._convert(parameter, before)
            for name, tensor in self._convert(parameter, after).items():
                yield name, originals.get(name), tensor

    def _convert(self, parameter: str, tensor: Tensor) -> dict[str, Tensor]:
        """Return the GGUF tensors for a parameter, or for one expert of it."""
        if gemma3_vision.is_vision_parameter(parameter):
            name = gemma3_vision.vision_tensor_name(parameter)
            is_used = self.takes_images and not name.startswith("v.head.")  # Gemma does not run SigLIP's pooling head.
            return {name: gemma3_vision.adjust_vision_tensor(name, tensor)} if is_used else {}
        names = self._architecture.tensor_names(parameter)
        parts = tensor.chunk(len(names), dim=-2) if len(names) > 1 else [tensor]
        named = zip(names, parts, strict=True)
        return {name: self._architecture.adjust(self._config, name, part) for name, part in named}

    def _tensor_type(self, quantize: str, name: str, shape: tuple[int, ...]) -> TensorType:
        if name.startswith(("v.", "mm.")):
            return gemma3_vision.vision_tensor_type(name, shape)
        head = "output.weight" if "output.weight" in self._shapes else "token_embd.weight"
        return tensor_type(quantize, name, shape, self._config.num_hidden_layers, is_head=name == head)

    def _write_header(self, path: Path, quantize: str, slots: dict[str, _Slot]) -> None:
        writer = gguf.GGUFWriter(path, self._architecture.name)
        writer.add_type("model")
        writer.add_name(f"{GGUF_NAME} of phi3" if self.vocabulary.strips_like_phi3 else GGUF_NAME)
        writer.add_file_type(_FILE_TYPES[quantize])
        writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
        sampling = serving_params(self._trained.run)
        writer.add_sampling_temp(sampling.temperature)
        writer.add_sampling_top_k(sampling.top_k)
        writer.add_sampling_top_p(sampling.top_p)
        writer.add_sampling_min_p(sampling.min_p)
        for key, value in self._settings.items():
            writer.add_key_value(f"{self._architecture.name}.{key}", value, _VALUE_TYPES[type(value)])
        self.vocabulary.write(writer)
        if template := self.chat_template:
            # Ollama does not read the template for tool use, and llama.cpp falls back on it if there is no other.
            is_hidden = self._for_ollama and _PREFERRED_BY_OLLAMA.search(template)
            writer.add_string("tokenizer.chat_template" + (".tool_use" if is_hidden else ""), template)
        for name, slot in slots.items():
            writer.add_tensor_info(name, slot.shape, np.dtype(np.float32), slot.num_bytes, raw_dtype=slot.kind)
        with closing(writer):
            writer.write_header_to_file()
            writer.write_kv_data_to_file()
            writer.write_ti_data_to_file()

    def _context_facts(self) -> Iterator[str]:
        if (limit := self._architecture.context_length(self._config)) < self._config.max_position_embeddings:
            yield f"llama.cpp ignores this model's sliding window, so the context is limited to {limit:,} tokens."
        if UNUSUAL_PERIOD in self._settings:
            yield "Its sliding-window layers are spaced unusually, which needs llama.cpp b9222 or later."
        if length := short_table_length(self._config):
            yield (
                f"With a context of over {length:,} tokens, llama.cpp uses LongRoPE's long table even for short "
                f"prompts. A context of {self.serving_context:,} gives the table that training used."
            )


def chat_template(trained: TrainedModel) -> str | None:
    """Return the run's chat template, with the recipe's `chat` settings as its defaults."""
    tokenizer = trained.tokenizer
    # The template in a finished run's `model/` already has the system prompt.
    return tokenizer.template.source_with_defaults(None if trained.run.model_dir else trained.run.settings.chat.system)


def _write_rows(
    file: BinaryIO, name: str, slot: _Slot, before: Tensor | None, after: Tensor, loss: RoundingLoss
) -> int:
    """Append a tensor or an expert to its slot, count what rounding does to it, and return the bytes written."""
    columns, start = after.shape[-1], slot.position
    step = max(1, _CHUNK_ELEMENTS // columns)
    rows = after.reshape(-1, columns)
    file.seek(start)
    for first in range(0, len(rows), step):
        exact = rows[first : first + step].float()
        data = encode_rows(exact, slot.kind)
        saved = decode_rows(data, slot.kind)
        if not saved.isfinite().all():
            if not exact.isfinite().all():
                raise InputError(f"{name} has values that are not finite.", remedy="Export an earlier --step.")
            problem = f"{name} has values too large for {slot.kind.name}."
            raise InputError(problem, key="--quantize", remedy="Use bf16 or f32.")
        if before is not None:
            loss.add_rounded(before.reshape(-1, columns)[first : first + step], exact, saved)
        file.write(data.tobytes())
    slot.position = file.tell()
    return slot.position - start
