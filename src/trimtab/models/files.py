"""Finds a model or an adapter, in a folder or on the Hub. Weights are fetched last, after every cheaper check."""

import fnmatch
import hashlib
import json
import logging
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import huggingface_hub as hub
from safetensors import SafetensorError, safe_open

from trimtab.core.errors import InputError, first_line
from trimtab.models.families import family_of
from trimtab.recipe.scalars import resolve_path_or_hub_id

log = logging.getLogger(__name__)

_SMALL_FILES = ["*.json", "*.jinja", "*.txt", "*.model", "*.tiktoken", "*.py"]
_HUB_TIMEOUT_SECONDS = 3
_WEIGHTS = ("model.safetensors", "pytorch_model.bin")
_ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
_TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json", "tokenizer.model", "vocab.json")
_CACHED_SNAPSHOT = re.compile(r"/models--(?P<id>[^/]+)/snapshots/(?P<commit>[0-9a-f]{40})$")
_TEXT_CLASS_NAME = re.compile(r"(^|\.)model\.(layers|embed_tokens|norm)(\.|$)")
"""Matches a decoder's weight under `AutoModelForCausalLM`. The whole model has it in `model.language_model`."""


@dataclass(frozen=True)
class ModelFiles:
    """Where the files of a model or an adapter are on disk. Its weights may not have been downloaded yet."""

    name: str
    """A hub id or an absolute path."""
    folder: Path
    commit: str | None
    """None for a local folder."""
    adapter_config: dict[str, Any] | None = None
    base: "ModelFiles | None" = None
    """For an adapter, its base model."""
    text_only: bool = False
    """Whether a vision-language model is loaded as its decoder alone, as `AutoModelForCausalLM` loads Qwen3.5.

    Its weights have other names then. It is set for an adapter or a run that was trained under those names, and for a
    model whose files lack the vision encoder.
    """

    @property
    def root(self) -> "ModelFiles":
        """An adapter's base model, or else the model itself."""
        return self.base or self

    @property
    def on_hub(self) -> tuple[str, str] | None:
        """Its hub id and commit, if they are known. A folder in a Hugging Face cache has both in its path."""
        if self.commit:
            return self.name, self.commit
        match = _CACHED_SNAPSHOT.search(self.folder.resolve().as_posix())
        return (match["id"].replace("--", "/"), match["commit"]) if match else None

    @property
    def tokenizer_folder(self) -> Path:
        return self.folder if _has_tokenizer(self.folder) else self.root.folder

    @property
    def processor_folder(self) -> Path | None:
        """The folder with the image processor's config, if there is one."""
        return next(filter(_has_image_processor, (self.folder, self.root.folder)), None)

    @property
    def has_tokenizer(self) -> bool:
        return _has_tokenizer(self.tokenizer_folder)

    def read_config(self) -> dict[str, Any]:
        """Return the model's config.json, or that of an adapter's base. With `text_only`, it is the decoder's part."""
        config = read_json(self.root.folder / "config.json")
        if not self.text_only:
            return config
        return config.get("text_config", {}) | {key: config[key] for key in ("quantization_config",) if key in config}

    def as_trained_in(self, paths: Iterable[Path]) -> "ModelFiles":
        """Return these files, with `text_only` set if one of these weight files or configs is the decoder's alone."""
        return self.as_text_only() if self._has_text_class() and any(map(_is_of_text_class, paths)) else self

    def as_text_only(self) -> "ModelFiles":
        return replace(self, base=self.base and self.base.as_text_only(), text_only=True)

    def _has_text_class(self) -> bool:
        return family_of(str(self.read_config().get("model_type"))).has_text_class

    def weight_files(self) -> list[Path]:
        """Return the files with this model's or adapter's own weights, or an empty list if any of them is missing."""
        formats = ([self.folder / shard for shard in _shard_names(self.folder, name)] for name in self._weight_names())
        return next((files for files in formats if all(file.is_file() for file in files)), [])

    def fetch_weights(self) -> None:
        """Download the weights, including those of an adapter's base, unless they are on disk."""
        if self.base:
            self.base.fetch_weights()
        self.fetch_own_weights()

    def fetch_own_weights(self) -> None:
        for name in self._weight_names():
            if self.commit and not self.weight_files():
                log.info("Downloading the weights of %s.", self.name)
                _download(self.name, self.commit, _shard_names(self.folder, name))
        if not self.weight_files():
            raise _model_error(f"{self.name} has no weights, or lacks a shard.", f"It needs {self._weight_names()[0]}.")

    def fingerprint(self) -> str:
        """Return a hash that identifies the model: of its commit, or else of blocks from all over its weights."""
        digest = hashlib.sha256((self.base.fingerprint() if self.base else "").encode())
        digest.update((self.commit or "").encode())
        for path in [] if self.commit else self.weight_files():
            digest.update(sample_blocks(path))
        return digest.hexdigest()[:16]

    def _weight_names(self) -> tuple[str, ...]:
        return _ADAPTER_WEIGHTS if self.base else _WEIGHTS


