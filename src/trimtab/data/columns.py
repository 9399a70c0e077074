"""Decides which column of a row has which role, such as `prompt` or `completion`, for RL, SFT and DPO."""

import re
import shlex
from collections.abc import Collection, Mapping
from itertools import combinations

from trimtab.data.errors import RowError
from trimtab.recipe.algorithm_specs import RowFormat
from trimtab.recipe.data import CONTEXT_ROLES

ColumnMap = dict[str, str]
"""The name of the column that has each role."""

# The names under which datasets usually store each role. Letter case and spacing do not matter.
CHAT_NAMES = ("messages", "conversations")
IMAGE_NAMES = ("image", "images")
_PROMPT_NAMES = ("prompt", "question", "problem")
_FALLBACK_PROMPT_NAMES = (*CHAT_NAMES, "instruction")
_ANSWER_NAMES = ("answer", "solution", "ground_truth", "output")
_COMPLETION_NAMES = ("completion", "response", *_ANSWER_NAMES)
_CHOSEN_NAMES = ("chosen", "chosen_messages", "chosen_response", "preferred_output")
_REJECTED_NAMES = ("rejected", "rejected_messages", "rejected_response", "non_preferred_output")
_OPTIONAL_ROLE_NAMES: dict[str, tuple[str, ...]] = {
    "id": ("id",),
    "system": ("system", "system_prompt"),
    "label": ("label", "kto_tag"),
    "history": ("history",),
    "tools": ("tools", "functions"),
    "chat_template_kwargs": ("chat_template_kwargs",),
    "enable_thinking": ("enable_thinking",),
}
_AMBIGUOUS_PROMPT_NAMES = {"query": ("response", *_REJECTED_NAMES), "input": ("output", *_REJECTED_NAMES)}
"""Each of these names means the prompt only if the row also has one of the columns listed for it."""
ANY_PROMPT_NAMES = (*_PROMPT_NAMES, *_FALLBACK_PROMPT_NAMES, "conversation")
CONTEXT_ROLE_BY_NAME = {
    name: role for role, names in _OPTIONAL_ROLE_NAMES.items() if role not in ("id", "label") for name in names
} | {name: name for name in IMAGE_NAMES}
"""The names that alone make a column part of the prompt, and their roles."""


def map_columns(
    columns: Collection[str], row_format: RowFormat, configured: Mapping[str, str], ignored: Collection[str]
) -> ColumnMap:
    """Find the column of each role. `configured` is `data.columns`, and an `ignored` column gets no other role.

    For RL and DPO the result may lack a prompt. Whether that is an error depends on the job and on the row's values.
    """
    if not all(isinstance(name, str) for name in columns):
        raise RowError("column names must be text.")
    given = {}
    for role, name in configured.items():
        if (column := _find(columns, name)) is None:
            raise missing_configured_column(columns, role, configured)
        given[role] = column
    visible = [column for column in columns if column.strip().lower() not in ignored or column in given.values()]
    mappers = {RowFormat.PROMPTS: _map_for_rl, RowFormat.EXAMPLES: _map_for_sft, RowFormat.PAIRS: _map_for_dpo}
    main = mappers[row_format](visible, given)

    # For RL, a column that is mapped to a reward's parameter may still be the id or the system prompt.
    exclusive_roles = ("prompt", "messages", "answer") if row_format == RowFormat.PROMPTS else main
    taken = {main.get(role) for role in exclusive_roles}
    free = [column for column in visible if column not in taken]
    names_by_role = _OPTIONAL_ROLE_NAMES.copy()
    if row_format == RowFormat.EXAMPLES:
        names_by_role["reasoning"] = ("reasoning_content",)
    if main.get("prompt", "").strip().lower() == "instruction":
        names_by_role["prompt_suffix"] = ("input",) if "context" in ignored else ("input", "context")
    optional = {role: column for role, names in names_by_role.items() if (column := _find(free, *names))}
    if given.keys().isdisjoint(IMAGE_NAMES):  # A table that joins two datasets may have both, and fill one per row.
        optional |= {
            role: column for role in IMAGE_NAMES if (column := _find(visible, role)) and column not in given.values()
        }
    return optional | main


