"""The tasks that a run trains on and holds out, once those too long for the model are dealt with."""

from collections import Counter
from dataclasses import dataclass
from functools import cache

from trimtab.core.errors import InputError
from trimtab.core.records import Prompt, Task
from trimtab.data.index import Index, Tasks, hold_out, row_counts
from trimtab.data.messages import pictures_in
from trimtab.data.table import RowError
from trimtab.models.codec import Codec
from trimtab.recipe.data_keys import Data
from trimtab.rollout.picture_tally import PictureTally
from trimtab.rollout.survey import Shape, Survey, byte_size, shape_of


@dataclass(frozen=True)
class TaskSets:
    train: Tasks
    held_out: Tasks | None
    fingerprints: dict[str, str]
    dropped: dict[str, Counter[str]]
    prompt_lengths: list[int]
    """In tokens, of the first rows and the longest."""
    pictures: PictureTally

    @property
    def held_out_is_trained_on(self) -> bool:
        """Whether `data.eval` names the training rows themselves, so that a score says nothing about unseen rows."""
        return self.fingerprints.get("data.eval") == self.fingerprints["data.train"]

    def counts(self) -> dict[str, int]:
        return row_counts(self.train, self.held_out, self.dropped)


def settle_tasks(surveys: list[Survey], data: Data, codec: Codec, context: int | None) -> TaskSets:
    limit, cause = data.max_prompt_tokens or 2**62, "data.max_prompt_tokens"
    if context is not None and context <= limit:
        limit, cause = context - 1, f"the model's context is {context}"
    bound, pictures = _Limit(data, codec, limit, cause), PictureTally(codec)
    settled = {
        survey.key: _each_measured(survey, bound, pictures) if survey.most_pictures else _within_limit(survey, bound)
        for survey in surveys
    }
    indexes = {key: index for key, (index, _) in settled.items()}
    train: Tasks = indexes["data.train"]
    held_out: Tasks | None = indexes.get("data.eval")
    if isinstance(data.eval, float):
        train, held_out = hold_out(train, data.eval, data.hold_out)
    return TaskSets(
        train,
        held_out,
        fingerprints={key: index.fingerprint for key, index in indexes.items()},
        dropped={key: index.dropped for key, index in indexes.items() if index.dropped},
        prompt_lengths=[length for _, lengths in settled.values() for length in lengths],
        pictures=pictures,
    )


@dataclass(frozen=True)
class _Limit:
    data: Data
    codec: Codec
    tokens: int
    cause: str

    def length(self, prompt: Prompt) -> int:
        """An empty prompt is one that an environment will make."""
        return len(self.codec.encode(prompt)) if prompt else 1

    def reason_to_drop(self, length: int) -> str | None:
        if length <= self.tokens:
            return None
        if self.data.overlong == "error":
            raise RowError(
                f"the prompt has {length} tokens and the limit is {self.tokens} ({self.cause}). "
                "Shorten it, or set data.overlong to drop."
            )
        return f"a prompt of more than {self.tokens} tokens ({self.cause})"


def _each_measured(survey: Survey, limit: _Limit, pictures: PictureTally) -> tuple[Index, list[int]]:
    """A picture's bytes do not bound its tokens. Its header gives them."""
    first, longest = list[int](), 0

    def inspect(task: Task) -> str | None:
        nonlocal longest
        if reason := limit.reason_to_drop(length := limit.length(task.prompt)):
            return reason + ", images included; chat.max_pixels makes them shorter" * bool(pictures_in(task.prompt))
        pictures.add_row(pictures_in(task.prompt))
        longest = max(longest, length)
        if len(first) < len(survey.sample):
            first.append(length)
        return None

    index = survey.read_again(inspect)
    return index, first + [longest] * (longest > max(first))


def _within_limit(survey: Survey, bound: _Limit) -> tuple[Index, list[int]]:
    """The rows are read again only if one might be too long, or the template refuses one."""
    limit = bound.tokens

    @cache
    def wrapping(shape: Shape) -> int:
        """At least as many tokens as the template adds."""
        try:
            return bound.length(survey.extremes[shape][0])
        except RowError:
            return limit + 1

    def might_not_fit(prompt: Prompt) -> bool:
        return wrapping(shape_of(prompt)) + byte_size(prompt) > limit

    # Of the rows that stay: the most tokens among those that were counted, and the largest of the others.
    most_tokens, largest = 0, list[Prompt]()

    def inspect(task: Task) -> str | None:
        nonlocal most_tokens, largest
        if not might_not_fit(task.prompt):
            largest = [max([task.prompt, *largest], key=byte_size)]
            return None
        if (length := bound.length(task.prompt)) <= limit:
            most_tokens = max(most_tokens, length)
        return bound.reason_to_drop(length)

    longest = [prompt for _, prompt in survey.extremes.values()]
    index = survey.read_again(inspect) if any(map(might_not_fit, longest)) else survey.index
    measured = survey.sample + [prompt for prompt in longest + largest if prompt not in survey.sample]
    try:
        lengths = [bound.length(prompt) for prompt in measured]
    except RowError as error:
        raise InputError(f"{survey.key}: {error}") from None
    lengths = [length for length in lengths if length <= limit]
    return index, lengths + [most_tokens] * (most_tokens > max(lengths, default=0)) or [limit]
