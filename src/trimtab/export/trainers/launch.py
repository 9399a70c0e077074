"""launch.sh. It finds its own folder, so an export can be moved."""

import re
import shlex
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from trimtab.core.errors import InputError
from trimtab.export.trainers.files import write_text
from trimtab.export.trainers.job import ExportedJob

_VARIABLE = re.compile(r"\$\{([A-Za-z_]\w*)\}", re.ASCII)
_BARE = re.compile(r"(?!(?:true|false|null|inf|nan)\Z)[a-z][\w-]*", re.ASCII | re.IGNORECASE)

HYDRA_FUNCTION = r"""hydra() { printf "'%s'" "${1//\'/\\\'}"; }"""
"""Quotes, for Hydra, a value that is known only at launch."""


class Live(str):
    """Each `${VARIABLE}` in it is filled in where the job is launched."""


def shell_word(text: str) -> str:
    if "\0" in text:
        raise InputError(f"No command can take a NUL character, as in {text[:40]!r}. Remove it from the recipe.")
    if not isinstance(text, Live):
        return shlex.quote(text)
    pieces = enumerate(_VARIABLE.split(text))
    return "".join(f'"${{{piece}}}"' if number % 2 else shlex.quote(piece) for number, piece in pieces if piece)


def hydra_override(key: str, value: Any) -> str:
    """As a word of bash."""
    if isinstance(value, Live):
        return f'{shlex.quote(key)}="$(hydra {shell_word(value)})"'
    return shell_word(f"{key}={_hydra_value(value)}")


def for_omegaconf(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: for_omegaconf(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [for_omegaconf(item) for item in value]
    if isinstance(value, Live):
        pieces = enumerate(_VARIABLE.split(value))
        return "".join(f"${{oc.env:{piece}}}" if number % 2 else _inert(piece) for number, piece in pieces)
    return _inert(value) if isinstance(value, str) else value


def _hydra_value(value: Any) -> str:
    if isinstance(value, str):
        if _BARE.fullmatch(value):
            return value
        return "'" + re.sub(r"(\\*)('|\Z)", lambda found: 2 * found[1] + "\\'" * len(found[2]), _inert(value)) + "'"
    if isinstance(value, list | tuple):
        return f"[{','.join(map(_hydra_value, value))}]"
    if isinstance(value, Mapping):
        if odd := [key for key in value if not re.fullmatch(r"[A-Za-z_]\w*", str(key), re.ASCII)]:
            raise InputError(f"chat.template_args: Hydra cannot take a key such as {odd[0]!r}. Rename it.")
        return "{" + ",".join(f"{key}:{_hydra_value(item)}" for key, item in value.items()) + "}"
    return "null" if value is None else str(value).lower()


def _inert(text: str) -> str:
    """OmegaConf would read `${` as the start of a reference."""
    return re.sub(r"(\\*)\$\{", lambda found: 2 * found[1] + "\\${", str(text))


MODEL = Live("${JOB_MODEL}")
RAY = """if ! ray status >/dev/null 2>&1; then
    # Ray starts only with a token. This keeps one that exists, and a Ray too old for tokens lacks the command.
    ray get-auth-token --generate >/dev/null || true
    ray start --head --disable-usage-stats
fi"""

_START = """#!/usr/bin/env bash
set -euo pipefail
cd -- "$(dirname -- "${BASH_SOURCE[0]}")"
export JOB_DIR="$PWD"
export PYTHONPATH="$JOB_DIR${PYTHONPATH:+:$PYTHONPATH}"
"""


def here(name: str) -> Live:
    return Live(f"${{JOB_DIR}}/{name}")


def write_launch(folder: Path, lines: Iterable[str]) -> None:
    write_text(folder / "launch.sh", _START + "".join(f"{line}\n" for line in lines))


def write_arguments(folder: Path, words: Iterable[str], first: Iterable[str] = ()) -> None:
    lines = ["# The job's settings, which launch.sh reads.", *first, "ARGUMENTS=(", *(f"    {w}" for w in words), ")"]
    write_text(folder / "config.sh", "\n".join(lines) + "\n")


def find_model(job: ExportedJob, *, as_folder: bool = False) -> list[str]:
    """Sets JOB_MODEL. These trainers take no revision, so a pinned one is downloaded first."""
    recipe = job.recipe
    lines = [f'[ -n "${{JOB_MODEL:-}}" ] || JOB_MODEL={shell_word(Live(recipe.model))}']
    if (as_folder or recipe.revision) and not Path(recipe.model).is_absolute():
        revision = f" {shell_word(f'--revision={recipe.revision}')}" * bool(recipe.revision)
        lines += ['if [ ! -d "$JOB_MODEL" ]; then', f'    hf download "$JOB_MODEL"{revision} --local-dir model']
        lines += ['    JOB_MODEL="$JOB_DIR/model"', "fi"]
    return [*lines, "export JOB_MODEL"]
