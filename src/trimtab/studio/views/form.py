"""The recipe form, which is generated from the schema. Each field edits the draft's text, and is filled from it."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from nicegui import ui

from trimtab.core.errors import InputError
from trimtab.core.text import excerpt, plural
from trimtab.recipe.fields import as_list
from trimtab.recipe.registry import REWARDS
from trimtab.recipe.validation_errors import KeyPath, Mistake, schema_key
from trimtab.studio.draft import RecipeDraft
from trimtab.studio.editor.form_model import (
    AUTOCOMPLETE,
    ESSENTIAL_KEYS,
    FormKey,
    default_text,
    field_text,
    hidden_keys,
    key_named,
    section_keys,
    value_at,
)
from trimtab.studio.views.elements import (
    Region,
    box,
    button,
    card,
    dropdown,
    help_text,
    icon_button,
    set_class,
    text,
    text_input,
)

_MAX_ENTRIES = 32


class RecipeForm:
    """The fields for a draft's keys. `on_change` is called after each edit, and must call `refresh`."""

    def __init__(self, draft: RecipeDraft, on_change: Callable[[], None]) -> None:
        self.draft, self._on_change = draft, on_change
        draft.follow_file()
        self.gpus = 0
        self.search = ""
        self._hidden: set[str] = set()
        self._fields: list[_Field] = []
        self._updates: list[tuple[ui.element, Callable[[], object]]] = []

    @property
    def mistakes(self) -> list[Mistake]:
        return [*self.draft.mistakes, *self.draft.plan_mistakes]

    @property
    def has_mistakes(self) -> bool:
        return bool(self.draft.mistakes) or self.has_refused_text

    @property
    def has_refused_text(self) -> bool:
        """Whether a field shows text that could not be written to the draft."""
        return any(field.is_refused for field in self._fields)

    def on_refresh(self, element: ui.element, update: Callable[[], object]) -> None:
        """Call `update` now, and at each refresh for as long as `element` exists."""
        self._updates.append((element, update))
        update()

    def refresh(self) -> None:
        self._hidden = hidden_keys(self.draft.partial_recipe, gpus=self.gpus)
        for element, update in list(self._updates):
            if not element.is_deleted:
                update()
        self._updates = [(element, update) for element, update in self._updates if not element.is_deleted]

    def edit(self, path: KeyPath, value: Any) -> None:
        self.draft.set_value(path, value)
        self._on_change()

    def is_visible(self, key: FormKey) -> bool:
        """Whether the key applies, and it or a key within it matches the search. A key that is set always applies."""
        is_wrong = any(_is_under(mistake, key) for mistake in self.mistakes)
        applies = key.name not in self._hidden or self.value(key) is not None or is_wrong
        matches = self.search in f"{key.name} {key.field.description}".casefold()
        return applies and (matches or any(map(self.is_visible, key.children())))

    def value(self, key: FormKey) -> Any:
        return value_at(self.draft.tree, key.path)

    def draw_mistakes(self, mistakes: Sequence[Mistake], beside: KeyPath | None = None) -> None:
        """Draw mistakes. One of the key that they stand `beside` does not repeat its name."""
        for mistake in mistakes:
            shown = replace(mistake, place="") if mistake.path else mistake
            if beside and mistake.key == schema_key(beside):
                shown = replace(shown, key="")
            if mistake.removable and mistake.remedy.startswith("Remove it"):  # The button says so.
                shown = replace(shown, remedy="")
            with box("fault").props("role=alert"):
                text(shown, "lines")
                if mistake.removable:
                    button(f"Remove {mistake.key}", partial(self.edit, mistake.path, None), kind="small danger")

    def draw_all(self) -> None:
        essentials = [key_named(name) for name in ESSENTIAL_KEYS]
        with card("Essentials") as (top, _):
            self._draw_strays((), section_keys())
            with box("fields"):
                self._fields += [_Field(self, key) for key in essentials]
        self.on_refresh(top, lambda: top.set_visibility(any(map(self.is_visible, essentials))))
        with box("card sections"):
            for key in section_keys():
                if key.section:
                    has_own_controls = key.is_section_list or key.field.default is None  # "Add", or an on/off switch.
                    keys = [key] if has_own_controls else key.children()
                    self._draw_fold(key.name, key.field.description or "", keys, None if has_own_controls else key)
            self._draw_fold("other", "Keys outside any section.", [key for key in section_keys() if not key.section])

    def draw_keys(self, keys: Sequence[FormKey]) -> None:
        """Draw the keys, except those that are among the essentials. Sections come last."""
        with box("fields"):
            for key in sorted(keys, key=lambda key: bool(key.section)):
                if key.is_section_list:
                    self._draw_list(key)
                elif key.section:
                    self._draw_section(key)
                elif key.name not in ESSENTIAL_KEYS:
                    self._fields.append(_Field(self, key))

    def _strays(self, path: KeyPath, keys: Sequence[FormKey]) -> list[Mistake]:
        """Return the mistakes of the section at `path` that belong to none of its keys: its own, and unknown keys."""
        within = [mistake for mistake in self.mistakes if mistake.path and mistake.path[: len(path)] == path]
        return [mistake for mistake in within if not any(_is_under(mistake, key) for key in keys)]

    def _draw_strays(self, path: KeyPath, keys: Sequence[FormKey]) -> None:
        with box("contents") as holder:
            region = Region(self.draw_mistakes)
        self.on_refresh(holder, lambda: region.show(self._strays(path, keys), path))

    def _draw_fold(self, title: str, description: str, keys: list[FormKey], section: FormKey | None = None) -> None:
        """Draw a collapsed section. Its fields are created when it is first opened, which keeps the page light."""
        keys = [key for key in keys if key.section or key.name not in ESSENTIAL_KEYS]
        opened_by_search, shown_mistakes = "", 0

        def draw_body() -> None:
            if section:
                self._draw_strays(section.path, section.children())
            self.draw_keys(keys)

        def update() -> None:
            nonlocal opened_by_search, shown_mistakes
            strays = self._strays(section.path, section.children()) if section else []
            own = [m for m in self.mistakes if m.key not in ESSENTIAL_KEYS and any(_is_under(m, key) for key in keys)]
            mistakes = len(strays) + len(own)
            fold.set_visibility(bool(strays) or any(map(self.is_visible, keys)))
            given = sum(self.value(key) is not None and key.name not in ESSENTIAL_KEYS for key in keys)
            badge.show(mistakes, given)
            search = self.search if fold.visible else ""
            if search != opened_by_search:
                opened_by_search = search
                fold.set_value(bool(search or mistakes))
            if mistakes > shown_mistakes:
                fold.set_value(True)
            shown_mistakes = mistakes

        def draw_badge(mistakes: int, given: int) -> None:
            if mistakes:
                text(plural(mistakes, "problem"), "pill error")
            elif given:
                text(f"{given} set", "pill")

        with ui.expansion().props("dense duration=0") as fold:
            with fold.add_slot("header"), box("line grow fold-head"):
                text(title, "strong mono")
                help_text(description, "muted grow clipped")
                badge = Region(draw_badge)
            body = Region(draw_body)
        fold.props["toggle-aria-label"] = f"{title} keys"
        fold.on_value_change(lambda: body.show())
        self.on_refresh(fold, update)

    def _draw_section(self, key: FormKey) -> None:
        """Draw a section within a fold. An optional section has a switch."""

        def is_on() -> bool:
            return self.value(key) is not None or value_at(self.draft.partial_recipe, key.path) is not None

        def update() -> None:
            group.set_visibility(self.is_visible(key))
            switch.set_value(is_on()).set_enabled(self.value(key) is not None or not is_on())
            body.show(is_on())

        def on_switch() -> None:
            if switch.value != is_on():
                self.edit(key.path, {} if switch.value else None)

        with box("group") as group:
            with box("line"):
                _draw_heading(key)
                switch = ui.switch(on_change=on_switch).props("dense").set_visibility(key.field.default is None)
                switch.props["aria-label"] = key.name
            self._draw_strays(key.path, key.children())
            body = Region(lambda is_shown: self.draw_keys(key.children()) if is_shown else None)
        self.on_refresh(group, update)

    def _draw_list(self, key: FormKey) -> None:
        def count() -> int:
            is_fraction = isinstance(value_at(self.draft.partial_recipe, key.path), float)
            return 0 if self.value(key) is None or is_fraction else len(as_list(self.value(key)))

        def add() -> None:
            self.edit(key.path, [*as_list(self.value(key))[: count()], {}])

        def draw_entries(entries: int) -> None:
            for index in range(min(entries, _MAX_ENTRIES)):
                with box("entry"):
                    remove = partial(self.edit, (*key.path, index), None)
                    icon_button(f"Remove {_label(key.path)} {index + 1}", remove, "close")
                    with box("stack grow"):
                        self._draw_strays((*key.path, index), key.children(index))
                        self.draw_keys(key.children(index))
            if entries > _MAX_ENTRIES:
                text(f"The other {entries - _MAX_ENTRIES:,} are in the YAML.", "muted")

        def update() -> None:
            group.set_visibility(self.is_visible(key))
            body.show(count())
            drawn = [FormKey((*key.path, index), key.field) for index in range(min(count(), _MAX_ENTRIES))]
            mistakes.show([m for m in self._strays(key.path, drawn) if m.key not in ESSENTIAL_KEYS], key.path)

        with box("group") as group:
            with box("line"):
                _draw_heading(key)
                button("Add", add, "add", "small").props["aria-label"] = f"Add to {_label(key.path)}"
            mistakes = Region(self.draw_mistakes)
            body = Region(draw_entries)
        self.on_refresh(group, update)


