"""Recipe keys, with their defaults and their help. `docs/recipe.md` is generated from them."""

import os
import re
from collections.abc import Iterable
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, ValidationError, field_validator, model_validator

from trimtab.core.errors import did_you_mean
from trimtab.core.records import SamplingParams
from trimtab.recipe import fields as f
from trimtab.recipe.algorithm import AlgorithmConfig, OptimizerConfig
from trimtab.recipe.data import DataConfig
from trimtab.recipe.env import EnvConfig
from trimtab.recipe.export import ExportConfig
from trimtab.recipe.fields import key
from trimtab.recipe.registry import TRACKERS
from trimtab.recipe.resources import ResourcesConfig
from trimtab.recipe.scalars import infer_types
from trimtab.recipe.validation_errors import explain
from trimtab.recipe.yaml_io import read_recipe_tree


class ChatConfig(f.Section):
    system: str | None = key(None, "System prompt for every row that has none of its own.")
    template: f.Template | None = key(
        None, "A Jinja chat template or its file, in place of the model's. `none` keeps text prompts raw."
    )
    template_args: f.Arguments = key({}, "Variables for the template, such as `{enable_thinking: false}`.")
    max_pixels: f.Count | None = key(
        None, "Larger images are scaled down to this many pixels, which bounds their tokens."
    )


class RewardConfig(f.Section):
    use: f.RewardFunction = key(..., "A built-in name or `file.py:function`. In Python, also any callable.")
    name: f.NonEmptyStr | None = key(None, "Its name in the metrics. By default the function's.")
    weight: float = key(1.0, "Its factor in the sum.")
    args: f.Arguments = key({}, "Fixed keyword arguments.")
    timeout_seconds: float | None = key(
        None, "Time limit of one call. By default 30; for `math`, 4; for `judge`, 120.", gt=0, le=1e6
    )
    concurrency: f.Count | None = key(None, "Calls at once. By default 1 worker process, or 32 calls if async.")
    isolate: bool = key(True, "Run a plain function in a worker process that can be stopped.")
    on_error: Literal["worst", "skip", "zero", "stop"] = key(
        "worst",
        "If a call raises or times out: count this reward at its worst in the step, leave the completion unscored, "
        "score 0, or end the run.",
    )


class SamplingConfig(f.Section):
    max_new_tokens: f.Count = key(256, "Longest completion. The model's context is always a limit.")
    temperature: float = key(1.0, "Divides the logits.", gt=0)
    top_p: float = key(1.0, "Draw from the likeliest tokens that hold this much probability.", gt=0, le=1)
    top_k: int = key(0, "Draw from this many likeliest tokens. 0 is off.", ge=0)
    min_p: float = key(0.0, "Draw from tokens at least this likely, relative to the likeliest.", ge=0, le=1)
    stop: f.StrList = key((), "Strings that end a completion, and stay at its end.")
    engine: Literal["builtin", "vllm"] = key("builtin", "What samples: trimtab's own engine, or [vLLM](vllm.md).")


class EvalSamplingConfig(f.Section):
    max_new_tokens: f.Count | None = key(None, "As in `sampling`.")
    temperature: float | None = key(None, "As in `sampling`; 0 takes the likeliest token.", ge=0)
    top_p: float | None = key(None, "As in `sampling`.", gt=0, le=1)
    top_k: int | None = key(None, "As in `sampling`.", ge=0)
    min_p: float | None = key(None, "As in `sampling`.", ge=0, le=1)
    stop: f.StrList | None = key(None, "As in `sampling`.")


class TuningConfig(f.Section):
    method: Literal["lora", "qlora", "full"] = key(
        "lora", "Train an adapter, an adapter on a 4-bit base, or every weight."
    )
    rank: f.Count | None = key(None, "LoRA rank. By default 16, or that of the adapter in `model`.")
    alpha: float | None = key(None, "LoRA scale. By default twice the rank.", gt=0)
    targets: f.StrList | None = key(
        None, "Layers that get an adapter. By default all linear ones but the output layer."
    )
    train_modules: f.StrList | None = key(
        None, "Modules trained whole beside the adapter, such as `lm_head`. With `full`, a vision tower's to train too."
    )
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = key(
        "auto",
        "Precision. `auto` is bfloat16 on a GPU that has it, float16 on older cards if that is safe, or float32.",
    )

    @model_validator(mode="after")
    def _lora_keys_need_lora(self) -> Self:
        unused = [name for name in ("rank", "alpha", "targets") if getattr(self, name) is not None]
        if self.method == "full" and unused:
            raise ValueError(
                f"method: full has no use for {', '.join(unused)}. Remove each, or override it: tuning.{unused[0]}=null"
            )
        return self


