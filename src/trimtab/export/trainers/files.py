"""The files that exports share: rows, the rewards with all that they need to run, and the README."""

import ast
import json
import shutil
import sys
import zipfile
from collections.abc import Iterable, Iterator, Mapping
from importlib.metadata import packages_distributions
from pathlib import Path
from typing import Any

from trimtab.export.trainers.compatibility import CompatibilityReport
from trimtab.export.trainers.job import ExportedJob, ExternalTrainer
from trimtab.recipe.credentials import without_credentials
from trimtab.recipe.registry import REWARDS
from trimtab.recipe.schema import Recipe
from trimtab.recipe.user_code import read_user_file
from trimtab.recipe.variables import expand_variables

_SOURCE = Path(__file__).parents[2]
_CARRIED = (
    *("__init__.py", "core/*.py", "recipe/*.py", "rewards/*.py"),
    *("export/__init__.py", "export/trainers/__init__.py", "export/trainers/scoring.py"),
)


def write_text(path: Path, text: str) -> None:
    path.parent.mkdir(exist_ok=True)
    path.write_text(text, encoding="utf-8", newline="\n")


def write_json(path: Path, content: Mapping[str, Any]) -> None:
    write_text(path, json.dumps(content, indent=2) + "\n")


def write_rows(path: Path, rows: Iterable[Mapping[str, Any]]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w", encoding="ascii", newline="\n") as file:
        file.writelines(json.dumps(row) + "\n" for row in rows)


def parts(job: ExportedJob) -> tuple[str, ...]:
    return ("train", "eval") if job.evaluates else ("train",)


def copy_wrapper(name: str, path: Path) -> None:
    shutil.copyfile(Path(__file__).with_name("wrappers") / name, path)


def write_rewards(job: ExportedJob, folder: Path, wrapper: str, *, scales_for_leave_one_out: bool = True) -> None:
    """Leaving one out of a group's mean is the same as centring, after rewards are multiplied by G / (G − 1)."""
    recipe, algorithm = job.recipe, job.recipe.algorithm
    homes: dict[Path, str] = {}
    entries = [
        entry.model_dump(exclude_defaults=True) | {"use": _copied(expand_variables(entry.use, "reward"), folder, homes)}
        for entry in recipe.reward
    ]
    is_scaled = scales_for_leave_one_out and algorithm.advantage == "leave_one_out"
    settings = {
        "rewards": without_credentials({"reward": entries})["reward"],
        "max_new_tokens": recipe.sampling.max_new_tokens,
        "overlong_penalty": algorithm.overlong_penalty or 0.0,
        "scale": algorithm.group_size / (algorithm.group_size - 1) if is_scaled else 1.0,
        "steps": job.steps,
        "failures_allowed": algorithm.rows_per_step * algorithm.group_size,
    }
    write_json(folder / "rewards.json", settings)
    copy_wrapper(wrapper, folder / "trimtab_reward.py")
    with zipfile.ZipFile(folder / "trimtab.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        for path in sorted(path for pattern in _CARRIED for path in _SOURCE.glob(pattern)):
            archive.writestr(zipfile.ZipInfo(path.relative_to(_SOURCE.parent).as_posix()), path.read_bytes())


def write_readme(
    job: ExportedJob, trainer: ExternalTrainer, review: CompatibilityReport, folder: Path, usage: Iterable[str]
) -> None:
    lines = [f"# {job.name}, for {trainer.name}", ""]
    lines += [f"Exported by trimtab for {trainer.name} {trainer.version}. Layout: {job.layout}.", "", trainer.needs, ""]
    lines += ["```sh", *usage, "```", ""]
    lines += ["Checkpoints go to `output/`, and the same command resumes. Set `JOB_MODEL` if the model is elsewhere."]
    lines += ["The rewards need Python 3.11 or later."] * bool(job.prompts)
    for title, facts in {"Changes to what is learned": review.changes, "Other differences": review.notes}.items():
        lines += ["", f"## {title}", "", *(f"- {fact}" for fact in facts)] if facts else []
    write_text(folder / "README.md", "\n".join(lines) + "\n")


def _copied(use: str, folder: Path, homes: dict[Path, str]) -> str:
    """A reward's file goes into the export, with the modules beside it that it imports."""
    if use in REWARDS:
        return use
    name, _, function = use.rpartition(":")
    file = read_user_file(Path(name).absolute())
    home = homes.setdefault(file.root, "reward_code" + f"_{len(homes) + 1}" * bool(homes))
    for source in (file.source, *file.modules.values()):
        copy = folder / home / source.path.relative_to(file.root)
        copy.parent.mkdir(parents=True, exist_ok=True)
        copy.write_bytes(source.text)
    return f"{home}/{file.source.path.relative_to(file.root).as_posix()}:{function}"


_FOR_REWARDS = ("cloudpickle>=3", "numpy", "psutil>=6", "pydantic>=2.10", "ruamel.yaml>=0.18")
_FOR_BUILT_IN_REWARD = {"math": ("math-verify>=0.9",), "judge": ("openai>=2", "pillow>=11")}
_FOR_TRAIN_SCRIPT = ("datasets", "peft", "torch", "transformers", "trl")


def write_requirements(recipe: Recipe, folder: Path) -> None:
    """`folder` holds the rest of the job already."""
    needed = list(recipe.run.trackers)  # Each tracker is named after its package.
    if recipe.algorithm.uses_rollouts:
        needed += _FOR_REWARDS
        needed += [package for entry in recipe.reward for package in _FOR_BUILT_IN_REWARD.get(entry.use, ())]
        needed += _imported_by_reward_files(folder)
    if (folder / "train.py").is_file():
        needed += _FOR_TRAIN_SCRIPT
    if recipe.tuning.method == "qlora" or recipe.optimizer.name == "adamw_8bit":
        needed.append("bitsandbytes")
    write_text(folder / "requirements.txt", "".join(f"{package}\n" for package in sorted(set(needed))))


def _imported_by_reward_files(folder: Path) -> list[str]:
    """The packages installed here that the user's code imports, under the names that pip knows them by."""
    files = list(folder.glob("reward_code*/**/*.py"))
    local = {Path(part).stem for file in files for part in file.relative_to(folder).parts}
    modules = {name for file in files for name in _absolute_imports(file)} - local - sys.stdlib_module_names
    modules.discard("trimtab")  # The job carries it.
    installed = packages_distributions() if modules else {}
    return [package for module in modules for package in installed.get(module, ())]


def _absolute_imports(file: Path) -> Iterator[str]:
    try:
        tree = ast.parse(file.read_bytes())
    except SyntaxError:  # A module that is never imported may be broken, and the reward still works.
        return
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            yield node.module.partition(".")[0]
