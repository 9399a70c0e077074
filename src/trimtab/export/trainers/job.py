"""What a trainer's writer is, and what it is given."""

import math
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trimtab.export.trainers.compatibility import CompatibilityReport
from trimtab.export.trainers.layout import Engines, ExportLayout
from trimtab.export.trainers.megatron import ModelShape
from trimtab.export.trainers.prompts import Prompts
from trimtab.recipe.algorithm import OptimizerConfig
from trimtab.recipe.schema import Recipe, SamplingConfig

NO_LIMIT = 1e9
"""For a clip that cannot be turned off."""


@dataclass(frozen=True)
class ExportedJob:
    recipe: Recipe
    """As the trainer can express it, with every default written in."""
    shape: ModelShape
    layout: ExportLayout
    steps: int
    prompts: Prompts | None
    """For the algorithms that sample."""
    examples: dict[str, Callable[[], Iterator[dict[str, Any]]]]
    """For SFT and DPO: token ids, under `train` and `eval`."""
    longest: int
    """The most tokens of a sequence."""
    adapter_base: str | None
    """Set if the model is an adapter."""
    has_own_tokenizer: bool
    end_ids: tuple[int, ...]
    """For SFT and DPO: the tokens at which the trained model must stop."""

    @property
    def kl_loss_estimator(self) -> str:
        """The estimator to give a trainer for the KL term in its loss. Theirs of k2 has the gradient of our k1."""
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
    def rows_per_update(self) -> int:
        return self.recipe.algorithm.rows_per_step // self.recipe.algorithm.updates_per_step

    @property
    def held_out_sampling(self) -> SamplingConfig:
        return self.recipe.sampling.model_copy(update=self.recipe.eval.sampling.model_dump(exclude_none=True))

    def warmup(self, optimizer: OptimizerConfig) -> int:
        """In steps."""
        return int(optimizer.warmup if optimizer.warmup >= 1 else math.ceil(round(optimizer.warmup * self.steps, 9)))


@dataclass(frozen=True)
class ExternalTrainer:
    name: str
    version: str
    """The one that its exports were checked against."""
    kinds: tuple[str, ...]
    engines: Engines
    review: Callable[[CompatibilityReport, ModelShape], None]
    write: Callable[[ExportedJob, Path], None]
    needs: str
    """What `launch.sh` expects of the machine."""
    needs_gpus: bool = True
    takes_adapters: bool = False


def narrows(sampling: SamplingConfig) -> bool:
    """Whether some tokens are never drawn. Engines then report renormalized log-probabilities, and ours does not."""
    return sampling.top_p < 1 or sampling.top_k > 0 or sampling.min_p > 0
