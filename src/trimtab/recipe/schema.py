"""The `Recipe` and its smaller sections. The larger sections have files of their own, named after them.

`docs/recipe.md` is generated from the keys' defaults and descriptions. Defaults that depend on other keys, on the model
or on the machine are None here, and `job/defaults.py` fills them in.
"""

import os
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

from pydantic import BeforeValidator, ValidationError, ValidationInfo, field_validator, model_validator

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
from trimtab.recipe.reward import RewardConfig, Rewards
from trimtab.recipe.scalars import infer_types
from trimtab.recipe.validation_errors import Mistake, as_error, invalid, list_mistakes, unused_key
from trimtab.recipe.yaml_io import read_recipe_tree

SAMPLER_KEYS = (
    *("sampling", "eval.samples", "eval.sampling", "resources.parallel_episodes"),
    *("resources.cache_tokens", "resources.sampling_copy", "resources.sampler_devices", "resources.sampler_parallel"),
)
"""The keys that only a run that generates completions uses."""


class ChatConfig(f.Section):
    """The `chat` section: how a row's messages become tokens."""

    system: str | None = key(None, "The system prompt for every row that does not have its own.")
    template: f.Template | None = key(
        None, "A Jinja chat template, or its file, to replace the model's. `none` tokenizes text prompts as they are."
    )
    template_args: f.Arguments = key({}, "Variables for the chat template, such as `{enable_thinking: false}`.")
    max_pixels: f.Count | None = key(None, "Larger images are scaled down to this many pixels, to limit their tokens.")
    format_version: int = key(
        2,
        "The version of the rules for reasoning and tool calls. You need not set it: runs from the first release have "
        "1, so that they resume with the same tokens.",
        ge=1,
        le=2,
    )


class SamplingConfig(f.Section):
    """The `sampling` section: how completions are generated. SFT and DPO generate them only to evaluate."""

    max_new_tokens: f.Count = key(
        256,
        "The maximum length of a completion. The model's context also limits it. For SFT and DPO, the default is 1.5 "
        "times the longest held-out answer, and at least 32.",
    )
    temperature: float = key(
        1.0,
        "The sampling temperature. Higher values give more varied completions. For SFT and DPO, the default is 0, "
        "which is greedy decoding.",
        ge=0,
    )
    top_p: float = key(1.0, "Sample from the most likely tokens whose probabilities add up to this.", gt=0, le=1)
    top_k: int = key(0, "Sample from this many of the most likely tokens. 0 means no limit.", ge=0)
    min_p: float = key(0.0, "Exclude tokens whose probability is below this fraction of the highest one.", ge=0, le=1)
    stop: f.StrList = key((), "Strings that end a completion. The string is kept as part of the completion.")
    engine: Literal["builtin", "vllm"] = key(
        "builtin", "The inference engine: `builtin` is trimtab's own, and `vllm` is [vLLM](vllm.md)."
    )


class EvalSamplingConfig(f.Section):
    """The `eval.sampling` section: the sampling settings that differ in evaluation."""

    max_new_tokens: f.Count | None = key(None, "Replaces `sampling.max_new_tokens` in evaluation.")
    temperature: float | None = key(None, "Replaces `sampling.temperature` in evaluation. 0 is greedy decoding.", ge=0)
    top_p: float | None = key(None, "Replaces `sampling.top_p` in evaluation.", gt=0, le=1)
    top_k: int | None = key(None, "Replaces `sampling.top_k` in evaluation.", ge=0)
    min_p: float | None = key(None, "Replaces `sampling.min_p` in evaluation.", ge=0, le=1)
    stop: f.StrList | None = key(None, "Replaces `sampling.stop` in evaluation.")


def sampling_params(sampling: SamplingConfig, changes: EvalSamplingConfig | None = None) -> SamplingParams:
    """Return the sampler's parameters for training or, given the `changes` in `eval.sampling`, for evaluation."""
    settings = sampling.model_dump(exclude={"engine"})
    return SamplingParams(**settings | (changes.model_dump(exclude_none=True) if changes else {}))


