"""The model of a run's kept step: its base, its tokenizer, and its trained weights."""

import warnings
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import peft
import torch
from torch import Tensor

from trimtab.core.errors import InputError, UntrustedCodeError, require_package
from trimtab.models.adapter_embeddings import frozen_embeddings, resize_vocabulary
from trimtab.models.files import ModelFiles, locate_model, read_json
from trimtab.models.lora import add_adapter, enable_full_tuning
from trimtab.models.pretrained import adapter_state, load_pretrained, read_adapter_config
from trimtab.models.safetensors_io import TensorReaders, open_tensors, stored_shapes
from trimtab.models.spec import ModelSpec, read_model_spec
from trimtab.models.submodules import embedding_paths
from trimtab.recipe.fields import is_jinja
from trimtab.recipe.scalars import resolve_path_or_hub_id
from trimtab.recipe.schema import ChatConfig, TuningConfig
from trimtab.recipe.variables import expand_variables
from trimtab.runs.saved_run import SavedRun
from trimtab.tokenization.chat_tokenizer import ChatTokenizer


@dataclass(frozen=True, kw_only=True)
class TrainedModel:
    run: SavedRun
    start: ModelFiles | None
    """The recipe's `model`. None if it is gone or has changed, and the result does not depend on it."""
    frozen: ModelFiles
    """Holds every weight that `trained_weights` does not, but for the embeddings that `adapter` brings."""
    adapter: ModelFiles | None
    """The adapter that the run started from, or the run's own in its place."""
    spec: ModelSpec
    tokenizer: ChatTokenizer

    @property
    def has_adapter(self) -> bool:
        return self.run.settings.tuning.method != "full"

    @property
    def base(self) -> ModelFiles | None:
        """The untuned model, if it can still be found."""
        return self.frozen if self.has_adapter else self.start and self.start.root

    @property
    def dtype(self) -> torch.dtype:
        return getattr(torch, self.run.settings.tuning.dtype)

    @cached_property
    def was_untied(self) -> bool:
        """Whether full tuning began by merging an adapter that had trained one side of tied embeddings."""
        if self.has_adapter or not (self.adapter and self.run.checkpoint):
            return False
        model, trained = self.spec.skeleton(), stored_shapes([self.run.checkpoint])
        is_tied = model.get_input_embeddings().weight is model.get_output_embeddings().weight
        return is_tied and all(f"{path}.weight" in trained for path in embedding_paths(model))

    def tuned(self, model: Any) -> Any:
        """A base model or its skeleton, with the parameters trainable that training changed. They are not filled in."""
        if not self.has_adapter:
            if self.was_untied:
                head = model.get_output_embeddings()
                head.weight = torch.nn.Parameter(head.weight.detach().clone())
            return enable_full_tuning(
                model, TuningConfig(method="full", train_modules=self.run.settings.tuning.train_modules)
            )
        source = self.run.model_dir or (self.start.folder if self.start and self.start.base else None)
        with warnings.catch_warnings(action="ignore"):  # peft's advice on tied weights is for training.
            if source is None:
                shape = self.run.settings.tuning.model_dump(exclude={"method", "dtype"})
                return add_adapter(model, TuningConfig(**shape))
            return peft.get_peft_model(model, read_adapter_config(source))

    def trained_weights(self, tuned: Any) -> TensorReaders:
        """By the names of `tuned`'s parameters. Empty if `frozen` is the result itself."""
        wanted = {name: parameter for name, parameter in tuned.named_parameters() if parameter.requires_grad}
        if path := self.run.checkpoint:
            found = open_tensors([path])
        elif self.has_adapter:
            path = self.run.folder.model / "adapter_model.safetensors"
            names = {id(parameter): name for name, parameter in wanted.items()}
            keys = {key: names.get(id(tensor)) for key, tensor in adapter_state(tuned).items()}
            found = {name: read for key, read in open_tensors([path]).items() if (name := keys.get(key, key))}
            found = {name: found[name] for name in found.keys() - frozen_embeddings(self.adapter, tuned).keys()}
        else:
            return {}
        misfit = f"{path} does not fit the run's model and tuning, at {{}}. Restore the run's files."
        if odd := sorted(wanted.keys() ^ found.keys()):
            raise InputError(misfit.format(odd[0]))

        def read(name: str) -> Tensor:
            if (tensor := found[name]()).shape != wanted[name].shape:
                raise InputError(misfit.format(name))
            return tensor

        return {name: partial(read, name) for name in wanted}

    def load(self, device: str) -> Any:
        """The result, as stock transformers and peft run it."""
        tuned = self.tuned(self.load_untuned(self.frozen, device))
        with torch.no_grad():
            for name, read in (frozen_embeddings(self.adapter, tuned) | self.trained_weights(tuned)).items():
                tuned.get_parameter(name).copy_(read())
        return tuned.eval()

    def load_untuned(self, files: ModelFiles, device: str) -> Any:
        """Load a base model in the run's precision."""
        if in_four_bits := self.run.settings.tuning.method == "qlora":
            require_package("bitsandbytes", "quantized", "A QLoRA run")
        files.fetch_weights()
        model = load_pretrained(
            files,
            dtype=self.dtype,
            device=device,
            in_four_bits=in_four_bits,
            trust_remote_code=self.run.trust_remote_code,
        )
        resize_vocabulary(model, self.spec.text_config.vocab_size)
        return model


