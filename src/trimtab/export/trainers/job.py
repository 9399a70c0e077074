"""The entry that describes another trainer, and the job that its writer is given."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, TypeVar

from trimtab.export.trainers.compatibility import CompatibilityReport
from trimtab.export.trainers.layout import ExportLayout, TrainerBackends
from trimtab.export.trainers.megatron import ModelShape
from trimtab.export.trainers.rows import ExportedExamples, ExportedPrompts
from trimtab.learner.schedule import LRSchedule
from trimtab.recipe.algorithm import OptimizerConfig
from trimtab.recipe.schema import Recipe, SamplingConfig

NO_CLIP = 1e9
"""The value to give a clipping threshold that a trainer cannot turn off."""

Rows = TypeVar("Rows", bound=ExportedPrompts | ExportedExamples)


@dataclass(frozen=True, kw_only=True)
class ExportedJob(Generic[Rows]):
    """Everything that is needed to write a job for another trainer."""

    recipe: Recipe
    """The recipe as the trainer can express it, with every default filled in."""
    shape: ModelShape
    layout: ExportLayout
    steps: int
    rows: Rows
    adapter_base: str | None
    """The name of the base model, if the recipe's model is an adapter."""
    has_own_tokenizer: bool

    @property
    def kl_loss_estimator(self) -> str:
        """The estimator for the KL term in a trainer's loss. Their k2 has the gradient of trimtab's k1."""
        algorithm = self.recipe.algorithm
        return "k2" if algorithm.kl_coef and algorithm.kl_estimator == "k1" else algorithm.kl_estimator

    @property
    def name(self) -> str:
        return re.sub(r"[^\w-]", "_", Path(self.recipe.run.dir or "job").name, flags=re.ASCII) or "job"

    @property
    def seed(self) -> int:
        return self.recipe.run.seed % 2**31

    @property
    def evaluates(self) -> bool:
        return self.recipe.data.eval is not None

    @property
    def splits(self) -> tuple[str, ...]:
        return ("train", "eval") if self.evaluates else ("train",)

    @property
    def rows_per_update(self) -> int:
        return self.recipe.algorithm.rows_per_step // self.recipe.algorithm.updates_per_step

    @property
    def eval_sampling(self) -> SamplingConfig:
        return self.recipe.sampling.model_copy(update=self.recipe.eval.sampling.model_dump(exclude_none=True))

    def warmup_steps(self, optimizer: OptimizerConfig) -> int:
        return LRSchedule(optimizer, self.steps).warmup_steps


RolloutJob = ExportedJob[ExportedPrompts]


@dataclass(frozen=True, kw_only=True)
class ExternalTrainer:
    """Another trainer: what it can do, how to check a recipe against it, and how to write a job for it."""

    name: str
    version: str
    """The version that its exports were tested against."""
    algorithm_kinds: tuple[str, ...]
    backends: TrainerBackends
    check: Callable[[CompatibilityReport, ModelShape], None]
    write: Callable[[ExportedJob[Any], Path], None]
    prerequisites: str
    """Tells the user what `launch.sh` expects of the machine."""
    needs_gpus: bool = True
    takes_adapters: bool = False


def truncates(sampling: SamplingConfig) -> bool:
    """Whether some tokens are never sampled. vLLM and SGLang then renormalize their log-probs, and trimtab does not."""
    return sampling.top_p < 1 or sampling.top_k > 0 or sampling.min_p > 0


def engine_sampling(sampling: SamplingConfig) -> dict[str, Any]:
    """Return the sampling settings that vLLM and SGLang take through every trainer. They turn top-k off with -1."""
    return {"temperature": sampling.temperature, "top_p": sampling.top_p, "top_k": sampling.top_k or -1}