def locate_model(
    name: str, revision: str | None, base_revision: str | None = None, *, to_plan: bool = False, refresh: bool = False
) -> ModelFiles:
    """Find a model or an adapter, and put its small files on disk. It needs a tokenizer, unless it is only `to_plan`.

    A cached copy is used as it is, unless `refresh` is set, as for a new run. The Hub is then asked for the latest
    commit and its files, and an outdated copy is used only if the Hub does not answer.
    """
    files = _locate_one(name, revision, to_plan, refresh)
    if (config_path := files.folder / "adapter_config.json").is_file():
        config = read_json(config_path)
        if config.get("peft_type") != "LORA" or not config.get("base_model_name_or_path"):
            raise _model_error(f"{name} is not a LoRA adapter that names its base model.", "Merge it into its base.")
        if config.get("layer_replication"):
            problem = f"the adapter {name} adds layers to its base (layer_replication), which trimtab does not support."
            raise _model_error(problem, "Merge it into its base with peft, and name the result.")
        try:
            base_name = resolve_path_or_hub_id(config["base_model_name_or_path"])
            commit = None if Path(base_name).is_absolute() else base_revision or config.get("revision")
            base = _locate_one(base_name, commit, to_plan, refresh)
        except InputError as error:
            error.remedy = f"{error.remedy or ''} It is the base named in {config_path}.".lstrip()
            raise
        files = ModelFiles(name, files.folder, files.commit, config, base)
        if files.commit and not to_plan:
            files.fetch_own_weights()  # They give the size of its vocabulary.
    if not (files.root.folder / "config.json").is_file():
        raise _model_error(f"{files.root.name} has no config.json.", "Name a folder made by save_pretrained.")
    if not (files.has_tokenizer or to_plan):
        raise _model_error(f"{name} has no tokenizer.", "Add one with the tokenizer's save_pretrained.")
    return _with_fitting_class(files)


