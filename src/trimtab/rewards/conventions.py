"""How a reward function is called. Its parameter names say which trainer it was written for."""

import inspect
import re
from collections.abc import Callable, Mapping, Sequence, Set
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

from trimtab.core.errors import InputError, did_you_mean
from trimtab.core.records import Episode, Message, Task
from trimtab.recipe.user_code import load_function, user_traceback

_ABSENT: Any = object()
_ANSWER_NAMES = ("ground_truth", "ground_truths", "label", "labels")
"""What other trainers call the row's answer."""
_TEXT_NAMES = ("solution_str", "predict_str", "model_output", "response")
"""What verl's and slime's scoring functions call the completion."""
_TRL_NAMES = ("completions", "completion_ids", "prompts")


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

    takes_groups = False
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

    def role(self, name: str) -> str:
        """The role of `data.columns` that fills a parameter."""
        return name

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


class FinalAnswer(Convention):
    """The built-in rewards that score a final answer. A completion that never left its reasoning has none."""

    def arguments(self, episodes: Sequence[Episode], step: int, steps: int) -> dict[str, Any]:
        arguments = super().arguments(episodes, step, steps)
        return arguments | {"completion": ""} if episodes[0].is_all_reasoning else arguments


class _Foreign(Convention):
    """Another trainer's, in which the row's answer has another name."""

    def role(self, name: str) -> str:
        return "answer" if name in _ANSWER_NAMES else name

    def column(self, task: Task, name: str) -> Any:
        if name not in _ANSWER_NAMES:
            return super().column(task, name)
        names = ("answer", name) if name.startswith("ground_truth") else (name, "label", "answer")
        values = (Convention.column(self, task, each) for each in names)
        return next((value for value in values if value is not _ABSENT), _ABSENT)

    def _declared(self, task: Task) -> dict[str, Any]:
        return {name: value for name, value in self._columns(task).items() if name in self.names}

    def _wanted(self, supplied: Mapping[str, Any]) -> dict[str, Any]:
        return {name: value for name, value in supplied.items() if self.takes_any or name in self.names}


class Verl(_Foreign):
    """verl's: one completion a call, with the row's `ground_truth` and `extra_info`."""

    supplied = (*_TEXT_NAMES, "data_source", "extra_info")

    def arguments(self, episodes: Sequence[Episode], step: int, steps: int) -> dict[str, Any]:
        (episode,) = episodes
        text = {next(name for name in _TEXT_NAMES if name in self.names): episode.text}
        return self._wanted(_verl_arguments(episode)) | self._declared(episode.task) | text | dict(self.args)


class VerlBatch(_Foreign):
    """That of verl's batch reward manager: the same arguments as lists, under plural names."""

    takes_groups = True
    supplied = ("solution_strs", "data_sources", "extra_infos")

    def arguments(self, episodes: Sequence[Episode], step: int, steps: int) -> dict[str, Any]:
        each = [_verl_arguments(episode) | {"solution_str": episode.text} for episode in episodes]
        lists = {f"{name}s": [arguments[name] for arguments in each] for name in each[0]}
        columns = {name: [value] * len(episodes) for name, value in self._declared(episodes[0].task).items()}
        return self._wanted(lists) | columns | dict(self.args)


class OpenRlhf(_Foreign):
    """OpenRLHF's: lists of prompts, of labels, and of queries, each of which is a prompt followed by its completion."""

    takes_groups = True
    supplied = ("queries", "prompts")

    def arguments(self, episodes: Sequence[Episode], step: int, steps: int) -> dict[str, Any]:
        task = episodes[0].task
        prompt = task.prompt if isinstance(task.prompt, str) else "".join(f"{m['content']}\n" for m in task.prompt)
        supplied = {"queries": [prompt + episode.text for episode in episodes], "prompts": [prompt] * len(episodes)}
        columns = {name: [value] * len(episodes) for name, value in self._declared(task).items()}
        return columns | self._wanted(supplied) | dict(self.args)


class Slime(_Foreign):
    """slime's: `args`, which holds the reward's own here, and a `sample` or a group's `samples`."""

    supplied = ("args", "sample", "samples")

    def __init__(self, signature: inspect.Signature, args: Mapping[str, Any], key: str) -> None:
        super().__init__(signature, {}, key)
        self.args = args
        self.takes_groups = "samples" in self.names

    def arguments(self, episodes: Sequence[Episode], step: int, steps: int) -> dict[str, Any]:
        task = episodes[0].task
        label = self.column(task, "label")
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
        given = {"samples": samples} if self.takes_groups else {"sample": samples[0]}
        return self._declared(task) | given | {"args": SimpleNamespace(**self.args)}


