"""A user's `Env`, with time limits, and with what it returns checked."""

import asyncio
import inspect
from collections.abc import Awaitable, Callable, Mapping
from copy import deepcopy
from functools import lru_cache, partial
from typing import Any

from trimtab.core.errors import InputError
from trimtab.core.protocols import Env
from trimtab.core.records import Message, Prompt, Reply, Row
from trimtab.envs.function_tools import ToolSignature
from trimtab.envs.tools import EnvTool, EpisodeError, FunctionCall, ToolResult, as_reward, bounded, content_of
from trimtab.recipe.user_code import is_async, load_function, user_traceback
from trimtab.recipe.variables import expand_variables
from trimtab.rewards.worker_pool import in_thread

_TOOLS = "The Env's tools"


def env_maker(use: Any, args: Mapping[str, Any]) -> Callable[[], Env]:
    use, args = expand_variables(use, "env.use"), expand_variables(args, "env.args")
    kind = load_function(use, "env.use") if isinstance(use, str) else use
    name = getattr(kind, "__name__", "it")
    for method in ("reset", "step") if isinstance(kind, type) or isinstance(use, str) else ():
        found = getattr(kind, method, None)
        if not inspect.iscoroutinefunction(found) or found is Env.reset:
            raise InputError(
                f"env.use: {name} lacks `async def {method}`. An Env has async reset(row) and step(message)."
            )
    try:
        # A subclass of a protocol shows a constructor that takes anything, unless it has its own.
        is_bare = isinstance(kind, type) and getattr(kind, "__init__", None) in (Env.__init__, object.__init__)
        (inspect.Signature() if is_bare else inspect.signature(kind)).bind(**args)
    except TypeError as error:
        raise InputError(f"env.args: {name} cannot be made with them: {error}. Correct them.") from None
    return lambda: kind(**deepcopy(args))


class UserEnv:
    def __init__(self, make: Callable[[], Env], time_limit: float) -> None:
        self._make, self._time_limit = make, time_limit
        self._env: Env | None = None
        self.tools: list[EnvTool] = []

    async def reset(self, row: Row) -> Prompt:
        return await self._guarded("reset", partial(self._reset, row))

    async def step(self, message: Message) -> Reply:
        return await self._guarded("step", partial(self._step, message))

    async def close(self) -> None:
        if close := getattr(self._env, "close", None):
            await self._guarded("close", close)

    async def _reset(self, row: Row) -> Prompt:
        self._env = self._make()
        if not (prompt := _prompt(await self._env.reset(deepcopy(row)))):
            raise EpisodeError("The Env's reset gave no prompt. Return text or messages.")
        self.tools = [self._tool(tool) for tool in getattr(self._env, "tools", None) or ()]
        return prompt

    async def _step(self, message: Message) -> Reply:
        assert self._env is not None
        given: Any = await self._env.step(deepcopy(message))
        reply = Reply(*given) if isinstance(given, tuple) and len(given) == 3 else given
        if not isinstance(reply, Reply):
            raise EpisodeError(f"The Env's step returned {given!r:.80}. Return a Reply, or (reply, reward, done).")
        return Reply(_prompt(reply.content), as_reward(reply.reward), bool(reply.done))

    def _tool(self, tool: Any) -> EnvTool:
        if callable(tool):
            unbound = getattr(tool, "__func__", None)
            signature = _method_signature(unbound) if unbound else ToolSignature(tool, _TOOLS)
            return EnvTool(
                signature.name, signature.description, signature.parameters, partial(self._call, signature, tool)
            )
        schema = tool.get("function", tool) if isinstance(tool, Mapping) else {}
        if not isinstance(schema.get("name"), str):
            raise EpisodeError(f"The Env's tools hold {tool!r:.80}. Give typed functions, or JSON schemas with a name.")
        return EnvTool(schema["name"], schema.get("description", ""), schema.get("parameters", {}))

    async def _call(
        self, signature: ToolSignature, function: Callable[..., Any], arguments: dict[str, Any]
    ) -> ToolResult:
        """A tool that overruns costs the episode, since it leaves the Env in no known state."""
        if isinstance(checked := signature.checked(arguments), ToolResult):
            return checked
        call = FunctionCall(signature.name, checked)
        plain = partial(in_thread, partial(call.run_plain, {call.name: function}))
        outcome = await self._guarded(call.name, partial(call.run, function) if is_async(function) else plain)
        return outcome.of_tool(gives_rewards=signature.gives_rewards)

    async def _guarded(self, method: str, call: Callable[[], Awaitable[Any]]) -> Any:
        limit = asyncio.timeout(self._time_limit)
        try:
            async with limit:
                return await result if inspect.isawaitable(result := call()) else result
        except (EpisodeError, InputError):
            raise
        except (Exception, SystemExit) as error:
            if limit.expired():
                words = f"was stopped at its limit of {self._time_limit:g} s (env.timeout_seconds)."
            else:
                words = f"failed:\n{user_traceback(error)}"
            raise EpisodeError(f"The Env's {method} {words}") from None


@lru_cache(maxsize=256)
def _method_signature(function: Callable[..., Any]) -> ToolSignature:
    """Every episode has its own instance, which the cache must not keep alive."""
    return ToolSignature(partial(function, None), _TOOLS)


def _prompt(value: Any) -> Any:
    """Messages with their content bounded; or else the content of one."""
    items = [value] if isinstance(value, Mapping) else value
    if isinstance(items, list | tuple) and all(isinstance(item, Mapping) and "role" in item for item in items):
        return [dict(item) | {"content": _content(item.get("content"))} for item in items]
    content = content_of(value)
    return content if isinstance(content, str) else [{"role": "user", "content": content}]


def _content(value: Any) -> Any:
    is_parts = isinstance(value, list) and all(isinstance(p, Mapping) and "type" in p for p in value)
    return bounded(value) if is_parts else content_of(value)
