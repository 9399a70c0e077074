"""The conversation of `trimtab doctor --free`."""

from collections.abc import Sequence

from trimtab.commands.doctor import free_device
from trimtab.core.errors import DoesNotFitError, InputError
from trimtab.core.text import printable
from trimtab.doctor.freeing import Claim
from trimtab.doctor.problems import describe_holder


def free_and_report(index: int, *, ask: bool) -> None:
    def agree(claims: Sequence[Claim]) -> bool:
        print(f"GPU {index} is held by:" if claims else f"No process is known to hold GPU {index}.")
        for claim in claims:
            print(
                printable(f"  {describe_holder(claim.holder)}{f': stays, as {claim.spared}' if claim.spared else ''}")
            )
        own = sum(claim.process is not None for claim in claims)
        agreed = own > 0 and (not ask or _confirm(own))
        if claims and not agreed:
            print("Nothing was stopped.")
        return agreed

    outcomes = free_device(index, agree)
    for outcome in outcomes:
        print(printable(f"{describe_holder(outcome.holder)}: {outcome.text}."))
    if not all(outcome.gone for outcome in outcomes):
        raise DoesNotFitError(f"GPU {index} is still held.")


def _confirm(count: int) -> bool:
    try:
        answer = input(f"Stop your {'process' if count == 1 else f'{count} processes'}? Unsaved work is lost. [y/N] ")
    except EOFError:
        print()
        raise InputError("--free got no answer, so nothing was stopped. Add --yes to go on without asking.") from None
    return answer.strip().lower() in ("y", "yes")