def header_hints(row_format: RowFormat, configured: Mapping[str, str]) -> Collection[str]:
    """Return the lower-case column names by which the header of a CSV file or a worksheet is recognized."""
    usual: tuple[str, ...] = (*_PROMPT_NAMES, *_FALLBACK_PROMPT_NAMES)
    if row_format == RowFormat.PROMPTS:
        configured = {role: name for role, name in configured.items() if role in ("prompt", "messages")}
    elif row_format == RowFormat.EXAMPLES:
        usual = (*usual, "text", "response", "output")
    else:
        usual = (*_CHOSEN_NAMES, *_REJECTED_NAMES)
    return [name.strip().lower() for name in configured.values()] or usual


def one_line(name: str) -> str:
    """Return a column's name as it would be typed. A spreadsheet's header may hold line breaks and no-break spaces."""
    return re.sub(r"(\r\n|[^\S\r])+", " ", name.strip())


def fold_name(name: str) -> str:
    """Return the form in which column names are compared."""
    return one_line(name).lower()


def columns_named(columns: Collection[str], names: Collection[str]) -> list[str]:
    """Return the columns that have one of these names, in any letter case and spacing."""
    folded = set(map(fold_name, names))
    return [column for column in columns if fold_name(column) in folded]


def is_chat_column(column: str) -> bool:
    return column.strip().lower() in (*CHAT_NAMES, "conversation")


def missing_column(columns: Collection[str], role: str, hint: str = "", *, name: str | None = None) -> RowError:
    """Return the error for a role that has no column. `name` is the column that `data.columns` asks for."""
    problem = f'no "{name or role}" column (found: {", ".join(map(one_line, columns)) or "none"}).'
    return RowError(problem, remedy=f"Set data.columns.{role}. {hint}".rstrip(), unclear_role=role)


def missing_configured_column(columns: Collection[str], role: str, configured: Mapping[str, str]) -> RowError:
    """Return the error for a column that `data.columns` names, and the row lacks."""
    error = missing_column(columns, role, name=configured[role])
    if role == "prompt" and (suffix := _find(columns, configured.get("prompt_suffix", ""))):
        both = f"{shlex.quote(f'data.columns.prompt={suffix}')} data.columns.prompt_suffix=null"
        error.remedy = f'Add it, or name another in data.columns.prompt. To use "{suffix}" alone, set {both}.'
    elif role in CONTEXT_ROLES:
        error.remedy = f"Set data.columns.{role} to another column, or to null to go without it."
    return error


def suggest_algorithm(columns: Collection[str], row_format: RowFormat) -> str:
    """Return a sentence that names the algorithm which these columns suit, or "" if that reads `row_format`."""
    has_prompt = columns_named(columns, (*_PROMPT_NAMES, "instruction"))
    if columns_named(columns, (*_CHOSEN_NAMES, *CHAT_NAMES, "response")) and columns_named(columns, _REJECTED_NAMES):
        suited, algorithm = RowFormat.PAIRS, "dpo"
    elif columns_named(columns, ("text", *CHAT_NAMES)) or (has_prompt and columns_named(columns, _COMPLETION_NAMES)):
        suited, algorithm = RowFormat.EXAMPLES, "sft"
    elif has_prompt:
        suited, algorithm = RowFormat.PROMPTS, "grpo, with a reward"
    else:
        return ""
    return "" if suited == row_format else f"As they are, these rows suit algorithm.name: {algorithm}."


def refuse_two_prompt_roles(given: ColumnMap) -> None:
    """Refuse `data.columns` that would put one column in the prompt twice."""
    parts = [role for role in ("prompt", "messages", *CONTEXT_ROLES) if role in given]
    for first, second in combinations(parts, 2):
        if given[first] == given[second] and second != "messages":
            problem = f'the column "{given[first]}" is both the {first} and the {second}, so it would be there twice.'
            raise RowError(problem, remedy=f"Set data.columns.{second}=null, or give each role its own column.")


def _map_for_rl(columns: list[str], given: ColumnMap) -> ColumnMap:
    prompt = given.get("prompt") or given.get("messages") or _find_prompt(columns)
    is_ms_swift = "prompt" not in given and (prompt or "").strip().lower() == "query"
    answer_names = (*_ANSWER_NAMES, "response") if is_ms_swift else _ANSWER_NAMES
    found = {
        "prompt": prompt,
        "answer": given.get("answer") or _find(columns, *answer_names),
        "reward_model": None if "answer" in given else _find(columns, "reward_model"),
    }
    return {role: column for role, column in found.items() if column} | given


