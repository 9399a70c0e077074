"""launch.sh. It finds its own folder, so an export can be moved."""

from collections.abc import Iterable
from pathlib import Path

from trimtab.export.trainers.files import write_text
from trimtab.export.trainers.job import ExportedJob
from trimtab.export.trainers.quoting import Live, shell_word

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
