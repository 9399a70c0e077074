"""Reads the rows of SFT and DPO as tasks too, so that a reward can score the answers that the model generates."""

from collections.abc import Callable, Collection
from dataclasses import dataclass

from trimtab.core.records import Prompt, Row, Task
from trimtab.data.columns import columns_named, missing_column
from trimtab.data.errors import RowError
from trimtab.data.images import ImageLoader
from trimtab.data.message_formats import is_blank
from trimtab.data.messages import text_of
from trimtab.data.parsed_rows import ChatRow, ParsedRow
from trimtab.data.rows import RowParser
from trimtab.data.trained_columns import TrainedColumns
from trimtab.recipe.algorithm_specs import RowFormat
from trimtab.recipe.data import DataConfig

_OWN_ANSWER_NAMES = ("answer", "ground_truth")


@dataclass(slots=True)
class ScoredRow(ChatRow):
    """A row of SFT or DPO, together with the task of writing its answer."""

    task: Task


class ScoredRowParser(RowParser):
    """The parser of SFT and DPO with a reward. The rows to train on are the same as without one.

    If the rows `may_be_held_out`, each becomes a `ScoredRow`. Plain text is refused, unless the parser `skips_text`.
    """

    def __init__(
        self,
        data: DataConfig,
        row_format: RowFormat,
        *,
        default_system: str | None,
        may_be_held_out: bool,
        skips_text: bool = False,
        reward_takes: Callable[[str], bool] = lambda name: False,
        trained: TrainedColumns | None = None,
        source: str | None = None,
        reward_key: str = "reward",
    ) -> None:
        self._reward_columns = data.reward_columns(row_format)
        others = {role: column for role, column in data.columns.items() if role not in self._reward_columns}
        super().__init__(
            data.model_copy(update={"columns": others}),
            row_format,
            default_system=default_system,
            trained=trained,
            source=source,
            reward_key=reward_key,
        )
        self._may_be_held_out, self._skips_text = may_be_held_out, skips_text
        self._reward_takes = reward_takes

    def needed(self, columns: Collection[str], row: Row) -> list[str]:
        needed = super().needed(columns, row)
        if self._may_be_held_out and self._data.map is None:
            ignored = columns_named(columns, self._data.ignore)
            needed += self._role_columns(row).values()
            taken = [name for name in columns if self._reward_takes(name) or self._reward_takes(name.lower())]
            needed += [name for name in taken if name not in ignored]
        return [column for column in columns if column in needed]

    def parse(self, row: Row, number: int, image_loader: ImageLoader) -> ParsedRow | str:
        parsed = super().parse(row, number, image_loader)
        if isinstance(parsed, str) or not self._may_be_held_out:
            return parsed
        if not isinstance(parsed, ChatRow) or parsed.conversations[0].is_raw:
            if self._skips_text:
                return parsed
            problem = "the row is plain text, so it has no prompt whose answer the reward could score."
            raise RowError(problem, remedy="Give the rows a prompt and an answer, or remove the reward.")
        chat = parsed.conversations[0]
        prompt, answer = _split_off_answer(parsed)
        roles = {"prompt": prompt if chat.text_prompt is None else chat.text_prompt, "answer": answer}
        for role, column in self._role_columns(row).items():
            if role != "answer" or not is_blank(row[column]):
                roles[role] = row[column]
        task = Task(parsed.id, prompt, row, roles, chat.tools, chat.template_args, self.source, self.reward_key)
        return ScoredRow(parsed.id, parsed.conversations, task)

    def _role_columns(self, row: Row) -> dict[str, str]:
        """Return the columns that rewards get under a role, which include the row's own reference answer."""
        mapped = self.schema_of(tuple(row)).columns
        inputs = {column for role, column in mapped.items() if role not in ("completion", "chosen")}
        free = [
            column for column in row if column not in inputs and column.strip().lower() not in self._options.ignored
        ]
        own_answers = [column for name in _OWN_ANSWER_NAMES for column in columns_named(free, [name])]
        configured = dict(self._reward_columns)
        if "answer" in self._data.columns:
            configured["answer"] = self._data.columns["answer"]
        columns = {"answer": own_answers[0]} if own_answers else {}
        return columns | {role: _column_for(role, name, row) for role, name in configured.items()}


def _column_for(role: str, name: str, columns: Collection[str]) -> str:
    matches = [name] if name in columns else columns_named(columns, [name])
    if not matches:
        raise missing_column(columns, role, name=name)
    return matches[0]


def _split_off_answer(row: ChatRow) -> tuple[Prompt, str | None]:
    """Return the prompt and the text of a row's last answer, or of the chosen one. A tool call has no text."""
    chat = row.conversations[0]
    turn = chat.answer_turns[-1 if len(row.conversations) == 1 else 0]
    messages, answer = chat.messages[:turn], text_of(chat.messages[turn]["content"])
    if chat.is_text_only:
        return messages[0]["content"], answer
    if chat.assistant_prefix and chat.assistant_prefix[0] == turn:
        length = chat.assistant_prefix[1]
        return [*messages, {"role": "assistant", "content": answer[:length]}], answer[length:]
    return messages, answer or None
