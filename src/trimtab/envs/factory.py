"""Checks a run's tools, servers and `Env` when it starts, and opens an environment for each episode."""

import asyncio
import logging
import os
from collections.abc import Collection, Iterable, Sequence
from dataclasses import asdict
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from trimtab.core.errors import InputError, require_package
from trimtab.core.records import Task
from trimtab.core.text import excerpt, plural
from trimtab.data.errors import RowError
from trimtab.envs.agent_pool import AgentPool
from trimtab.envs.async_thread import AsyncThread, EnvProxy
from trimtab.envs.env_class import load_env_class
from trimtab.envs.episode_env import EpisodeEnv, StatefulEnv
from trimtab.envs.function_tools import FunctionTools
from trimtab.envs.hud.runtime import HudRuntime
from trimtab.envs.hud.task_files import read_hud_task
from trimtab.envs.mcp_server import McpServer
from trimtab.envs.trl_env import TrlEnv, TrlEnvPool
from trimtab.envs.user_env import UserEnv
from trimtab.recipe.env import EnvConfig
from trimtab.recipe.variables import Secrets, expand_task_variables, expand_variables, unset_variables
from trimtab.runs.log import FILE_ONLY

log = logging.getLogger(__name__)

_MAX_SERVERS_ON_SCREEN = 20
_MAX_CONCURRENT_STARTS = max(4, os.cpu_count() or 1)


