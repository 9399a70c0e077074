"""The files of one run. Nothing here deletes a file that trimtab did not write. docs/runs.md describes each file."""

import json
import shutil
from collections.abc import Container, Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, Self, TypeGuard, Unpack, cast

from trimtab.core.errors import InputError
from trimtab.recipe.credentials import without_credentials
from trimtab.recipe.scalars import infer_types
from trimtab.recipe.yaml_io import dump_yaml, parse_yaml
from trimtab.runs.checkpoints import CHECKSUMS, Checkpoints, find_damage
from trimtab.runs.files import ImageStore, StepLog, fsync, to_json, write_atomically
from trimtab.runs.formats import Tree, current_format, migrate
from trimtab.runs.lock import LOCK_FILES
from trimtab.runs.summary import RunSummary
from trimtab.runs.trackers import remove_tracker_files

_SUMMARY_BACKUP = ".summary.json.copy"
_KEYS_THAT_CHANGE_EVERY_STEP = {"steps", "peak_bytes", "warnings"}
_LEFTOVERS = (".summary.json.partial", _SUMMARY_BACKUP, f".{_SUMMARY_BACKUP}.partial")
ALLOWED_IN_NEW_FOLDER = {*LOCK_FILES, *_LEFTOVERS, ".DS_Store", ".gitkeep", ".gitignore"}
OWN_SUBFOLDERS = ("model", "checkpoints", "images", "tensorboard", "wandb", "set-aside")
"""The folders that a run writes within its own. Any other folder there may hold another run."""


class FormatError(InputError):
    """A run folder's format number is newer than this release's, or is damaged."""


