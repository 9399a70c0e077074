"""One file per command. The docstring of its `*_command` function is the command's `--help`.

The work is done in `trimtab.commands`. Each command imports what it needs only when it runs, and loads the recipe
first, so that `--help` and a mistake in a recipe are answered at once.
"""

from typing import Annotated, Literal

from cyclopts import Parameter

Flag = Annotated[bool, Parameter(negative="")]
LogLevel = Literal["debug", "info", "warning", "error"]
