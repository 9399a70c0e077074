"""What went wrong in a worker, told so that the driver can act on it."""

import traceback
from dataclasses import dataclass
from typing import Literal

from safetensors import SafetensorError

from trimtab.core.errors import (
    DoesNotFitError,
    InputError,
    TrimtabError,
    WorkerLostError,
    first_line,
    is_out_of_memory,
)

_OF_TRANSPORT = ("gloo/transport", "Gloo connectFullMesh", "NCCL error", "NCCL communicator was aborted")


class DamagedError(ValueError):
    """Stored weights or state are not what the model needs."""


@dataclass(frozen=True)
class RemoteError:
    """Text, since not every exception survives pickling."""

    kind: Literal["explained", "memory", "file", "transport", "unexpected"]
    text: str
    raised: type[Exception] = TrimtabError

    @classmethod
    def of(cls, error: Exception) -> "RemoteError":
        for known in (InputError, DoesNotFitError, TrimtabError, DamagedError):
            if isinstance(error, known):
                return cls("explained", str(error), known)
        if is_out_of_memory(error):
            return cls("memory", first_line(error), MemoryError)
        if isinstance(error, OSError | SafetensorError):
            return cls("file", first_line(error), OSError)
        by_type = type(error).__name__ in ("DistBackendError", "DistNetworkError", "DistStoreError")
        if by_type or any(sign in str(error) for sign in _OF_TRANSPORT):
            return cls("transport", first_line(error)[:300], WorkerLostError)
        return cls("unexpected", "".join(traceback.format_exception(error)).rstrip())

    def raised_in(self, worker: str) -> Exception:
        sentences = {
            "explained": self.text,
            "memory": f"{worker}: {self.text}",
            "file": f"{self.text}, in {worker}",
            "transport": f"{worker} lost touch with the others: {self.text}",
            "unexpected": f"{worker} failed.\n{self.text}",
        }
        return self.raised(sentences[self.kind])
