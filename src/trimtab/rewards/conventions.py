"""How a reward function is called. Its parameter names say whether it is ours, TRL's or verl's."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

from trimtab.core.errors import InputError, did_you_mean
from trimtab.core.records import Episode, Message, Task

_ABSENT: Any = object()


@dataclass(frozen=True)
class EpisodeView:
    """What a reward gets as `episode`."""

    messages: list[Message]
    tool_calls: list[Any]
    token_count: int
    finish_reason: str
    turn_tokens: list[int]


class Convention:
    """Ours: one completion a call, and the row's columns by name."""

    whole_groups = False
    nan_is_none = False
    supplied: tuple[str, ...] = ("completion", "episode")

    def __init__(self, signature: inspect.Signature, args: Mapping[str, Any], key: str) -> None:
        parameters = signature.parameters.values()
        if any(p.kind is p.POSITIONAL_ONLY for p in parameters):
            raise InputError(f"{key}: a reward is called by keyword. Remove the / from its parameters.")
        named = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
        self.names = [p.name for p in named]
        self.args = args
        self.takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters)
        self.required = [p.name for p in named if p.default is p.empty and p.name not in (*self.supplied, *args)]
        settable = [name for name in self.names if name not in self.supplied]
        for name in args:
            if name in self.supplied or not (self.takes_any or name in settable):
                remedy = did_you_mean(name, settable) if settable else "Remove it."
                raise InputError(f"{key}: args.{name} is not an argument that this reward takes. {remedy}")

    def missing(self, task: Task) -> str | None:
        """A parameter that this row cannot fill."""
        return next((name for name in self.required if self.column(task, name) is _ABSENT), None)

    def column(self, task: Task, name: str) -> Any:
        if name in task.roles:
            return task.roles[name]
        if name in task.row:
            return task.row[name]
        return next((value for column, value in task.row.items() if column.strip().lower() == name.lower()), _ABSENT)

    def arguments(self, episodes: Sequence[Episode], step: int, steps: int) -> dict[str, Any]:
        (episode,) = episodes
        view = EpisodeView(
            episode.messages,
            episode.tool_calls,
            len(episode.completion.ids),
            episode.finish_reason,
            episode.turn_tokens,
        )
        supplied = {"completion": episode.text, "episode": view}
        return self._columns(episode.task) | {n: v for n, v in supplied.items() if n in self.names} | dict(self.args)

    def advice(self, error: str, task: Task) -> str:
        """What to add to a failure's message, where the calling convention is its likely cause."""
        return ""

    def _columns(self, task: Task) -> dict[str, Any]:
        declared = {name: self.column(task, name) for name in self.names if name not in self.supplied}
        return (dict(task.row) if self.takes_any else {}) | {n: v for n, v in declared.items() if v is not _ABSENT}


class Verl(Convention):
    supplied = ("solution_str", "data_source", "extra_info")

    def column(self, task: Task, name: str) -> Any:
        return super().column(task, "answer" if name == "ground_truth" else name)

    def arguments(self, episodes: Sequence[Episode], step: int, steps: int) -> dict[str, Any]:
        (episode,) = episodes
        row = episode.task.row
        supplied = {
            "solution_str": episode.text,
            "data_source": row.get("data_source"),
            "ground_truth": episode.task.roles.get("answer"),
            "extra_info": dict(row.get("extra_info") or {}),
        }
        declared = {name: value for name, value in self._columns(episode.task).items() if name in self.names}
        return declared | {n: v for n, v in supplied.items() if self.takes_any or n in self.names} | dict(self.args)


class Trl(Convention):
    """A whole group a call, with every argument as a list. The caller adds `log_metric` and `log_extra`."""

    whole_groups = True
    nan_is_none = True
    supplied = ("prompts", "completions", "completion_ids", "trainer_state", "log_metric", "log_extra")

    def arguments(self, episodes: Sequence[Episode], step: int, steps: int) -> dict[str, Any]:
        task = episodes[0].task
        is_chat = not isinstance(task.prompt, str)
        supplied = {
            "prompts": [task.prompt] * len(episodes),
            "completions": [
                e.messages[e.turns[0].message if e.turns else -1 :] if is_chat else e.text for e in episodes
            ],
            "completion_ids": [e.completion.ids.tolist() for e in episodes],
            "trainer_state": SimpleNamespace(global_step=step, max_steps=steps),
            "log_metric": None,
            "log_extra": None,
        }
        columns = (dict(task.roles) if self.takes_any else {}) | self._columns(task)
        lists = {n: [v] * len(episodes) for n, v in columns.items() if n != "prompt" or n in self.names}
        return lists | {n: v for n, v in supplied.items() if self.takes_any or n in self.names} | dict(self.args)


def recognise(function: Callable[..., Any], args: Mapping[str, Any], key: str) -> Convention:
    try:
        signature = inspect.signature(function)
    except ValueError:
        raise InputError(f"{key}: its parameters cannot be read. Wrap it in a function of `completion`.") from None
    names = set(signature.parameters)
    if "solution_str" in names:
        return Verl(signature, args, key)
    if "completion" not in names and names & {"completions", "completion_ids", "prompts"}:
        return Trl(signature, args, key)
    return Convention(signature, args, key)
