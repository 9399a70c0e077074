"""One episode's environment, which combines the recipe's tools, a hud task's servers and the user's `Env`."""

from __future__ import annotations

import asyncio
import math
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Protocol

from trimtab.core.errors import did_you_mean
from trimtab.core.records import Message, Prompt, Reply, Task
from trimtab.data.errors import RowError
from trimtab.data.messages import as_messages, read_content
from trimtab.envs.hud.task_files import HudCall, HudTask, parse_reward
from trimtab.envs.tools import EnvTool, EpisodeError, MissingGradeError, ToolContent, tool_error

if TYPE_CHECKING:
    from trimtab.envs.mcp_session import McpSession


class StatefulEnv(Protocol):
    """The part of an episode's environment that makes its prompt: an `Env`, a class for TRL, or hud 0.6."""

    tools: list[EnvTool]
    """They are known after `reset`."""

    async def reset(self, task: Task) -> Prompt: ...

    async def step(self, message: Message) -> Reply: ...

    async def evaluate(self, answer: str) -> float | None: ...

    async def close(self) -> None: ...


@dataclass
class StepResult:
    """The environment's response to one message from the model."""

    messages: list[Message] = field(default_factory=list)
    reward: float | None = None
    done: bool = False
    tool_errors: int = 0
    reward_failed: bool = False
    """Whether a reward was not finite, or a tool that gives rewards failed."""

    def add_reward(self, reward: float | None, done: bool) -> None:
        if reward is None or math.isfinite(reward):
            self.reward = sum_rewards([self.reward, reward])
        else:
            self.reward_failed = True
        self.done |= done


def sum_rewards(rewards: Sequence[float | None]) -> float | None:
    present = [reward for reward in rewards if reward is not None]
    return sum(present) if present else None


