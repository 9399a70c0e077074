"""Calling conventions: which arguments a reward function gets.

A function's parameter names show which trainer it was written for, so rewards from TRL, verl, OpenRLHF, slime and
ms-swift run unchanged. To support another trainer, add a subclass of `Convention` and a case to `convention_for`.
"""

import inspect
import re
from collections.abc import Callable, Mapping, Sequence, Set
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

from trimtab.core.errors import InputError, did_you_mean
from trimtab.core.records import Episode, Message, Task

_ABSENT: Any = object()
_ANSWER_NAMES = ("ground_truth", "ground_truths", "label", "labels")
"""Other trainers' names for the row's answer."""
_COMPLETION_NAMES = ("solution_str", "predict_str", "model_output", "response")
"""The names that verl's and slime's scoring functions give the completion."""
_TRL_NAMES = ("completions", "completion_ids", "prompts", "environments")


@dataclass(frozen=True)
class EpisodeView:
    """The part of an episode that a reward gets as its `episode` argument."""

    messages: list[Message]
    tool_calls: list[Any]
    token_count: int
    finish_reason: str
    turn_tokens: list[int]


class Convention:
    """trimtab's own convention: one completion per call, and the row's columns by name."""

    takes_groups = False
    nan_is_none = False
    reads_environments = False
    """Whether the function gets the episodes' instances of a class for TRL, which exist only in this process."""
    supplied: tuple[str, ...] = ("completion", "episode")
    """The parameters that the trainer fills. All others come from the row's columns or the reward's `args`."""

    def __init__(self, signature: inspect.Signature, args: Mapping[str, Any], key: str) -> None:
        parameters = signature.parameters.values()
        if any(p.kind is p.POSITIONAL_ONLY for p in parameters):
            raise InputError("a reward is called by keyword.", key=key, remedy="Remove the / from its parameters.")
        named = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
        self._args = args
        self._names = [p.name for p in named]
        self._column_names = [name for name in self._names if name not in self.supplied]
        self._without_default = [p.name for p in named if p.default is p.empty]
        self._required = [name for name in self._without_default if name not in (*self.supplied, *args)]
        self._has_kwargs = any(p.kind is p.VAR_KEYWORD for p in parameters)
        for name in args:
            if name in self.supplied or not (self._has_kwargs or name in self._column_names):
                remedy = did_you_mean(name, self._column_names) if self._column_names else "Remove it."
                raise InputError(f"args.{name} is not an argument that this reward takes.", key=key, remedy=remedy)

    @property
    def needs_environments(self) -> bool:
        return self.reads_environments and "environments" in self._without_default

    def accepts_role(self, role: str) -> bool:
        return self._has_kwargs or role in map(self._role, self._column_names)

    def missing_role(self, task: Task) -> str | None:
        """Return the role in `data.columns` of a required parameter that this row cannot fill, if there is one."""
        return next((self._role(name) for name in self._required if self._column(task, name) is _ABSENT), None)

    def arguments(self, episodes: Sequence[Episode], step: int, steps: int) -> dict[str, Any]:
        """Return the keyword arguments of one call. `episodes` has one item unless the function takes groups."""
        (episode,) = episodes
        tokens = len(episode.completion.ids)
        view = EpisodeView(episode.messages, episode.tool_calls, tokens, episode.finish_reason, episode.turn_tokens)
        supplied = {"completion": episode.text, "episode": view}
        return self._columns(episode.task) | {n: v for n, v in supplied.items() if n in self._names} | dict(self._args)

    def row_arguments(self, task: Task) -> dict[str, Any]:
        """Return the arguments that come from the row."""
        return self._columns(task)

    def advice(self, error: str, task: Task) -> str:
        """Return text to append to an error message, if the calling convention is the likely cause of the error."""
        return ""

    def _role(self, name: str) -> str:
        return name

    def _column(self, task: Task, name: str) -> Any:
        if name in task.roles:
            return task.roles[name]
        if name in task.row:
            return task.row[name]
        return next((value for column, value in task.row.items() if column.strip().lower() == name.lower()), _ABSENT)

    def _columns(self, task: Task) -> dict[str, Any]:
        """Return the columns that the function declares, and the whole row too if it has `**kwargs`."""
        declared = {name: value for name in self._column_names if (value := self._column(task, name)) is not _ABSENT}
        return dict(task.row) | declared if self._has_kwargs else declared

    def _accepted(self, supplied: Mapping[str, Any]) -> dict[str, Any]:
        return {name: value for name, value in supplied.items() if self._has_kwargs or name in self._names}


class FinalAnswerConvention(Convention):
    """The convention of built-in rewards that score a final answer. A completion that is all reasoning has none."""

    def arguments(self, episodes: Sequence[Episode], step: int, steps: int) -> dict[str, Any]:
        arguments = super().arguments(episodes, step, steps)
        return arguments | {"completion": ""} if episodes[0].is_all_reasoning else arguments


