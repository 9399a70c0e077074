"""Which column of a row has which role, for RL, SFT and DPO."""

from collections.abc import Collection, Mapping

from trimtab.core.records import Row
from trimtab.data import columns as c
from trimtab.data.errors import RowError
from trimtab.recipe.algorithm_specs import RowFormat
from trimtab.recipe.data import CONTEXT_ROLES

_OTHER_PROMPTS = (*c.CHATS, "instruction")
_USUAL_COLUMNS = {
    "id": ("id",),
    "system": ("system", "system_prompt"),
    "label": ("label", "kto_tag"),
    "history": ("history",),
    "tools": ("tools", "functions"),
    "chat_template_kwargs": ("chat_template_kwargs",),
    "enable_thinking": ("enable_thinking",),
}
_USUAL_SFT_COLUMNS = {"reasoning": ("reasoning_content",)}
_WEAK_PROMPTS = {"query": ("response", *c.REJECTED), "input": ("output", *c.REJECTED)}
"""Names that mean the prompt only beside one of these other columns."""


def column_hints(row_format: RowFormat, named: Mapping[str, str]) -> Collection[str]:
    """Lower-case names of the columns that are looked for, by which a CSV file's header is found."""
    if row_format == RowFormat.PROMPTS:
        named = {role: name for role, name in named.items() if role in ("prompt", "messages")}
    usual = (*c.PROMPTS, *_OTHER_PROMPTS)
    by_kind = {
        RowFormat.PROMPTS: usual,
        RowFormat.EXAMPLES: (*usual, "text", "response", "output"),
        RowFormat.PAIRS: (*c.CHOSEN, *c.REJECTED),
    }
    return [name.strip().lower() for name in named.values()] or by_kind[row_format]


def find_layout(row: Row, row_format: RowFormat, named: Mapping[str, str], ignored: Collection[str]) -> c.Layout:
    """Return the column of each role. `named` is `data.columns`, and `ignored` columns get no other role.

    A layout for RL or DPO may lack a prompt. Whether that is an error depends on the job and on the row's values.
    """
    if not all(isinstance(name, str) for name in row):
        raise RowError("column names must be text.")
    given = {role: c.required_column(row, name, role) for role, name in named.items()}
    visible = {column: None for column in row if column.strip().lower() not in ignored or column in given.values()}
    layout = {RowFormat.PROMPTS: _rl_layout, RowFormat.EXAMPLES: _sft_layout, RowFormat.PAIRS: _dpo_layout}[row_format](
        visible, given
    )

    # For RL, a column that is named for a reward's parameter may still be the id or the system prompt.
    taken = {
        column
        for role, column in layout.items()
        if row_format != RowFormat.PROMPTS or role in ("prompt", "messages", "answer")
    }
    free = {column: None for column in visible if column not in taken}
    usual = _USUAL_COLUMNS | (_USUAL_SFT_COLUMNS if row_format == RowFormat.EXAMPLES else {})
    if layout.get("prompt", "").strip().lower() == "instruction":
        usual |= {"prompt_suffix": ("input",) if "context" in ignored else ("input", "context")}
    found = {role: column for role, names in usual.items() if (column := c.first_column(free, names))}
    return found | c.image_columns(visible, given) | layout


def _prompt_column(row: Row) -> str | None:
    if c.find_column(row, "reward_model") and (verl := c.find_column(row, "prompt")):
        return verl
    return c.only_column(row, "prompt", c.PROMPTS, _OTHER_PROMPTS, ["conversation"]) or _weak_prompt(row)


def _weak_prompt(row: Row) -> str | None:
    return c.first_column(row, [name for name, partners in _WEAK_PROMPTS.items() if c.columns_named(row, partners)])


def _rl_layout(row: Row, given: c.Layout) -> c.Layout:
    prompt = given.get("prompt") or given.get("messages") or _prompt_column(row)
    is_swift = "prompt" not in given and (prompt or "").strip().lower() == "query"
    found = {
        "prompt": prompt,
        "answer": given.get("answer") or c.first_column(row, (*c.ANSWERS, "response") if is_swift else c.ANSWERS),
        "reward_model": None if "answer" in given else c.find_column(row, "reward_model"),
    }
    return {role: column for role, column in found.items() if column} | given


def _sft_layout(row: Row, named: c.Layout) -> c.Layout:
    named = {"completion" if role == "answer" else role: column for role, column in named.items()}
    given = {role: column for role, column in named.items() if role not in (*CONTEXT_ROLES, "id", "label", "reasoning")}
    if "text" in given or "messages" in given:
        return named
    others = {column: None for column in row if column not in named.values()}
    text = None if given else c.find_column(row, "text")
    prompt = given.get("prompt") or c.only_column(others, "prompt", c.PROMPTS, ["instruction"])
    chat = None if given and prompt else c.only_column(others, "messages", c.CHATS)
    if not (prompt or chat or text):
        prompt = _weak_prompt({column: None for column in row if column in others or column == given.get("completion")})
        chat = None if prompt else c.find_column(others, "conversation")
    completion = given.get("completion")
    if completion is None and (prompt or chat):
        completion = c.only_column(others, "completion", c.COMPLETIONS[:1], c.COMPLETIONS)

    readings = []
    if prompt and completion:
        readings.append({"prompt": prompt, "completion": completion})
    if chat:
        readings.append({"messages": chat} | ({"completion": completion} if completion else {}))
    # Alpaca's own file repeats each row, ready formatted, as `text`.
    if text and not (completion and c.find_column(row, "instruction")):
        readings.append({"text": text})
    if len(readings) > 1:
        firsts = (next(iter(reading.items())) for reading in readings)
        keys = " or ".join(f"data.columns.{role}: {column}" for role, column in firsts)
        raise RowError(f"the row can be read in more than one way (columns: {', '.join(row)}). Set {keys}.")
    if readings:
        return named | readings[0]

    hint = c.other_algorithm(row, RowFormat.EXAMPLES)
    if prompt or completion:
        role = "completion" if prompt else "prompt"
        raise c.missing_column(row, role, role, hint)
    raise RowError(
        f"SFT needs messages, text, or prompt and completion (found: {', '.join(row) or 'none'}). "
        f"Name yours in data.columns, under those roles.{hint}"
    )


def _dpo_layout(row: Row, given: c.Layout) -> c.Layout:
    rejected = given.get("rejected") or c.first_column(row, c.REJECTED)
    chosen = given.get("chosen") or c.first_column(row, c.CHOSEN)
    if rejected and not chosen:  # ms-swift adds a rejected answer to a row for SFT.
        chosen = c.first_column(row, ("response", "output", *c.CHATS))
    if chosen is None or rejected is None:
        role = "rejected" if chosen else "chosen"
        raise c.missing_column(row, role, role, c.other_algorithm(row, RowFormat.PAIRS))
    layout = given | {"chosen": chosen, "rejected": rejected}
    others = {column: None for column in row if column not in layout.values()}
    prompt = given.get("prompt") or _prompt_column(others | {"rejected": None})
    return layout | ({"prompt": prompt} if prompt else {})
