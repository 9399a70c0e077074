"""Writes and reads the list of test results that the `code` reward saves with each completion, as `NAME/tests`."""

import re

_MAX_TESTS_LISTED = 50
_PASSED, _FAILED, _REASON = "passed: ", "failed: ", "  # "

Outcomes = list[tuple[str, str | None]]
"""Each test's label, and why it failed, or None if it passed."""


def format_listing(outcomes: Outcomes) -> str:
    """Return a line per test. Of many tests, the failures come first, and the rest are only counted."""
    if len(outcomes) > _MAX_TESTS_LISTED:
        outcomes = sorted(outcomes, key=lambda outcome: outcome[1] is None)
    lines = [f"{_FAILED}{label}{_REASON}{reason}" if reason else f"{_PASSED}{label}" for label, reason in outcomes]
    hidden = len(lines) - _MAX_TESTS_LISTED
    return "\n".join(lines[:_MAX_TESTS_LISTED] + ([f"and {hidden} more"] if hidden > 0 else []))


def parse_listing(listing: str) -> tuple[Outcomes, int]:
    """Return the tests that are listed, and how many more there were. Any other text has no tests."""
    outcomes: Outcomes = []
    for line in listing.split("\n"):
        if line.startswith(_PASSED):
            outcomes.append((line.removeprefix(_PASSED), None))
        elif line.startswith(_FAILED):
            label, _, reason = line.removeprefix(_FAILED).rpartition(_REASON)
            outcomes.append((label, reason))
    hidden = re.search(r"\nand (\d{1,9}) more$", listing)
    return outcomes, int(hidden[1]) if hidden else 0


def first_failure(listing: str) -> str | None:
    """Return why the first test failed."""
    return next((reason for _, reason in parse_listing(listing)[0] if reason), None)
