"""A run opened to be read: what it started from, and the trained weights of one of its steps."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, Field, ValidationError

from trimtab.core.errors import InputError, TrimtabError
from trimtab.recipe import fields as f
from trimtab.recipe.scalars import infer_types
from trimtab.recipe.schema import ChatConfig, SamplingConfig
from trimtab.recipe.variables import Secrets
from trimtab.recipe.yaml_io import read_recipe_tree
from trimtab.runs.folder import FormatError, RunFolder
from trimtab.runs.transactions import readable_run


class StoredTuning(BaseModel):
    method: Literal["lora", "qlora", "full"]
    dtype: Literal["float32", "bfloat16", "float16"]
    rank: f.Count | None = None
    alpha: float | None = None
    targets: f.StrList | None = None
    train_modules: f.StrList | None = None


class StoredSettings(BaseModel):
    """The part of a stored recipe that describes the result. Its rows and rewards may be long gone."""

    model: f.NonEmptyStr
    chat: ChatConfig = ChatConfig.model_construct()
    sampling: SamplingConfig = SamplingConfig.model_construct()
    tuning: StoredTuning


class _Whereabouts(BaseModel):
    dir: f.Folder = Field(alias="run.dir")
    trust_remote_code: bool


@dataclass(frozen=True, kw_only=True)
class SavedRun:
    folder: RunFolder
    tree: dict[str, Any]
    """The whole stored recipe, unchecked."""
    settings: StoredSettings
    step: int
    checkpoint: Path | None
    """The step's trainable parameters, in float32. None if only `saved` still holds them."""
    model_dir: Path | None
    """`model/`, if the run has ever finished. Its weights may be those of another step."""
    trust_remote_code: bool
    """Never taken from a run folder, which may be someone else's: only from a recipe that the user names."""
    warnings: tuple[str, ...] = ()
    """What was found damaged, and what is used in its place."""

    @property
    def secrets(self) -> Secrets:
        return Secrets.of(self.tree)

    @contextmanager
    def hiding_secrets(self) -> Iterator[None]:
        """No error from inside shows the value of a `${VARIABLE}`."""
        try:
            yield
        except TrimtabError as error:
            error.redact(self.secrets.hide)
            raise

    def untrusted_code_error(self, model: str) -> InputError:
        return InputError(
            f"{model} comes with its own code, and opening a run folder runs none. If you trust it, name a "
            f"recipe that sets trust_remote_code: true in place of the folder, such as {self.folder.path}/recipe.yaml."
        )

    def relocate_path(self, name: str) -> str:
        """A path from the stored recipe, followed to its new place if the whole project has been moved."""
        origin = str(self.tree["run"]["dir"])
        if not Path(name).is_absolute() or Path(name).exists() or Path(name).drive != Path(origin).drive:
            return name
        moved = os.path.normpath(self.folder.path / os.path.relpath(name, origin))
        return moved if Path(moved).exists() else name


def open_run(name: str, step: str | None = None, *, verify: bool = True) -> SavedRun:
    """Open a run without writing to it. `name` is its folder or recipe; `step` a number, `best`, or None for the last.

    Damaged weights are passed over, unless `verify` is off because the caller reads only the settings.
    """
    path, trusted = find_run(name)
    folder = _inspected(path)
    try:
        tree = folder.stored_recipe()
        settings = StoredSettings.model_validate(tree)
    except InputError:
        raise InputError(f"{path / 'recipe.yaml'} is missing or damaged. Restore it.") from None
    except ValidationError as error:
        raise InputError(f"{path / 'recipe.yaml'}: {_first_problem(error)}. Restore the file.") from None
    problems = []
    saved = folder.model if folder.has_model() else None
    if saved and verify and (problem := folder.find_model_damage()):
        problems.append(problem)
        saved = None
    sources = _weights_by_step(folder, with_model=saved is not None)
    number, checkpoint = _first_whole(folder, step, sources, problems, verify=verify)
    used = f"Step {number} is read from {checkpoint.parent if checkpoint else folder.model}."
    warnings = [f"{problem} {used}" for problem in problems]
    if folder.summary_problem:
        warnings.append(folder.summary_problem)
    return SavedRun(
        folder=folder,
        tree=tree,
        settings=settings,
        step=number,
        checkpoint=checkpoint,
        model_dir=saved,
        trust_remote_code=trusted,
        warnings=tuple(warnings),
    )


