"""Opens any model for generating text, and loads its weights into the built-in sampler."""

import hashlib
import logging
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from pydantic import ValidationError

from trimtab.core.errors import InputError, explain_out_of_memory
from trimtab.core.fast_paths import PATHS, describe_faults, with_dependents
from trimtab.core.nested import get_nested
from trimtab.core.records import LearnerConfig, SamplingParams
from trimtab.core.settings import SamplerSettings
from trimtab.doctor.preflight import check_gpus, preflight
from trimtab.export.trained_model import TrainedModel, open_trained_model
from trimtab.hardware.detection import detect
from trimtab.hardware.devices import release_all_memory, use_device
from trimtab.hardware.library_defaults import torch_settings
from trimtab.hardware.machine import Machine
from trimtab.hardware.memory import resident_memory
from trimtab.hardware.process import limit_threads, restore_allocator_options, set_allocator_options
from trimtab.inference.capacity import sampler_settings, spare_bytes
from trimtab.inference.settings import InferenceConfig, ModelChoice, choose_model
from trimtab.job.defaults import resolve_dtype
from trimtab.job.device_budget import DeviceBudget, device_budget
from trimtab.job.job import ModelRole
from trimtab.models.files import ModelFiles, locate_model, read_json, sample_blocks, stored_quantization
from trimtab.models.loading import make_policy
from trimtab.models.policy import Policy
from trimtab.models.pretrained import load_adapter, load_pretrained, without_progress_bars
from trimtab.models.spec import ModelSpec, read_model_spec, short_table_length
from trimtab.recipe.algorithm import OptimizerConfig
from trimtab.recipe.algorithm_specs import RowFormat
from trimtab.recipe.scalars import resolve_path_or_hub_id
from trimtab.recipe.schema import EvalSamplingConfig, SamplingConfig, TuningConfig, sampling_params
from trimtab.recipe.validation_errors import RecipeError
from trimtab.runs.log import redact_errors
from trimtab.sampler.engine import BuiltinSampler
from trimtab.sampler.sequence import StopCriteria
from trimtab.selfcheck.case import ModelUsage
from trimtab.selfcheck.verdicts import SelfCheck
from trimtab.tokenization.chat_tokenizer import ChatTokenizer

log = logging.getLogger(__name__)

OOM_REMEDY = "Free some memory (see trimtab doctor), or lower resources.parallel_episodes or resources.cache_tokens."
_CUTOFFS = ("top_p", "top_k", "min_p")
_CHECKED_RANK = 16


@dataclass(frozen=True)
class LoadedModel:
    """A model's weights on a device, with the sampler that runs them."""

    sampler: BuiltinSampler
    policy: Policy
    settings: SamplerSettings
    device_name: str


