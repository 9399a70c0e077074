"""A first reading of the data, which needs no tokenizer and so reports a bad row at once."""

from collections.abc import Callable, Sequence

from trimtab.core.errors import InputError
from trimtab.core.records import Prompt, Task
from trimtab.data.columns import IMAGES, other_algorithm
from trimtab.data.index import Index
from trimtab.data.messages import hollow, pictures_in
from trimtab.data.table import RowError
from trimtab.recipe.data_keys import Data, Source
from trimtab.rewards.scorer import Scorer

_SAMPLE_ROWS = 2000
_SAMPLE_BYTES = 4 * 2**20

Shape = tuple[str, ...]


class Survey:
    """Indexes the rows, and keeps the few prompts from which the others' token lengths can be bounded."""

    def __init__(
        self,
        sources: Sequence[Source],
        data: Data,
        key: str,
        scorer: Scorer | None = None,
        *,
        needs_prompt: bool = True,
        check: Callable[[Task], None] = lambda task: None,
    ) -> None:
        """Without `needs_prompt`, a user's environment makes the prompt, of whatever columns it likes.

        `check` sees each task, and may raise RowError.
        """
        for role in data.columns if needs_prompt else ():
            if role not in ("prompt", *IMAGES) and not (scorer and scorer.takes(role)):
                raise InputError(
                    f"data.columns.{role}: a role is prompt, image, or a parameter of a reward, and no reward takes "
                    f"{role}. Remove it, or correct its name."
                )
        self.sources, self.key, self._scorer = sources, key, scorer
        self._data, self._needs_prompt, self._check = data, needs_prompt, check
        self.sample: list[Prompt] = []
        """The first prompts. Here and in `extremes`, pictures are left empty."""
        self._sample_bytes = self.most_pictures = 0
        self.extremes: dict[Shape, tuple[Prompt, Prompt]] = {}
        """The shortest and the longest prompt of each shape."""
        self._sizes: dict[Shape, tuple[int, int]] = {}
        self.index = Index(sources, data, key, self._note, needs_prompt=needs_prompt)

    def read_again(self, inspect: Callable[[Task], str | None]) -> Index:
        return Index(self.sources, self._data, self.key, inspect, needs_prompt=self._needs_prompt, again=True)

    def _note(self, task: Task) -> None:
        self._check(task)
        if self._scorer and (problem := self._scorer.problem_with(task)):
            raise RowError(problem + other_algorithm(task.row, "rl"))
        self.most_pictures = max(self.most_pictures, count := len(pictures_in(task.prompt)))
        prompt = hollow(task.prompt) if count else task.prompt
        size, shape = byte_size(prompt), shape_of(prompt)
        if len(self.sample) < _SAMPLE_ROWS and self._sample_bytes < _SAMPLE_BYTES:
            self.sample.append(prompt)
            self._sample_bytes += size
        least, most = self._sizes.get(shape, (size + 1, 0))
        if not least <= size <= most:
            shortest, longest = self.extremes.get(shape, (prompt, prompt))
            self.extremes[shape] = prompt if size < least else shortest, prompt if size > most else longest
            self._sizes[shape] = min(least, size), max(most, size)


def shape_of(prompt: Prompt) -> Shape:
    """Prompts of one shape get the same wrapping from a chat template."""
    return () if isinstance(prompt, str) else tuple(message["role"] for message in prompt)


def byte_size(prompt: Prompt) -> int:
    """No tokenizer makes more tokens of a text than it has bytes."""
    return len((prompt if isinstance(prompt, str) else repr(prompt)).encode(errors="replace"))
