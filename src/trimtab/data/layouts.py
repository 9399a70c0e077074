"""Finding the prompt and the answer in a row, whatever its columns are called."""

from collections.abc import Mapping

from trimtab.core.records import Prompt, Row, Task
from trimtab.data import columns as c
from trimtab.data.messages import text_or_messages

_OTHER_PROMPTS = (*c.CHATS, "instruction")


class TaskReading:
    """Rows as tasks for the model to answer."""

    takes_text_files = False

    def __init__(self, columns: Mapping[str, str]) -> None:
        self._columns = columns
        self._layouts = c.KnownLayouts(columns, _complete)
        self.column_hints = [columns["prompt"].strip().lower()] if "prompt" in columns else c.PROMPTS + _OTHER_PROMPTS

    def read(self, row: Row, name: str) -> Task | str:
        layout = self._layouts.of(row)
        roles = {role: row[column] for role, column in layout.items()}
        roles["prompt"] = prompt = read_prompt(row, layout["prompt"])
        if isinstance(prompt, list) and prompt[-1]["role"] == "assistant":
            # A finished conversation: the model is to write its last turn.
            roles["prompt"] = text_or_messages(prompt[:-1], "prompt")
            roles.setdefault("answer", prompt[-1]["content"])
        if isinstance(verl := row.get("reward_model"), Mapping) and "ground_truth" in verl:
            roles["answer"] = roles["answer"] if "answer" in self._columns else verl["ground_truth"]
        return "an empty prompt" if roles["prompt"] is None else Task(name, roles["prompt"], row, roles)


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


def _complete(row: Row, layout: c.Layout) -> c.Layout:
    if (prompt := layout.get("prompt") or prompt_column(row)) is None:
        raise c.missing_column(row, "prompt", "prompt", c.other_algorithm(row, "rl"))
    answer = layout.get("answer") or next(filter(None, (c.find_column(row, name) for name in c.ANSWERS)), None)
    return layout | {"prompt": prompt} | ({"answer": answer} if answer else {})