@dataclass(frozen=True, kw_only=True)
class InferenceModel:
    """A model with the prompt format and the sampling settings of its training. It holds no weights."""

    choice: ModelChoice
    files: ModelFiles
    """For a run, the source of the weights that it did not train."""
    trained: TrainedModel | None
    spec: ModelSpec
    tokenizer: ChatTokenizer
    sampling: SamplingParams
    """The defaults, with the overrides applied."""
    is_untuned: bool = False
    """Whether `files` are a run's base model, which is loaded without the weights that the run trained."""

    @property
    def name(self) -> str:
        return self.choice.name

    @property
    def config(self) -> InferenceConfig:
        return self.choice.config

    @property
    def context_length(self) -> int | None:
        """The most tokens in a prompt and its completion. A LongRoPE model's short table lowers it."""
        if (short := short_table_length(self.spec.config)) is None:
            return self.spec.context_length
        run = self.choice.run
        longest = (run and run.folder.summary.get("rotary_length")) or 0
        if prompt_tokens := self.config.data.max_prompt_tokens:
            longest = max(longest, prompt_tokens + self.sampling.max_new_tokens)
        return self.spec.context_length if longest > short else short

    @property
    def label(self) -> str:
        """The name, with the step of a run."""
        run = self.choice.run
        return f"{self.name} at step {0 if self.choice.is_start else run.step}" if run else self.name

    @property
    def stop_criteria(self) -> StopCriteria:
        return StopCriteria(self.tokenizer.end_ids, self.tokenizer.decode)

    def fingerprint(self) -> str:
        """Return a hash that identifies the weights, wherever their files are."""
        self.files.fetch_weights()
        digest = hashlib.sha256(self.files.fingerprint().encode())
        if (run := self.choice.run) and not self.choice.is_start:
            for path in [run.checkpoint] if run.checkpoint else sorted(run.folder.model.glob("*.safetensors")):
                digest.update(sample_blocks(path))
        return digest.hexdigest()[:16]

    def starting_model(self) -> Self:
        """Return the model that the run started from, with the run's prompt format."""
        assert self.trained is not None
        if (start := self.trained.start) is None:
            problem = f"The run's starting model, {self.trained.run.settings.model}, is gone or has changed."
            raise InputError(problem, remedy="Restore it, or choose another step.")
        return replace(self, files=start, is_untuned=True)

    def refuse_unused_cutoffs(self) -> None:
        """Refuse an override of top-p, top-k or min-p that greedy decoding would ignore."""
        for key in self.choice.overrides(*(f"sampling.{name}" for name in _CUTOFFS)):
            if self.sampling.temperature == 0:
                remedy = "Also set sampling.temperature, or remove it."
                raise RecipeError("greedy decoding has no use for it.", place="override", key=key, remedy=remedy)

    @contextmanager
    def load(self, paths_off: Iterable[str] = ()) -> Iterator[LoadedModel]:
        """Choose a device, run the self-check and load the weights. They are freed when the block ends.

        `paths_off` are accelerated paths to go without, whatever the self-check says.
        """
        resources, machine = self.config.resources, detect()
        with restore_allocator_options(), torch_settings(), redact_errors(self.choice.secrets):
            check_gpus(machine, resources.device, resources.devices)
            set_allocator_options(machine)
            limit_threads(machine.host)
            budget = device_budget(machine, resources, is_here=True, resident_bytes=resident_memory())
            budget = replace(budget, torch_threads=torch.get_num_threads())
            preflight(machine, budget.gpus)
            dtype = self._choose_dtype(budget)
            spare_bytes(budget, self._least_weight_bytes(dtype), self.name)
            self.files.fetch_weights()
            spec = replace(
                self.spec, paths_off=with_dependents([*paths_off, *self._faulty_paths(machine, budget, dtype)])
            )
            with use_device(budget.device, resources.memory_limit) as device, explain_out_of_memory(OOM_REMEDY):
                with without_progress_bars():
                    weights = self._load_weights(spec, dtype, device)
                policy = make_policy(weights.requires_grad_(False), spec, self.context_length or 1, "policy")
                if policy.routing:  # No learner will replay the routing.
                    policy.routing.replays = False
                settings = sampler_settings(policy, budget, resources, self.name)
                sampler = BuiltinSampler(policy, self.stop_criteria, settings)
                try:
                    yield LoadedModel(sampler, policy, settings, budget.name)
                finally:
                    sampler.sleep()
                    _drop_weights(policy)
                    release_all_memory(budget.kind)

    @property
    def _in_four_bits(self) -> bool:
        return self.trained is not None and self.trained.tuning.method == "qlora"

    def _choose_dtype(self, budget: DeviceBudget) -> str:
        """Return the dtype of training, unless that was a GPU's 16 bits and this device is slow at them."""
        if self.trained and self.config.tuning.dtype == "auto":
            dtype = self.trained.tuning.dtype
            trained_on = get_nested(self.trained.run.folder.summary, "machine", "device") or budget.kind
            if budget.device or trained_on == "cpu":
                with suppress(InputError):
                    return budget.choose_dtype(dtype)
        return resolve_dtype(self.config.tuning, [self.files], budget)

    def _least_weight_bytes(self, dtype: str) -> int:
        if self._in_four_bits or stored_quantization(self.files):
            return self.spec.parameters // 2
        return self.spec.parameters * int(getattr(torch, dtype).itemsize)

    def _faulty_paths(self, machine: Machine, budget: DeviceBudget, dtype: str) -> tuple[str, ...]:
        """Return the accelerated paths not to use. A whole model is checked as the frozen base of an adapter."""
        resources = self.config.resources
        if resources.fast_path is False:
            return tuple(PATHS)
        tuning = TuningConfig(method="qlora" if self._in_four_bits else "lora").model_copy(update={"dtype": dtype})
        rank = self.trained.tuning.rank if self.trained else (self.files.adapter_config or {}).get("r")
        usage = ModelUsage(
            dtype=dtype, method=tuning.method, rank=rank or _CHECKED_RANK, samples=True, images=self.spec.takes_images
        )
        role = ModelRole(
            role="policy",
            files=self.files,
            tuning=tuning,
            optimizer=OptimizerConfig(),
            learner_config=LearnerConfig(),
            trust_remote_code=self.spec.trust_remote_code,
            device=budget.kind,
            has_flash_attention=bool(budget.device and budget.device.has_flash_attention),
        )
        verdict = SelfCheck({"policy": usage}).run({"policy": role}, machine, budget.device, resources.memory_limit)
        if verdict.faults:
            log.warning("%s", describe_faults(verdict.faults))
        return tuple(fault.path for fault in verdict.faults)

    def _load_weights(self, spec: ModelSpec, dtype: str, device: str) -> Any:
        options: dict[str, Any] = {"dtype": getattr(torch, dtype), "attn_implementation": spec.attn_implementation}
        if self.trained:
            if not self.is_untuned:
                return self.trained.tune(self.trained.load_base(self.files, device, **options))
            base = self.trained.load_base(self.files.root, device, **options)
            return load_adapter(base, self.files, device) if self.files.base else base
        trust = spec.trust_remote_code
        model = load_pretrained(self.files.root, device=device, load_in_4bit=False, trust_remote_code=trust, **options)
        return load_adapter(model, self.files, device) if self.files.base else model