def _map_for_sft(columns: list[str], given: ColumnMap) -> ColumnMap:
    given = {"completion" if role == "answer" else role: column for role, column in given.items()}
    if "text" in given or "messages" in given:
        return given
    names_main_role = bool(given.keys() - {*CONTEXT_ROLES, "id", "label", "reasoning"})
    free = [column for column in columns if column not in given.values()]
    text = None if names_main_role else _find(columns, "text")
    prompt = given.get("prompt") or _find_only(free, "prompt", _PROMPT_NAMES, ["instruction"])
    chat = None if names_main_role and prompt else _find_only(free, "messages", CHAT_NAMES)
    completion = given.get("completion")
    if not (prompt or chat or text):
        prompt = _find_ambiguous_prompt([column for column in columns if column in free or column == completion])
        chat = None if prompt else _find(free, "conversation")
    if completion is None and (prompt or chat):
        completion = _find_only(free, "completion", ["completion"], _COMPLETION_NAMES)

    candidates = []
    if prompt and completion:
        candidates.append({"prompt": prompt, "completion": completion})
    if chat:
        candidates.append({"messages": chat, "completion": completion} if completion else {"messages": chat})
    # Alpaca's own file repeats each row, already formatted, as `text`.
    if text and not (completion and _find(columns, "instruction")):
        candidates.append({"text": text})
    if len(candidates) > 1:
        choices = (next(iter(candidate.items())) for candidate in candidates)
        keys = " or ".join(f"data.columns.{role}: {column}" for role, column in choices)
        problem = f"the row can be read in more than one way (columns: {', '.join(columns)})."
        raise RowError(problem, remedy=f"Set {keys}.")
    if candidates:
        return given | candidates[0]

    hint = suggest_algorithm(columns, RowFormat.EXAMPLES)
    if prompt or completion:
        raise missing_column(columns, "completion" if prompt else "prompt", hint)
    found = ", ".join(map(one_line, columns)) or "none"
    problem = f"SFT needs messages, text, or prompt and completion (found: {found})."
    remedy = f"Name yours in data.columns, under those roles. {hint}".rstrip()
    raise RowError(problem, remedy=remedy, unclear_role="prompt")


def _map_for_dpo(columns: list[str], given: ColumnMap) -> ColumnMap:
    rejected = given.get("rejected") or _find(columns, *_REJECTED_NAMES)
    chosen = given.get("chosen") or _find(columns, *_CHOSEN_NAMES)
    if rejected and not chosen:  # ms-swift makes a pair by adding a rejected answer to an SFT row.
        chosen = _find(columns, "response", "output", *CHAT_NAMES)
    if chosen is None or rejected is None:
        raise missing_column(columns, "rejected" if chosen else "chosen", suggest_algorithm(columns, RowFormat.PAIRS))
    pair = given | {"chosen": chosen, "rejected": rejected}
    free = [column for column in columns if column not in pair.values()]
    prompt = given.get("prompt") or _find_prompt([*free, "rejected"])
    return pair | {"prompt": prompt} if prompt else pair


def _find_prompt(columns: list[str]) -> str | None:
    if _find(columns, "reward_model") and (verl_prompt := _find(columns, "prompt")):
        return verl_prompt
    prompt = _find_only(columns, "prompt", _PROMPT_NAMES, _FALLBACK_PROMPT_NAMES, ["conversation"])
    return prompt or _find_ambiguous_prompt(columns)


def _find_ambiguous_prompt(columns: list[str]) -> str | None:
    names = [name for name, beside in _AMBIGUOUS_PROMPT_NAMES.items() if columns_named(columns, beside)]
    return _find(columns, *names)


def _find(columns: Collection[str], *names: str) -> str | None:
    """Return the column with the first of these names. An exact match wins over one that differs in case or spaces."""
    for name in names:
        matches = [name] if name in columns else columns_named(columns, [name])
        if len(matches) > 1:
            raise RowError(f"the columns {', '.join(matches)} differ only in case or spacing.", remedy="Rename one.")
        if matches:
            return matches[0]
    return None


def _find_only(columns: list[str], role: str, *name_sets: Collection[str]) -> str | None:
    """Return the column that the first matching set of names finds. Two columns from one set are an error."""
    for names in name_sets:
        matches = columns_named(columns, names)
        if len(matches) > 1:
            problem = f"the {role} could be {' or '.join(matches)} (columns: {', '.join(columns)})."
            raise RowError(problem, remedy=f"Set data.columns.{role}.", unclear_role=role)
        if matches:
            return matches[0]
    return None
