"""Loads base models and adapters. It is the one place that calls `from_pretrained` on a model's weights.

`from_pretrained` has several defaults that depend on the device. Each is decided here, so that a model loads the same
way everywhere: from local files alone, with stock PyTorch layers, and with little memory beyond the weights.
"""

import json
import math
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from io import BufferedReader
from pathlib import Path
from typing import Any

import peft
import torch
from torch import Tensor
from transformers import core_model_loading, modeling_utils
from transformers.utils import logging as transformers_logging

from trimtab.core.errors import InputError, is_out_of_memory
from trimtab.core.patching import replaced_attribute
from trimtab.hardware.memory import trim_heap
from trimtab.models import quantization
from trimtab.models.adapter_embeddings import adapter_vocab_size, embedding_keys, resize_vocabulary
from trimtab.models.files import ModelFiles
from trimtab.models.hub_kernels import import_bitsandbytes
from trimtab.models.lora import wrap_with_peft
from trimtab.models.safetensors_io import open_unmapped, stored_shapes
from trimtab.models.spec import ModelSpec, auto_model_class, explain_load_errors, read_config, stock_attention
from trimtab.models.stored_experts import is_mxfp4, loading_experts_in_4bit

CHUNK_BYTES = 8 * 2**20
_LARGE_WEIGHT_BYTES = 2**20
_FLOAT_DTYPES = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32}


def load_pretrained(
    files: ModelFiles,
    *,
    dtype: torch.dtype,
    device: str,
    load_in_4bit: bool,
    trust_remote_code: bool,
    first_layers: bool = False,
    **options: Any,
) -> Any:
    """Load a base model whose weights have been fetched. `options` go to `from_pretrained`.

    With `first_layers`, the layers in 4 bits are those that the first release chose.
    """
    with explain_load_errors(files), _reading_one_weight_at_a_time(), ExitStack() as quantizing:
        config = read_config(files, trust_remote_code)
        if load_in_4bit:
            skeleton = None
            if not first_layers:
                if is_mxfp4(getattr(config, "quantization_config", None)):
                    del config.quantization_config  # transformers would dequantize the experts.
                skeleton = ModelSpec(config, trust_remote_code, parameters=0).skeleton()
                quantizing.enter_context(loading_experts_in_4bit(dtype, torch.device(device)))
            options["quantization_config"] = quantization.nf4_config(dtype, skeleton)
        if getattr(config, "quantization_config", None):
            import_bitsandbytes()
        options.setdefault("attn_implementation", stock_attention(config))
        model, report = auto_model_class(config).from_pretrained(
            files.folder,
            config=config,
            dtype=dtype,
            device_map=device,
            use_kernels=False,
            trust_remote_code=trust_remote_code,
            output_loading_info=True,
            **options,
        )
    if missing := sorted(report["missing_keys"]):
        problem = f"{files.name} lacks {len(missing)} of its weights, such as {missing[0]}. They would be random."
        raise InputError(problem, key="model", remedy="Name a complete causal language model.")
    # A trusted folder's custom_generate/generate.py replaces `generate`, and the sampler relies on the stock one.
    vars(model).pop("generate", None)
    if load_in_4bit:
        quantization.replace_bitsandbytes_layers(model, dtype)
    elif getattr(model, "is_loaded_in_4bit", False):
        quantization.disable_repacking(model)
    return model


def load_adapter(model: Any, files: ModelFiles, device: str) -> Any:
    """Load the adapter in `files` onto its base, as trainable. Raise `InputError` for weights that do not match.

    `PeftModel.from_pretrained` only warns of them, and its strict mode refuses embeddings that peft itself saved twice.
    """
    with explain_load_errors(files):
        resize_vocabulary(model, adapter_vocab_size(files, model))
        config = read_adapter_config(files.folder)
        config.base_model_name_or_path = None
        key_mapping = getattr(model, "_checkpoint_conversion_mapping", {})
        try:
            tuned = wrap_with_peft(model, config)
            report = tuned.load_adapter(
                str(files.folder),
                "default",
                is_trainable=True,
                torch_device=device,
                key_mapping=key_mapping,
                strict_adapter_check="ignore",
            )
        except (KeyError, ValueError, RuntimeError) as error:
            if is_out_of_memory(error):
                raise
            detail = f"it lacks {error}" if isinstance(error, KeyError) else " ".join(str(error).split())[:400]
            raise _adapter_mismatch(files, detail) from None
    if report.missing_keys:
        raise _adapter_mismatch(files, f"it lacks {report.missing_keys[0]}")
    # peft would also load stray weights of the base, and then leave them out of what it saves.
    saved_again = {tuple(key.split(".")[-2:]) for key in adapter_state(tuned)}
    base_keys = (key for key in stored_shapes(files.weight_files()) if "lora_" not in key)
    strays = {*report.unexpected_keys, *(key for key in base_keys if tuple(key.split(".")[-2:]) not in saved_again)}
    if unexpected := sorted(strays - embedding_keys(strays, model).keys()):
        raise _adapter_mismatch(files, f"there is no place for {unexpected[0]}")
    return tuned


def adapter_state(tuned: Any) -> dict[str, torch.Tensor]:
    """Return the adapter's parameters themselves, not copies, under the keys that peft's files use."""
    state = tuned.state_dict(keep_vars=True)
    return peft.get_peft_model_state_dict(tuned, state_dict=state, save_embedding_layers=False)


