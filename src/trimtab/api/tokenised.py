"""The rows as the model will see them."""

from dataclasses import dataclass

from trimtab.models.architecture import Architecture, read_architecture
from trimtab.models.codec import Codec
from trimtab.models.files import ModelFiles
from trimtab.planner.workload import Rows
from trimtab.recipe.schema import Recipe
from trimtab.rollout.survey import Survey
from trimtab.rollout.task_sets import TaskSets, settle_tasks


@dataclass(frozen=True)
class Tokenised:
    architecture: Architecture
    codec: Codec
    tasks: TaskSets

    @property
    def rows(self) -> Rows:
        return Rows(self.tasks.prompt_lengths, len(self.tasks.train), len(self.tasks.held_out or ()))


def tokenise(recipe: Recipe, files: ModelFiles, surveys: list[Survey]) -> Tokenised:
    architecture = read_architecture(files, recipe.trust_remote_code)
    codec = Codec(files, architecture, recipe.chat)
    return Tokenised(architecture, codec, settle_tasks(surveys, recipe.data, codec, architecture.context))
