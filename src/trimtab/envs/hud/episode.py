"""One episode of a task of hud 0.6, as the trainer sees it."""

import asyncio
import base64
from collections.abc import Mapping, Sequence
from contextlib import AsyncExitStack
from functools import partial
from itertools import groupby
from typing import Any

from trimtab.core.records import Message, Prompt, Reply, Task
from trimtab.envs.hud.processes import HudFork
from trimtab.envs.tools import (
    EnvTool,
    EpisodeError,
    MissingGradeError,
    ToolContent,
    ToolResult,
    tool_error,
    truncate_content,
)


class HudEpisode:
    """Starts the task in a fork of hud's process, passes the model's tool calls to it, and has the answer graded."""

    def __init__(self, fork: HudFork, request: Mapping[str, Any], lock: asyncio.Lock | None) -> None:
        """`request` is the `run` request of `host.py`. Episodes that would share state have the same `lock`."""
        self._fork, self._request, self._lock = fork, request, lock
        self._held = AsyncExitStack()
        self.tools: list[EnvTool] = []

    async def reset(self, task: Task) -> Prompt:
        if self._lock:
            await self._held.enter_async_context(self._lock)
        started = await self._fork.request("in tasks.start", do="run", **self._request)
        if "prompt" not in started:
            raise EpisodeError("hud ended the task before the model's first turn.")
        self.tools = [self._to_tool(tool["function"]) for tool in started["tools"]]
        # hud gives each block of content a message of its own.
        turns = groupby(started["prompt"], key=lambda message: message["role"])
        messages = [{"role": role, "content": _to_content([m["content"] for m in same])} for role, same in turns]
        if not any(message["content"] for message in messages):
            raise EpisodeError("The hud task gave no prompt.")
        system = self._request["task"].get("agent_config", {}).get("system_prompt")
        return [{"role": "system", "content": system}, *messages] if system else messages

    async def step(self, message: Message) -> Reply:
        return Reply(done=True)

    async def evaluate(self, answer: str) -> float:
        reward = (await self._fork.request("in tasks.grade", do="grade", answer=answer))["reward"]
        if reward is None:
            problem = f"The hud template {self._request['task']['id']} ended without a grade"
            raise MissingGradeError(f"{problem}. Make it yield a score after its prompt.")
        return float(reward)

    async def close(self) -> None:
        async with self._held:
            await self._fork.close()

    def _to_tool(self, function: Mapping[str, Any]) -> EnvTool:
        name = function["name"]
        return EnvTool(name, function.get("description") or "", function["parameters"], partial(self._call, name))

    async def _call(self, name: str, arguments: dict[str, Any]) -> ToolResult:
        result = await self._fork.request(f"in a call of {name}", do="call", name=name, arguments=arguments)
        content = _to_content(result["content"])
        if result["failed"] and not content:
            return tool_error("the tool failed, and did not say why.")
        return ToolResult(content, failed=result["failed"])


def _to_content(blocks: Sequence[Mapping[str, Any]]) -> ToolContent:
    """Convert MCP's blocks of content, as JSON."""
    parts: list[dict[str, Any]] = []
    for block in blocks:
        if block["type"] == "image":
            try:
                parts.append({"type": "image", "image": base64.b64decode(block["data"])})
            except ValueError:
                raise EpisodeError("The hud environment sent an image that is not base64.") from None
        else:
            inner = block.get("resource", block)
            parts.append(
                {"type": "text", "text": inner.get("text", f"[{block['type']}: {inner.get('uri', 'not shown')}]")}
            )
    return truncate_content(parts)