def open_model(
    name: str | ModelChoice, overrides: Iterable[str] = (), step: str | None = None, *, greedy: bool = False
) -> InferenceModel:
    """Open a run at one of its steps, a model folder, an adapter folder or a hub id. No weights are read.

    With `greedy`, the temperature is 0 unless an override sets it.
    """
    choice = name if isinstance(name, ModelChoice) else choose_model(name, overrides, step)
    config, trained = choice.config, None
    with redact_errors(choice.secrets):
        if choice.run:
            for warning in choice.secrets.hide(list(choice.run.warnings)):
                log.warning("%s", warning)
            trained = open_trained_model(choice.run)
            files, spec, tokenizer = trained.frozen, trained.spec, trained.tokenizer
            if choice.overrides("chat"):
                tokenizer = ChatTokenizer(trained.start or files, spec, config.chat)
        else:
            files = locate_model(resolve_path_or_hub_id(choice.name), config.revision)
            spec = read_model_spec(files, config.trust_remote_code)
            tokenizer = ChatTokenizer(files, spec, config.chat)
    defaults = _run_sampling(choice, greedy=greedy) if choice.run else _published_sampling(files, greedy=greedy)
    sampling = replace(defaults, **config.sampling.model_dump(exclude_none=True))
    return InferenceModel(
        choice=choice, files=files, trained=trained, spec=spec, tokenizer=tokenizer, sampling=sampling
    )


def _run_sampling(choice: ModelChoice, *, greedy: bool) -> SamplingParams:
    """Return how a run sampled. SFT and DPO are greedy, unless their recipe sets a temperature."""
    run = choice.run
    assert run is not None
    if choice.row_format in (RowFormat.PROMPTS, None) and not greedy:
        return sampling_params(run.settings.sampling)
    try:
        in_evaluation = EvalSamplingConfig.model_validate(get_nested(run.tree, "eval", "sampling") or {})
    except ValidationError:
        raise InputError(f"{run.folder.path / 'recipe.yaml'} is damaged.", remedy="Restore it.") from None
    params = sampling_params(run.settings.sampling, in_evaluation)
    is_set = in_evaluation.temperature is not None or "sampling.temperature" in run.folder.given_keys()
    return params if is_set and not greedy else replace(params, temperature=0.0)


def _published_sampling(files: ModelFiles, *, greedy: bool) -> SamplingParams:
    """Return the settings in a model's generation_config.json, which are greedy unless it has `do_sample`."""
    params = replace(sampling_params(SamplingConfig()), temperature=0.0)
    paths = [path for source in (files, files.root) if (path := source.folder / "generation_config.json").is_file()]
    published = read_json(paths[0]) if paths and not greedy else {}
    if published.get("do_sample"):
        with suppress(ValidationError):
            given = EvalSamplingConfig(**{name: published.get(name) for name in ("temperature", *_CUTOFFS)})
            return sampling_params(SamplingConfig(), given)
    return params


def _drop_weights(policy: Policy) -> None:
    """Free the weights, although the caller's variables may still refer to the model."""
    for module in policy.modules():
        module._parameters.clear()
        vars(module).pop("joined", None)
