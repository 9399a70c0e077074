"""Opens the model of a run's saved step, for `export`, `chat` and `eval`.

A checkpoint holds only the weights that were trained. The rest come from the model that the run started from.
"""

import warnings
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch

from trimtab.core.errors import InputError, UntrustedCodeError, require_package
from trimtab.job.defaults import stored_layers_version
from trimtab.models.adapter_embeddings import frozen_embeddings, resize_vocabulary
from trimtab.models.experts import use_routed_experts
from trimtab.models.files import ModelFiles, locate_model, read_json
from trimtab.models.kernels import KernelConfig
from trimtab.models.lora import add_adapter, enable_full_tuning, wrap_with_peft
from trimtab.models.pretrained import adapter_state, load_pretrained, read_adapter_config
from trimtab.models.safetensors_io import TensorReaders, open_tensors, stored_shapes
from trimtab.models.spec import ModelSpec, read_model_spec
from trimtab.models.submodules import embedding_paths
from trimtab.recipe.fields import is_jinja
from trimtab.recipe.scalars import resolve_path_or_hub_id
from trimtab.recipe.schema import ChatConfig, TuningConfig
from trimtab.recipe.variables import expand_variables
from trimtab.runs.saved_run import SavedRun, StoredTuning
from trimtab.tokenization.chat_tokenizer import ChatTokenizer


@dataclass(frozen=True, kw_only=True)
class TrainedModel:
    """The files that make up the model of one saved step, with its tokenizer. It holds no weights."""

    run: SavedRun
    start: ModelFiles | None
    """The recipe's `model`. It is None if that is gone or has changed, and the result does not depend on it."""
    frozen: ModelFiles
    """The source of every weight that was not trained, except for any embeddings that `adapter` brings."""
    adapter: ModelFiles | None
    """The adapter that the run started from, or the run's own `model/` if that adapter is gone."""
    spec: ModelSpec
    tokenizer: ChatTokenizer

    @property
    def tuning(self) -> StoredTuning:
        return self.run.settings.tuning

    @cached_property
    def lora_tuning(self) -> TuningConfig:
        """The stored settings that decide which layers have an adapter, and which are in 4 bits."""
        stored = self.run.folder.stored_recipe()["tuning"]
        of_experts = {"expert_rank": stored.get("expert_rank"), "layers_version": stored_layers_version(stored)}
        return TuningConfig(**self.tuning.model_dump(exclude={"method", "dtype"}), **of_experts)

    @property
    def has_adapter(self) -> bool:
        return self.tuning.method != "full"

    @property
    def base(self) -> ModelFiles | None:
        """The untuned model, if it can still be found."""
        return self.frozen if self.has_adapter else self.start and self.start.root

    @property
    def is_whole_model(self) -> bool:
        """Whether `frozen` is the run's own `model/`, so that there is no separate update to merge or to measure."""
        return self.frozen.folder == self.run.model_dir

    @cached_property
    def was_untied(self) -> bool:
        """Whether full tuning began by merging an adapter that had trained one side of tied embeddings."""
        if self.has_adapter or not (self.adapter and self.run.checkpoint):
            return False
        model, trained = self.spec.skeleton(), stored_shapes([self.run.checkpoint])
        is_tied = model.get_input_embeddings().weight is model.get_output_embeddings().weight
        return is_tied and all(f"{path}.weight" in trained for path in embedding_paths(model))

    def apply_tuning(self, model: Any) -> Any:
        """Give a base model or its skeleton the run's trainable parameters, without their trained values."""
        if not self.has_adapter:
            if self.was_untied:
                head = model.get_output_embeddings()
                head.weight = torch.nn.Parameter(head.weight.detach().clone())
            return enable_full_tuning(model, TuningConfig(method="full", train_modules=self.tuning.train_modules))
        config_folder = self.run.model_dir or (self.start.folder if self.start and self.start.base else None)
        with warnings.catch_warnings(action="ignore"):  # peft's advice on tied weights is meant for training.
            if config_folder is None:
                return add_adapter(model, self.lora_tuning)
            return wrap_with_peft(model, read_adapter_config(config_folder))

    def trained_weights(self, tuned: Any) -> TensorReaders:
        """Return a reader for each trainable parameter of `tuned`, or none if `frozen` is the trained model itself."""
        trainable = {name: parameter for name, parameter in tuned.named_parameters() if parameter.requires_grad}
        if path := self.run.checkpoint:
            stored = open_tensors([path])
        elif self.has_adapter:
            path = self.run.folder.model / "adapter_model.safetensors"
            names = {id(parameter): name for name, parameter in trainable.items()}
            key_to_name = {key: names.get(id(tensor)) for key, tensor in adapter_state(tuned).items()}
            stored = {name: read for key, read in open_tensors([path]).items() if (name := key_to_name.get(key, key))}
            stored = {name: stored[name] for name in stored.keys() - frozen_embeddings(self.adapter, tuned).keys()}
        else:
            return {}

        def mismatch(name: str) -> InputError:
            problem = f"{path} does not fit the run's model and tuning, at {name}."
            return InputError(problem, remedy="Restore the run's files.")

        def read(name: str) -> torch.Tensor:
            if (tensor := stored[name]()).shape != trainable[name].shape:
                raise mismatch(name)
            return tensor

        if unmatched := trainable.keys() ^ stored.keys():
            raise mismatch(min(unmatched))
        return {name: partial(read, name) for name in trainable}

    def load(self, device: str) -> Any:
        """Load the trained model with stock transformers and peft, apart from the forward pass of routed experts."""
        tuned = self.tune(self.load_base(self.frozen, device))
        use_routed_experts(tuned, KernelConfig.of(tuned.device))
        return tuned

    def tune(self, model: Any) -> Any:
        """Give the model that was loaded from `frozen` the weights that the run trained."""
        tuned = self.apply_tuning(model)
        with torch.no_grad():
            for name, read in (frozen_embeddings(self.adapter, tuned) | self.trained_weights(tuned)).items():
                tuned.get_parameter(name).copy_(read())
        return tuned.eval()

    def load_base(self, files: ModelFiles, device: str, dtype: torch.dtype | None = None, **options: Any) -> Any:
        """Load a base model, by default in the run's precision. `options` go to `from_pretrained`."""
        if in_four_bits := self.tuning.method == "qlora":
            require_package("bitsandbytes", "quantized", "A QLoRA run")
        files.fetch_weights()
        model = load_pretrained(
            files,
            dtype=dtype or getattr(torch, self.tuning.dtype),
            device=device,
            load_in_4bit=in_four_bits,
            trust_remote_code=self.run.trust_remote_code,
            first_layers=self.lora_tuning.has_first_layers,
            **options,
        )
        resize_vocabulary(model, self.spec.text_config.vocab_size)
        return model