def sample_blocks(path: Path) -> bytes:
    """Return blocks from all over a file of weights, which identify it without reading gigabytes."""
    size, blocks = path.stat().st_size, []
    with path.open("rb") as file:
        for offset in range(0, size, max(4096, size // 512)):
            file.seek(offset)
            blocks.append(file.read(4096))
    return b"".join(blocks)


def read_json(path: Path) -> dict[str, Any]:
    """Read one of a model's JSON files."""
    try:
        return dict(json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        raise _model_error(f"{path} is not readable ({first_line(error)}).", "Copy or download it again.") from None


def write_json(path: Path, content: dict[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8", newline="\n")


def stored_quantization(files: ModelFiles) -> dict[str, Any] | None:
    """Return the `quantization_config` of a model that is stored quantized, or of an adapter's base that is."""
    config = files.read_config()
    return config.get("quantization_config") or (config.get("text_config") or {}).get("quantization_config")


def model_types(config: dict[str, Any]) -> list[str]:
    """Return the `model_type` in a config.json, and that of the decoder inside a vision-language model."""
    return [str(part.get("model_type")) for part in (config, config.get("text_config")) if isinstance(part, dict)]


def rewrites_its_base(init_lora_weights: object) -> bool:
    """Return whether peft changes the base model's weights as it loads an adapter with this setting, as for PiSSA."""
    return isinstance(init_lora_weights, str) and init_lora_weights not in ("gaussian", "eva", "orthogonal")


def refuse_full_tuning_of_quantized(key: str, files: ModelFiles, method: str) -> None:
    if method == "full" and stored_quantization(files):
        problem = f"{files.root.name} is stored quantized, and tuning.method: full needs the original weights."
        raise InputError(problem, key=key, remedy="Name the unquantized model, or set tuning.method to lora.")


def _locate_one(name: str, revision: str | None, to_plan: bool, refresh: bool) -> ModelFiles:
    if Path(name).is_absolute():
        if not Path(name).is_dir():
            raise _model_error(f"{name} is not a folder.", "Give a hub id, a model folder or an adapter folder.")
        if revision:
            problem = f"applies only to a hub model, and {name} is a folder."
            raise InputError(problem, key="revision", remedy="Remove it.")
        return ModelFiles(name, Path(name), None)
    folder = _find_in_cache(name, revision, to_plan)
    if folder is None or (refresh and _is_outdated(name, revision, folder)):
        folder = _download(name, revision, _SMALL_FILES)
    return ModelFiles(name, folder, commit=folder.name)


def _with_fitting_class(files: ModelFiles) -> ModelFiles:
    """Set `text_only` if the model lacks its vision encoder, or if the adapter was made for the decoder alone."""
    if not files._has_text_class():
        return files
    index = files.root.folder / f"{_WEIGHTS[0]}.index.json"
    names = list(
        read_json(index).get("weight_map", ()) if index.is_file() else _stored_names(files.root.weight_files())
    )
    if names and not any("visual" in name.split(".") for name in names):
        return files.as_text_only()
    if files.adapter_config is None:
        return files
    targets = files.adapter_config.get("target_modules")  # A plan does not download the adapter's weights.
    if isinstance(targets, list) and any(_TEXT_CLASS_NAME.search(str(target)) for target in targets):
        return files.as_text_only()
    return files.as_trained_in(files.weight_files())


def _is_of_text_class(path: Path) -> bool:
    if path.name != "config.json":
        return any(map(_TEXT_CLASS_NAME.search, _stored_names([path])))
    with suppress(InputError):
        return "vision_config" not in read_json(path)
    return False


def _stored_names(paths: Iterable[Path]) -> Iterator[str]:
    """Yield the names of the tensors in weight files. A damaged file has none here, and is reported when it is read."""
    for path in paths:
        with suppress(OSError, SafetensorError, InputError):
            if path.suffix == ".safetensors":
                with safe_open(path, "numpy") as file:
                    yield from file.keys()
            else:
                from trimtab.models.safetensors_io import stored_shapes  # It imports torch.

                yield from stored_shapes([path])


def _is_outdated(name: str, revision: str | None, folder: Path) -> bool:
    """Whether the Hub has a newer commit, or small files that the cache lacks. peft caches no tokenizer, for one."""
    try:
        info = hub.model_info(name, revision=revision or "main", timeout=_HUB_TIMEOUT_SECONDS)
    except Exception:  # Offline, unreachable or refusing: the cached copy is all that there is.
        if not _has_tokenizer(folder):
            log.warning(
                "The hub does not answer, and the cached copy of %s has no tokenizer, so its base's is used. "
                "If the adapter has one of its own, connect and start again.",
                name,
            )
        return False
    on_hub = [file.rfilename for file in info.siblings or () if "/" not in file.rfilename]
    wanted = [file for pattern in _SMALL_FILES for file in fnmatch.filter(on_hub, pattern)]
    return info.sha != folder.name or not all((folder / file).is_file() for file in wanted)


def _find_in_cache(name: str, revision: str | None, to_plan: bool) -> Path | None:
    """Return the folder of a cached copy that can be used without the Hub, if there is one."""
    for config_name in ("config.json", "adapter_config.json"):
        try:
            path = hub.try_to_load_from_cache(name, config_name, revision=revision)
        except ValueError as error:
            raise _model_error(f"{name} is neither a folder nor a hub id: {first_line(error)}") from None
        if isinstance(path, str):
            folder = Path(path).parent
            # Weights come last, so their presence shows that the download of the small files was not cut off.
            has_weights = any(folder.glob("*.safetensors")) or any(folder.glob("*.bin"))
            if (has_weights or to_plan) and (config_name != "config.json" or _has_tokenizer(folder)):
                return folder
    return None


def _download(name: str, revision: str | None, patterns: list[str]) -> Path:
    try:
        path = hub.snapshot_download(name, revision=revision, allow_patterns=patterns, ignore_patterns="*/*")
    except hub.errors.GatedRepoError:
        raise _model_error(f"{name} is gated.", "Accept its terms on huggingface.co, and run: hf auth login") from None
    except Exception as error:
        problem = f"{name} is not a local folder, and could not be downloaded from the hub."
        raise _model_error(problem, f"Check the name, the revision and the network. ({first_line(error)})") from None
    return Path(path)


def _shard_names(folder: Path, name: str) -> list[str]:
    """Return the shards that the index of the weight file `name` lists, or `name` itself if it is not sharded."""
    index = folder / f"{name}.index.json"
    weight_map = read_json(index).get("weight_map", {}) if index.is_file() else {}
    return sorted(set(weight_map.values())) or [name]


def _has_image_processor(folder: Path) -> bool:
    if (folder / "preprocessor_config.json").is_file():
        return True
    combined = folder / "processor_config.json"
    return combined.is_file() and "image_processor" in read_json(combined)


def _has_tokenizer(folder: Path) -> bool:
    return any((folder / name).is_file() for name in _TOKENIZER_FILES)


def _model_error(problem: str, remedy: str | None = None) -> InputError:
    return InputError(problem, key="model", remedy=remedy)
