"""The rows as the model will see them."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import takewhile
from typing import Any

from trimtab.core.errors import InputError
from trimtab.core.records import Ids
from trimtab.job.inputs import Surveys, can_split
from trimtab.models.files import ModelFiles
from trimtab.models.quantization import can_adopt
from trimtab.models.spec import Architecture, read_architecture
from trimtab.planner.workload import Rows
from trimtab.preprocess.dataset import ExampleSets, TaskSets, settle_rows
from trimtab.recipe.schema import Chat, Recipe
from trimtab.tokenization.chat_tokenizer import Codec

_ROWS_COMPARED = 32


@dataclass(frozen=True)
class Tokenised:
    architecture: Architecture
    codec: Codec
    tasks: TaskSets | ExampleSets
    can_split: bool

    @cached_property
    def rows(self) -> Rows:
        tasks, counts = self.tasks, (len(self.tasks.train), len(self.tasks.held_out or ()))
        spread = range(0, counts[0], -(-counts[0] // _ROWS_COMPARED))
        if isinstance(tasks, TaskSets):
            some = [tasks.train[number] for number in spread]
            prompts = [self.codec.encode_task(task) for task in some if task.prompt]
            common = self._common_start(prompts) if len(prompts) == len(some) else 0
            return Rows(tasks.prompt_lengths, *counts, common=common, **self._pictures())
        firsts = [tasks.train.outline(number).samples[0] for number in spread]
        common = self._common_start([sample.ids[: sample.loss_mask.argmax()] for sample in firsts])
        return Rows(
            [prompt for prompt, _ in tasks.lengths],
            *counts,
            [rest for _, rest in tasks.lengths],
            common,
            self.can_split,
            **self._pictures(),
        )

    def _pictures(self) -> dict[str, Any]:
        tally, vision = self.tasks.pictures, self.codec.vision
        if vision is None:
            return {}
        return {
            "pictures": tally.most,
            "picture_tokens": vision.count(tally.costliest) if tally.costliest else 0,
            "largest_picture_tokens": vision.count(vision.largest_size),
        }

    def _common_start(self, prompts: Sequence[Ids]) -> int:
        """It ends at a picture, since different pictures have the same ids."""
        picture = self.codec.vision.token_id if self.codec.vision else None
        columns = zip(*prompts, strict=False)
        return sum(1 for _ in takewhile(lambda tokens: len(set(tokens)) == 1 and tokens[0] != picture, columns))


def tokenise(recipe: Recipe, files: ModelFiles, surveys: Surveys) -> Tokenised:
    architecture = read_architecture(files, recipe.trust_remote_code)
    if recipe.tuning.method == "qlora":
        _check_four_bits("model", files, architecture)
    codec = Codec(files, architecture, recipe.chat)
    tasks = settle_rows(surveys, recipe.data, codec, architecture.context)
    return Tokenised(architecture, codec, tasks, can_split(recipe, surveys))


def check_partner(key: str, files: ModelFiles, recipe: Recipe, own: Tokenised) -> None:
    """A teacher or a critic reads the policy's token ids, so they must mean the same to it."""
    architecture = read_architecture(files, recipe.trust_remote_code)
    if recipe.tuning.method == "qlora" and recipe.algorithm.critic:
        _check_four_bits(key, files, architecture)
    partner = Codec(files, architecture, Chat())
    ours, theirs = (codec.tokenizer.get_vocab() for codec in (own.codec, partner))
    differing = sum(theirs.get(token) != number for token, number in ours.items())
    if differing or architecture.text.vocab_size < own.architecture.text.vocab_size:
        detail = f"{differing:,} of the model's {len(ours):,} tokens differ" if differing else "it has fewer embeddings"
        raise InputError(f"{key}: {files.name} has another vocabulary ({detail}). Choose one of the same family.")
    if own.tasks.pictures.most and not own.codec.seeing().suits(partner.vision):
        raise InputError(
            f"{key}: the rows have images, and {files.name} cannot take them as they are cut up for the model. "
            "Choose a vision model of the same family, with tiles and patches of the same size."
        )
    new = max(recipe.sampling.max_new_tokens, recipe.eval.sampling.max_new_tokens or 0)
    longest = min(max(own.rows.prompts) + new, own.architecture.context or 2**62)
    if longest > (architecture.context or longest):
        raise InputError(
            f"{key}: the context of {files.name} is {architecture.context:,} tokens, and a sequence may have "
            f"{longest:,}. Lower sampling.max_new_tokens or data.max_prompt_tokens."
        )


def _check_four_bits(key: str, files: ModelFiles, architecture: Architecture) -> None:
    if not can_adopt(architecture.config):
        raise InputError(
            f"{key}: {files.root.name} is stored quantised, and not as qlora needs (NF4, with double quantisation). "
            "Name the unquantised model."
        )