def open_trained_model(run: SavedRun) -> TrainedModel:
    """Find a run's model, and read its configuration and its tokenizer."""
    trained_files = [run.checkpoint] if run.checkpoint else list(run.folder.model.glob("adapter_model.safetensors"))
    try:
        start = _locate_start(run).as_trained_in(trained_files)
    except InputError:
        if _needs_start(run):
            raise
        start = None
    is_whole = run.settings.tuning.method == "full" and run.checkpoint is None
    source = locate_model(str(run.model_dir), None) if start is None or is_whole else start
    source = source.as_trained_in(trained_files)
    frozen = source.root
    try:
        spec = read_model_spec(source, run.trust_remote_code)
        tokenizer = _load_tokenizer(run, start or frozen, frozen, spec)
    except UntrustedCodeError:
        raise run.untrusted_code_error(frozen.name) from None
    adapter = source if source.base else None
    return TrainedModel(run=run, start=start, frozen=frozen, adapter=adapter, spec=spec, tokenizer=tokenizer)


def _start_name(run: SavedRun) -> str:
    return resolve_path_or_hub_id(expand_variables(run.settings.model, "model"))


def _locate_start(run: SavedRun) -> ModelFiles:
    """Find the model that the run started from, and check that it has not changed."""
    summary, name = run.folder.summary, run.relocate_path(_start_name(run))
    is_local = Path(name).is_absolute()
    if is_local and not Path(name).is_dir():
        raise InputError(f"The run started from {name}, which is gone.", remedy="Put it back there.")
    if not is_local and run.named_by_folder and name != run.settings.model:  # The Hub would see the variable's value.
        raise InputError(
            f"The model {run.settings.model} came with the run folder. When you name a folder, trimtab sends none of "
            "your environment variables to the Hugging Face Hub.",
            remedy=f"If you trust it, name your own recipe or {run.folder.path / 'recipe.yaml'} instead.",
        )
    files = locate_model(name, None if is_local else summary.get("revision"), summary.get("base_revision"))
    if summary.get("fingerprints", {}).get("model") not in (None, files.fingerprint()):
        raise InputError(f"The weights in {name} are not those that the run started from.", remedy="Restore them.")
    return files


def _needs_start(run: SavedRun) -> bool:
    """The run's `model/` can replace a fully tuned model or a starting adapter, but not an adapter's base model."""
    if run.model_dir is None:
        return True
    if run.settings.tuning.method == "full":
        return False
    base = read_json(run.model_dir / "adapter_config.json").get("base_model_name_or_path")
    return base in (run.settings.model, _start_name(run))


def _load_tokenizer(run: SavedRun, start: ModelFiles, frozen: ModelFiles, spec: ModelSpec) -> ChatTokenizer:
    if run.model_dir:  # The template in `model/` has the recipe's `chat` settings as its defaults.
        chat = ChatConfig(format_version=run.settings.chat.format_version)
        return ChatTokenizer(replace(frozen, folder=run.model_dir, base=frozen), spec, chat)
    chat = run.settings.chat
    if chat.template and not is_jinja(chat.template):
        chat = chat.model_copy(update={"template": run.relocate_path(chat.template)})
    tokenizer = ChatTokenizer(start, spec, chat)
    if run.folder.summary.get("fingerprints", {}).get("chat.template") not in (None, tokenizer.fingerprint()):
        problem = f"The chat template in {chat.template or start.name} has changed since training."
        raise InputError(problem, remedy="Restore it.")
    return tokenizer
