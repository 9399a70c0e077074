"""What a built-in reward that is a class is made from."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from trimtab.core.errors import InputError, did_you_mean


@dataclass(frozen=True, repr=False)
class Setup:
    key: str
    args: Mapping[str, Any]
    written_args: Mapping[str, Any]
    """As the recipe has them, with `${VARIABLE}` unexpanded."""
    time_limit: float
    max_new_tokens: int | None

    def error(self, name: str, problem: str) -> InputError:
        return InputError(f"{self.key}: args.{name} {problem}")

    def allow_only(self, names: Sequence[str]) -> None:
        for name in self.args:
            if name not in names:
                raise self.error(name, f"is not an argument that this reward takes. {did_you_mean(name, names)}")
