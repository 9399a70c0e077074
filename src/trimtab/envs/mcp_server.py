"""The description of an MCP server. It is separate from the session so that checking a recipe needs no `mcp`."""

import shlex
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

from trimtab.core.errors import InputError
from trimtab.envs.server_process import missing_program_remedy


@dataclass(frozen=True, kw_only=True)
class McpServer:
    """An MCP server from a recipe or a task file: a `command` that speaks stdio, or the `url` of an HTTP server."""

    command: str | None = None
    args: tuple[str, ...] = ()
    env: Mapping[str, str] = field(default_factory=dict)
    cwd: str | None = None
    url: str | None = None
    headers: Mapping[str, str] = field(default_factory=dict)
    prefix: str = ""
    """The text that is put before the name of each of its tools."""

    @property
    def label(self) -> str:
        """The server as messages show it, without the values of variables and headers, which are often secret."""
        if self.command is None:
            return f"{self.url} (with {', '.join(self.headers)})" if self.headers else str(self.url)
        return " ".join([*(f"{name}=…" for name in self.env), shlex.join([self.command, *self.args])])

    def expanded(self, expand: Callable[[str], str]) -> Self:
        """Return the server with each `${VARIABLE}` replaced."""
        return replace(
            self,
            command=self.command and expand(self.command),
            args=tuple(map(expand, self.args)),
            env={name: expand(value) for name, value in self.env.items()},
            cwd=self.cwd and expand(self.cwd),
            url=self.url and expand(self.url),
            headers={name: expand(value).strip() for name, value in self.headers.items()},
        )

    def check(self, label: str) -> None:
        """Raise InputError if this server, whose variables are expanded, could never be reached."""
        if self.command is None:
            if str(self.url).startswith(("http://", "https://")):
                return
            problem, remedy = f"the url {self.url!r} does not start with http:// or https://.", "Correct it."
        elif self.cwd and not Path(self.cwd).is_dir():
            problem, remedy = f"the folder {self.cwd} does not exist.", "Correct cwd."
        elif advice := missing_program_remedy(self.command, self.cwd, self.env):
            problem, remedy = f"the program {self.command!r} is not found.", advice
        else:
            return
        raise InputError(f"The MCP server {label}: {problem}", remedy=remedy)