def open_trained_model(run: SavedRun) -> TrainedModel:
    """Reads configurations and the tokenizer, and no weights."""
    try:
        start = _start(run)
    except InputError:
        if not _can_do_without_start(run):
            raise
        start = None
    is_whole = run.settings.tuning.method == "full" and run.checkpoint is None
    source = locate_model(str(run.model_dir), None) if start is None or is_whole else start
    frozen, adapter = source.root, source if source.base else None
    try:
        spec = read_model_spec(source, run.trust_remote_code)
        tokenizer = _tokenizer(run, start or frozen, frozen, spec)
    except UntrustedCodeError:
        raise run.untrusted_code_error(frozen.name) from None
    return TrainedModel(run=run, start=start, frozen=frozen, adapter=adapter, spec=spec, tokenizer=tokenizer)


def _start(run: SavedRun) -> ModelFiles:
    summary = run.folder.summary
    name = run.relocate_path(resolve_path_or_hub_id(expand_variables(run.settings.model, "model")))
    if Path(name).is_absolute() and not Path(name).is_dir():
        raise InputError(f"The run started from {name}, which is gone. Put it back there.")
    files = locate_model(
        name, None if Path(name).is_absolute() else summary.get("revision"), summary.get("base_revision")
    )
    if summary.get("fingerprints", {}).get("model") not in (None, files.fingerprint()):
        raise InputError(f"The weights in {name} are not those that the run started from. Restore them.")
    return files


def _can_do_without_start(run: SavedRun) -> bool:
    """`model/` replaces a fully tuned model, or an adapter that was trained on. It cannot replace an adapter's base."""
    if run.model_dir is None or run.settings.tuning.method == "full":
        return run.model_dir is not None
    base = read_json(run.model_dir / "adapter_config.json").get("base_model_name_or_path")
    return base not in (run.settings.model, resolve_path_or_hub_id(expand_variables(run.settings.model, "model")))


def _tokenizer(run: SavedRun, start: ModelFiles, frozen: ModelFiles, spec: ModelSpec) -> ChatTokenizer:
    if run.model_dir:  # Its template has the recipe's `chat` settings as defaults.
        return ChatTokenizer(replace(frozen, folder=run.model_dir, base=frozen), spec, ChatConfig())
    chat = run.settings.chat
    if chat.template and not is_jinja(chat.template):
        chat = chat.model_copy(update={"template": run.relocate_path(chat.template)})
    tokenizer = ChatTokenizer(start, spec, chat)
    if run.folder.summary.get("fingerprints", {}).get("chat.template") not in (None, tokenizer.fingerprint()):
        raise InputError(f"The chat template in {chat.template or start.name} has changed since training. Restore it.")
    return tokenizer
