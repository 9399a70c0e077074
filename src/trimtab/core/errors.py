"""Failures that a user can act on. Each message says what is wrong, where, and what to do."""

import re
from collections.abc import Iterable
from difflib import get_close_matches


class TrimtabError(Exception):
    """The run cannot go on."""

    exit_status = 1


class InputError(TrimtabError):
    """A recipe, file, model or folder is not usable as given."""

    exit_status = 2


class DoesNotFitError(TrimtabError):
    """The machine lacks the memory or the device."""

    exit_status = 3


class WorkerLostError(TrimtabError):
    """A worker has died or cannot be reached. New workers may well succeed."""


class ServiceError(Exception):
    """Raise it in a reward when a service that it needs has failed, and the completion cannot be the cause.

    The completion is then unscored. After any other exception, the reward counts at its worst.
    """


def did_you_mean(name: str, valid: Iterable[str]) -> str:
    """A sentence that names the nearest valid name, or lists them all if none is near."""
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
    """Only a GPU's allocator has an exception type of its own."""
    signs = ("out of memory", "can't allocate memory", "not enough memory", "_ALLOC_FAILED")
    by_type = isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError"
    return by_type or (isinstance(error, RuntimeError) and any(s in str(error) for s in signs))


def is_file_error(error: BaseException) -> bool:
    """Whether reading or writing a file failed. safetensors has its own type for that, and tokenizers has none."""
    is_from_rust = type(error) is Exception and re.search(r"\(os error \d+\)", str(error)) is not None
    return isinstance(error, OSError) or type(error).__name__ == "SafetensorError" or is_from_rust


def first_line(error: BaseException) -> str:
    """The gist of another library's error."""
    return next((line for line in str(error).splitlines() if line.strip()), type(error).__name__)
