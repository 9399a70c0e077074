"""Opens a run read-only for `eval`, `chat` and `export`, and finds the trained weights of one of its steps."""

import os
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, Field, ValidationError

from trimtab.core.errors import InputError
from trimtab.recipe import fields as f
from trimtab.recipe.scalars import infer_types
from trimtab.recipe.schema import ChatConfig, SamplingConfig
from trimtab.recipe.variables import Secrets
from trimtab.recipe.yaml_io import read_recipe_tree
from trimtab.runs.folder import FormatError, RunFolder
from trimtab.runs.log import redact_errors
from trimtab.runs.transactions import readable_run


class StoredTuning(BaseModel):
    """The `tuning` section of a stored recipe, in which the method and the dtype are always set."""

    method: Literal["lora", "qlora", "full"]
    dtype: Literal["float32", "bfloat16", "float16"]
    rank: f.Count | None = None
    alpha: float | None = None
    targets: f.StrList | None = None
    train_modules: f.StrList | None = None


class StoredSettings(BaseModel):
    """The part of a stored recipe that describes the trained model. The rows and rewards may no longer exist."""

    model: f.NonEmptyStr
    chat: ChatConfig = ChatConfig.model_construct()
    sampling: SamplingConfig = SamplingConfig.model_construct()
    tuning: StoredTuning


class _RunLocation(BaseModel):
    dir: f.Folder = Field(alias="run.dir")
    trust_remote_code: bool


@dataclass(frozen=True, kw_only=True)
class SavedRun:
    """A run at one of its saved steps: its settings, and the files that hold that step's weights."""

    folder: RunFolder
    tree: dict[str, Any]
    """The whole stored recipe, not validated."""
    settings: StoredSettings
    step: int
    checkpoint: Path | None
    """The file with the step's trainable weights in float32, or None if only `model_dir` still has them."""
    model_dir: Path | None
    """`model/`, if the run has ever finished. It may hold the weights of another step."""
    named_by_folder: bool
    """Whether the user named the run's folder, which may be someone else's, and not a recipe."""
    trust_remote_code: bool
    """Taken only from a recipe that the user names, and never from a run folder."""
    warnings: tuple[str, ...] = ()
    """Which files are damaged, and what is used instead."""

    @property
    def secrets(self) -> Secrets:
        return Secrets.of(self.tree)

    def hiding_secrets(self) -> AbstractContextManager[None]:
        """Keep the recipe's secrets out of any error that leaves the block."""
        return redact_errors(self.secrets)

    def untrusted_code_error(self, model: str) -> InputError:
        return InputError(
            f"{model} comes with its own code, which trimtab does not run when you name a run folder.",
            remedy="If you trust it, name a recipe that sets trust_remote_code: true instead, such as "
            f"{self.folder.path}/recipe.yaml.",
        )

    def relocate_path(self, name: str) -> str:
        """Return a path of the stored recipe, at its new location if the whole project has been moved."""
        return path_after_move(name, str(self.tree["run"]["dir"]), self.folder.path)


def path_after_move(name: str, origin: str, folder: Path) -> str:
    """Return where a missing path is now, if it has moved along with the run that was in `origin`, now `folder`."""
    if not Path(name).is_absolute() or os.path.exists(name) or Path(name).drive != Path(origin).drive:  # noqa: PTH110
        return name
    moved = os.path.normpath(folder / os.path.relpath(name, origin))
    return moved if os.path.exists(moved) else name  # noqa: PTH110 (never raises)


def open_run(name: str, step: str | None = None, *, verify: bool = True) -> SavedRun:
    """Open a run without writing to it. `name` is its folder or recipe; `step` a number, `best`, or None for the last.

    Damaged weights are skipped, unless `verify` is off because the caller reads only the settings.
    """
    path, trust_remote_code = find_run(name)
    folder = _open_folder(path)
    try:
        tree = folder.stored_recipe()
        settings = StoredSettings.model_validate(tree)
    except InputError:
        raise InputError(f"{path / 'recipe.yaml'} is missing or damaged.", remedy="Restore it.") from None
    except ValidationError as error:
        raise InputError(f"{path / 'recipe.yaml'}: {_first_problem(error)}.", remedy="Restore the file.") from None
    problems = []
    model_dir = folder.model if folder.has_model() else None
    if model_dir and verify and (problem := folder.find_model_damage()):
        problems.append(problem)
        model_dir = None
    model_step = folder.summary.get("model_step") if model_dir else None
    number, checkpoint = _find_weights(folder, step, model_step, problems, verify=verify)
    source = checkpoint.parent if checkpoint else folder.model
    warnings = [f"{problem} Step {number} is read from {source}." for problem in problems]
    if folder.summary_problem:
        warnings.append(folder.summary_problem)
    return SavedRun(
        folder=folder,
        tree=tree,
        settings=settings,
        step=number,
        checkpoint=checkpoint,
        model_dir=model_dir,
        named_by_folder=os.path.isdir(name) and path.samefile(name),  # noqa: PTH112 (never raises)
        trust_remote_code=trust_remote_code,
        warnings=tuple(warnings),
    )