class TuningConfig(f.Section):
    """The `tuning` section: which weights are trained, and in what precision."""

    method: Literal["lora", "qlora", "full"] = key(
        "lora",
        "`lora` trains an adapter, `qlora` trains one on a 4-bit base model, and `full` trains the model itself.",
    )
    rank: f.Count | None = key(None, "The LoRA rank. The default is 16, or the rank of the adapter that `model` names.")
    alpha: float | None = key(None, "LoRA's α, which scales the adapter by α / rank. The default is 2 × rank.", gt=0)
    targets: f.StrList | None = key(
        None,
        "The layers that get an adapter, such as `q_proj`. The default is every linear layer and a mixture's routed "
        "experts, but not the LM head, a router or a vision encoder. PEFT's `all-linear` stands for that default. "
        "`experts` names the routed experts. `gate_proj`, `up_proj` and `down_proj` include theirs, where the first "
        "two are one matrix.",
    )
    expert_rank: int | None = key(
        None,
        "The LoRA rank of each routed expert of a mixture. 0 leaves them out. The default is `rank` divided by the "
        "number of experts per token, and at least 1. With vLLM, the default is 0.",
        ge=0,
    )
    train_modules: f.StrList | None = key(
        None,
        "Modules to train in full along with the adapter, such as `lm_head`. With `method: full`, modules of the "
        "vision encoder to train, which is otherwise frozen.",
    )
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = key(
        "auto",
        "The precision that the model computes in. `auto` is `bfloat16` on a GPU that supports it, `float16` on an "
        "older GPU if that is safe for the model, and otherwise `float32`.",
    )
    layers_version: int | None = key(
        None,
        "The version of the rules for which layers are adapted and quantized. You need not set it: new runs have 2, "
        "and runs from the first release have 1, under which routed experts are neither.",
        ge=1,
        le=2,
    )

    @field_validator("targets")
    @classmethod
    def _read_all_linear(cls, targets: tuple[str, ...] | None, info: ValidationInfo) -> tuple[str, ...] | None:
        names = {name.lower().replace("_", "-") for name in targets or ()}
        if "all-linear" not in names or info.data.get("method") == "full":  # Full tuning refuses the key.
            return targets
        if len(names) > 1:
            remedy = "List every layer by name, or train the others in full with tuning.train_modules."
            raise invalid("all-linear cannot be listed with other layers.", remedy)
        return None

    @property
    def has_first_layers(self) -> bool:
        """Whether the layers to adapt and to quantize are those that the first release chose."""
        return self.layers_version == 1

    def _mistakes(self) -> Iterator[Mistake]:
        for name in ("rank", "alpha", "targets", "expert_rank", "layers_version"):
            if self.method == "full" and getattr(self, name) is not None:
                yield unused_key(name, "full fine-tuning has no use for it.", section="tuning")


class EvalConfig(f.Section):
    """The `eval` section: when and how the held-out rows are scored."""

    every: f.Count | None = key(None, "Also evaluate every this many steps, and not only before and after training.")
    patience: f.Count | None = key(
        None,
        "[End the run](evaluation.md#stopping-early) after this many evaluations in a row without a better score. It "
        "turns on `run.keep_best`, unless you set that.",
    )
    samples: f.Count = key(1, "The number of completions to sample for each held-out row.")
    limit: f.Count | None = key(None, "Score at most this many held-out rows, starting from the first.")
    sampling: EvalSamplingConfig = key(
        EvalSamplingConfig.model_construct(),
        "Sampling settings for evaluation. Those left out are the same as in training.",
    )
    metric: f.NonEmptyStr | None = key(
        None,
        "What [the held-out score](evaluation.md) measures: `reward` (the default), one reward's `NAME` or `NAME/KEY`, "
        "or pass@k, as in `pass@4`. SFT and DPO also take `loss`.",
    )

    @property
    def pass_k(self) -> int | None:
        """The k of a `metric` that is pass@k. In the literal `pass@k`, it is `samples`."""
        match = re.fullmatch(r"pass@(k|[1-9][0-9]{0,8})", self.metric or "")
        if not match:
            return None
        return self.samples if match[1] == "k" else int(match[1])

    def _mistakes(self) -> Iterator[Mistake]:
        if (self.metric or "").startswith("pass@") and not self.pass_k:
            yield Mistake("metric", f"cannot be {self.metric}.", "Give a whole number from 1, as in pass@4.")
        if self.pass_k and self.pass_k > self.samples:
            problem = f"{self.metric} needs {self.pass_k} completions of each row, and samples is {self.samples}."
            yield Mistake("metric", problem, f"Set eval.samples to {self.pass_k} or more.")


