"""Errors in one row of the user's data."""

from collections.abc import Sequence

from trimtab.core.errors import InputError


class ColumnError(InputError):
    """The data has no column, or more than one, that could have the role `role`."""

    role = ""
    columns_key = "data.columns"
    """The recipe key under which a column can be given that role."""


class ReadOptionError(InputError):
    """A file can be read only if its source names the `option`, which is `sheet` or `encoding`."""

    def __init__(
        self, problem: str, *, remedy: str | None = None, option: str = "", choices: Sequence[str] = ()
    ) -> None:
        super().__init__(problem, remedy=remedy)
        self.option, self.choices = option, choices


class RowError(Exception):
    """A row cannot be used. The caller that knows where the row came from reports the error with `at`.

    `unclear_role` is set if the cause is that no single column was found for that role.
    """

    def __init__(self, problem: str, *, remedy: str | None = None, unclear_role: str | None = None) -> None:
        super().__init__(problem)
        self.problem, self.remedy, self.unclear_role = problem, remedy, unclear_role
        self._columns_key = ColumnError.columns_key

    def __str__(self) -> str:
        return f"{self.problem} {self.remedy}" if self.remedy else self.problem

    def point_to_columns(self, key: str) -> None:
        """Make the advice name one source's own `columns`, since `data.columns` would change the others too."""
        self._columns_key = key
        self.problem = self.problem.replace("data.columns", key)
        self.remedy = self.remedy and self.remedy.replace("data.columns", key)

    def at(self, where: str) -> InputError:
        """Return the error to show to the user. `where` names the row, as in "train.csv line 14"."""
        if self.unclear_role is None:
            return InputError(f"{where}: {self.problem}", remedy=self.remedy)
        error = ColumnError(f"{where}: {self.problem}", remedy=self.remedy)
        error.role, error.columns_key = self.unclear_role, self._columns_key
        return error


def or_ignore(fix: str, name: str) -> str:
    """Return a remedy that offers `fix`, or else leaving out the column or the message key `name`."""
    return f"{fix}, or set data.ignore: [{name}]."
