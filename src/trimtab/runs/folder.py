"""The files of one run, and the care not to touch anyone else's."""

import json
import shutil
from collections.abc import Container, Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeGuard, Unpack, cast

from trimtab.core.errors import InputError
from trimtab.recipe.credentials import without_credentials
from trimtab.recipe.scalars import infer_types
from trimtab.recipe.yaml_io import dump_yaml, parse_yaml
from trimtab.runs.checkpoints import Checkpoints
from trimtab.runs.checksums import CHECKSUMS, find_damage
from trimtab.runs.files import ImageStore, StepLog, fsync, to_json, write_atomically
from trimtab.runs.formats import Tree, current_format, migrate
from trimtab.runs.lock import LOCK_FILES
from trimtab.runs.summary import RunSummary
from trimtab.runs.trackers import remove_tracker_files

_SUMMARY_COPY = ".summary.json.copy"
_CHANGES_EVERY_STEP = {"steps", "peak_bytes", "warnings"}


class FormatError(InputError):
    """A run folder's format is newer than this release's, or is not a format at all."""


class RunFolder:
    """A run's folder: its summary, recipe, records, checkpoints and model."""

    def __init__(self, path: Path) -> None:
        self.point_at(path)

    def point_at(self, path: Path) -> None:
        """Read and write at `path` from now on. The summary is empty until `inspect` is called."""
        self.path = path
        self.model = path / "model"
        self.log = path / "train.log"
        self.checkpoints = Checkpoints(path / "checkpoints")
        self.images = ImageStore(path / "images")
        self.metrics, self.evals, self.samples = (StepLog(path / f"{n}.jsonl") for n in ("metrics", "evals", "samples"))
        self.summary: RunSummary = {}
        self.summary_problem: str | None = None
        """What to tell the user, if `summary.json` was lost and the summary had to be recovered."""
        self._copied: dict[str, Any] = {}

    def inspect(self) -> None:
        """Read the summary, and refuse a folder that is not a run's."""
        content = self._read_json("summary.json")
        summary = content if _is_summary(content) else self._recovered_summary()
        if summary:
            self._check_format(summary["format"])
            self.summary = summary
            if summary.get("model_files") and summary.get("status") in ("finished", "stopped"):
                summary.setdefault("model_step", summary.get("steps"))  # The first release did not record it.
            if summary["format"] < current_format():
                with suppress(InputError):  # A run whose recipe is damaged can still be restarted.
                    self.stored_recipe()
        elif self.path.is_dir():
            harmless = {*LOCK_FILES, ".summary.json.partial", ".DS_Store", ".gitkeep", ".gitignore"}
            harmless |= {_SUMMARY_COPY, f".{_SUMMARY_COPY}.partial"}
            if others := sorted(path.name for path in self.path.iterdir() if path.name not in harmless):
                raise InputError(
                    f"run.dir: {self.path} holds other files ({', '.join(others[:3])}), and no summary.json of a "
                    "trimtab run. Choose a new or empty folder."
                )

    def refuse_models(self, paths: Iterable[Path]) -> None:
        """Training, or `--restart`, would replace a model that the run itself needs."""
        for path in paths:
            if path.is_absolute() and path.resolve().is_relative_to(self.path.resolve()):
                raise InputError(
                    f"run.dir: {self.path} holds a model that this run starts from, {path}. Choose another."
                )

    def has_progress(self) -> bool:
        trained = self.metrics.path.is_file() and self.metrics.path.stat().st_size > 0
        has_result = trained or bool(self.checkpoints.steps()) or self.has_model()
        return bool(self.summary) and not self.summary.get("restarting") and has_result

    def has_model(self) -> bool:
        """Whether `model/` holds any file that this run wrote."""
        return bool(self.model_files(self.summary.get("model_files", ())))

    def find_model_damage(self) -> str | None:
        """Say what is wrong with `model/`, if anything."""
        listed = () if (self.model / CHECKSUMS).is_file() else self.summary.get("model_files", ())
        missing = [name for name in listed if name != CHECKSUMS and not (self.model / str(name)).is_file()]
        problem = f"{missing[0]} is missing" if missing else find_damage(self.model)
        return problem and f"The model in {self.model} is damaged: {problem}."

    def stored_recipe(self) -> dict[str, Any]:
        """Read the run's recipe, and bring it and the summary up to the current format, in memory."""
        path = self.path / "recipe.yaml"
        try:
            tree = infer_types(parse_yaml(path.read_text(encoding="utf-8-sig"), str(path), self.path))
            if tree["run"]["dir"] and tree["tuning"]["dtype"]:
                migrate(cast(Tree, self.summary), tree)  # An older format may have other keys.
                return dict(tree)
        except (OSError, ValueError, KeyError, TypeError, AttributeError):
            pass
        raise InputError(f"{path} is missing or damaged, so the run cannot resume. Restore it, or use --restart.")

    def given_keys(self) -> list[str]:
        """The keys of the stored recipe that the user set. The others are defaults of the release that began it."""
        keys = self.summary.get("given_keys")
        return [str(key) for key in keys] if isinstance(keys, list) else []

    def stored_plan(self) -> dict[str, Any]:
        return self._read_json("plan.json")

    def clear(self) -> None:
        """Remove what trimtab wrote. The summary stays until it is replaced, since it marks the folder as ours."""
        if not self.summary:
            return
        self.update_summary(restarting=True)  # If this is cut short, what is left must not be resumed.
        self.checkpoints.remove(self.checkpoints.steps())
        self._remove_model_files(self.summary.get("model_files", ()))
        for path in (self.metrics.path, self.evals.path, self.samples.path, self.log):
            path.unlink(missing_ok=True)
        self.images.remove()
        remove_tracker_files(self.path)
        self.summary = {}

    def begin(
        self, step: int, recipe: Mapping[str, Any], plan: Mapping[str, Any], **summary: Unpack[RunSummary]
    ) -> None:
        """Make the folder say that `step` steps are done."""
        on_disk = self.summary.get("format", current_format())
        opening: RunSummary = {"format": on_disk, "status": "running", "steps": step}
        self.update_summary(**opening | summary)
        write_atomically(self.path / "recipe.yaml", dump_yaml(without_credentials(recipe)))
        write_atomically(self.path / "plan.json", to_json(plan, indent=2))
        if on_disk < current_format():  # Only now, so that a kill cannot leave an old recipe under the new number.
            self.update_summary(format=current_format())
        self.cut_records(step)

    def cut_records(self, step: int) -> None:
        self.metrics.cut_after(step)
        self.samples.cut_after(step)
        self.evals.drop_after(step)  # Under new `eval` settings, earlier steps are scored again.

    def update_summary(self, **changes: Unpack[RunSummary]) -> None:
        self.summary |= changes
        write_atomically(self.path / "summary.json", to_json(self.summary, indent=2))
        lasting = {key: value for key, value in self.summary.items() if key not in _CHANGES_EVERY_STEP}
        if lasting != self._copied:
            write_atomically(self.path / _SUMMARY_COPY, to_json(self.summary, indent=2))
            self._copied = lasting

    def sync_records(self) -> None:
        for records in (self.metrics, self.evals, self.samples):
            fsync(records.path)

    def copy_records(self, to: Path) -> None:
        """Copy the recipe, the plan, the metrics, the scores and the samples with their images to another folder."""
        records = [each.path for each in (self.metrics, self.evals, self.samples)]
        for path in filter(Path.is_file, [*records, self.path / "recipe.yaml", self.path / "plan.json"]):
            fsync(Path(shutil.copyfile(path, to / path.name)))
        self.images.copy_to(to)

    def model_files(self, names: Container[str]) -> list[Path]:
        """Matched against what is there, so that a name in a summary from elsewhere cannot reach outside."""
        named = (path for path in self.model.rglob("*") if path.relative_to(self.model).as_posix() in names)
        return [path for path in named if not path.is_dir()]

    def _recovered_summary(self) -> RunSummary:
        """The copy of a lost summary, or else the least that opens the checkpoints. It is empty if this is no run."""
        if not (self.path / "recipe.yaml").is_file():
            return {}
        lost = f"{self.path / 'summary.json'} is missing or damaged"
        if _is_summary(copy := self._read_json(_SUMMARY_COPY)):
            self.summary_problem = f"{lost}, so its backup copy is used."
            return copy
        if any(self.checkpoints.folder.glob("step-*/weights.safetensors")):
            self.summary_problem = f"{lost}, so the model and rows cannot be checked against those of the run."
            return {"format": 1, "versions": {"trimtab": None}}
        return {}

    def _check_format(self, number: object) -> None:
        if type(number) is not int or number < 1:
            raise FormatError(
                f"{self.path / 'summary.json'} is damaged: its format is not a number from 1. Restore it."
            )
        if number > current_format():
            raise FormatError(f"{self.path} was written by a newer trimtab. Upgrade, to open it.")

    def _remove_model_files(self, names: Container[str]) -> None:
        for path in self.model_files(names):
            path.unlink()
        with suppress(OSError):
            self.model.rmdir()

    def _read_json(self, name: str) -> dict[str, Any]:
        with suppress(OSError, ValueError):
            if isinstance(content := json.loads((self.path / name).read_bytes()), dict):
                return content
        return {}


def _is_summary(content: Mapping[str, Any]) -> TypeGuard[RunSummary]:
    return "format" in content and isinstance(content.get("versions"), dict) and "trimtab" in content["versions"]