@dataclass
class EpisodeEnv:
    """The environment of one episode. The agent loop calls `reset`, `step` for each turn, `evaluate` and `close`."""

    function_tools: Sequence[EnvTool]
    sessions: Sequence[McpSession]
    """The recipe's servers, and then the hud task's."""
    hud: HudTask
    user_env: StatefulEnv | None
    warn_once: Callable[[str, str], None]
    """It takes a key and a message."""
    _tools: dict[str, EnvTool] = field(default_factory=dict)
    _hud_tools: dict[str, tuple[McpSession, str]] = field(default_factory=dict)
    """Every tool of the hud task's servers, including hidden ones, with its session and its name there."""
    _response_tool: str | None = None
    """The hud tool that is sent the model's final answer."""

    async def reset(self, task: Task) -> tuple[Prompt, list[dict[str, Any]]]:
        """Return the first prompt, and the schemas of the tools that the model may call."""
        tools = [*self.function_tools, *await self._open_sessions()]
        setup_results = await self._call_hud_tools("setup_tool", self.hud.setup)
        prompt = task.prompt
        if self.user_env:
            prompt = await self.user_env.reset(task)
            tools += self.user_env.tools
        for tool in tools:
            if self._tools.setdefault(tool.name, tool) is not tool:
                raise EpisodeError(f"Two tools are named {tool.name}. Rename one.")
        if setup_results and self.hud.append_setup_output:
            from trimtab.envs.mcp_session import from_mcp_result

            content = from_mcp_result(setup_results[0]).content
            prompt = _append_content(prompt, content if self.hud.initial_screenshot else _text_only(content))
        if system := self.hud.system_prompt:
            prompt = [{"role": "system", "content": system}, *as_messages(prompt, "user")]
        return prompt if isinstance(prompt, str) else _validate(prompt), [tool.schema for tool in self._tools.values()]

    async def step(self, message: Message, parse_error: str | None) -> StepResult:
        """Respond to the model's message. Its tool calls run one after another, since each may affect the next."""
        if parse_error:
            return StepResult([{"role": "user", "content": parse_error}], tool_errors=1)
        result = StepResult()
        for call in message.get("tool_calls", ()):
            if not result.done:
                await self._run_tool_call(message, call, result)
        if "tool_calls" not in message:
            reply = await self.user_env.step(message) if self.user_env else Reply(done=True)
            result.add_reward(reply.reward, reply.done)
            if reply.content or not reply.done:
                result.messages += as_messages(reply.content, "user")
            if reply.done and self._response_tool:
                session, name = self._hud_tools[self._response_tool]
                await session.request(name, {"response": message["content"]})
        result.messages = _validate(result.messages)
        return result

    async def evaluate(self, answer: str) -> float | None:
        """Return the reward that the environment gives once the episode is over. `answer` is the model's last text."""
        rewards: list[float | None] = []
        with self._zero_without_grade(rewards):
            rewards.append(await self.user_env.evaluate(answer) if self.user_env else None)
        if results := await self._call_hud_tools("evaluate_tool", self.hud.evaluate):
            try:
                with self._zero_without_grade(rewards):
                    rewards.append(parse_reward(results))
            except TypeError as error:
                raise EpisodeError(f"The task's evaluate_tool failed: {error}.") from None
        return sum_rewards(rewards)

    async def instance(self) -> Any:
        """Return the instance of a class for TRL, which rewards get in `environments`, or else None."""
        return getattr(self.user_env, "instance", None)

    async def close(self) -> None:
        try:
            if self.user_env:
                await self.user_env.close()
        except EpisodeError as error:
            self.warn_once("close", str(error))
        finally:
            await asyncio.gather(*(session.close() for session in self.sessions))

    @contextmanager
    def _zero_without_grade(self, rewards: list[float | None]) -> Iterator[None]:
        try:
            yield
        except MissingGradeError as error:
            self.warn_once(str(error), f"{error} Until then, such an episode gets 0.")
            rewards.append(0.0)

    async def _open_sessions(self) -> list[EnvTool]:
        """Open the MCP sessions, and return those of their tools that the model may see."""
        listings = await asyncio.gather(*(session.open() for session in self.sessions), return_exceptions=True)
        hud = self.hud
        recipe_servers = len(self.sessions) - len(hud.servers)
        visible: list[tuple[int, EnvTool]] = []
        for index, (session, tools) in enumerate(zip(self.sessions, listings, strict=True)):
            if isinstance(tools, BaseException):
                raise tools
            if index < recipe_servers:
                visible += [(index, tool) for tool in tools]
                continue
            for tool in tools:
                name = tool.name.removeprefix(hud.servers[index - recipe_servers].prefix)
                self._hud_tools[tool.name] = session, name
                if (hud.response_tool_name or "response") in (name, tool.name):
                    self._response_tool = tool.name
                elif hud.allows(tool.name):
                    visible.append((index, tool))
        if hud.response_tool_name and not self._response_tool:
            raise self._unknown_tool("agent_config.response_tool_name", hud.response_tool_name)
        if hud.agent_tools and not self._hud_tools.keys() & set(hud.agent_tools):
            raise self._unknown_tool("agent_tools", hud.agent_tools[0])
        return self._with_unique_names(visible)

    def _with_unique_names(self, tools: Sequence[tuple[int, EnvTool]]) -> list[EnvTool]:
        """Prefix each name that occurs twice with the name of its server. Each tool comes with its session's index."""
        uses = Counter(tool.name for tool in [*self.function_tools, *(tool for _, tool in tools)])
        titles = [re.sub(r"[^A-Za-z0-9]+", "_", session.title).strip("_") for session in self.sessions]
        labels = [title if title and titles.count(title) == 1 else f"server{n}" for n, title in enumerate(titles, 1)]
        return [replace(tool, name=f"{labels[i]}_{tool.name}") if uses[tool.name] > 1 else tool for i, tool in tools]

    async def _call_hud_tools(self, key: str, calls: Sequence[HudCall]) -> list[Any]:
        results = []
        for name, arguments in calls:
            if name not in self._hud_tools:
                raise self._unknown_tool(key, name)
            session, name_on_server = self._hud_tools[name]
            results.append(result := await session.request(name_on_server, arguments))
            if result.is_error:
                text = " ".join(getattr(block, "text", "") for block in result.content)
                raise session.error(f"failed in the task's {key}, {name}: {text}")
        return results

    def _unknown_tool(self, key: str, name: str) -> EpisodeError:
        suggestion = did_you_mean(name, self._hud_tools)
        return EpisodeError(f"The task's {key} names {name}, and its servers have no such tool. {suggestion}")

    async def _run_tool_call(self, message: Message, call: dict[str, Any], step: StepResult) -> None:
        name = call["function"]["name"]
        header = {"role": "tool", "name": name, "tool_call_id": call["id"]}
        if (tool := self._tools.get(name)) is None:
            result = tool_error(f"there is no tool named {name!r}. The tools are: {', '.join(self._tools)}.")
        elif tool.call:
            result = await tool.call(call["function"]["arguments"])
        else:
            assert self.user_env  # Only the user's Env has tools that are bare schemas.
            reply = await self.user_env.step(message | {"tool_calls": [call]})
            first, *others = as_messages(reply.content or "", "user")
            step.messages += [first | header, *others]
            step.add_reward(reply.reward, reply.done)
            return
        if result.warning:
            summary = f"The tool {name} failed, and the model was told so. Later failures are only counted."
            self.warn_once(name, f"{summary}\n{result.warning}")
        step.messages.append(header | {"content": result.content})
        step.tool_errors += result.failed
        step.reward_failed |= result.reward_failed
        step.add_reward(result.reward, result.done)


def _text_only(content: ToolContent) -> str:
    return content if isinstance(content, str) else "\n".join(part["text"] for part in content if "text" in part)


def _append_content(prompt: Prompt, content: ToolContent) -> Prompt:
    """Append content to the prompt's last message, after a blank line."""
    if not content:
        return prompt
    *earlier, last = as_messages(prompt, "user")
    if isinstance(last["content"], str) and isinstance(content, str):
        return [*earlier, last | {"content": f"{last['content']}\n\n{content}"}]
    pieces = [[{"type": "text", "text": c}] if isinstance(c, str) else c for c in (last["content"], "\n\n", content)]
    return [*earlier, last | {"content": [part for piece in pieces for part in piece]}]


def _validate(messages: list[Message]) -> list[Message]:
    try:
        return read_content(messages, "reply")
    except RowError as error:
        raise EpisodeError(f"The environment's reply cannot be shown to the model: {error}") from None
