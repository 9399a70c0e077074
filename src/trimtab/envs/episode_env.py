"""One episode's surroundings: the recipe's tools, a hud task's servers and the user's `Env`, as one."""

from __future__ import annotations

import asyncio
import math
import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from trimtab.core.errors import did_you_mean
from trimtab.core.records import Message, Prompt, Reply, Task
from trimtab.data.errors import RowError
from trimtab.data.messages import read_content
from trimtab.envs.hud import Call, HudTask, reward_in
from trimtab.envs.tools import Content, EnvTool, EpisodeError, failure
from trimtab.envs.user_env import UserEnv

if TYPE_CHECKING:
    from trimtab.envs.mcp_session import McpSession


@dataclass
class StepResult:
    """All that answers one message of the model's."""

    messages: list[Message] = field(default_factory=list)
    reward: float | None = None
    done: bool = False
    tool_errors: int = 0
    lost_reward: bool = False

    def earn(self, reward: float | None, done: bool) -> None:
        if reward is not None and not math.isfinite(reward):
            reward, self.lost_reward = None, True
        self.reward, self.done = total([self.reward, reward]), self.done or done


def total(rewards: Sequence[float | None]) -> float | None:
    given = [reward for reward in rewards if reward is not None]
    return sum(given) if given else None


class EpisodeEnv:
    def __init__(
        self,
        functions: Sequence[EnvTool],
        sessions: Sequence[McpSession],
        hud: HudTask,
        own: UserEnv | None,
        report: Callable[[str, str], None],
    ) -> None:
        """The last of the `sessions` are the hud task's. `report` is told of a function that failed."""
        self._functions, self._sessions, self._hud, self._own, self._report = functions, sessions, hud, own, report
        self._tools: dict[str, EnvTool] = {}
        self._of_task: dict[str, tuple[McpSession, str]] = {}
        """Every tool of the hud task's servers, hidden or not, with its name on its server."""
        self._answer_to: str | None = None

    async def reset(self, task: Task) -> tuple[Prompt, list[dict[str, Any]]]:
        """The first prompt, and the schemas of the tools that the model may call."""
        offered = [*self._functions, *await self._open_sessions()]
        observation = await self._call_for_task("setup_tool", self._hud.setup)
        prompt = await self._own.reset({**task.row, **task.roles}) if self._own else task.prompt
        for tool in [*offered, *(self._own.tools if self._own else ())]:
            if self._tools.setdefault(tool.name, tool) is not tool:
                raise EpisodeError(f"Two tools are named {tool.name}. Rename one.")
        if observation and self._hud.append_setup_output:
            from trimtab.envs.mcp_session import outcome_from

            content = outcome_from(observation[0]).content
            prompt = _followed_by(prompt, content if self._hud.initial_screenshot else _text_of(content))
        if system := self._hud.system_prompt:
            prompt = [{"role": "system", "content": system}, *_as_messages(prompt)]
        return prompt if isinstance(prompt, str) else _checked(prompt), [tool.schema for tool in self._tools.values()]

    async def step(self, message: Message, problem: str | None) -> StepResult:
        """Calls run in the order given, since one may change what the next finds."""
        if problem:
            return StepResult([{"role": "user", "content": problem}], tool_errors=1)
        response = StepResult()
        for call in message.get("tool_calls", ()):
            if not response.done:
                await self._answer_call(message, call, response)
        if "tool_calls" not in message:
            reply = await self._own.step(message) if self._own else Reply(done=True)
            response.earn(reply.reward, reply.done)
            response.messages += _as_messages(reply.content) if reply.content or not reply.done else []
            if reply.done and self._answer_to:
                session, name = self._of_task[self._answer_to]
                await session.request(name, {"response": message["content"]})
        response.messages = _checked(response.messages)
        return response

    async def evaluate(self) -> float | None:
        results = await self._call_for_task("evaluate_tool", self._hud.evaluate)
        try:
            return reward_in(results) if results else None
        except TypeError as error:
            raise EpisodeError(f"The task's evaluate_tool failed: {error}.") from None

    async def close(self) -> None:
        try:
            if self._own:
                await self._own.close()
        except EpisodeError as error:
            self._report("close", str(error))
        finally:
            await asyncio.gather(*(session.close() for session in self._sessions))

    async def _open_sessions(self) -> list[EnvTool]:
        """Gives the tools that the model may see."""
        listed = await asyncio.gather(*(session.open() for session in self._sessions), return_exceptions=True)
        hud, first = self._hud, len(self._sessions) - len(self._hud.servers)
        offered: list[tuple[int, EnvTool]] = []
        for number, (session, tools) in enumerate(zip(self._sessions, listed, strict=True)):
            if isinstance(tools, BaseException):
                raise tools
            if number < first:
                offered += [(number, tool) for tool in tools]
                continue
            for tool in tools:
                name = tool.name.removeprefix(hud.servers[number - first].prefix)
                self._of_task[tool.name] = session, name
                if (hud.response_tool_name or "response") in (name, tool.name):  # It is handed the final answer.
                    self._answer_to = tool.name
                elif hud.offers(tool.name):
                    offered.append((number, tool))
        if hud.response_tool_name and not self._answer_to:
            raise EpisodeError(self._no_such_tool("agent_config.response_tool_name", hud.response_tool_name))
        if hud.agent_tools and not self._of_task.keys() & set(hud.agent_tools):
            raise EpisodeError(self._no_such_tool("agent_tools", hud.agent_tools[0]))
        return self._with_distinct_names(offered)

    def _with_distinct_names(self, offered: Sequence[tuple[int, EnvTool]]) -> list[EnvTool]:
        """Takes each tool after the number of its session. A name that is taken twice gets its server's in front."""
        uses = Counter(tool.name for tool in [*self._functions, *(tool for _, tool in offered)])
        titles = [re.sub(r"[^A-Za-z0-9]+", "_", session.title).strip("_") for session in self._sessions]
        labels = [
            title if title and titles.count(title) == 1 else f"server{number}" for number, title in enumerate(titles, 1)
        ]
        return [
            replace(tool, name=f"{labels[number]}_{tool.name}") if uses[tool.name] > 1 else tool
            for number, tool in offered
        ]

    async def _call_for_task(self, key: str, calls: Sequence[Call]) -> list[Any]:
        results = []
        for name, arguments in calls:
            if name not in self._of_task:
                raise EpisodeError(self._no_such_tool(key, name))
            session, own_name = self._of_task[name]
            results.append(result := await session.request(own_name, arguments))
            if result.is_error:
                text = " ".join(getattr(block, "text", "") for block in result.content)
                raise session.error(f"failed in the task's {key}, {name}: {text}")
        return results

    def _no_such_tool(self, key: str, name: str) -> str:
        return f"The task's {key} names {name}, and its servers have no such tool. {did_you_mean(name, self._of_task)}"

    async def _answer_call(self, message: Message, call: dict[str, Any], response: StepResult) -> None:
        name, arguments = call["function"]["name"], call["function"]["arguments"]
        label = {"role": "tool", "name": name, "tool_call_id": call["id"]}
        if (tool := self._tools.get(name)) is None:
            outcome = failure(f"there is no tool named {name!r}. The tools are: {', '.join(self._tools)}.")
        elif tool.call:
            outcome = await tool.call(arguments)
        else:
            assert self._own
            reply = await self._own.step(message | {"tool_calls": [call]})
            first, *others = _as_messages(reply.content) or _as_messages("")
            response.messages += [first | label, *others]
            response.earn(reply.reward, reply.done)
            return
        if outcome.report:
            words = f"The tool {name} failed, and the model was told so. Later failures are only counted."
            self._report(name, f"{words}\n{outcome.report}")
        response.messages.append(label | {"content": outcome.content})
        response.tool_errors += outcome.failed
        response.lost_reward |= outcome.lost_reward
        response.earn(outcome.reward, outcome.done)


def _as_messages(prompt: Prompt) -> list[Message]:
    return [{"role": "user", "content": prompt}] if isinstance(prompt, str) else list(prompt)


def _text_of(content: Content) -> str:
    return content if isinstance(content, str) else "\n".join(part["text"] for part in content if "text" in part)


def _followed_by(prompt: Prompt, content: Content) -> Prompt:
    if not content:
        return prompt
    *earlier, last = _as_messages(prompt)
    if isinstance(last["content"], str) and isinstance(content, str):
        return [*earlier, last | {"content": f"{last['content']}\n\n{content}"}]
    parts = [[{"type": "text", "text": c}] if isinstance(c, str) else c for c in (last["content"], "\n\n", content)]
    return [*earlier, last | {"content": [part for each in parts for part in each]}]


def _checked(messages: list[Message]) -> list[Message]:
    """Read as a row's messages are, images included. Unlike those, they may all be empty."""
    try:
        read = read_content([*messages, {"role": "user", "content": "."}], "reply")
    except RowError as error:
        raise EpisodeError(f"What the environment gave cannot be shown to the model: {error}") from None
    assert isinstance(read, list)
    return read[:-1]
