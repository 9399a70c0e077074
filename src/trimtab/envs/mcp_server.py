"""Where an MCP server is, as a recipe or a task file gives it."""

import os
import shlex
import shutil
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self


@dataclass(frozen=True, kw_only=True)
class McpServer:
    command: str | None = None
    args: tuple[str, ...] = ()
    env: Mapping[str, str] = field(default_factory=dict)
    cwd: str | None = None
    url: str | None = None
    headers: Mapping[str, str] = field(default_factory=dict)
    prefix: str = ""
    """Of its tools' names."""

    @property
    def shown(self) -> str:
        """Without the values of variables and headers, which are often secret."""
        if self.command is None:
            return str(self.url) + f" (with {', '.join(self.headers)})" * bool(self.headers)
        return " ".join([*(f"{name}=…" for name in self.env), shlex.join([self.command, *self.args])])

    def filled(self, fill: Callable[[str], str]) -> Self:
        """With each `${VARIABLE}` replaced."""
        return replace(
            self,
            command=self.command and fill(self.command),
            args=tuple(map(fill, self.args)),
            env={name: fill(value) for name, value in self.env.items()},
            cwd=self.cwd and fill(self.cwd),
            url=self.url and fill(self.url),
            headers={name: fill(value).strip() for name, value in self.headers.items()},
        )

    def problem(self) -> str | None:
        """Why, once filled, it could never be reached."""
        if self.command is None:
            is_url = str(self.url).startswith(("http://", "https://"))
            return None if is_url else f"the url {self.url!r} does not start with http:// or https://. Correct it."
        if self.cwd and not Path(self.cwd).is_dir():
            return f"the folder {self.cwd} does not exist. Correct cwd."
        program = str(Path(self.cwd or "", self.command).absolute()) if os.path.dirname(self.command) else self.command  # noqa: PTH120 (Path drops a leading ./)
        if shutil.which(program, path=self.env.get("PATH")):
            return None
        remedy = (
            "No shell is used, so put the arguments under args."
            if " " in self.command
            else "Install it, or give its path."
        )
        return f"the program {self.command!r} is not found. {remedy}"