class RunConfig(f.Section):
    """The `run` section: the run's folder, length, seed and checkpoints."""

    dir: f.Folder | None = key(None, "The run folder. The default is `runs/NAME`, next to the recipe file `NAME.yaml`.")
    steps: f.Count | None = key(None, "The number of steps. The default is 100. Raise it to extend a finished run.")
    epochs: float | None = key(None, "The number of passes over the training rows, instead of `steps`.", gt=0)
    seed: int = key(0, "The seed of the adapter's initial weights, the order of rows and sampling.", ge=0, lt=2**63)
    save_every: f.Count = key(10, "The number of steps between checkpoints. The last step is always saved.")
    keep: f.Count = key(2, "How many of the latest checkpoints to keep. Older ones are deleted.")
    keep_best: bool = key(
        False, "Also keep the checkpoint with the [best held-out score](evaluation.md#the-best-step)."
    )
    max_hours: float | None = key(
        None, "Finish the current step and stop after this many hours. The clock restarts when the run resumes.", gt=0
    )
    trackers: f.StrList = key(
        (), f"Experiment trackers that also receive the metrics: {', '.join(f'`{name}`' for name in TRACKERS)}."
    )
    callbacks: Annotated[tuple[f.Function, ...], BeforeValidator(f.as_list)] = key(
        (),
        "[Functions](runs.md#callbacks) that are called after each step, to log numbers or to end the run. Each is a "
        "`file.py:function`. In Python, also any callable.",
    )

    @field_validator("trackers")
    @classmethod
    def _check_trackers(cls, names: tuple[str, ...]) -> tuple[str, ...]:
        for name in names:
            if name not in TRACKERS:
                raise invalid(f"no tracker is named {name}.", did_you_mean(name, TRACKERS))
        return tuple(dict.fromkeys(names))

    def _mistakes(self) -> Iterator[Mistake]:
        if self.steps is not None and self.epochs is not None:
            yield Mistake("steps", "steps and epochs are both set.", "Keep one.")


class _RaisesRecipeError(type(f.Section)):  # type: ignore[misc]
    """A metaclass that makes `Recipe(...)` raise the same error as the command line, not pydantic's."""

    def __call__(cls, /, **sections: Any) -> Any:
        try:
            return super().__call__(**sections)
        except ValidationError as error:
            raise as_error(recipe_mistakes(error, sections)) from None