class _ForeignConvention(Convention):
    """The base of the conventions in which the row's answer has another name."""

    def _role(self, name: str) -> str:
        return "answer" if name in _ANSWER_NAMES else name

    def _column(self, task: Task, name: str) -> Any:
        if name not in _ANSWER_NAMES:
            return super()._column(task, name)
        aliases = ("answer", name) if name.startswith("ground_truth") else (name, "label", "answer")
        values = (Convention._column(self, task, alias) for alias in aliases)
        return next((value for value in values if value is not _ABSENT), _ABSENT)

    def _declared_columns(self, task: Task) -> dict[str, Any]:
        return {name: value for name, value in self._columns(task).items() if name in self._names}


class VerlConvention(_ForeignConvention):
    """verl's convention: one completion per call, with the row's `ground_truth` and `extra_info`."""

    supplied = (*_COMPLETION_NAMES, "data_source", "extra_info")

    def arguments(self, episodes: Sequence[Episode], step: int, steps: int) -> dict[str, Any]:
        (episode,) = episodes
        text = {next(name for name in _COMPLETION_NAMES if name in self._names): episode.text}
        return self._accepted(_verl_arguments(episode)) | self._declared_columns(episode.task) | text | dict(self._args)


class VerlBatchConvention(_ForeignConvention):
    """The convention of verl's batch reward manager: verl's arguments as lists, under plural names."""

    takes_groups = True
    supplied = ("solution_strs", "data_sources", "extra_infos")

    def arguments(self, episodes: Sequence[Episode], step: int, steps: int) -> dict[str, Any]:
        calls = [_verl_arguments(episode) | {"solution_str": episode.text} for episode in episodes]
        lists = {f"{name}s": [call[name] for call in calls] for name in calls[0]}
        columns = _repeated(self._declared_columns(episodes[0].task), len(episodes))
        return self._accepted(lists) | columns | dict(self._args)


class OpenRlhfConvention(_ForeignConvention):
    """OpenRLHF's convention: lists of prompts, labels and queries. A query is a prompt followed by its completion."""

    takes_groups = True
    supplied = ("queries", "prompts")

    def arguments(self, episodes: Sequence[Episode], step: int, steps: int) -> dict[str, Any]:
        task = episodes[0].task
        prompt = task.prompt if isinstance(task.prompt, str) else "".join(f"{m['content']}\n" for m in task.prompt)
        supplied = {"queries": [prompt + episode.text for episode in episodes], "prompts": [prompt] * len(episodes)}
        return _repeated(self._declared_columns(task), len(episodes)) | self._accepted(supplied) | dict(self._args)


class SlimeConvention(_ForeignConvention):
    """slime's convention: the reward's `args` as one namespace, and a `sample` or a group's `samples`."""

    supplied = ("args", "sample", "samples")

    def __init__(self, signature: inspect.Signature, args: Mapping[str, Any], key: str) -> None:
        super().__init__(signature, {}, key)
        self._args = args
        self.takes_groups = "samples" in self._names

    def arguments(self, episodes: Sequence[Episode], step: int, steps: int) -> dict[str, Any]:
        task = episodes[0].task
        label = self._column(task, "label")
        samples = [
            SimpleNamespace(
                prompt=task.prompt,
                response=episode.text,
                response_length=len(episode.completion.ids),
                label=None if label is _ABSENT else label,
                metadata=dict(task.row.get("metadata") or {}),
            )
            for episode in episodes
        ]
        supplied = {"samples": samples} if self.takes_groups else {"sample": samples[0]}
        return self._declared_columns(task) | supplied | {"args": SimpleNamespace(**self._args)}


class TrlConvention(Convention):
    """TRL's convention: a whole group per call, with every argument as a list."""

    takes_groups = True
    nan_is_none = True
    supplied: tuple[str, ...] = (*_TRL_NAMES, "trainer_state", "log_metric", "log_extra")

    def arguments(self, episodes: Sequence[Episode], step: int, steps: int) -> dict[str, Any]:
        task = episodes[0].task
        supplied = self._completion_arguments(episodes) | {
            "prompts": [_trl_prompt(episode) for episode in episodes],
            "trainer_state": SimpleNamespace(global_step=step, max_steps=steps),
            "log_metric": None,  # `RewardCall` fills in these two hooks, in the process that makes the call.
            "log_extra": None,
        }
        if self.reads_environments and episodes[0].environment is not None:
            supplied["environments"] = [episode.environment for episode in episodes]
        columns = (dict(task.roles) if self._has_kwargs else {}) | self._columns(task)
        if "prompt" not in self._names:
            columns.pop("prompt", None)
        return _repeated(columns, len(episodes)) | self._accepted(supplied) | dict(self._args)

    def advice(self, error: str, task: Task) -> str:
        if "KeyError: 'environments'" in error:
            return "\nA reward gets `environments` if it names that parameter, and env.use is a class for TRL."
        is_chat = not isinstance(_raw_prompt(task), str)
        if not is_chat and "string indices must be integers" in error:
            return (
                "\nThis reward reads each completion as chat messages, and as in TRL, it gets them only if the prompt "
                'is a chat. Write the prompt as [{"role": "user", "content": "..."}], in the rows or with data.map.'
            )
        if is_chat and re.search(r"'list' object has no attribute|got 'list'", error):
            return (
                "\nAs in TRL, a completion is a list of messages where the prompt is a chat. "
                'Read its text as completion[0]["content"], or make the prompt plain text.'
            )
        return ""

    def _column(self, task: Task, name: str) -> Any:
        """The rewards of TRL and open-r1 call the answer `solution`."""
        value = super()._column(task, name)
        return super()._column(task, "answer") if value is _ABSENT and name == "solution" else value

    def _completion_arguments(self, episodes: Sequence[Episode]) -> dict[str, Any]:
        is_chat = not isinstance(_trl_prompt(episodes[0]), str)
        completions = [e.messages[e.turns[0].message if e.turns else -1 :] if is_chat else e.text for e in episodes]
        return {"completions": completions, "completion_ids": [e.completion.ids.tolist() for e in episodes]}


