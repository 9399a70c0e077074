"""Keeps a column of new rows out of a run's prompt if it would have a role that it did not have in training.

A spreadsheet's `system` column may hold "Windows", and must not replace the system prompt that the model has learned.
"""

import logging
from collections.abc import Collection, Iterable, Mapping

from trimtab.data.columns import ANY_PROMPT_NAMES, CONTEXT_ROLE_BY_NAME, IMAGE_NAMES, columns_named
from trimtab.data.unmapped_columns import PROMPT_PARTS

log = logging.getLogger(__name__)

ColumnRoles = dict[str, list[str]]
"""For each role, the columns that have had it in any row."""

MAIN_ROLES = ("prompt", "messages", "text")


class TrainedColumns:
    """The roles of the columns in a run's rows, after `data.map`. `roles` is None if they are not known."""

    def __init__(self, roles: ColumnRoles | None) -> None:
        self._roles = roles
        self._reported: set[str] = set()

    def visible(self, names: Collection[str], configured: Mapping[str, str], ignored: Iterable[str]) -> tuple[str, ...]:
        """Return the columns that may get a role, and warn once of each other. `configured` is `data.columns`."""
        trained = self._roles or {}
        settled = _lower([*configured.values(), *ignored, *(name for had in trained.values() for name in had)])
        new = [name for name in names if name.strip().lower() not in settled]
        if self._roles is None:
            for name in new:
                if (role := CONTEXT_ROLE_BY_NAME.get(name.strip().lower())) and role not in configured:
                    text = f"has the role {role} in the prompt, which it may not have had in training"
                    self._warn(name, f"{text}. To leave it out, set data.ignore=[{name}].")
            return tuple(names)
        strays = {name: role for name in new if (role := self._new_role(name, names, configured))}
        for name, role in strays.items():
            key = "chat.template_args.enable_thinking" if role == "enable_thinking" else f"data.columns.{role}={name}"
            self._warn(
                name, f"was not part of the prompt in training, so the model does not see it. To use it, set {key}."
            )
        return tuple(name for name in names if name not in strays)

    def new_parts(self, roles: ColumnRoles) -> list[str]:
        """Return the columns among `roles` that add a part to the prompt that it did not have in training."""
        parts = {*CONTEXT_ROLE_BY_NAME.values(), "prompt_suffix"} if self._roles is not None else set()
        return [name for role, names in roles.items() if role in parts and not self._had(role) for name in names]

    def _new_role(self, column: str, names: Collection[str], configured: Mapping[str, str]) -> str | None:
        """Return the role that the name of a new column suggests, unless it is safe to read it as any row is read."""
        name = column.strip().lower()
        if role := CONTEXT_ROLE_BY_NAME.get(name):
            return role if role in configured or not self._had(role) else None
        is_chosen = columns_named(names, _lower(configured[role] for role in MAIN_ROLES if role in configured))
        trained_prompts = _lower(name for role in MAIN_ROLES for name in (self._roles or {}).get(role, ()))
        if not is_chosen and not columns_named(names, trained_prompts):
            return None  # The rows are in another format, such as Alpaca's, whose columns make a whole prompt.
        if name in PROMPT_PARTS:
            return "prompt_suffix"
        return "prompt" if name in ANY_PROMPT_NAMES and not is_chosen else None

    def _had(self, role: str) -> bool:
        return any(name in (self._roles or {}) for name in (IMAGE_NAMES if role in IMAGE_NAMES else [role]))

    def _warn(self, column: str, text: str) -> None:
        if column not in self._reported:
            self._reported.add(column)
            log.warning('The column "%s" %s', column, text)


def _lower(names: Iterable[str]) -> set[str]:
    return {name.strip().lower() for name in names}