def find_run(name: str) -> tuple[Path, bool]:
    """The run folder, which may not exist yet, and whether the user trusts the code of its model."""
    path = Path(os.path.abspath(name))  # noqa: PTH100 (Path.absolute keeps "..")
    if os.path.isdir(path) and (name != "demo" or (path / "recipe.yaml").is_file()):  # noqa: PTH112 (never raises)
        return path, False
    if name != "demo" and not os.path.exists(path):  # noqa: PTH110 (Path.exists raises on a name that is too long)
        raise InputError(f"{name}: no such folder or file. Name a run folder, or the recipe that made it.")
    tree = read_recipe_tree(name, ())
    try:
        folder = tree["run"].get("dir") if isinstance(tree["run"], dict) else None
        trust = infer_types(tree.get("trust_remote_code")) or False
        given = _Whereabouts.model_validate({"run.dir": folder, "trust_remote_code": trust})
    except ValidationError as error:
        raise InputError(f"{name}: {_first_problem(error)}. Mend the recipe, or name the run folder.") from None
    is_stored = path.name == "recipe.yaml" and holds_run(path.parent)
    return path.parent if is_stored else Path(given.dir), given.trust_remote_code


def holds_run(path: Path) -> bool:
    """Whether a folder is a run's, even if its `summary.json` is lost."""
    folder = RunFolder(path)
    try:
        folder.inspect()
    except FormatError:
        raise
    except (InputError, OSError):
        return False
    return bool(folder.summary)


def _weights_by_step(folder: RunFolder, *, with_model: bool) -> dict[int, list[Path | None]]:
    """The places that hold each step's weights, the preferred one first. None stands for `model/`."""
    sources: dict[int, list[Path | None]] = {
        number: [folder.checkpoints.folder / f"step-{number:06}" / "weights.safetensors"]
        for number in folder.checkpoints.steps()
    }
    if with_model and isinstance(number := folder.summary.get("model_step"), int):
        sources.setdefault(number, []).append(None)
    return sources


def _first_whole(
    folder: RunFolder, step: str | None, sources: dict[int, list[Path | None]], problems: list[str], *, verify: bool
) -> tuple[int, Path | None]:
    """Choose the step and its source, and add those passed over to `problems`. Only the last step may be replaced."""
    try:
        chosen = _choose(step, sorted(sources), folder)
    except InputError as error:
        raise InputError(" ".join([*problems, str(error)])) from None
    for number in sorted(sources, reverse=True) if step is None else [chosen]:
        for file in sources[number]:
            if file is None or not verify:
                return number, file
            problem = folder.checkpoints.find_damage(number, "weights")
            if not problem and file.is_file():
                return number, file
            problems.append(problem or f"The checkpoint {file.parent} is damaged: {file.name} is missing.")
    raise InputError(f"{' '.join(problems)} Restore it{' or choose another --step' if step else ''}.")


def _inspected(path: Path) -> RunFolder:
    if holds_run(path):
        folder = RunFolder(path)
        folder.inspect()
        return readable_run(folder)
    if (path.parent / "summary.json").is_file():
        raise InputError(f"{path} is not a run folder. Did you mean {path.parent}?")
    raise InputError(f"{path} holds no summary.json of a trimtab run. Train first, or name the run's folder.")


def _choose(step: str | None, kept: list[int], folder: RunFolder) -> int:
    if not kept or folder.summary.get("restarting"):
        raise InputError(f"{folder.path} has no checkpoint and no finished model. Train until it has saved one.")
    choices = f"Kept steps: {', '.join(map(str, kept))}."
    if step is None:
        return kept[-1]
    if step == "best":
        number = folder.summary.get("best_step")
        if number is None:
            raise InputError(f"--step best: this run kept no best step, which needs run.keep_best. {choices}")
    elif step.isascii() and step.isdecimal() and len(step) < 20:
        number = int(step)
    else:
        raise InputError(f"--step: give a number or best, not {step!r}. {choices}")
    if number not in kept:
        raise InputError(f"--step {step}: {folder.path} has no checkpoint of step {number}. {choices}")
    return int(number)


def _first_problem(error: ValidationError) -> str:
    problem = error.errors()[0]
    return f"{'.'.join(map(str, problem['loc']))}: {problem['msg'].partition(' or instance of')[0]}"
