"""Finding the prompt and the answer in a row, whatever its columns are called."""

from collections.abc import Mapping

from trimtab.core.records import Prompt, Row, Task
from trimtab.data import columns as c
from trimtab.data.messages import text_or_messages, with_pictures
from trimtab.data.pictures import Album

_OTHER_PROMPTS = (*c.CHATS, "instruction")


class TaskReading:
    """Rows as tasks for the model to answer."""

    takes_text_files = False

    def __init__(self, columns: Mapping[str, str], *, needs_prompt: bool = True) -> None:
        """A user's environment may make its own prompt. A row without one is then a task with an empty prompt."""
        self._columns, self._needs_prompt = columns, needs_prompt
        self._layouts = c.KnownLayouts(columns, self._complete)
        self.column_hints = [columns["prompt"].strip().lower()] if "prompt" in columns else c.PROMPTS + _OTHER_PROMPTS

    def read(self, row: Row, name: str, album: Album) -> Task | str:
        layout = self._layouts.of(row)
        roles = {role: row[column] for role, column in layout.items()}
        if not (self._needs_prompt or isinstance(roles.get("prompt"), str | list | tuple)):
            return _unprompted(name, row, roles)
        prompt = read_prompt(row, layout["prompt"])
        roles["prompt"] = prompt = prompt and with_pictures(prompt, c.images_beside(row, layout), album)
        if isinstance(prompt, list) and prompt[-1]["role"] == "assistant":
            # A finished conversation: the model is to write its last turn.
            roles["prompt"] = text_or_messages(prompt[:-1], "prompt")
            roles.setdefault("answer", prompt[-1]["content"])
        if isinstance(verl := row.get("reward_model"), Mapping) and "ground_truth" in verl:
            roles["answer"] = roles["answer"] if "answer" in self._columns else verl["ground_truth"]
        if roles["prompt"] is None:
            return "an empty prompt" if self._needs_prompt else _unprompted(name, row, roles)
        return Task(name, roles["prompt"], row, roles)

    def _complete(self, row: Row, layout: c.Layout) -> c.Layout:
        if (prompt := layout.get("prompt") or prompt_column(row)) is None and self._needs_prompt:
            raise c.missing_column(row, "prompt", "prompt", c.other_algorithm(row, "rl"))
        answer = layout.get("answer") or next(filter(None, (c.find_column(row, name) for name in c.ANSWERS)), None)
        found = {role: column for role, column in {"prompt": prompt, "answer": answer}.items() if column}
        return layout | c.image_columns(row, layout) | found


def prompt_column(row: Row) -> str | None:
    if "reward_model" in row and "prompt" in row:
        return "prompt"
    return c.only_column(row, "prompt", c.PROMPTS, _OTHER_PROMPTS)


def read_prompt(row: Row, column: str) -> Prompt | None:
    name = column.strip().lower()
    prompt = text_or_messages(row[column], "prompt", is_chat=name in c.CHATS)
    if name == "instruction" and isinstance(prompt, str) and (extra := row.get(c.find_column(row, "input") or "")):
        return text_or_messages(f"{prompt}\n\n{extra}", "prompt")
    return prompt


def _unprompted(name: str, row: Row, roles: Row) -> Task:
    return Task(name, "", row, {role: value for role, value in roles.items() if role != "prompt"})
