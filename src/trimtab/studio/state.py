"""What all of a studio's pages share."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from trimtab.studio.draft import Draft
from trimtab.studio.run_index import Shelf
from trimtab.studio.worker import Worker

if TYPE_CHECKING:
    from trimtab.doctor.checkup import Checkup


@dataclass
class Studio:
    shelf: Shelf
    draft: Draft
    planner: Worker = field(default_factory=Worker)
    machine: str | None = None
    """What the draft is planned for, as `--machine` takes it."""
    run: str = ""
    """The one that was last looked at."""
    checkup: "Checkup | None" = None
