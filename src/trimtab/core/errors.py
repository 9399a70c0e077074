"""Errors that a user can act on. Each says what is wrong, where, and what to do."""

import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches
from importlib.util import find_spec

SAME_COMMAND = "the same command"


class TrimtabError(Exception):
    """An error that ends a command. It prints as `key: problem remedy`.

    `key` is the recipe key or the flag at fault, if there is one, and `remedy` tells the user what to do. If the error
    is `resumable`, it also says how to resume the run afterwards.
    """

    exit_status = 1

    def __init__(
        self, problem: str = "", *, key: str | None = None, remedy: str | None = None, resumable: bool = False
    ) -> None:
        super().__init__(problem)
        self.problem, self.key, self.remedy, self.resumable = str(problem), key, remedy, resumable
        self.resume_command: str | None = None
        """It is set when the error ends a training run. Other commands have nothing to resume."""

    def __str__(self) -> str:
        again = (
            f"Then run {self.resume_command} to resume." if self.resume_command else f"Then run {SAME_COMMAND} again."
        )
        advice = " ".join(filter(None, (self.remedy, again if self.resumable else None)))
        separator = "\n" if "\n" in self.problem else " "  # After a traceback or a list, advice gets its own line.
        text = f"{self.problem}{separator}{advice}" if advice else self.problem
        return f"{self.key}: {text}" if self.key else text

    def redact(self, hide: Callable[[str], str]) -> None:
        """Pass every text that the error holds through `hide`."""
        self.problem = hide(self.problem)
        self.key, self.remedy = self.key and hide(self.key), self.remedy and hide(self.remedy)
        self.args = (self.problem,)


class InputError(TrimtabError):
    """A recipe, file, model or folder is not usable as given."""

    exit_status = 2


class UntrustedCodeError(InputError):
    """A model comes with its own code, and the recipe does not set `trust_remote_code`."""


class DoesNotFitError(TrimtabError):
    """The machine lacks the memory or the device that the job needs."""

    exit_status = 3


class DevicesMissingError(DoesNotFitError):
    """A cluster lacks the devices that the job needs, and has not gained them in time."""


class WorkerLostError(TrimtabError):
    """A Ray worker has died or cannot be reached. The trainer retries with new workers."""


class ServiceError(Exception):
    """Raise it in a reward when a service that it needs has failed, and the completion cannot be the cause.

    The completion is then unscored. After any other exception, the reward counts at its worst.
    """


class Stop(Exception):
    """Raise it in a callback to finish the run after the current step. Its message is recorded as the reason."""


def did_you_mean(name: str, valid: Iterable[str]) -> str:
    """Return a sentence that suggests the closest valid name, or lists them all if none is close."""
    names = list(valid)
    if nearest := get_close_matches(name.lower(), names, n=1):
        return f"Did you mean {nearest[0]}?"
    return f"Choose from: {', '.join(names)}."


def not_finite_advice(dtype: str) -> str:
    """Return the likely cause and the remedy, for a model that computes in `dtype` and gives inf or NaN."""
    if dtype == "float16":
        return (
            "The run computes in float16, which overflows above 65,504, and some models' activations are larger. "
            "Set tuning.dtype=float32 (or bfloat16, on a GPU that has it), with --restart or a new run.dir."
        )
    return (
        "If the model was sound at the start, training has diverged: lower optimizer.lr, with --restart or a new "
        "run.dir."
    )


def is_out_of_memory(error: BaseException) -> bool:
    """Whether an error is an OOM. Only torch's GPU allocator has a type for it, so the message counts too."""
    phrases = ("out of memory", "can't allocate memory", "not enough memory", "_ALLOC_FAILED")
    by_type = isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError"
    return by_type or (isinstance(error, RuntimeError) and any(phrase in str(error) for phrase in phrases))


def is_retryable(error: BaseException) -> bool:
    """Whether the trainer goes back to the last checkpoint and tries again: after an OOM or the loss of a worker."""
    return isinstance(error, WorkerLostError) or is_out_of_memory(error)


@contextmanager
def explain_out_of_memory(remedy: str) -> Iterator[None]:
    """Turn an OOM into a `DoesNotFitError`, for a command that does not retry."""
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        raise DoesNotFitError(f"Out of memory ({first_line(error)[:160]}).", remedy=remedy) from None


@contextmanager
def explain_file_errors(*, resumable: bool, remedy: str = "Fix that first.") -> Iterator[None]:
    """Turn a full disk, or any other failure to read or write a file, into a `TrimtabError`."""
    try:
        yield
    except Exception as error:
        if not is_file_error(error):
            raise
        problem = f"A file could not be read or written: {first_line(error)}."
        raise TrimtabError(problem, remedy=remedy, resumable=resumable) from error


def is_file_error(error: BaseException) -> bool:
    """Whether reading or writing a file failed. safetensors has its own type for that, and tokenizers has none."""
    is_from_rust = type(error) is Exception and re.search(r"\(os error \d+\)", str(error)) is not None
    return isinstance(error, OSError) or type(error).__name__ == "SafetensorError" or is_from_rust


def first_line(error: BaseException) -> str:
    """Return the first line of another library's error message, or the error's type if it has no message."""
    return next((line for line in str(error).splitlines() if line.strip()), type(error).__name__)


def require_package(package: str, extra: str, what: str) -> None:
    """Raise `InputError` unless an optional package is installed. `what` names the feature that needs it."""
    if find_spec(package) is None:
        raise InputError(f"{what} needs {package}.", remedy=f"Install it: pip install {package} (the extra {extra})")