class EvalConfig(f.Section):
    every: f.Count | None = key(None, "Also evaluate every so many steps, besides before and after.")
    samples: f.Count = key(1, "Completions of each held-out row.")
    limit: f.Count | None = key(None, "Score only the first so many held-out rows.")
    sampling: EvalSamplingConfig = key(
        EvalSamplingConfig.model_construct(), "Settings that differ from those of training."
    )
    metric: f.NonEmptyStr | None = key(
        None, "[The score](evaluation.md): `reward` (the default), a reward's `NAME` or `NAME/KEY`, or as in `pass@4`."
    )

    @property
    def pass_k(self) -> int | None:
        """The k of a `metric` that is pass@k. The letter itself stands for `samples`."""
        found = re.fullmatch(r"pass@(k|[1-9][0-9]{0,8})", self.metric or "")
        return None if not found else self.samples if found[1] == "k" else int(found[1])

    @model_validator(mode="after")
    def _enough_samples(self) -> Self:
        if (self.metric or "").startswith("pass@") and not self.pass_k:
            raise ValueError(f"metric cannot be {self.metric}. Give a whole number from 1, as in pass@4")
        if self.pass_k and self.pass_k > self.samples:
            raise ValueError(
                f"{self.metric} needs {self.pass_k} completions of each row, and samples is {self.samples}. "
                f"Set eval.samples to {self.pass_k} or more"
            )
        return self


class RunConfig(f.Section):
    dir: f.Folder | None = key(None, "The run folder. By default `runs/NAME` beside the recipe `NAME.yaml`.")
    steps: f.Count | None = key(None, "Steps to train. By default 100. Raising it extends a finished run.")
    epochs: float | None = key(None, "Passes over the rows, in place of `steps`.", gt=0)
    seed: int = key(0, "Fixes the adapter's start, the order of rows and every draw.", ge=0, lt=2**63)
    save_every: f.Count = key(10, "Steps between checkpoints. The last step is always saved.")
    keep: f.Count = key(2, "Checkpoints kept.")
    keep_best: bool = key(
        False, "Also keep the checkpoint with the [best held-out score](evaluation.md#the-best-step)."
    )
    max_hours: float | None = key(
        None, "Stop after the step in which this time runs out. Each start has it anew.", gt=0
    )
    trackers: f.StrList = key((), f"Where else the metrics go: {', '.join(f'`{name}`' for name in TRACKERS)}.")

    @field_validator("trackers")
    @classmethod
    def _known_trackers(cls, names: tuple[str, ...]) -> tuple[str, ...]:
        for name in names:
            if name not in TRACKERS:
                raise ValueError(f"no tracker is named {name}. {did_you_mean(name, TRACKERS)}")
        return tuple(dict.fromkeys(names))

    @model_validator(mode="after")
    def _one_length(self) -> Self:
        if self.steps is not None and self.epochs is not None:
            raise ValueError("steps and epochs are both set. Keep one")
        return self


class _Checked(type(f.Section)):  # type: ignore[misc]
    """Makes `Recipe(...)` report its problems as the command line does."""

    def __call__(cls, /, **sections: Any) -> Any:
        try:
            return super().__call__(**sections)
        except ValidationError as error:
            raise explain(error, cls, sections) from None


