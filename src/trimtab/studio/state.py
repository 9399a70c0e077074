"""The state that all of the studio's pages and browser tabs share."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from trimtab.studio.chats import Chats
from trimtab.studio.draft import RecipeDraft
from trimtab.studio.editor.new_recipe import NewRecipeAnswers
from trimtab.studio.exporter import Exporter
from trimtab.studio.run_index import RunIndex
from trimtab.studio.worker import TaskWorker

if TYPE_CHECKING:
    from trimtab.doctor.checkup import Checkup


@dataclass
class Studio:
    """The runs, the recipe in the editor, and the choices that last from one page to the next."""

    runs: RunIndex
    draft: RecipeDraft
    planner: TaskWorker = field(default_factory=TaskWorker)
    new_recipe: NewRecipeAnswers = field(default_factory=NewRecipeAnswers)
    opens_on_new_page: bool = False  # Until the first visit, if no recipe was named. Runs that exist come first.
    chats: Chats = field(default_factory=Chats)
    weights_exporter: Exporter = field(default_factory=Exporter)
    job_exporter: Exporter = field(default_factory=Exporter)
    machine: str | None = None  # The machine that the draft is planned for, as `--machine` names it.
    current_run: str = ""  # The run that was viewed last.
    checkup: "Checkup | None" = None