def find_run(name: str) -> tuple[Path, bool]:
    """Return the run folder that `name` leads to, which may not exist yet, and whether its model's code is trusted."""
    path = Path(os.path.abspath(name))  # noqa: PTH100 (Path.absolute keeps "..")
    if os.path.isdir(path) and (name != "demo" or (path / "recipe.yaml").is_file()):  # noqa: PTH112 (never raises)
        return path, False
    if name != "demo" and not os.path.exists(path):  # noqa: PTH110 (Path.exists raises on a name that is too long)
        raise InputError(f"{name}: no such folder or file.", remedy="Name a run folder, or the recipe that made it.")
    tree = read_recipe_tree(name, ())
    try:
        run_dir = tree["run"].get("dir") if isinstance(tree["run"], dict) else None
        trust = infer_types(tree.get("trust_remote_code")) or False
        location = _RunLocation.model_validate({"run.dir": run_dir, "trust_remote_code": trust})
    except ValidationError as error:
        remedy = "Fix the recipe, or name the run folder."
        raise InputError(f"{name}: {_first_problem(error)}.", remedy=remedy) from None
    is_stored_recipe = path.name == "recipe.yaml" and holds_run(path.parent)
    return path.parent if is_stored_recipe else Path(location.dir), location.trust_remote_code


def holds_run(path: Path) -> bool:
    """Whether a folder is a run's, even if its `summary.json` is lost."""
    try:
        return bool(RunFolder.open(path).summary)
    except FormatError:
        raise
    except (InputError, OSError):
        return False


def _open_folder(path: Path) -> RunFolder:
    if holds_run(path):
        return readable_run(RunFolder.open(path))
    if (path.parent / "summary.json").is_file():
        raise InputError(f"{path} is not a run folder.", remedy=f"Did you mean {path.parent}?")
    raise InputError(f"{path} holds no summary.json of a trimtab run.", remedy="Train first, or name the run's folder.")


def _find_weights(
    folder: RunFolder, step: str | None, model_step: int | None, problems: list[str], *, verify: bool
) -> tuple[int, Path | None]:
    """Return the step's number and its checkpoint's weights file, or None for `model/`, which holds `model_step`.

    Damaged checkpoints are added to `problems`. Only if no step was asked for may an earlier one be used instead.
    """
    checkpoints = folder.checkpoints.steps()
    kept = sorted({*checkpoints, model_step}) if isinstance(model_step, int) else checkpoints
    try:
        chosen = _parse_step(step, kept, folder)
    except InputError as error:
        raise InputError(" ".join([*problems, error.problem]), key=error.key, remedy=error.remedy) from None
    for number in reversed(kept) if step is None else [chosen]:
        if number in checkpoints:
            file = folder.checkpoints.path(number) / "weights.safetensors"
            if not verify or (not (damage := folder.checkpoints.find_damage(number, "weights")) and file.is_file()):
                return number, file
            problems.append(damage or f"The checkpoint {file.parent} is damaged: {file.name} is missing.")
        if number == model_step:
            return number, None
    raise InputError(" ".join(problems), remedy="Restore it or choose another --step." if step else "Restore it.")


def _parse_step(step: str | None, kept: list[int], folder: RunFolder) -> int:
    if not kept or folder.summary.get("restarting"):
        problem = f"{folder.path} has no checkpoint and no finished model."
        raise InputError(problem, remedy="Train until it has saved one.")
    choices = f"Kept steps: {', '.join(map(str, kept))}."
    if step is None:
        return kept[-1]
    if step == "best":
        if (number := folder.summary.get("best_step")) is None:
            raise InputError("this run kept no best step, which needs run.keep_best.", key="--step", remedy=choices)
    elif step.isascii() and step.isdecimal() and len(step) < 20:
        number = int(step)
    else:
        raise InputError(f"give a number or best, not {step!r}.", key="--step", remedy=choices)
    if number not in kept:
        raise InputError(f"{folder.path} has no checkpoint of step {number}.", key="--step", remedy=choices)
    return int(number)


def _first_problem(error: ValidationError) -> str:
    problem = error.errors()[0]
    return f"{'.'.join(map(str, problem['loc']))}: {problem['msg'].partition(' or instance of')[0]}"
