"""The recipe that is being edited. Its text is the truth, and all else is read from it."""

import os
from functools import reduce
from pathlib import Path
from typing import Any

from trimtab.core.errors import InputError
from trimtab.recipe.schema import Recipe
from trimtab.recipe.stored import to_tree
from trimtab.recipe.yaml_io import DEMO, apply_override, decode_recipe, dump_yaml, parse_yaml, read_recipe_text
from trimtab.runs.files import write_atomically
from trimtab.studio.editor.form_model import Fault, Place, as_far_as_valid, checked, with_value, without_defaults
from trimtab.studio.editor.yaml_edit import rewritten


class Draft:
    file: Path
    untrusted: list[str]
    """Code that it names, and that the user has yet to allow."""
    _line_end: str
    _on_disk: str | None

    def __init__(self) -> None:
        self.revision = 0
        """Rises with each change."""
        self.open_demo()

    def open_demo(self) -> None:
        self._open(read_recipe_text(DEMO, "demo"), Path("demo.yaml"))

    def open_file(self, file: Path) -> None:
        self._open(read_recipe_text(file, str(file)), file)
        self._on_disk = self.text

    def open_upload(self, name: str, content: bytes) -> None:
        """A browser does not say where a file was, so its paths are taken from the working folder."""
        self._open(decode_recipe(content, name), Path(Path(name).name))

    def open_stored(self, name: str, tree: dict[str, Any], code: list[str]) -> None:
        """A run's recipe, for a new run. The run may be someone else's."""
        brief = without_defaults(with_value(tree, ("run", "dir"), None))
        self._open(dump_yaml(to_tree(brief)), Path(f"{Path(name).name}.yaml"))
        self.untrusted = code

    @property
    def folder(self) -> Path:
        return self.file.parent

    @property
    def is_edited(self) -> bool:
        return self.text != self._opened

    @property
    def is_saved(self) -> bool:
        return self.text == self._on_disk

    def write(self, text: str) -> None:
        """While the text is no YAML, `tree` and `loose` stay as they were."""
        self.text, self.revision = text, self.revision + 1
        self.recipe: Recipe | None = None
        self.note_refusal("")
        try:
            tree = parse_yaml(text, self.file.name, self.folder) or {}
            if not isinstance(tree, dict):
                raise InputError("A recipe is a mapping with at least the keys model, data and reward.")
        except InputError as error:
            self.is_yaml, self.faults = False, [Fault((), str(error))]
            return
        self.is_yaml, self.tree = True, tree
        self.recipe, self.faults = checked(tree)
        self.loose: Recipe = self.recipe or as_far_as_valid(Recipe, tree)
        self.defaults: Recipe = as_far_as_valid(Recipe, {"algorithm": {"name": self.loose.algorithm.name}})

    def note_refusal(self, message: str) -> None:
        """What only planning could find, such as a missing file. It stands beside the key that it begins with."""
        name, _, problem = message.partition(": ")
        self.refusals = [Fault(tuple(name.split(".")), problem)] if problem else []

    def trust(self) -> None:
        self.untrusted, self.revision = [], self.revision + 1

    def sibling(self, name: str) -> Path:
        """A file to save it as. In another folder its paths would mean other files."""
        name = name.strip()
        if not name or name.startswith(".") or not name.isprintable() or {"/", "\\"} & set(name):
            raise InputError("Give a file's name, without a folder.")
        return self.folder / (name if name.lower().endswith((".yaml", ".yml", ".json")) else f"{name}.yaml")

    def set(self, place: Place, value: Any) -> None:
        self._become(with_value(self.tree, place, value))

    def override(self, overrides: list[str]) -> None:
        self._become(reduce(apply_override, overrides, self.tree))

    def would_replace(self, file: Path) -> bool:
        """Whether saving there would lose something that was not opened here."""
        if file != self.file or self._on_disk is None:
            return os.path.lexists(file)
        return file.exists() and _with_newlines(read_recipe_text(file, file.name)) != self._on_disk

    def save(self, file: Path) -> None:
        try:
            write_atomically(file.resolve(), self.text.replace("\n", self._line_end))
        except OSError as error:
            raise InputError(f"{file} cannot be written: {error.strerror}. Choose another name.") from None
        self.file, self._on_disk, self._opened = file, self.text, self.text
        self.revision += 1

    def _open(self, text: str, file: Path) -> None:
        self.file, self._line_end = file.absolute(), "\r\n" if "\r\n" in text else "\n"
        self.untrusted, self._on_disk = [], None
        self._opened = _with_newlines(text)
        self.write("")
        self.write(self._opened)

    def _become(self, tree: dict[str, Any]) -> None:
        if not self.is_yaml:
            raise InputError("The YAML cannot be read. Mend it first.")
        self.write(rewritten(self.text, tree))


def _with_newlines(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n")
