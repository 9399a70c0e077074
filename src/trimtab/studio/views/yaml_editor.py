"""The YAML editor, which shows the draft's text however its messages cross with the server's.

`ui.codemirror` sends positions, which mean something else once the form has changed the text. This editor numbers its
edits, and sends the whole text before and after each. The draft merges them, and the server answers with its text and
the number of the last edit in it. The browser ignores an answer that lacks its latest edit.
"""

from collections.abc import Callable

import nicegui.elements.codemirror  # noqa: F401 (It puts CodeMirror in the pages' import map.)
from nicegui import events, ui

from trimtab.studio.draft import RecipeDraft


class YamlEditor(ui.element, component="yaml_editor.js", default_classes="yaml-editor"):
    """Edits a draft's text. `on_change` is called after each edit, and must call `show_draft`."""

    def __init__(self, draft: RecipeDraft, on_change: Callable[[], None]) -> None:
        super().__init__()
        self._draft, self._on_change = draft, on_change
        self._last_edit = 0
        self.on("edit", self._on_edit)
        self.show_draft()

    def show_draft(self) -> None:
        shown = {"document": self._draft.document, "text": self._draft.text, "edits": self._last_edit}
        if shown != self.props.get("shown"):
            self.props["shown"] = shown

    def _on_edit(self, event: events.GenericEventArguments) -> None:
        edit = event.args
        self._last_edit = edit["number"]
        if edit["document"] == self._draft.document:  # Otherwise another tab has opened another recipe.
            self._draft.set_typed_text(edit["before"], edit["after"])
        self._on_change()
