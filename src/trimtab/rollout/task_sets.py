"""The tasks that a run trains on and holds out, once those too long for the model are dealt with."""

from collections import Counter
from dataclasses import dataclass
from functools import cache

from trimtab.core.errors import InputError
from trimtab.core.records import Prompt, Task
from trimtab.data.index import Index, Tasks, hold_out, row_counts
from trimtab.data.table import RowError
from trimtab.models.codec import Codec
from trimtab.recipe.data_keys import Data
from trimtab.rollout.survey import Shape, Survey, byte_size, shape_of


@dataclass(frozen=True)
class TaskSets:
    train: Tasks
    held_out: Tasks | None
    fingerprints: dict[str, str]
    dropped: dict[str, Counter[str]]
    prompt_lengths: list[int]
    """In tokens, of the first rows and the longest."""

    def counts(self) -> dict[str, int]:
        return row_counts(self.train, self.held_out, self.dropped)


def settle_tasks(surveys: list[Survey], data: Data, codec: Codec, context: int | None) -> TaskSets:
    limit, cause = data.max_prompt_tokens or 2**62, "data.max_prompt_tokens"
    if context is not None and context <= limit:
        limit, cause = context - 1, f"the model's context is {context}"
    settled = {survey.key: _within_limit(survey, data, codec, limit, cause) for survey in surveys}
    indexes = {key: index for key, (index, _) in settled.items()}
    train: Tasks = indexes["data.train"]
    held_out: Tasks | None = indexes.get("data.eval")
    if isinstance(data.eval, float):
        train, held_out = hold_out(train, data.eval)
    return TaskSets(
        train,
        held_out,
        fingerprints={key: index.fingerprint for key, index in indexes.items()},
        dropped={key: index.dropped for key, index in indexes.items() if index.dropped},
        prompt_lengths=[length for _, lengths in settled.values() for length in lengths],
    )


def _within_limit(survey: Survey, data: Data, codec: Codec, limit: int, cause: str) -> tuple[Index, list[int]]:
    """The rows are read again only if one might be too long, or the template refuses one."""

    @cache
    def wrapping(shape: Shape) -> int:
        """At least as many tokens as the template adds."""
        try:
            return len(codec.encode(survey.extremes[shape][0]))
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
        if (length := len(codec.encode(task.prompt))) <= limit:
            most_tokens = max(most_tokens, length)
            return None
        if data.overlong == "error":
            raise RowError(
                f"the prompt has {length} tokens and the limit is {limit} ({cause}). "
                "Shorten it, or set data.overlong to drop."
            )
        return f"a prompt of more than {limit} tokens ({cause})"

    longest = [prompt for _, prompt in survey.extremes.values()]
    index = Index(survey.sources, data, survey.key, inspect) if any(map(might_not_fit, longest)) else survey.index
    measured = survey.sample + [prompt for prompt in longest + largest if prompt not in survey.sample]
    try:
        lengths = [len(codec.encode(prompt)) for prompt in measured]
    except RowError as error:
        raise InputError(f"{survey.key}: {error}") from None
    lengths = [length for length in lengths if length <= limit]
    return index, lengths + [most_tokens] * (most_tokens > max(lengths, default=0)) or [limit]
