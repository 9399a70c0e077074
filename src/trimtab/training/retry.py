"""After a worker is lost: whether to start again."""

import logging

from trimtab.core.errors import TrimtabError

log = logging.getLogger(__name__)

_TRIES = 3


class Restarts:
    """Counted from each checkpoint anew, so a long run outlives many losses, and one that gets no further stops."""

    def __init__(self) -> None:
        self._checkpoint, self._tries = -1, 0

    def allow(self, checkpoint: int, cause: str) -> None:
        if checkpoint != self._checkpoint:
            self._checkpoint, self._tries = checkpoint, 0
        if self._tries == _TRIES:
            raise TrimtabError(
                f"The run has stopped after {_TRIES} restarts that reached no new checkpoint: {cause}. A worker that "
                "dies without a word has often run out of the host's memory. Mend the cause, and run the same command."
            )
        self._tries += 1
        log.warning("Restarting from step %d (%d of %d): %s.", checkpoint + 1, self._tries, _TRIES, cause)
