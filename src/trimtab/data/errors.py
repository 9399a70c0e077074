"""Errors in one row of the user's data."""

from trimtab.core.errors import InputError


class RowError(Exception):
    """A row cannot be used. The caller that knows where the row came from reports the error with `at`."""

    def __init__(self, problem: str, *, remedy: str | None = None) -> None:
        super().__init__(problem)
        self.problem, self.remedy = problem, remedy

    def __str__(self) -> str:
        return f"{self.problem} {self.remedy}" if self.remedy else self.problem

    def at(self, where: str) -> InputError:
        """Return the error to show to the user. `where` names the row, as in "train.csv line 14"."""
        return InputError(f"{where}: {self.problem}", remedy=self.remedy)