class Trl(Convention):
    """TRL's: a whole group a call, with every argument as a list. The caller adds `log_metric` and `log_extra`."""

    takes_groups = True
    nan_is_none = True
    supplied: tuple[str, ...] = (*_TRL_NAMES, "trainer_state", "log_metric", "log_extra")

    def arguments(self, episodes: Sequence[Episode], step: int, steps: int) -> dict[str, Any]:
        task = episodes[0].task
        supplied = self._of_episodes(episodes) | {
            "prompts": [_own_prompt(task)] * len(episodes),
            "trainer_state": SimpleNamespace(global_step=step, max_steps=steps),
            "log_metric": None,
            "log_extra": None,
        }
        columns = (dict(task.roles) if self.takes_any else {}) | self._columns(task)
        lists = {n: [v] * len(episodes) for n, v in columns.items() if n != "prompt" or n in self.names}
        return lists | {n: v for n, v in supplied.items() if self.takes_any or n in self.names} | dict(self.args)

    def column(self, task: Task, name: str) -> Any:
        """TRL's own rewards, and open-r1's, call the answer `solution`."""
        value = super().column(task, name)
        return super().column(task, "answer") if value is _ABSENT and name == "solution" else value

    def advice(self, error: str, task: Task) -> str:
        if isinstance(_own_prompt(task), str) and "string indices must be integers" in error:
            return (
                "\nThis reward reads each completion as chat messages, and as in TRL, it gets them only if the prompt "
                'is a chat. Write the prompt as [{"role": "user", "content": "..."}], in the rows or with data.map.'
            )
        if not isinstance(_own_prompt(task), str) and re.search(r"'list' object has no attribute|got 'list'", error):
            return (
                "\nAs in TRL, a completion is a list of messages where the prompt is a chat. "
                'Read its text as completion[0]["content"], or make the prompt plain text.'
            )
        return ""

    def _of_episodes(self, episodes: Sequence[Episode]) -> dict[str, Any]:
        is_chat = not isinstance(_own_prompt(episodes[0].task), str)
        return {
            "completions": [
                e.messages[e.turns[0].message if e.turns else -1 :] if is_chat else e.text for e in episodes
            ],
            "completion_ids": [e.completion.ids.tolist() for e in episodes],
        }


class Swift(Trl):
    """ms-swift's: as TRL's, but a completion is always text, and `messages` is the whole conversation."""

    supplied = (*Trl.supplied, "messages", "response_token_ids", "finish_reason", "is_truncated")

    def advice(self, error: str, task: Task) -> str:
        return ""

    def _of_episodes(self, episodes: Sequence[Episode]) -> dict[str, Any]:
        return {
            "completions": [episode.text for episode in episodes],
            "messages": [episode.messages for episode in episodes],
            "response_token_ids": [episode.completion.ids.tolist() for episode in episodes],
            "finish_reason": [episode.finish_reason for episode in episodes],
            "is_truncated": [episode.finish_reason == "length" for episode in episodes],
        }


def _own_prompt(task: Task) -> Any:
    """The prompt as its column has it. A `system` column does not turn text into a chat, as in TRL."""
    return task.roles.get("prompt", task.prompt)


def recognize(function: Callable[..., Any], args: Mapping[str, Any], key: str) -> Convention:
    """Return the convention by which to call a function."""
    try:
        signature = inspect.signature(function)
    except ValueError:
        raise InputError(f"{key}: its parameters cannot be read. Wrap it in a function of `completion`.") from None
    kind = _convention_for(signature.parameters.keys()) or Convention
    return (Swift if kind is Trl and is_for_swift(type(function)) else kind)(signature, args, key)


def takes_completion(function: Callable[..., Any]) -> bool:
    """Whether a function has a parameter for the completion, under any convention."""
    return _convention_for(inspect.signature(function).parameters.keys()) is not None


def is_for_swift(kind: Any) -> bool:
    """Whether a class derives from one of ms-swift's base classes for rewards."""
    return any(base.__name__ in ("ORM", "AsyncORM") for base in getattr(kind, "__mro__", ()))


def _convention_for(names: Set[str]) -> type[Convention] | None:
    if "solution_str" in names:
        return Verl
    if "completion" in names:
        return Convention
    if "solution_strs" in names:
        return VerlBatch
    if "queries" in names and "completions" not in names:
        return OpenRlhf
    if not names.isdisjoint(_TRL_NAMES):
        return Trl
    if "episode" in names:
        return Convention
    if "args" in names and not names.isdisjoint(("sample", "samples")):
        return Slime
    return None if names.isdisjoint(_TEXT_NAMES) else Verl


def _verl_arguments(episode: Episode) -> dict[str, Any]:
    """verl counts the prompt as a turn, and each of the model's messages, and each round of replies between them."""
    row = episode.task.row
    added = {"num_turns": 2 * max(1, len(episode.turns)), "rollout_reward_scores": {}}
    return {
        "data_source": row.get("data_source"),
        "ground_truth": episode.task.roles.get("answer"),
        "extra_info": dict(row.get("extra_info") or {}) | added,
    }


def is_maker(named: Callable[..., Any]) -> bool:
    """Whether calling it with the recipe's `args` gives the reward function."""
    if isinstance(named, type):
        return True
    return getattr(named, "__name__", "").startswith(("get_", "make_")) and not takes_completion(named)


def make(maker: Callable[..., Any], args: Mapping[str, Any], key: str) -> Callable[..., Any]:
    # ms-swift's classes read their settings from one object.
    takes_settings = args and is_for_swift(maker) and "args" in inspect.signature(maker).parameters
    try:
        made = maker(args=SimpleNamespace(**args)) if takes_settings else maker(**args)
    except (Exception, SystemExit) as error:
        raise InputError(f"{key}: {maker.__name__} failed on the reward's args:\n{user_traceback(error)}") from None
    if not callable(made):
        raise InputError(f"{key}: {maker.__name__} has no `completion` parameter, and gave no function that has.")
    return made


class MadeInWorker:
    """A reward function that each worker process makes for itself, since what it holds may not pickle."""

    def __init__(self, use: str | Callable[..., Any], args: Mapping[str, Any], key: str) -> None:
        self._use, self._args, self._key = use, args, key

    def warm_up(self) -> None:
        maker = load_function(self._use, "reward") if isinstance(self._use, str) else self._use
        self._function = make(maker, self._args, self._key)

    def __call__(self, **arguments: Any) -> Any:
        return self._function(**arguments)