class RunFolder:
    """A run's folder: its summary, recipe, step logs, checkpoints and model."""

    def __init__(self, path: Path) -> None:
        self.point_at(path)

    @classmethod
    def open(cls, path: Path) -> Self:
        """Return the folder with its summary read."""
        folder = cls(path)
        folder.inspect()
        return folder

    def point_at(self, path: Path) -> None:
        """Read and write at `path` from now on. The summary is empty until `inspect` is called."""
        self.path = path
        self.model = path / "model"
        self.log = path / "train.log"
        self.checkpoints = Checkpoints(path / "checkpoints")
        self.images = ImageStore(path / "images")
        self.metrics = StepLog(path / "metrics.jsonl")
        self.evals = StepLog(path / "evals.jsonl")
        self.samples = StepLog(path / "samples.jsonl")
        self.eval_samples = StepLog(path / "eval_samples.jsonl")
        self.summary: RunSummary = {}
        self.summary_problem: str | None = None
        """The warning to show if `summary.json` was lost, and the summary had to be recovered."""
        self._backed_up: dict[str, Any] = {}

    def inspect(self) -> None:
        """Read the summary. Raises `InputError` if the folder has files but is not a run's."""
        content = self._read_json("summary.json")
        if summary := content if _is_summary(content) else self._recover_summary():
            self._check_format(summary["format"])
            self.summary = summary
            if summary.get("model_files") and summary.get("status") in ("finished", "stopped"):
                summary.setdefault("model_step", summary.get("steps"))  # The first release did not record it.
            if summary["format"] < current_format():
                with suppress(InputError):  # A run whose recipe is damaged can still be restarted.
                    self.stored_recipe()
        else:
            self._require_free()

    def refuse_models(self, paths: Iterable[Path]) -> None:
        """Raise `InputError` if one of the run's input models is in this folder, where training would replace it."""
        for path in paths:
            if path.is_absolute() and path.resolve().is_relative_to(self.path.resolve()):
                problem = f"{self.path} holds a model that this run starts from, {path}."
                raise InputError(problem, key="run.dir", remedy="Choose another folder.")

    def has_progress(self) -> bool:
        """Whether the folder holds a run that has trained at least one step."""
        has_metrics = self.metrics.path.is_file() and self.metrics.path.stat().st_size > 0
        has_result = has_metrics or bool(self.checkpoints.steps()) or self.has_model()
        return bool(self.summary) and not self.summary.get("restarting") and has_result

    def has_model(self) -> bool:
        return bool(self.model_files())

    def model_files(self) -> list[Path]:
        """Return the files in `model/` that this run wrote."""
        # The names are matched against what is there, so that a crafted summary cannot name a file outside `model/`.
        names: Container[str] = self.summary.get("model_files", ())
        listed = (path for path in self.model.rglob("*") if path.relative_to(self.model).as_posix() in names)
        return [path for path in listed if not path.is_dir()]

    def find_model_damage(self) -> str | None:
        """Say what is wrong with `model/`, if anything."""
        listed = () if (self.model / CHECKSUMS).is_file() else self.summary.get("model_files", ())
        missing = [name for name in listed if name != CHECKSUMS and not (self.model / str(name)).is_file()]
        problem = f"{missing[0]} is missing" if missing else find_damage(self.model)
        return problem and f"The model in {self.model} is damaged: {problem}."

    def stored_recipe(self) -> dict[str, Any]:
        """Read the run's recipe, and migrate it and the summary to the current format in memory."""
        path = self.path / "recipe.yaml"
        with suppress(OSError, ValueError, KeyError, TypeError, AttributeError):
            tree = infer_types(parse_yaml(path.read_text(encoding="utf-8-sig"), str(path), self.path))
            if tree["run"]["dir"] and tree["tuning"]["dtype"]:
                migrate(cast(Tree, self.summary), tree)  # An older format may have other keys.
                return dict(tree)
        problem = f"{path} is missing or damaged, so the run cannot resume."
        raise InputError(problem, remedy="Restore it, or use --restart.")

    def given_keys(self) -> list[str]:
        """Return the keys of the stored recipe that the user set. The rest are defaults from when the run began."""
        keys = self.summary.get("given_keys")
        return [str(key) for key in keys] if isinstance(keys, list) else []

    def stored_plan(self) -> dict[str, Any]:
        return self._read_json("plan.json")

    def clear(self) -> None:
        """Remove what trimtab wrote. `summary.json` stays until it is replaced, because it marks a run's folder."""
        if not self.summary:
            return
        self.update_summary(restarting=True)  # If a kill interrupts this, what is left must not be resumed.
        self.checkpoints.remove(self.checkpoints.steps())
        for path in self.model_files():
            path.unlink()
        with suppress(OSError):
            self.model.rmdir()
        for path in (*self._step_log_paths(), self.log):
            path.unlink(missing_ok=True)
        self.images.clear()
        remove_tracker_files(self.path)
        self.summary = {}

    def begin(
        self, step: int, recipe: Mapping[str, Any], plan: Mapping[str, Any], **summary: Unpack[RunSummary]
    ) -> None:
        """Write the summary, the recipe and the plan of a run that continues after `step`, and drop any later steps."""
        format_on_disk = self.summary.get("format", current_format())
        opening: RunSummary = {"format": format_on_disk, "status": "running", "steps": step}
        self.update_summary(**opening | summary)
        write_atomically(self.path / "recipe.yaml", dump_yaml(without_credentials(recipe)))
        write_atomically(self.path / "plan.json", to_json(plan, indent=2))
        if format_on_disk < current_format():  # Only now, or a kill could leave an old recipe under the new number.
            self.update_summary(format=current_format())
        self.truncate_logs(step)

    def update_summary(self, **changes: Unpack[RunSummary]) -> None:
        """Write `summary.json` with these changes. Its backup is rewritten only if more than the progress changed."""
        self.summary |= changes
        write_atomically(self.path / "summary.json", to_json(self.summary, indent=2))
        stable = {key: value for key, value in self.summary.items() if key not in _KEYS_THAT_CHANGE_EVERY_STEP}
        if stable != self._backed_up:
            write_atomically(self.path / _SUMMARY_BACKUP, to_json(self.summary, indent=2))
            self._backed_up = stable

    def truncate_logs(self, step: int) -> None:
        """Remove the steps after `step` from the step logs, because they are about to be run again."""
        self.metrics.truncate_after(step)
        self.samples.truncate_after(step)
        self.evals.drop_after(step)  # New `eval` settings score earlier steps again, so its lines may be out of order.
        if self.eval_samples.path.exists():
            self.eval_samples.drop_after(step)

    def fsync_logs(self) -> None:
        for path in filter(Path.is_file, self._step_log_paths()):
            fsync(path)

    def copy_logs(self, to: Path) -> None:
        """Copy the step logs with their images, the recipe and the plan to another folder."""
        for path in filter(Path.is_file, [*self._step_log_paths(), self.path / "recipe.yaml", self.path / "plan.json"]):
            fsync(Path(shutil.copyfile(path, to / path.name)))
        self.images.copy_to(to)

    def _require_free(self) -> None:
        """Raise `InputError` if a new run here would mix with the user's files, or with those of another run."""
        names = {path.name for path in self.path.iterdir()} if self.path.is_dir() else set()
        if others := sorted(names - ALLOWED_IN_NEW_FOLDER):
            problem = f"{self.path} holds other files ({', '.join(others[:3])}), and no summary.json of a trimtab run."
            raise InputError(problem, key="run.dir", remedy="Choose a new or empty folder.")
        for path in (self.path, *self.path.parents):
            if path.name in OWN_SUBFOLDERS and _is_summary(RunFolder(path.parent)._read_json("summary.json")):
                problem = f"{path} is where the run {path.parent.name} keeps its own files."
                raise InputError(problem, key="run.dir", remedy="Choose another folder.")

    def _step_log_paths(self) -> list[Path]:
        return [self.metrics.path, self.evals.path, self.samples.path, self.eval_samples.path]

    def _recover_summary(self) -> RunSummary:
        """Return the backup of a lost summary, or else just enough to open the checkpoints. Empty if this is no run."""
        if not (self.path / "recipe.yaml").is_file():
            return {}
        lost = f"{self.path / 'summary.json'} is missing or damaged"
        if _is_summary(backup := self._read_json(_SUMMARY_BACKUP)):
            self.summary_problem = f"{lost}, so its backup copy is used."
            return backup
        if any(self.checkpoints.folder.glob("step-*/weights.safetensors")):
            self.summary_problem = f"{lost}, so the model and rows cannot be checked against those of the run."
            return {"format": 1, "versions": {"trimtab": None}}
        return {}

    def _check_format(self, number: object) -> None:
        if type(number) is not int or number < 1:
            problem = f"{self.path / 'summary.json'} is damaged: its format is not a positive integer."
            raise FormatError(problem, remedy="Restore it.")
        if number > current_format():
            raise FormatError(f"{self.path} was written by a newer trimtab.", remedy="Upgrade trimtab to open it.")

    def _read_json(self, name: str) -> dict[str, Any]:
        with suppress(OSError, ValueError):
            if isinstance(content := json.loads((self.path / name).read_bytes()), dict):
                return content
        return {}


def _is_summary(content: Mapping[str, Any]) -> TypeGuard[RunSummary]:
    return "format" in content and isinstance(content.get("versions"), dict) and "trimtab" in content["versions"]