class Recipe(f.Section, metaclass=_RaisesRecipeError):
    """A validated, immutable description of a training job. Pass each section as a dict, as in a recipe file."""

    version: Annotated[Literal[1], BeforeValidator(infer_types)] = key(1, "The version of the recipe format.")
    model: f.ModelName = key(..., "The model to start from: a Hub id, a model folder or an adapter folder.")
    revision: f.NonEmptyStr | None = key(None, "The branch, tag or commit of a model on the Hub.")
    trust_remote_code: bool = key(False, "Allow the Python code that comes with the model to run.")
    data: DataConfig = key(..., "The [rows](data.md) to train on and to hold out, and how they are read.")
    chat: ChatConfig = key(
        ChatConfig.model_construct(), "How messages become tokens. These settings are saved with the trained model."
    )
    algorithm: AlgorithmConfig = key(AlgorithmConfig.model_construct(), "The training algorithm and its settings.")
    reward: Rewards = key(
        (),
        "The [reward](rewards.md) that scores each completion: a built-in name, `file.py:function`, a mapping of keys, "
        "or a list of these. RL needs one, unless an [environment](agents.md) gives the rewards. SFT and DPO do not "
        "train on it, but use it to [score their answers](evaluation.md#scoring-the-answers-of-sft-and-dpo).",
    )
    env: EnvConfig | None = key(None, "[Tools or an environment](agents.md), for episodes of several turns.")
    sampling: SamplingConfig = key(SamplingConfig.model_construct(), "How completions are generated.")
    tuning: TuningConfig = key(TuningConfig.model_construct(), "Which weights are trained, and in what precision.")
    optimizer: OptimizerConfig = key(OptimizerConfig.model_construct(), "The optimizer and its learning-rate schedule.")
    eval: EvalConfig = key(EvalConfig.model_construct(), "When and how the held-out rows of `data.eval` are scored.")
    run: RunConfig = key(RunConfig.model_construct(), "The run's folder, length, seed and checkpoints.")
    resources: ResourcesConfig = key(
        ResourcesConfig.model_construct(),
        "Settings that affect speed and memory, but not the objective. [The planner](planner.md) chooses those that "
        "you leave out.",
    )
    export: ExportConfig = key(
        ExportConfig.model_construct(), "Settings that apply only to a job exported to [another trainer](trainers.md)."
    )

    if TYPE_CHECKING:  # A type checker cannot see through the metaclass, and the sections are passed as dicts.

        def __init__(self, **sections: Any) -> None: ...

    @model_validator(mode="before")
    @classmethod
    def _keep_best_with_patience(cls, given: Any) -> Any:
        """A run that stops early ends some evaluations after its best step, which is the one that it is run for."""
        if not isinstance(given, Mapping) or not isinstance(settings := given.get("eval"), Mapping):
            return given
        run = given.get("run") or {}
        if settings.get("patience") is None or not isinstance(run, Mapping) or run.get("keep_best") is not None:
            return given
        return {**given, "run": {**run, "keep_best": True}}

    @classmethod
    def load(cls, path: str | os.PathLike[str], overrides: Iterable[str] = ()) -> Self:
        """Read a YAML or JSON file, or `demo`, and apply overrides such as `run.steps=20`."""
        return cls(**read_recipe_tree(os.fspath(path), [overrides] if isinstance(overrides, str) else overrides))

    @property
    def rewards_by_key(self) -> dict[str, tuple[RewardConfig, ...]]:
        """Each list of rewards that is set, under its key: `reward`, or a source's, such as `data.train.0.reward`."""
        return ({"reward": self.reward} if self.reward else {}) | self.data.own_rewards

    @property
    def all_rewards(self) -> list[RewardConfig]:
        """The recipe's rewards, and those of its sources."""
        return [reward for rewards in self.rewards_by_key.values() for reward in rewards]

    @property
    def has_reward(self) -> bool:
        return bool(self.rewards_by_key)

    @property
    def scores_answers(self) -> bool:
        """Whether this is SFT or DPO with a reward, which generates answers only to score them."""
        return self.has_reward and not self.algorithm.uses_rollouts

    @property
    def generates(self) -> bool:
        """Whether the run needs a sampler, for training or only for evaluation."""
        return self.algorithm.uses_rollouts or self.scores_answers

    @property
    def uses_vllm(self) -> bool:
        return self.generates and self.sampling.engine == "vllm"

    def unused_keys(self) -> list[str]:
        """Return the keys that this recipe's algorithm and data do not use. A stored recipe leaves them out."""
        unused = [] if self.generates else list(SAMPLER_KEYS)
        if not self.algorithm.uses_rollouts:
            unused.append("env")
        unused += [f"algorithm.{name}" for name in self.algorithm.unused_keys()]
        if not isinstance(self.data.eval, float):
            unused.append("data.hold_out")
        return unused

    def _mistakes(self) -> Iterator[Mistake]:
        algorithm = self.algorithm
        if self.data.eval is None and self.eval.model_dump(exclude_defaults=True):
            yield Mistake("eval", "nothing is held out.", "Set data.eval, or remove the eval section.")
        if self.data.eval is None and self.run.keep_best and not self.eval.patience:
            yield Mistake("run.keep_best", "nothing is held out, so no step is best.", "Set data.eval, or remove it.")
        if self.eval.metric and not self.has_reward and not algorithm.spec.learns_from_rewards:
            yield unused_key("eval.metric", f"with no reward, the score of {algorithm.name} is its held-out loss.")
        yield from self.data.unsupported_keys(algorithm.spec.rows, has_reward=self.has_reward)
        yield from self._sampling_mistakes()

    def _sampling_mistakes(self) -> Iterator[Mistake]:
        algorithm = self.algorithm
        if algorithm.uses_rollouts and self.sampling.temperature == 0:
            problem = f"must be greater than 0, because {algorithm.name} learns from varied completions."
            yield Mistake("sampling.temperature", problem, "To evaluate greedily, set eval.sampling.temperature to 0.")
        if self.env is not None and not algorithm.uses_rollouts:
            yield unused_key("env", f"{algorithm.name} learns from its rows, so it has no use for an environment.")
        if self.scores_answers and self.data.eval is None:
            problem = f"{algorithm.name} uses a reward only to score held-out rows, and nothing is held out."
            first = next(iter(self.rewards_by_key))
            yield Mistake(first, problem, "Set data.eval, or remove the reward.", removable=True)
        if self.scores_answers and self._decodes_greedily_by_default():
            yield from self._keys_that_need_a_temperature()
        for dotted in () if self.generates else SAMPLER_KEYS:
            section, _, name = dotted.rpartition(".")
            if name in (getattr(self, section) if section else self).model_fields_set:
                problem = f"without a reward, {algorithm.name} samples nothing, so it has no use for this key."
                yield unused_key(dotted, problem)

    def _decodes_greedily_by_default(self) -> bool:
        return "temperature" not in self.sampling.model_fields_set and self.eval.sampling.temperature is None

    def _keys_that_need_a_temperature(self) -> Iterator[Mistake]:
        params = sampling_params(self.sampling, self.eval.sampling)
        are_set = {
            "eval.samples": self.eval.samples > 1,
            "sampling.top_p": params.top_p < 1,
            "sampling.top_k": params.top_k > 0,
            "sampling.min_p": params.min_p > 0,
        }
        for dotted in filter(are_set.get, are_set):
            problem = f"has no effect, because {self.algorithm.name} decodes greedily by default."
            yield Mistake(dotted, problem, "Set sampling.temperature, or remove it.")


def recipe_mistakes(error: ValidationError, given: Mapping[str, Any]) -> list[Mistake]:
    """Return the mistakes behind the error that pydantic raised for the recipe `given`."""
    return list_mistakes(error, given, [dotted for dotted, _ in f.schema_keys(Recipe)])