class EnvFactory:
    """Creates the episodes' environments. Call `register_task` for every row, then `start`, then `open` per episode."""

    def __init__(
        self,
        settings: EnvConfig | None,
        data_folders: Sequence[Path],
        untrusted_reason: str | None,
        roles: Collection[str] = (),
    ) -> None:
        """If there is an `untrusted_reason`, tasks may neither run commands nor use environment variables.

        `roles` are the keys of `data.columns`.
        """
        self.settings = settings = settings or EnvConfig()
        self._data_folders, self._untrusted_reason = data_folders, untrusted_reason
        loaded = load_env_class(settings, roles) if settings.use else None
        self.trl = loaded if isinstance(loaded, TrlEnvPool) else None
        self._make_user_env = None if isinstance(loaded, TrlEnvPool) else loaded
        self.hud = None
        if settings.hud:
            self.hud = HudRuntime(settings.hud, data_folders, settings.timeout_seconds, untrusted_reason)
        self._functions = FunctionTools([tool.use for tool in settings.tools if tool.use], settings.timeout_seconds)
        self._recipe_servers = [McpServer(**t.model_dump(exclude={"use"})) for t in settings.tools if not t.use]
        self.agent = AgentPool(settings.agent) if settings.agent else None
        self.only_reward_for: set[str] = set()
        """The `reward_key` of the rows that learn from no reward but the environment's."""
        self._task_servers: dict[str, McpServer] = {}
        self._max_local_task_servers = 0
        self._warned: set[str] = set()
        self._thread: AsyncThread | None = None
        self._start_slots = asyncio.Semaphore(_MAX_CONCURRENT_STARTS)

    @property
    def is_used(self) -> bool:
        return bool(self.makes_prompts or self.settings.tools or self._task_servers)

    @property
    def makes_prompts(self) -> bool:
        """Whether the environment makes each episode's prompt, so that a row needs none."""
        return bool(self.settings.use or self.hud or self.agent)

    @property
    def has_env_reward(self) -> bool:
        """Whether the environment or a function tool can give a reward, whatever the row."""
        has_own = self._make_user_env or self.hud or (self.trl and self.trl.gives_reward())
        return bool(has_own or self._functions.gives_rewards)

    @property
    def has_tool_workers(self) -> bool:
        return self._functions.workers is not None

    @property
    def local_servers(self) -> int:
        """The largest number of server processes that one episode starts."""
        return _count_local(self._recipe_servers) + self._max_local_task_servers + bool(self.hud)

    @cached_property
    def secrets(self) -> Secrets:
        """The secrets in the tasks' servers. Read it only after every task has been registered."""
        return _secrets_of(self._task_servers.values())

    def register_task(self, task: Task, *, needs_reward: bool) -> None:
        """Check a row, and remember the servers that it names. Raises RowError."""
        if self.agent:
            self.agent.register_task(task, needs_reward=needs_reward)
            return
        if needs_reward:
            self.only_reward_for.add(task.reward_key)
        if self.hud:
            self.hud.register_task(task.row)
        if self.trl:
            self.trl.reset_arguments(task)
            if needs_reward and not (self.trl.gives_reward(task) or self._functions.gives_rewards):
                name = self.trl.classes[self.trl.name_for(task)].__name__
                raise InputError(f"missing, and {name} has no get_reward.", key="reward", remedy="Add one of them.")
        hud = read_hud_task(task.row, self._data_folders)
        if needs_reward and not (hud.evaluate or self.has_env_reward):
            if hud.servers:
                raise RowError("the task has no evaluate_tool, and the recipe no reward.", remedy="Add one of them.")
            from_tool = "; or let a tool give it, declared with `-> Reply`" if self._functions.tools else ""
            remedy = f"Add it, as in `reward: exact`{from_tool}; or set algorithm.name to sft, dpo or distill."
            raise InputError("missing.", key="reward", remedy=remedy)
        for server in hud.servers:
            if self._untrusted_reason and (server.command or "${" in repr(server)):
                action = "runs the command" if server.command else "sends your environment variables to"
                label = excerpt(_secrets_of([server]).hide(server.label), 300)
                raise RowError(f"this task {action} {label}.", remedy=self._untrusted_reason)
            self._task_servers.setdefault(repr(server), server)
        self._max_local_task_servers = max(self._max_local_task_servers, _count_local(hud.servers))

    def start(self) -> None:
        """Check the servers and log them before any is started. Then start the thread and a tool worker."""
        if self.agent:
            self.agent.start()
        if self.agent or not self.is_used:
            return
        if self._functions.python:
            self._functions.python.sandbox()
        servers = self._expand_servers(self._task_servers.values())
        if servers:
            require_package("mcp", "mcp", "An MCP server")
            from trimtab.envs.mcp_session import silence_client_logs

            silence_client_logs()
        for label, server in servers:
            try:
                server.check(label)
            except InputError as error:
                error.redact(self.secrets.hide)
                raise
        _log_servers(list(dict.fromkeys(self.secrets.hide(label) for label, _ in servers)))
        if unset := sorted({name for text in self._task_servers for name in unset_variables(text)}):
            log.warning("The tasks use variables that are not set, and so are empty: %s.", ", ".join(unset))
        if self.hud:
            self.hud.start()
        self._thread = AsyncThread(self.settings.timeout_seconds)
        if self._functions.workers:
            self._thread.submit(self._functions.workers.start()).result()

    def open(self, task: Task) -> EnvProxy:
        assert self._thread
        return EnvProxy(self._thread, partial(self._make_env, task))

    def release(self, instance: Any) -> None:
        """Take back an episode's `environment`, once its rewards have read it."""
        if self.trl:
            self.trl.release(instance)

    def close(self) -> None:
        if self.agent:
            self.agent.close()
        try:
            if thread := self._thread:
                self._thread = None
                thread.close(self._functions.close)
        finally:
            if self.trl:
                self.trl.close()
            if self.hud:
                self.hud.close()

    def _make_env(self, task: Task) -> EpisodeEnv:
        time_limit = self.settings.timeout_seconds
        hud = read_hud_task(task.row, self._data_folders)
        sessions = []
        if servers := self._expand_servers(hud.servers):
            from trimtab.envs.mcp_session import McpSession

            sessions = [McpSession(server, label, time_limit, self._start_slots) for label, server in servers]
        return EpisodeEnv(self._functions.tools, sessions, hud, self._stateful_env(task), self._warn_once)

    def _stateful_env(self, task: Task) -> StatefulEnv | None:
        if self.hud:
            return self.hud.open(task.row)
        if self.trl:
            return TrlEnv(self.trl, task)
        return UserEnv(self._make_user_env, self.settings.timeout_seconds) if self._make_user_env else None

    def _expand_servers(self, task_servers: Iterable[McpServer]) -> list[tuple[str, McpServer]]:
        """Return the recipe's servers and then these, with variables expanded, each after its unexpanded label."""
        expand = partial(expand_variables, key="env.tools")
        servers = [(server.label, server.expanded(expand)) for server in self._recipe_servers]
        return servers + [(server.label, server.expanded(expand_task_variables)) for server in task_servers]

    def _warn_once(self, key: str, text: str) -> None:
        if key not in self._warned:
            self._warned.add(key)
            log.warning("%s", self.secrets.hide(text))


def _log_servers(labels: Sequence[str]) -> None:
    if labels:
        log.info("Servers  Episodes will use these MCP servers. A command runs with your rights, without a shell.")
    for index, label in enumerate(labels):
        log.info("         %s", label.replace("\n", "\\n"), extra=None if index < _MAX_SERVERS_ON_SCREEN else FILE_ONLY)
    if len(labels) > _MAX_SERVERS_ON_SCREEN:
        log.info("         and %s, which train.log lists.", plural(len(labels) - _MAX_SERVERS_ON_SCREEN, "other"))


def _count_local(servers: Iterable[McpServer]) -> int:
    return sum(server.command is not None for server in servers)


def _secrets_of(servers: Iterable[McpServer]) -> Secrets:
    return Secrets.of({"env": {"tools": [asdict(server) for server in servers]}})