def read_adapter_config(folder: Path) -> Any:
    """Read a LoRA adapter's config, ready for peft to build trainable layers from it."""
    import_bitsandbytes()
    config = peft.LoraConfig.from_pretrained(str(folder))
    config.inference_mode = False
    config.megatron_config = None  # With it, peft imports a module that the file names.
    return config


def _adapter_mismatch(files: ModelFiles, detail: str) -> InputError:
    return InputError(
        f"the weights of the adapter {files.name} do not match its adapter_config.json and its base, "
        f"{files.root.name}: {detail.rstrip('.')}.",
        key="model",
        remedy="Check that file's base_model_name_or_path and target_modules.",
    )


@contextmanager
def without_progress_bars() -> Iterator[None]:
    """Turn off transformers' progress bars for loading and saving, which would break up trimtab's own display."""
    were_enabled = transformers_logging.is_progress_bar_enabled()
    transformers_logging.disable_progress_bar()
    try:
        yield
    finally:
        if were_enabled:
            transformers_logging.enable_progress_bar()


@contextmanager
def _reading_one_weight_at_a_time() -> Iterator[None]:
    """Limit the memory that `from_pretrained` needs beyond the weights. It has no arguments for these changes."""
    with ExitStack() as changes:
        # The warm-up reserves one block of the whole model's size, even for a rank that keeps only a shard.
        changes.enter_context(replaced_attribute(modeling_utils, "caching_allocator_warmup", lambda *_, **__: None))
        changes.enter_context(replaced_attribute(modeling_utils, "safe_open", _WeightFile))
        changes.enter_context(replaced_attribute(core_model_loading, "_materialize_copy", _read_weight))
        # Its loader threads would read ahead without a limit.
        if "HF_DEACTIVATE_ASYNC_LOAD" not in os.environ:
            os.environ["HF_DEACTIVATE_ASYNC_LOAD"] = "1"
            changes.callback(os.environ.pop, "HF_DEACTIVATE_ASYNC_LOAD", None)
        yield


class _WeightFile:
    """A replacement for `safe_open` whose tensors are read onto the device in chunks.

    safetensors itself either maps a file, whose pages then stay resident until it is closed, or reads a slice by
    holding the whole tensor twice. For an embedding table, either costs gigabytes.
    """

    def __init__(self, path: str, **_options: Any) -> None:
        self.path = Path(path)
        self.opened = open_unmapped(self.path)  # This also validates the header.
        with self.path.open("rb") as file:
            self.header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
            self.data_start = file.tell()

    def __getattr__(self, name: str) -> Any:
        return getattr(self.opened, name)

    def __enter__(self) -> "_WeightFile":
        return self

    def __exit__(self, *details: Any) -> None:
        self.opened.__exit__(*details)

    def get_slice(self, name: str) -> "_StoredWeight":
        return _StoredWeight(self, name)


@dataclass(frozen=True)
class _StoredWeight:
    """A tensor that has not been read yet, with the interface of a safetensors slice."""

    file: _WeightFile
    name: str

    def get_shape(self) -> list[int]:
        return self.file.header[self.name]["shape"]

    def get_dtype(self) -> str:
        return self.file.header[self.name]["dtype"]

    def __getitem__(self, index: Any) -> Tensor:
        dtype, shape = _FLOAT_DTYPES.get(self.get_dtype()), self.get_shape()
        if dtype is None or not isinstance(index, slice) or index.step:
            return self.read(None, None)[index]
        first, last, _ = index.indices(shape[0])  # One expert of a stack is read without the others.
        rows = torch.empty(last - first, *shape[1:], device="cpu", dtype=dtype)
        with self._open_at(first * math.prod(shape[1:]) * dtype.itemsize) as file:
            self._read_into(rows.view(-1), file)
        return rows

    def read(self, device: Any, dtype: torch.dtype | None) -> Tensor:
        stored_dtype = _FLOAT_DTYPES.get(self.get_dtype())
        begin, end = self.file.header[self.name]["data_offsets"]
        if end - begin >= _LARGE_WEIGHT_BYTES:
            trim_heap()  # Converting the previous weight left gaps in the heap, which would add up.
        if stored_dtype is None or end - begin <= CHUNK_BYTES:
            return self.file.opened.get_tensor(self.name).to(device=device, dtype=dtype)
        weight = torch.empty(self.get_shape(), device=device, dtype=dtype or stored_dtype)
        buffer = torch.empty(CHUNK_BYTES // stored_dtype.itemsize, device="cpu", dtype=stored_dtype)
        with self._open_at(0) as file:
            for destination in weight.view(-1).split(len(buffer)):
                chunk = buffer[: len(destination)]
                self._read_into(chunk, file)
                destination.copy_(chunk)
        return weight

    def _open_at(self, offset: int) -> BufferedReader:
        file = self.file.path.open("rb")
        file.seek(self.file.data_start + self.file.header[self.name]["data_offsets"][0] + offset)
        return file

    def _read_into(self, values: Tensor, file: BufferedReader) -> None:
        if file.readinto(values.view(torch.uint8).numpy().data) != values.nbytes:
            raise OSError(f"{self.file.path} ends in the middle of {self.name}.")


def _read_weight(stored: Any, device: Any = None, dtype: torch.dtype | None = None) -> Tensor:
    """Read a stored weight onto the device. A `.bin` checkpoint's weights arrive here as tensors."""
    if isinstance(stored, _StoredWeight):
        return stored.read(device, dtype)
    return stored[...].to(device=device, dtype=dtype)