class Recipe(f.Section, metaclass=_Checked):
    """What to learn. Sections are given as dicts, with the keys of a recipe file."""

    version: Annotated[Literal[1], BeforeValidator(infer_types)] = key(1, "The recipe format.")
    model: f.ModelName = key(..., "A hub id, a model folder or an adapter folder.")
    revision: f.NonEmptyStr | None = key(None, "A hub model's branch, tag or commit.")
    trust_remote_code: bool = key(False, "Run Python code that comes with the model.")
    data: DataConfig = key(..., "The rows.")
    chat: ChatConfig = key(ChatConfig.model_construct(), "How a prompt becomes tokens. It is saved with the result.")
    algorithm: AlgorithmConfig = key(AlgorithmConfig.model_construct(), "How the model learns.")
    reward: Annotated[tuple[RewardConfig, ...], BeforeValidator(f.as_rewards)] = key(
        (),
        "A built-in name, `file.py:function`, or a list of those or of mappings with these keys. "
        "RL needs one, unless an [environment](agents.md) gives the rewards.",
    )
    env: EnvConfig | None = key(None, "[What the model acts in](agents.md), over several turns.")
    sampling: SamplingConfig = key(SamplingConfig.model_construct(), "How completions are drawn.")
    tuning: TuningConfig = key(TuningConfig.model_construct(), "Which weights change.")
    optimizer: OptimizerConfig = key(OptimizerConfig.model_construct(), "How they change.")
    eval: EvalConfig = key(EvalConfig.model_construct(), "The held-out score.")
    run: RunConfig = key(RunConfig.model_construct(), "Length, seed and saving.")
    resources: ResourcesConfig = key(
        ResourcesConfig.model_construct(), "Speed and memory only. What is not set is chosen."
    )
    export: ExportConfig = key(
        ExportConfig.model_construct(), "Settings that only [another trainer](trainers.md) runs."
    )

    @model_validator(mode="after")
    def _evaluation_has_rows(self) -> Self:
        if self.data.eval is None and self.eval.model_dump(exclude_defaults=True):
            raise ValueError("eval: nothing is held out. Set data.eval, or remove the eval section")
        if self.data.eval is None and self.run.keep_best:
            raise ValueError("run.keep_best: nothing is held out, so no step is best. Set data.eval, or remove it")
        if self.eval.metric and not self.reward and not self.algorithm.spec.learns_from_rewards:
            raise ValueError(
                f"eval.metric: with no reward, the score of {self.algorithm.name} is its held-out loss. "
                "Remove it, or override it: eval.metric=null"
            )
        return self

    @model_validator(mode="after")
    def _suits_the_algorithm(self) -> Self:
        name = self.algorithm.name
        problems = [text.rstrip(".") for text in self.data.unsupported_keys(self.algorithm.spec.rows)]
        for path in self._idle_sections():
            section, _, inner = path.rpartition(".")
            if inner in (getattr(self, section) if section else self).model_fields_set:
                problems.append(
                    f"{path}: {name} samples nothing, so has no use for it. Remove it, or override it: {path}=null"
                )
        if problems:
            raise ValueError(".\n  ".join(problems))
        return self

    @property
    def uses_vllm(self) -> bool:
        return self.algorithm.uses_rollouts and self.sampling.engine == "vllm"

    def unused_keys(self) -> list[str]:
        """The keys that its algorithm and data have no use for, which a stored recipe leaves out."""
        unused = [*self._idle_sections(), *(f"algorithm.{name}" for name in self.algorithm.unused_keys())]
        if not isinstance(self.data.eval, float):
            unused.append("data.hold_out")
        return unused

    def _idle_sections(self) -> list[str]:
        sampler = ["resources.parallel_episodes", "resources.cache_tokens", "resources.sampling_copy"]
        sampler += ["resources.sampler_devices", "resources.sampler_parallel"]
        return (
            []
            if self.algorithm.uses_rollouts
            else ["reward", "env", "sampling", "eval.samples", "eval.sampling", *sampler]
        )

    @classmethod
    def load(cls, path: str | os.PathLike[str], overrides: Iterable[str] = ()) -> Self:
        """Read a YAML or JSON file, or `demo`, and apply overrides such as `run.steps=20`."""
        return cls(**read_recipe_tree(os.fspath(path), overrides))


def sampling_params(sampling: SamplingConfig, changes: EvalSamplingConfig | None = None) -> SamplingParams:
    settings = sampling.model_dump(exclude={"engine"})
    return SamplingParams(**settings | (changes.model_dump(exclude_none=True) if changes else {}))