class _Field:
    """The input for one key, with its description and its mistakes."""

    def __init__(self, form: RecipeForm, key: FormKey) -> None:
        self._form, self._key = form, key
        self._synced_text: str | None = None  # The draft's value when this field last wrote it or was filled from it.
        self._is_filling = False
        self._input_mistakes: list[Mistake] = []  # Why the typed text could not be written to the draft.
        label = _label(key.path)
        with box("field across" if key.name == "model" else "field") as self._box:
            text(key.name if key.name in ESSENTIAL_KEYS else key.path[-1], "label mono")
            if key.choices:
                self._input: Any = dropdown(label, key.choices, clearable=True).props("clear-icon=close")
            else:
                self._input = text_input(label, multiline=key.is_prose)
                self._input.props("debounce=300").set_autocomplete(list(AUTOCOMPLETE.get(key.name, ())))
            self._mistakes = Region(form.draw_mistakes)
            with box("about"):
                help_text(key.field.description or "")
                if AUTOCOMPLETE.get(key.name) is REWARDS:
                    help_text(f" Built in: {', '.join(f'`{name}`' for name in REWARDS)}.")
                self._limits = text("", "limits")
        self._input.on_value_change(self._on_input)
        form.on_refresh(self._box, self._fill)

    @property
    def is_refused(self) -> bool:
        return bool(self._input_mistakes) and not self._box.is_deleted

    def _on_input(self) -> None:
        if self._is_filling:
            return
        try:
            value = self._key.parse(self._input.value or "")
            self._synced_text = field_text(value)
            self._input_mistakes = []
            self._form.edit(self._key.path, value)
        except InputError as error:
            self._synced_text = field_text(self._form.value(self._key))
            self._input_mistakes = [Mistake("", error.problem, error.remedy or "")]
            self._fill()

    def _fill(self) -> None:
        form, key = self._form, self._key
        self._box.set_visibility(form.is_visible(key))
        value, default = field_text(form.value(key)), default_text(key, form.draft.partial_recipe)
        if value != self._synced_text:  # Text that the user is typing is left alone, as long as it means the same.
            self._synced_text = value
            self._input_mistakes = []
            self._is_filling = True
            self._input.set_value(None if key.choices and value not in key.choices else value)
            self._is_filling = False
        if key.choices:
            self._input.props["display-value"] = excerpt(value or default or "not set", 80)
            set_class(self._input, "unset", not value)
        else:
            self._input.props["placeholder"] = default
        note = "required" if key.field.is_required() else f"default {default}" if value and default else ""
        self._limits.set_text(" · ".join(filter(None, [key.bounds, note])))
        mistakes = self._input_mistakes or [mistake for mistake in form.mistakes if _is_under(mistake, key)]
        self._mistakes.show(mistakes, key.path)
        set_class(self._box, "wrong", bool(mistakes))


def _label(path: KeyPath) -> str:
    return ".".join(str(part + 1 if isinstance(part, int) else part) for part in path)


def _is_under(mistake: Mistake, key: FormKey) -> bool:
    return mistake.path[: len(key.path)] == key.path


def _draw_heading(key: FormKey) -> None:
    with box("grow"):
        text(key.name, "strong mono")
        help_text(key.field.description or "")
