"""Carries a worker's exception to the driver, as a type that the driver can act on."""

import traceback
from dataclasses import dataclass, field
from typing import Any, Self

from safetensors import SafetensorError

from trimtab.core.errors import DoesNotFitError, InputError, TrimtabError, WorkerLostError, first_line, is_out_of_memory

_OWN_ERROR_TYPES = (InputError, DoesNotFitError, TrimtabError)
_COLLECTIVE_ERROR_TYPES = ("DistBackendError", "DistNetworkError", "DistStoreError")
_COLLECTIVE_ERROR_TEXTS = ("gloo/transport", "Gloo connectFullMesh", "NCCL error", "NCCL communicator was aborted")


class DamagedStateError(ValueError):
    """Stored weights or optimizer state are not what the model needs."""


@dataclass(frozen=True)
class RemoteError:
    """An exception as plain data, since not every exception survives pickling."""

    error_type: type[Exception]
    text: str
    template: str = "{text}"
    """The message to raise on the driver, which may name the `{worker}`."""
    fields: dict[str, Any] = field(default_factory=dict)
    """The keyword arguments of a `TrimtabError`."""

    @classmethod
    def of(cls, error: Exception) -> Self:
        if isinstance(error, TrimtabError):
            error_type = next(known for known in _OWN_ERROR_TYPES if isinstance(error, known))
            fields = {"key": error.key, "remedy": error.remedy, "resumable": error.resumable}
            return cls(error_type, error.problem, fields=fields)
        if isinstance(error, DamagedStateError):
            return cls(DamagedStateError, str(error))
        if is_out_of_memory(error):
            return cls(MemoryError, first_line(error), "{worker}: {text}")
        if isinstance(error, OSError | SafetensorError):
            return cls(OSError, first_line(error), "{text}, in {worker}")
        names_collective = any(text in str(error) for text in _COLLECTIVE_ERROR_TEXTS)
        if names_collective or type(error).__name__ in _COLLECTIVE_ERROR_TYPES:
            return cls(WorkerLostError, first_line(error)[:300], "{worker} lost touch with the others: {text}")
        return cls(TrimtabError, "".join(traceback.format_exception(error)).rstrip(), "{worker} failed.\n{text}")

    def to_exception(self, worker: str) -> Exception:
        return self.error_type(self.template.format(worker=worker, text=self.text), **self.fields)
