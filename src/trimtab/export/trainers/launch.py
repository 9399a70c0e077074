"""Writes launch.sh and config.sh, and quotes values for bash, Hydra's overrides and OmegaConf's YAML.

The user's text always stays text. Variables are filled in only within an `Expandable` string.
"""

import re
import shlex
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from trimtab.core.errors import InputError
from trimtab.recipe.schema import Recipe
from trimtab.runs.files import write_atomically

_VARIABLE = re.compile(r"\$\{([A-Za-z_]\w*)\}", re.ASCII)
_BARE_WORD = re.compile(r"(?!(?:true|false|null|inf|nan)\Z)[a-z][\w-]*", re.ASCII | re.IGNORECASE)

HYDRA_FUNCTION = r"""hydra() { printf "'%s'" "${1//\'/\\\'}"; }"""
"""A bash function that quotes a value for Hydra, if that value is known only at launch."""


class Expandable(str):
    """A string in which each `${VARIABLE}` is filled in when the job is launched."""


def shell_word(text: str) -> str:
    if "\0" in text:
        problem = f"No command can take a NUL character, as in {text[:40]!r}."
        raise InputError(problem, remedy="Remove it from the recipe.")
    if not isinstance(text, Expandable):
        return shlex.quote(text)
    pieces = enumerate(_VARIABLE.split(text))
    return "".join(f'"${{{piece}}}"' if number % 2 else shlex.quote(piece) for number, piece in pieces if piece)


def hydra_override(key: str, value: Any) -> str:
    """Return a Hydra override as one word of bash."""
    if isinstance(value, Expandable):
        return f'{shlex.quote(key)}="$(hydra {shell_word(value)})"'
    return shell_word(f"{key}={_hydra_value(value)}")


def for_omegaconf(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: for_omegaconf(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [for_omegaconf(item) for item in value]
    if isinstance(value, Expandable):
        pieces = enumerate(_VARIABLE.split(value))
        return "".join(f"${{oc.env:{piece}}}" if number % 2 else _escape_refs(piece) for number, piece in pieces)
    return _escape_refs(value) if isinstance(value, str) else value


def _hydra_value(value: Any) -> str:
    if isinstance(value, str):
        if _BARE_WORD.fullmatch(value):
            return value
        # Backslashes are doubled only where they precede a quote, the closing one included.
        escaped = re.sub(r"\\+(?='|\Z)", r"\g<0>\g<0>", _escape_refs(value))
        return "'" + escaped.replace("'", "\\'") + "'"
    if isinstance(value, list | tuple):
        return f"[{','.join(map(_hydra_value, value))}]"
    if isinstance(value, Mapping):
        if invalid := [key for key in value if not re.fullmatch(r"[A-Za-z_]\w*", str(key), re.ASCII)]:
            problem = f"Hydra cannot take a key such as {invalid[0]!r}."
            raise InputError(problem, key="chat.template_args", remedy="Rename it.")
        return "{" + ",".join(f"{key}:{_hydra_value(item)}" for key, item in value.items()) + "}"
    return "null" if value is None else str(value).lower()


def _escape_refs(text: str) -> str:
    """Escape each `${`, which OmegaConf would read as the start of a reference."""
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", str(text))


MODEL = Expandable("${JOB_MODEL}")
START_RAY = """if ! ray status >/dev/null 2>&1; then
    # Ray starts only with a token. This keeps one that exists, and a Ray too old for tokens lacks the command.
    ray get-auth-token --generate >/dev/null || true
    ray start --head --disable-usage-stats
fi"""

_PREAMBLE = """#!/usr/bin/env bash
set -euo pipefail
cd -- "$(dirname -- "${BASH_SOURCE[0]}")"
export JOB_DIR="$PWD"
export PYTHONPATH="$JOB_DIR${PYTHONPATH:+:$PYTHONPATH}"
"""


def job_path(name: str) -> Expandable:
    """Return the path of an exported file. launch.sh finds its own folder, so that an export can be moved."""
    return Expandable(f"${{JOB_DIR}}/{name}")


def write_script(folder: Path, lines: Iterable[str]) -> None:
    write_atomically(folder / "launch.sh", _PREAMBLE + "".join(f"{line}\n" for line in lines))


def write_arguments(folder: Path, words: Iterable[str], setup: Iterable[str]) -> None:
    lines = ["# The job's settings, which launch.sh reads.", *setup]
    lines += ["ARGUMENTS=(", *(f"    {word}" for word in words), ")"]
    write_atomically(folder / "config.sh", "\n".join(lines) + "\n")


def model_lines(recipe: Recipe, *, as_folder: bool = False) -> list[str]:
    """Return the bash that sets JOB_MODEL. These trainers take no revision, so a pinned one is downloaded first."""
    lines = [f'[ -n "${{JOB_MODEL:-}}" ] || JOB_MODEL={shell_word(Expandable(recipe.model))}']
    if (as_folder or recipe.revision) and not Path(recipe.model).is_absolute():
        revision = f" {shell_word(f'--revision={recipe.revision}')}" if recipe.revision else ""
        lines += ['if [ ! -d "$JOB_MODEL" ]; then', f'    hf download "$JOB_MODEL"{revision} --local-dir model']
        lines += ['    JOB_MODEL="$JOB_DIR/model"', "fi"]
    return [*lines, "export JOB_MODEL"]
