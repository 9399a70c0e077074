"""Kinds of option that several commands have."""

from typing import Annotated, Literal

from cyclopts import Parameter

Switch = Annotated[bool, Parameter(negative="")]
LogLevel = Literal["debug", "info", "warning", "error"]
