"""Finding which accelerated paths are at fault."""

from collections.abc import Collection, Sequence

from trimtab.core.errors import DoesNotFitError
from trimtab.core.fast_paths import PATHS, with_dependents
from trimtab.selfcheck.trials import Failure, Trials


def find_failures(trials: Trials, paths: Sequence[str]) -> dict[str, Failure]:
    """The failures among `paths`, by path. One that needs a failed path is not tried, and is not listed.

    All the paths are tried together first, which is one trial on a sound machine. If that fails, they are turned on one
    at a time, and each that makes the trial fail is left off.
    """

    def try_with(on: Collection[str]) -> Failure | None:
        failure = trials.run(with_dependents(name for name in PATHS if name not in on))
        if failure and failure.kind == "out_of_memory":
            raise DoesNotFitError(
                f"The self-check ran out of memory before any weight was loaded ({failure.reason[:160]}). "
                "Free some memory (see trimtab doctor), or raise resources.memory_limit."
            )
        return failure

    if not paths or not (together := try_with(paths)):
        return {}
    passed: list[str] = []
    failures: dict[str, Failure] = {}
    for name in paths:
        if name in with_dependents(failures):
            continue
        if failure := together if together.kind == "no_reference" else try_with([*passed, name]):
            failures[name] = failure
        else:
            passed.append(name)
    return failures
