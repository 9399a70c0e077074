"""The recipe's form, made from the schema. A field only ever edits the draft's text, and is filled from it."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from nicegui import ui
from pydantic import BaseModel

from trimtab.core.errors import InputError
from trimtab.core.text import excerpt, plural
from trimtab.recipe.fields import as_list
from trimtab.studio.draft import Draft
from trimtab.studio.editor.form_model import (
    FIRST,
    SUGGESTED,
    Fault,
    Key,
    Place,
    idle_keys,
    key_named,
    keys_of,
    value_at,
)
from trimtab.studio.views.elements import Region, box, button, card, choice, entry, icon_button, prose, text

_MOST_ENTRIES = 32


class Form:
    """`changed` is called after each edit, and must call `refresh`."""

    def __init__(self, draft: Draft, changed: Callable[[], None]) -> None:
        self.draft, self._changed = draft, changed
        self.gpus, self.wanted = 0, ""
        self.idle: set[str] = set()
        self._updates: list[tuple[ui.element, Callable[[], object]]] = []

    def follow(self, element: ui.element, update: Callable[[], object]) -> None:
        self._updates.append((element, update))
        update()

    def refresh(self) -> None:
        self.idle = idle_keys(self.draft.loose, gpus=self.gpus)
        for element, update in list(self._updates):
            if not element.is_deleted:
                update()
        self._updates = [pair for pair in self._updates if not pair[0].is_deleted]

    def edit(self, place: Place, value: Any) -> None:
        self.draft.set(place, value)
        self._changed()

    def applies(self, key: Key) -> bool:
        """A key that is set is always shown, so that it can be removed."""
        return key.name not in self.idle or self.value(key) is not None

    def is_found(self, key: Key) -> bool:
        """By the search, itself or a key within it."""
        own = self.wanted in f"{key.name} {key.field.description}".casefold()
        return self.applies(key) and (own or any(map(self.is_found, key.inner())))

    def value(self, key: Key) -> Any:
        return value_at(self.draft.tree, key.place)

    def draw_faults(self, faults: Sequence[Fault]) -> None:
        for fault in faults:
            with box("fault").props("role=alert"):
                text(fault.text, "lines")
                if fault.removable:
                    remove = partial(self.edit, tuple(fault.removable.split(".")), None)
                    button(f"Remove {fault.removable}", remove, kind="small danger")

    def draw_all(self) -> None:
        with card("Essentials") as (essentials, _), box("fields"):
            first = [key_named(name) for name in FIRST]
            for key in first:
                _Field(self, key)
        self.follow(essentials, lambda: essentials.set_visibility(any(map(self.is_found, first))))
        with box("card sections"):
            for key in keys_of():
                if key.section:
                    self._draw_fold(key.name, key.field.description or "", [key] if _is_special(key) else key.inner())
            self._draw_fold("other", "Keys outside any section.", [key for key in keys_of() if not key.section])

    def draw_keys(self, keys: Sequence[Key], *, is_all: bool = False) -> None:
        with box("fields"):
            for key in sorted(keys, key=lambda key: bool(key.section)):
                if key.section:
                    (self._draw_list if key.is_list else self._draw_section)(key)
                elif is_all or key.name not in FIRST:
                    _Field(self, key)

    def _draw_fold(self, title: str, about: str, keys: list[Key]) -> None:
        """Its fields are made when it is first opened, which keeps the page light."""
        keys = [key for key in keys if key.section or key.name not in FIRST]
        searched = ""

        def update() -> None:
            nonlocal searched
            fold.set_visibility(any(map(self.is_found, keys)))
            places = [key.place for key in keys]
            faults = sum(any(fault.place[: len(p)] == p for p in places) for fault in self.draft.faults)
            given = sum(self.value(key) is not None and key.name not in FIRST for key in keys)
            badge.show(faults, given)
            if searched != self.wanted * fold.visible:
                searched = self.wanted * fold.visible
                fold.set_value(bool(searched))

        def draw_badge(faults: int, given: int) -> None:
            if faults or given:
                text(plural(faults, "problem") if faults else f"{given} set", f"pill {'error' * bool(faults)}")

        with ui.expansion().props("dense duration=0") as fold:
            with fold.add_slot("header"), box("line grow fold-head"):
                text(title, "strong mono")
                prose(about, "muted grow clipped")
                badge = Region(draw_badge)
            body = Region(lambda: self.draw_keys(keys))
        fold.props["toggle-aria-label"] = f"{title} keys"
        fold.on_value_change(lambda: body.show())
        self.follow(fold, update)

    def _draw_section(self, key: Key) -> None:
        """One whose default is none has a switch."""

        def is_on() -> bool:
            return self.value(key) is not None or value_at(self.draft.loose, key.place) is not None

        def update() -> None:
            group.set_visibility(self.is_found(key))
            switch.set_value(is_on()).set_enabled(self.value(key) is not None or not is_on())
            faults.show([fault for fault in self.draft.faults if fault.place == key.place])
            body.show(is_on())

        def switched() -> None:
            if switch.value != is_on():
                self.edit(key.place, {} if switch.value else None)

        with box("group") as group:
            with box("line"):
                _heading(key)
                switch = ui.switch(on_change=switched).props("dense").set_visibility(key.field.default is None)
                switch.props["aria-label"] = key.name
            faults = Region(self.draw_faults)
            body = Region(lambda is_shown: self.draw_keys(key.inner()) if is_shown else None)
        self.follow(group, update)

    def _draw_list(self, key: Key) -> None:
        def count() -> int:
            is_share = isinstance(value_at(self.draft.loose, key.place), float)
            return 0 if self.value(key) is None or is_share else len(as_list(self.value(key)))

        def add() -> None:
            self.edit(key.place, [*as_list(self.value(key))[: count()], {}])

        def draw_entries(entries: int) -> None:
            for number in range(min(entries, _MOST_ENTRIES)):
                with box("entry"):
                    icon_button(
                        f"Remove {key.name} {number + 1}", partial(self.edit, (*key.place, number), None), "close"
                    )
                    self.draw_keys(key.inner(number), is_all=True)

        def update() -> None:
            group.set_visibility(self.is_found(key))
            body.show(count())
            faults.show([f for f in self.draft.faults if f.place[:-1] == key.place and isinstance(f.place[-1], int)])

        with box("group") as group:
            with box("line"):
                _heading(key)
                button("Add", add, "add", "small").props["aria-label"] = f"Add to {key.name}"
            faults = Region(self.draw_faults)
            body = Region(draw_entries)
        self.follow(group, update)


class _Field:
    def __init__(self, form: Form, key: Key) -> None:
        self._form, self._key = form, key
        self._written: str | None = None
        """What the draft said when this field last wrote to it or was filled from it."""
        self._is_filling, self._refusal = False, ""
        label = ".".join(str(part + 1 if isinstance(part, int) else part) for part in key.place)
        with box(f"field {'across' * (key.name == 'model')}") as self._box:
            text(key.name if key.name in FIRST else key.place[-1], "label mono")
            if key.choices:
                self._input: Any = choice(label, key.choices, clearable=True).props("clear-icon=close")
            else:
                self._input = entry(label, lines=key.is_text and key.name.startswith("chat.")).props("debounce=300")
                self._input.set_autocomplete(list(SUGGESTED.get(key.name, ())))
            self._faults = Region(form.draw_faults)
            with box("about"):
                prose(key.field.description or "")
                self._limits = text("", "limits")
        self._input.on_value_change(self._typed)
        form.follow(self._box, self._fill)

    def _typed(self) -> None:
        if self._is_filling:
            return
        form, key = self._form, self._key
        try:
            value = key.parsed(self._input.value or "")
            self._written, self._refusal = key.spelt(value), ""
            form.edit(key.place, value)
        except InputError as error:
            self._written = key.spelt(form.value(key))
            self._refusal = str(error).rpartition(" line 1: ")[2]
            self._fill()

    def _fill(self) -> None:
        form, key = self._form, self._key
        self._box.set_visibility(form.is_found(key))
        spelt, default = key.spelt(form.value(key)), self._default()
        if spelt != self._written:  # What the user is typing is left alone, as long as it means the same.
            self._written, self._refusal, self._is_filling = spelt, "", True
            self._input.set_value((spelt if spelt in key.choices else None) if key.choices else spelt)
            self._is_filling = False
        if key.choices:
            self._input.props["display-value"] = excerpt(spelt or default or "not set", 80)
            self._input.classes(**{"remove" if spelt else "add": "unset"})
        else:
            self._input.props["placeholder"] = default
        need = "required" if key.field.is_required() else f"default {default}" if spelt and default else ""
        self._limits.set_text(" · ".join(filter(None, [key.bounds, need])))
        known = [*form.draft.faults, *form.draft.refusals]
        faults = [fault for fault in known if fault.place[: len(key.place)] == key.place]
        self._faults.show([Fault(key.place, self._refusal)] if self._refusal else faults)
        self._box.classes(**{"add" if faults or self._refusal else "remove": "wrong"})

    def _default(self) -> str:
        key = self._key
        value = value_at(self._form.draft.defaults, key.place)
        value = key.field.default if value is None and not key.field.is_required() else value
        is_plain = value not in (None, (), {}) and not isinstance(value, BaseModel) and not key.section
        return key.spelt(value) if is_plain else ""


def _is_special(key: Key) -> bool:
    """Whether it is a list, or can be switched off."""
    return key.is_list or key.field.default is None


def _heading(key: Key) -> None:
    with box("grow"):
        text(key.name, "strong mono")
        prose(key.field.description or "")
