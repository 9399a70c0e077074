"""An exported job's requirements.txt: what it imports, beyond the trainer itself."""

import ast
import sys
from collections.abc import Iterator
from importlib.metadata import packages_distributions
from pathlib import Path

from trimtab.export.trainers.files import write_text
from trimtab.recipe.schema import Recipe

_FOR_REWARDS = ("cloudpickle>=3", "numpy", "psutil>=6", "pydantic>=2.10", "ruamel.yaml>=0.18")
_FOR_BUILT_IN_REWARD = {"math": ("math-verify>=0.9",), "judge": ("openai>=2", "pillow>=11")}
_FOR_TRAIN_SCRIPT = ("datasets", "peft", "torch", "transformers", "trl")


def write_requirements(recipe: Recipe, folder: Path) -> None:
    """`folder` holds the rest of the job already."""
    needed = list(recipe.run.trackers)  # Each tracker is named after its package.
    if recipe.algorithm.samples:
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
