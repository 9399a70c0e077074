"""What is wrong with a recipe, as typed problems. Each has its key, the place where it was written, and a remedy."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from difflib import get_close_matches
from typing import Any

from pydantic import ValidationError

from trimtab.core.errors import InputError, did_you_mean
from trimtab.core.text import excerpt

KeyPath = tuple[str | int, ...]
"""The names and list indexes that lead to a value, such as `("reward", 0, "use")`."""

_EXAMPLES = {
    "model": "model: HuggingFaceTB/SmolLM2-135M-Instruct",
    "data": "data: {train: train.jsonl}",
    "data.train": "train: train.jsonl",
}


@dataclass(frozen=True)
class Mistake:
    """One thing that is wrong with a recipe. It prints as `place: key: problem remedy`."""

    key: str
    """The dotted key at fault. A validator gives it relative to what it validates, or leaves it empty."""
    problem: str
    remedy: str = ""
    removable: bool = False
    """Whether removing the key fixes it."""
    place: str = ""
    """Where the key was written, such as `job.yaml line 3` or `override`."""
    path: KeyPath = ()
    """The key in full, with the levels that a shorthand such as `reward: exact` leaves out."""

    def __str__(self) -> str:
        return ": ".join(filter(None, [self.place, self.key, f"{self.problem} {self.remedy}".rstrip()]))


class RecipeError(InputError):
    """An error in a recipe or an override. Its message starts with the `place` where that was written."""

    def __init__(self, problem: str, *, place: str = "", key: str | None = None, remedy: str | None = None) -> None:
        super().__init__(problem, key=key or None, remedy=remedy or None)
        self.place = place

    def __str__(self) -> str:
        return f"{self.place}: {super().__str__()}" if self.place else super().__str__()

    def redact(self, hide: Callable[[str], str]) -> None:
        super().redact(hide)
        self.place = hide(self.place)


class MistakesError(ValueError):
    """What the schema's validators raise, so that their mistakes pass through pydantic with their fields."""

    def __init__(self, *mistakes: Mistake) -> None:
        super().__init__(" ".join(map(str, mistakes)))
        self.mistakes = mistakes


def invalid(problem: str, remedy: str = "") -> MistakesError:
    """Return the error for the validator of a key whose value is wrong."""
    return MistakesError(Mistake("", problem, remedy))


def unused_key(key: str, problem: str, *, section: str = "") -> Mistake:
    """Return the mistake of setting a key that has no effect. `section` is where the key stands in a recipe."""
    dotted = f"{section}.{key}" if section else key
    return Mistake(key, problem, f"Remove it, or override it: {dotted}=null.", removable=True)


def as_error(mistakes: Sequence[Mistake]) -> RecipeError:
    """Return one error that reports all the mistakes."""
    if len(mistakes) > 1:
        return RecipeError("\n  ".join([f"The recipe has {len(mistakes)} problems:", *map(str, mistakes)]))
    (only,) = mistakes
    return RecipeError(only.problem, place=only.place, key=only.key, remedy=only.remedy)


def list_mistakes(error: ValidationError, given: Mapping[str, Any], keys: Sequence[str]) -> list[Mistake]:
    """Translate pydantic's errors. `given` is the recipe as it was written, and `keys` are all the valid keys."""
    details = error.errors()
    mistakes = []
    for detail in details:
        if detail["type"] == "too_short" and _has_inner_error(detail, details):
            continue  # A list whose only entry is wrong is also reported as too short.
        for mistake in _translate(detail, keys):
            path = (*detail["loc"], *filter(None, mistake.key.split(".")))
            place, key = _locate(given, path)
            mistakes.append(replace(mistake, key=key, place=place, path=path))
    return mistakes


def schema_key(path: KeyPath) -> str:
    """Return a path as a dotted key without list indexes, such as `reward.use`."""
    return ".".join(part for part in path if isinstance(part, str))


def _has_inner_error(detail: Any, details: list[Any]) -> bool:
    return any(other is not detail and other["loc"][: len(detail["loc"])] == detail["loc"] for other in details)


def _translate(detail: Any, keys: Sequence[str]) -> Sequence[Mistake]:
    key = schema_key(detail["loc"])
    match detail["type"]:
        case "value_error":
            error = detail["ctx"]["error"]
            return error.mistakes if isinstance(error, MistakesError) else [Mistake("", f"{error}.")]
        case "extra_forbidden":
            return [Mistake("", "unknown key.", _suggest_key(key, keys), removable=True)]
        case "missing":
            return [Mistake("", "missing.", f"Add it, as in `{_EXAMPLES[key]}`." if key in _EXAMPLES else "Add it.")]
        case "literal_error":
            choices = re.split(", | or ", detail["ctx"]["expected"].replace("'", ""))
            # A short word such as `gpu` is close to the wrong choice, `xpu`, so it gets the whole list.
            given = str(detail["input"])
            is_short = len(given) <= 3 and given.lower() not in choices
            remedy = f"Choose from: {', '.join(choices)}." if is_short else did_you_mean(given, choices)
            return [Mistake("", f"cannot be {_shown(detail)}.", remedy)]
        case "model_type":
            remedy = f"Its keys: {', '.join(_children(key, keys))}."
            return [Mistake("", f"must be a mapping, not {_shown(detail)}.", remedy)]
    expectation = detail["msg"].partition(", unable")[0].replace("Input should", "must").replace("Tuple", "the list")
    return [Mistake("", f"{expectation}, not {_shown(detail)}.")]


def _shown(detail: Any) -> str:
    return excerpt(repr(detail["input"]), 60)


def _suggest_key(key: str, keys: Sequence[str]) -> str:
    parent, _, name = key.rpartition(".")
    siblings = _children(parent, keys)
    if near := get_close_matches(name.lower(), siblings, n=1, cutoff=0.7):
        return f"Did you mean {parent}.{near[0]}?" if parent else f"Did you mean {near[0]}?"
    if elsewhere := [other for other in keys if other.rpartition(".")[2] == name]:
        return f"Did you mean {min(elsewhere, key=len)}?" + (" Write it nested, not dotted." if key in keys else "")
    return f"The keys here are: {', '.join(siblings)}."


def _children(parent: str, keys: Sequence[str]) -> list[str]:
    return [name for above, _, name in (key.rpartition(".") for key in keys) if above == parent]


def _locate(node: Any, path: KeyPath) -> tuple[str, str]:
    """Return where a key was written, and its dotted name without the levels that a shorthand left out."""
    origin, names = "", []
    for part in path:
        if isinstance(part, int) and not isinstance(node, list):
            continue
        if isinstance(node, str):
            break
        names.append(str(part))
        if isinstance(node, list) and isinstance(part, int) and part < len(node):
            node = node[part]
        elif isinstance(node, Mapping) and part in node:
            origin = getattr(next(key for key in node if key == part), "origin", origin)
            node = node[part]
        else:
            node = None
    return getattr(node, "origin", origin), ".".join(names)
