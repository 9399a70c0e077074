"""The recipe that is open in the editor."""

import json
import os
import shutil
from contextlib import suppress
from functools import reduce
from pathlib import Path
from typing import Any

from trimtab.core.errors import InputError, TrimtabError
from trimtab.recipe import yaml_io
from trimtab.recipe.schema import Recipe
from trimtab.recipe.stored import to_tree
from trimtab.recipe.validation_errors import KeyPath, Mistake, RecipeError
from trimtab.runs.files import partial_path, write_atomically
from trimtab.studio.editor.form_model import (
    find_all_mistakes,
    validate_leniently,
    validate_tree,
    value_at,
    with_value,
    without_defaults,
)
from trimtab.studio.editor.text_merge import merge_edits
from trimtab.studio.editor.yaml_edit import as_json_text, edit_yaml


class RecipeDraft:
    """The recipe that is being edited. Its text is the source of truth, and everything else is parsed from it."""

    file: Path
    recipe: Recipe | None
    """None while the text has `mistakes`."""
    partial_recipe: Recipe
    """As much of the recipe as is valid, which tells the form which keys apply."""
    untrusted: list[str]
    """The code and servers that a run's recipe names, until the user allows them."""
    plannable_text: str | None
    """The text if it is valid, and otherwise the text without its wrong keys, if that is valid."""
    file_problem: str
    """What has become of the file since it was opened or saved, if the text could not simply follow it."""
    _line_ending: str
    _text_on_disk: str | None

    def __init__(self) -> None:
        self.revision = 0  # It increases with each change.
        self.document = 0  # It increases each time that a recipe is opened.
        self.open_demo()

    def open_demo(self) -> None:
        self._open(yaml_io.read_recipe_text(yaml_io.DEMO, "demo"), Path("demo.yaml"))
        self.is_demo = True

    def open_file(self, file: Path) -> None:
        self._open(yaml_io.read_recipe_text(file, str(file)), file)
        self._text_on_disk = self.text

    def open_upload(self, name: str, content: bytes) -> None:
        """Open a file from the browser, which hides its folder. Its paths are relative to the working directory."""
        self._open(yaml_io.decode_recipe(content, name), Path(Path(name).name))

    def open_stored(self, name: str, tree: dict[str, Any], untrusted: list[str]) -> None:
        """Open a run's stored recipe, without its defaults, as the start of a new run."""
        brief = without_defaults(with_value(tree, ("run", "dir"), None))
        self._open(yaml_io.dump_yaml(to_tree(brief)), Path(f"{Path(name).name}.yaml"))
        self.untrusted = untrusted

    def open_new(self, file: Path, text: str) -> None:
        """Write a new recipe to its file, and open that."""
        _write(file, text)
        self.open_file(file)

    def follow_file(self) -> None:
        """Take over a change that another program has made to the file, unless that would lose an edit made here."""
        if self._text_on_disk is None:
            return
        problem = ""
        try:
            if (text := self._read_file()) != self._text_on_disk and (text == self.text or not self.is_edited):
                self.reload()
            elif text != self._text_on_disk:
                problem = f"{self.file.name} has changed on disk, and there are unsaved changes here."
        except RecipeError as error:
            problem = f"{self.file.name} can no longer be read: {error.problem} The editor still has its text."
        if problem != self.file_problem:
            self.file_problem = problem
            self.revision += 1

    def reload(self) -> None:
        self._text_on_disk = self._text_when_opened = self._read_file()
        self.file_problem = ""
        self.set_text(self._text_on_disk)

    @property
    def folder(self) -> Path:
        return self.file.parent

    @property
    def is_edited(self) -> bool:
        return self.text != self._text_when_opened

    @property
    def is_saved(self) -> bool:
        return self.text == self._text_on_disk and not self.file_problem

    def require_recipe(self) -> Recipe:
        if not self.recipe:
            raise InputError("The recipe has problems.", remedy="Fix them first.")
        return self.recipe

    def set_text(self, text: str) -> None:
        """Replace the text. While it is not valid YAML, `tree` and `partial_recipe` keep their last values."""
        self.text = self._text_before_form_edits = text
        self.revision += 1
        self.recipe = self.plannable_text = None
        self.set_plan_error(None)
        try:
            parsed = yaml_io.parse_yaml(text, self.file.name, self.folder)
            self.tree = yaml_io.require_mapping(parsed or {}, self.file.name)
        except RecipeError as error:
            self.is_yaml = False
            self.mistakes = [Mistake(error.key or "", error.problem, error.remedy or "", place=error.place)]
            return
        self.is_yaml = True
        self.recipe = validate_tree(self.tree)[0]
        self.partial_recipe = self.recipe or validate_leniently(Recipe, self.tree)
        self.mistakes, valid_tree = ([], None) if self.recipe else find_all_mistakes(self.tree)
        self.plannable_text = text if self.recipe else as_json_text(valid_tree) if valid_tree else None

    def set_typed_text(self, before: str, after: str) -> None:
        """Apply an edit from the YAML editor, which may not yet have shown the latest change in the form."""
        self.set_text(merge_edits(before, after, self.text))

    def set_plan_error(self, error: TrimtabError | None) -> None:
        """Record an error that only planning could find, such as a missing file, for the form to show at its key."""
        self.plan_mistakes: list[Mistake] = []
        if error and error.key and error.key.partition(".")[0] in Recipe.model_fields:
            path = tuple(int(part) if part.isdecimal() else part for part in error.key.split("."))
            is_column = "columns" in path[:-1] and value_at(self.tree, path) is not None
            self.plan_mistakes.append(Mistake(error.key, error.problem, error.remedy or "", is_column, path=path))

    def set_value(self, path: KeyPath, value: Any) -> None:
        if isinstance(path[-1], int):  # The later entries of the list move up, with their comments.
            self._text_before_form_edits = self.text
        self._set_tree(with_value(self.tree, path, value))
        if isinstance(path[-1], int):
            self._text_before_form_edits = self.text

    def apply_overrides(self, overrides: list[str]) -> None:
        self._set_tree(_without_new_nulls(reduce(yaml_io.apply_override, overrides, self.tree), self.tree))

    def trust(self) -> None:
        self.untrusted = []
        self.revision += 1

    def path_to_save(self, name: str) -> Path:
        """Return the path for a file name. It is in the recipe's folder, where its relative paths stay valid."""
        return self.folder / recipe_file_name(name)

    def would_replace(self, file: Path) -> bool:
        """Whether saving to `file` would overwrite something other than what was opened here."""
        if file != self.file or self._text_on_disk is None:
            return os.path.lexists(file)
        with suppress(RecipeError):
            return self._read_file() != self._text_on_disk
        return file.exists()

    def text_for(self, file: Path) -> str:
        """Return the text in the format that the file's name asks for. JSON is also YAML, but not the reverse."""
        if file.suffix.lower() != ".json":
            return self.text
        with suppress(ValueError, RecursionError):
            json.loads(self.text)
            return self.text
        if not self.is_yaml:
            raise InputError("The YAML cannot be read, so it cannot become JSON.", remedy="Fix it first.")
        return as_json_text(self.tree) + "\n"

    def save(self, file: Path) -> None:
        text = self.text_for(file)
        _write(file, text.replace("\n", self._line_ending))
        self.is_demo, self.file_problem = False, ""
        self.file = file
        self._text_on_disk = self._text_when_opened = text
        if text != self.text:
            self.set_text(text)
        self.revision += 1

    def _open(self, text: str, file: Path) -> None:
        self.file = file.absolute()
        self.document += 1
        self.is_demo = False
        self.file_problem = ""
        self.untrusted = []
        self._line_ending = "\r\n" if "\r\n" in text else "\n"
        self._text_on_disk = None
        self._text_when_opened = _normalize_newlines(text)
        self.set_text("")  # Clears the previous recipe's tree, in case this text is not valid YAML.
        self.set_text(self._text_when_opened)

    def _set_tree(self, tree: dict[str, Any]) -> None:
        if not self.is_yaml:
            raise InputError("The YAML cannot be read.", remedy="Fix it first.")
        # Each edit starts from the same text, so a key that is cleared and filled in again returns to its place.
        start = self._text_before_form_edits
        self.set_text(edit_yaml(start, tree))
        self._text_before_form_edits = start

    def _read_file(self) -> str:
        return _normalize_newlines(yaml_io.read_recipe_text(self.file, self.file.name))


def recipe_file_name(typed: str) -> str:
    """Check the name that a user gave for a recipe's file, and add its suffix."""
    name = typed.strip()
    if not name or name.startswith(".") or not name.isprintable() or {"/", "\\"} & set(name):
        raise InputError("Give a file name, without a folder.")
    return name if name.lower().endswith((".yaml", ".yml", ".json")) else f"{name}.yaml"


def _write(file: Path, text: str) -> None:
    """Write a file atomically. If it exists, it keeps its mode, which may be what protects a key in it."""
    target = file.resolve()
    try:
        if target.exists():
            partial_path(target).touch(0o600)
            shutil.copymode(target, partial_path(target))
        write_atomically(target, text)
    except OSError as error:
        with suppress(OSError):
            partial_path(target).unlink()
        raise InputError(f"{file} cannot be written: {error.strerror}.", remedy="Choose another name.") from None


def _without_new_nulls(new: Any, old: Any) -> Any:
    """Remove the keys that an override has set to null."""
    if not isinstance(new, dict):
        return new
    old = old if isinstance(old, dict) else {}
    kept = [key for key in new if new[key] is not None or old.get(key, "") is None]
    return {key: _without_new_nulls(new[key], old.get(key)) for key in kept}


def _normalize_newlines(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n")
