"""All that a run's episodes act in: checked at once, listed before the run, and opened for each episode."""

import asyncio
import logging
import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict
from functools import cached_property, partial
from pathlib import Path

from trimtab.core.errors import InputError, require_package
from trimtab.core.records import Task
from trimtab.core.text import excerpt, plural
from trimtab.data.errors import RowError
from trimtab.envs import hud
from trimtab.envs.async_thread import AsyncThread, TaskProxy
from trimtab.envs.episode_env import EpisodeEnv
from trimtab.envs.function_tools import FunctionTools
from trimtab.envs.mcp_server import McpServer
from trimtab.envs.user_env import UserEnv, env_maker
from trimtab.recipe.env import EnvConfig
from trimtab.recipe.variables import Secrets, expand_task_variables, expand_variables, unset_variables
from trimtab.runs.log import FILE_ONLY

log = logging.getLogger(__name__)

_ON_SCREEN = 20
_STARTS_AT_ONCE = max(4, os.cpu_count() or 1)


class EnvFactory:
    def __init__(self, settings: EnvConfig | None, folders: Sequence[Path], distrust: str | None) -> None:
        """`folders` hold the data files. With `distrust`, which says why, a task may run no command."""
        self.settings = settings = settings or EnvConfig()
        self._folders, self._distrust = folders, distrust
        self._make_own = env_maker(settings.use, settings.args) if settings.use else None
        self._functions = FunctionTools([tool.use for tool in settings.tools if tool.use], settings.timeout_seconds)
        self._servers = [McpServer(**tool.model_dump(exclude={"use"})) for tool in settings.tools if not tool.use]
        self._task_servers: dict[str, McpServer] = {}
        self._most_of_a_task = 0
        self._reported: set[str] = set()
        self._side: AsyncThread | None = None
        self._starting = asyncio.Semaphore(_STARTS_AT_ONCE)

    @property
    def is_used(self) -> bool:
        return bool(self._make_own or self.settings.tools or self._task_servers)

    @property
    def has_env_reward(self) -> bool:
        """Whether it can give a reward, whatever the row."""
        return bool(self._make_own or self._functions.gives_rewards)

    @property
    def has_tool_workers(self) -> bool:
        return self._functions.workers is not None

    @property
    def local_servers(self) -> int:
        """The most that one episode starts."""
        return sum(server.command is not None for server in self._servers) + self._most_of_a_task

    @cached_property
    def secrets(self) -> Secrets:
        """Of the tasks, once all have been noted."""
        return _secrets_of(self._task_servers.values())

    def register_task(self, task: Task, *, needs_reward: bool) -> None:
        """Check a row, and remember its servers. Raises RowError."""
        found = hud.read_task(task.row, self._folders)
        if needs_reward and not (found.evaluate or self.has_env_reward):
            if found.servers:
                raise RowError("the task has no evaluate_tool, and the recipe no reward. Add one of them.")
            other = "; or let a tool give it, declared with `-> Reply`" if self._functions.tools else ""
            raise InputError(
                f"reward: missing. Add it, as in `reward: exact`{other}; or set algorithm.name to sft, dpo or distill."
            )
        for server in found.servers:
            if self._distrust and (server.command or "${" in repr(server)):
                deed = "runs the command" if server.command else "sends your environment variables to"
                raise RowError(
                    f"this task {deed} {excerpt(_secrets_of([server]).hide(server.shown), 300)}. {self._distrust}"
                )
            self._task_servers.setdefault(repr(server), server)
        self._most_of_a_task = max(self._most_of_a_task, sum(server.command is not None for server in found.servers))

    def start(self) -> None:
        """Check the servers, and list them before any is started."""
        if not self.is_used:
            return
        written = self._with_fillers(self._task_servers.values())
        if written:
            require_package("mcp", "mcp", "An MCP server")
            from trimtab.envs.mcp_session import quieten_client

            quieten_client()
        for server, fill in written:
            if problem := server.filled(fill).problem():
                raise InputError(self.secrets.hide(f"The MCP server {server.shown}: {problem}"))
        self._announce(list(dict.fromkeys(self.secrets.hide(server.shown) for server, _ in written)))
        if unset := sorted({name for text in self._task_servers for name in unset_variables(text)}):
            log.warning("The tasks use variables that are not set, and so are empty: %s.", ", ".join(unset))
        self._side = AsyncThread(self.settings.timeout_seconds)
        if self._functions.workers:
            self._side.submit(self._functions.workers.start()).result()

    def close(self) -> None:
        if side := self._side:
            self._side = None
            side.close(self._close_workers)

    def open(self, task: Task) -> TaskProxy[EpisodeEnv]:
        assert self._side
        return TaskProxy(self._side, partial(self._stage, task))

    def _stage(self, task: Task) -> EpisodeEnv:
        limit, sessions = self.settings.timeout_seconds, []
        found = hud.read_task(task.row, self._folders)
        if written := self._with_fillers(found.servers):
            from trimtab.envs.mcp_session import McpSession

            sessions = [
                McpSession(server.filled(fill), server.shown, limit, self._starting) for server, fill in written
            ]
        own = UserEnv(self._make_own, limit) if self._make_own else None
        return EpisodeEnv(self._functions.tools, sessions, found, own, self._report)

    def _with_fillers(self, of_tasks: Iterable[McpServer]) -> list[tuple[McpServer, Callable[[str], str]]]:
        of_recipe: Callable[[str], str] = partial(expand_variables, key="env.tools")
        return [(server, of_recipe) for server in self._servers] + [
            (server, expand_task_variables) for server in of_tasks
        ]

    def _announce(self, servers: Sequence[str]) -> None:
        if servers:
            log.info("Servers  Episodes will use these MCP servers. A command runs with your rights, without a shell.")
        for number, shown in enumerate(servers):
            log.info("         %s", shown.replace("\n", "\\n"), extra=FILE_ONLY if number >= _ON_SCREEN else None)
        if len(servers) > _ON_SCREEN:
            log.info("         and %s, which train.log lists.", plural(len(servers) - _ON_SCREEN, "other"))

    def _report(self, name: str, text: str) -> None:
        if name not in self._reported:
            self._reported.add(name)
            log.warning("%s", self.secrets.hide(text))

    async def _close_workers(self) -> None:
        if self._functions.workers:
            await self._functions.workers.close()


def _secrets_of(servers: Iterable[McpServer]) -> Secrets:
    return Secrets.of({"env": {"tools": [asdict(server) for server in servers]}})