class SwiftConvention(TrlConvention):
    """ms-swift's convention: like TRL's, but a completion is always text, and `messages` is the whole conversation."""

    supplied = (*TrlConvention.supplied, "messages", "response_token_ids", "finish_reason", "is_truncated")

    def advice(self, error: str, task: Task) -> str:
        return ""

    def _completion_arguments(self, episodes: Sequence[Episode]) -> dict[str, Any]:
        return {
            "completions": [episode.text for episode in episodes],
            "messages": [episode.messages for episode in episodes],
            "response_token_ids": [episode.completion.ids.tolist() for episode in episodes],
            "finish_reason": [episode.finish_reason for episode in episodes],
            "is_truncated": [episode.finish_reason == "length" for episode in episodes],
        }


def detect_convention(function: Callable[..., Any], args: Mapping[str, Any], key: str) -> Convention:
    try:
        signature = inspect.signature(function)
    except ValueError:
        remedy = "Wrap it in a function of `completion`."
        raise InputError("its parameters cannot be read.", key=key, remedy=remedy) from None
    convention = convention_for(signature.parameters.keys()) or Convention
    if convention is TrlConvention and is_swift_class(type(function)):
        convention = SwiftConvention
    detected = convention(signature, args, key)
    if isinstance(detected, TrlConvention):
        detected.reads_environments = "environments" in signature.parameters or _has_constant(function, "environments")
    return detected


def _has_constant(function: Any, text: str) -> bool:
    """Whether a function's code has this string, as it does if it reads that key of its `**kwargs`."""
    inner = inspect.unwrap(getattr(function, "func", function))
    codes = [getattr(inner if inspect.isroutine(inner) else type(inner).__call__, "__code__", None)]
    for code in codes:  # The list grows as it is read.
        constants = code.co_consts if code else ()
        if text in (constant for constant in constants if isinstance(constant, str)):
            return True
        codes += filter(inspect.iscode, constants)
    return False


def convention_for(names: Set[str]) -> type[Convention] | None:
    """Return the convention that has these parameter names, or None if none of them stands for the completion."""
    if "solution_str" in names:
        return VerlConvention
    if "completion" in names:
        return Convention
    if "solution_strs" in names:
        return VerlBatchConvention
    if "queries" in names and "completions" not in names:
        return OpenRlhfConvention
    if not names.isdisjoint(_TRL_NAMES):
        return TrlConvention
    if "episode" in names:
        return Convention
    if "args" in names and not names.isdisjoint(("sample", "samples")):
        return SlimeConvention
    return None if names.isdisjoint(_COMPLETION_NAMES) else VerlConvention


def is_swift_class(cls: Any) -> bool:
    return any(base.__name__ in ("ORM", "AsyncORM") for base in getattr(cls, "__mro__", ()))


def _repeated(columns: Mapping[str, Any], count: int) -> dict[str, Any]:
    return {name: [value] * count for name, value in columns.items()}


def _raw_prompt(task: Task) -> Any:
    """Return the prompt as its column has it. As in TRL, a `system` column does not turn text into a chat."""
    return task.roles.get("prompt", task.prompt)


def _trl_prompt(episode: Episode) -> Any:
    """With a class for TRL, the prompt is a chat that includes what `reset` returned."""
    if episode.environment is None:
        return _raw_prompt(episode.task)
    return episode.messages[: episode.turns[0].message]


def _verl_arguments(episode: Episode) -> dict[str, Any]:
    row = episode.task.row
    # For verl, the prompt is a turn, and so is each of the model's messages and each round of replies between them.
    extra = {"num_turns": 2 * max(1, len(episode.turns)), "rollout_reward_scores": {}}
    return {
        "data_source": row.get("data_source"),
        "ground_truth": episode.task.roles.get("answer"),
        "extra_info": dict(row.get("extra_info") or {}) | extra,
    }
