"""The recipe that is open in the editor."""

import os
from functools import reduce
from pathlib import Path
from typing import Any

from trimtab.core.errors import InputError, TrimtabError
from trimtab.recipe import yaml_io
from trimtab.recipe.schema import Recipe
from trimtab.recipe.stored import to_tree
from trimtab.recipe.validation_errors import KeyPath, Mistake, RecipeError
from trimtab.runs.files import write_atomically
from trimtab.studio.editor.form_model import validate_leniently, validate_tree, with_value, without_defaults
from trimtab.studio.editor.yaml_edit import edit_yaml


class RecipeDraft:
    """The recipe that is being edited. Its text is the source of truth, and everything else is parsed from it."""

    file: Path
    recipe: Recipe | None
    """None while the text has `mistakes`."""
    partial_recipe: Recipe
    """As much of the recipe as is valid, which tells the form which keys apply."""
    untrusted: list[str]
    """The code and servers that a run's recipe names, until the user allows them."""
    _line_ending: str
    _text_on_disk: str | None

    def __init__(self) -> None:
        self.revision = 0  # It increases with each change.
        self.open_demo()

    def open_demo(self) -> None:
        self._open(yaml_io.read_recipe_text(yaml_io.DEMO, "demo"), Path("demo.yaml"))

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

    @property
    def folder(self) -> Path:
        return self.file.parent

    @property
    def is_edited(self) -> bool:
        return self.text != self._text_when_opened

    @property
    def is_saved(self) -> bool:
        return self.text == self._text_on_disk

    def require_recipe(self) -> Recipe:
        if not self.recipe:
            raise InputError("The recipe has problems.", remedy="Fix them first.")
        return self.recipe

    def set_text(self, text: str) -> None:
        """Replace the text. While it is not valid YAML, `tree` and `partial_recipe` keep their last values."""
        self.text = text
        self.revision += 1
        self.recipe = None
        self.set_plan_error(None)
        try:
            parsed = yaml_io.parse_yaml(text, self.file.name, self.folder)
            self.tree = yaml_io.require_mapping(parsed or {}, self.file.name)
        except RecipeError as error:
            self.is_yaml = False
            self.mistakes = [Mistake(error.key or "", error.problem, error.remedy or "", place=error.place)]
            return
        self.is_yaml = True
        self.recipe, self.mistakes = validate_tree(self.tree)
        self.partial_recipe = self.recipe or validate_leniently(Recipe, self.tree)
        self.defaults: Recipe = validate_leniently(Recipe, {"algorithm": {"name": self.partial_recipe.algorithm.name}})

    def set_plan_error(self, error: TrimtabError | None) -> None:
        """Record an error that only planning could find, such as a missing file, for the form to show at its key."""
        self.plan_mistakes: list[Mistake] = []
        if error and error.key:
            path = tuple(int(part) if part.isdecimal() else part for part in error.key.split("."))
            self.plan_mistakes.append(Mistake(error.key, error.problem, error.remedy or "", path=path))

    def set_value(self, path: KeyPath, value: Any) -> None:
        self._set_tree(with_value(self.tree, path, value))

    def apply_overrides(self, overrides: list[str]) -> None:
        self._set_tree(reduce(yaml_io.apply_override, overrides, self.tree))

    def trust(self) -> None:
        self.untrusted = []
        self.revision += 1

    def path_to_save(self, name: str) -> Path:
        """Return the path for a file name. It is in the recipe's folder, where its relative paths stay valid."""
        name = name.strip()
        if not name or name.startswith(".") or not name.isprintable() or {"/", "\\"} & set(name):
            raise InputError("Give a file name, without a folder.")
        return self.folder / (name if name.lower().endswith((".yaml", ".yml", ".json")) else f"{name}.yaml")

    def would_replace(self, file: Path) -> bool:
        """Whether saving to `file` would overwrite something other than what was opened here."""
        if file != self.file or self._text_on_disk is None:
            return os.path.lexists(file)
        return file.exists() and _normalize_newlines(yaml_io.read_recipe_text(file, file.name)) != self._text_on_disk

    def save(self, file: Path) -> None:
        try:
            write_atomically(file.resolve(), self.text.replace("\n", self._line_ending))
        except OSError as error:
            raise InputError(f"{file} cannot be written: {error.strerror}.", remedy="Choose another name.") from None
        self.file = file
        self._text_on_disk = self._text_when_opened = self.text
        self.revision += 1

    def _open(self, text: str, file: Path) -> None:
        self.file = file.absolute()
        self.untrusted = []
        self._line_ending = "\r\n" if "\r\n" in text else "\n"
        self._text_on_disk = None
        self._text_when_opened = _normalize_newlines(text)
        self.set_text("")  # Clears the previous recipe's tree, in case this text is not valid YAML.
        self.set_text(self._text_when_opened)

    def _set_tree(self, tree: dict[str, Any]) -> None:
        if not self.is_yaml:
            raise InputError("The YAML cannot be read.", remedy="Fix it first.")
        self.set_text(edit_yaml(self.text, tree))


def _normalize_newlines(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n")
