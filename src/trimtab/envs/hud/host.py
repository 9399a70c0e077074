"""Runs episodes of hud 0.6. It is a script for the Python that has hud installed, and imports nothing of trimtab.

Importing hud takes seconds, so it is done once, and each episode gets a fork of this process. Standard input is a
socket, over which the trainer sends two file descriptors for each fork: a socket for lines of JSON, and a pipe for
whatever the fork prints. The fork loads the user's environment anew, so no two episodes share its state.

| The trainer sends | The fork answers |
|---|---|
| (nothing) | `pid`, of the process whose descendants are the episode's |
| `list`, with `source` | `tasks` |
| `inspect`, with `source` or `url`, and `env` | `templates`, and the `resources` that an episode uses |
| `run`, with `source` or `url`, and `task` | `prompt` and `tools` |
| then `call`, with `name` and `arguments` | `content` and `failed` |
| then `grade`, with `answer` | `reward`, which is null if the template yields no grade |

Any answer may be `error` instead, and `exit` follows when the fork has ended.
"""

import asyncio
import contextlib
import ctypes
import gc
import importlib
import json
import os
import signal
import socket
import sys
import traceback
from collections.abc import AsyncGenerator
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

from hud.agents.openai_compatible.agent import OpenAIChatAgent
from hud.agents.tool_agent import RunState, ToolAgent
from hud.agents.types import AgentStep, ToolAgentConfig
from hud.clients import connect
from hud.environment import load_environment
from hud.eval import DockerRuntime, LocalRuntime, Runtime, Task, Taskset, rollout
from hud.types import MCPToolCall

_SET_CHILD_SUBREAPER = 36
_MAX_LINE_BYTES = 2**28
_TOOL_PROTOCOLS = {client.protocol for client in OpenAIChatAgent.clients}


class _Trainer:
    """A fork's connection to the trainer."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader, self._writer = reader, writer

    async def send(self, **message: Any) -> None:
        self._writer.write(json.dumps(message).encode() + b"\n")
        await self._writer.drain()

    async def receive(self) -> dict[str, Any]:
        if not (line := await self._reader.readline()):
            raise asyncio.CancelledError
        return json.loads(line)

    async def close(self) -> None:
        self._writer.close()
        await self._writer.wait_closed()


class _TrainerAgent(ToolAgent):  # type: ignore[misc]
    """An agent of hud whose turns come from the trainer. It has the tools that hud gives an OpenAI-compatible model."""

    tool_catalog = OpenAIChatAgent.tool_catalog

    def __init__(self, trainer: _Trainer) -> None:
        super().__init__(ToolAgentConfig(max_steps=sys.maxsize))
        self._trainer = trainer

    async def _initialize_state(self, *, prompt: list[Any]) -> Any:
        return RunState(messages=[{"prompt": [message.model_dump(mode="json") for message in prompt]}])

    async def get_response(self, state: Any, **_: Any) -> Any:
        latest = state.messages.pop()
        await self._trainer.send(**latest, **({"tools": state.params} if "prompt" in latest else {}))
        request = await self._trainer.receive()
        if request["do"] == "grade":
            return AgentStep(content=request["answer"], done=True)
        return AgentStep(tool_calls=[MCPToolCall(name=request["name"], arguments=request["arguments"])])

    def _format_message(self, role: str, text: str) -> NoReturn:
        raise NotImplementedError("Only hud's automatic replies use this, and they are off.")

    def _format_result(self, call: Any, result: Any, state: Any) -> dict[str, Any]:
        content = [block.model_dump(mode="json") for block in result.content]
        if result.structuredContent is not None and not any(block.get("text", "").strip() for block in content):
            content.append({"type": "text", "text": json.dumps(result.structuredContent, ensure_ascii=False)})
        return {"content": content, "failed": result.isError}


class _GradeWatch:
    """Notices a template that ends after its prompt. hud gives that a score of 0, and does not say so."""

    ended_without_grade = False

    async def run(self, template: Any, /, **args: Any) -> AsyncGenerator[Any, Any]:
        async with contextlib.aclosing(template(**args)) as steps:
            try:
                answer = yield await anext(steps)
                yield await steps.asend(answer)
            except StopAsyncIteration:
                self.ended_without_grade = True


def _served(request: dict[str, Any]) -> Any:
    """hud tries to connect again and again. It has to give up, and say why, before the trainer's time limit."""
    return Runtime(request["url"], params={"ready_timeout": request["time_limit"] / 2})


async def _list(request: dict[str, Any], trainer: _Trainer) -> dict[str, Any]:
    context = {"base_path": Path.cwd()}
    tasks = request["taskset"]
    return {"tasks": [task.model_dump(mode="json", exclude_none=True, context=context) for task in tasks]}


async def _inspect(request: dict[str, Any], trainer: _Trainer) -> dict[str, Any]:
    """Start the environment, and report its templates, its capabilities and the addresses and folders behind them."""
    env = request.get("environment")
    served = LocalRuntime(env) if env else _served(request)
    async with served(Task(env=request["env"], id="inspect")) as runtime, connect(runtime) as client:
        templates = [template["id"] for template in await client.list_tasks()]
        capabilities = env.capabilities if env else client.manifest.bindings
        resources = [c.url if env else c.name for c in capabilities if c.protocol in _TOOL_PROTOCOLS]
        resources += [str(workspace.root) for workspace in getattr(env, "_workspaces", {}).values()]
        unused = [c.protocol for c in capabilities if c.protocol not in {*_TOOL_PROTOCOLS, "filetracking/1"}]
    return {"templates": templates, "resources": resources, "unused": unused}


async def _run(request: dict[str, Any], trainer: _Trainer) -> dict[str, Any]:
    def place(task: Any) -> Any:
        """Choose as `hud eval` does. A task's verifier may need another environment than the task."""
        if request["url"]:
            return _served(request)(task)
        if task.runtime_config and (task.runtime_config.image or task.runtime_config.compose):
            return DockerRuntime()(task)
        return LocalRuntime(request["environment"] if task.env == request["env"] else request["source"])(task)

    # hud would enforce the time limit in `agent_config`, which includes the time spent waiting for the sampler.
    task = Task.model_validate(request["task"] | {"agent_config": None}, context={"base_path": Path.cwd()})
    watch = _GradeWatch()
    if (env := request.get("environment")) and not task.verifier and (template := env.tasks.get(task.id)):
        template.func = partial(watch.run, template.func)
    run = await rollout(task, _TrainerAgent(trainer), runtime=place)
    if run.grade.is_error or run.trace.status == "error":
        return {"error": run.trace.error or "its grade has isError set."}
    return {"reward": None if watch.ended_without_grade else run.reward}


def _report_unless_cancelled(loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
    """Python 3.11 prints a traceback for each connection that hud cancels, which would bury the task's own error."""
    if not isinstance(context.get("exception"), asyncio.CancelledError):
        loop.default_exception_handler(context)


async def _answer(request: dict[str, Any], channel: socket.socket) -> None:
    task = asyncio.current_task()
    assert task
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, task.cancel)  # Then the shutdown hooks run.
    asyncio.get_running_loop().set_exception_handler(_report_unless_cancelled)
    trainer = _Trainer(*await asyncio.open_unix_connection(sock=channel.dup(), limit=_MAX_LINE_BYTES))
    try:
        await trainer.send(**await {"list": _list, "inspect": _inspect, "run": _run}[request["do"]](request, trainer))
    except asyncio.CancelledError:
        # hud tears a cancelled rollout down in the background.
        if others := asyncio.all_tasks() - {task}:
            await asyncio.wait(others, timeout=1)
    await trainer.close()


def _serve(channel: socket.socket) -> None:
    with channel.makefile("rb") as lines:
        request = json.loads(lines.readline() or "null")
    if request is None:
        return
    try:
        # The user's files are loaded before there is an event loop, since they may run one of their own.
        if folder := request["folder"]:
            os.chdir(folder)
            sys.path.insert(0, folder)
        if request["do"] == "list":
            request["taskset"] = Taskset.from_file(request["source"])
        elif request["source"]:
            request["environment"] = load_environment(Path(request["source"]), name=request["env"])
        asyncio.run(_answer(request, channel))
    except Exception as error:
        channel.sendall(json.dumps({"error": _describe(error)}).encode() + b"\n")


def _describe(error: BaseException) -> str:
    """Return the traceback without the frames of hud and of Python itself."""
    report = traceback.TracebackException.from_exception(error)
    libraries = (sys.prefix, sys.base_prefix + "/lib", __file__, "<frozen")
    report.stack[:] = [frame for frame in report.stack if not frame.filename.startswith(libraries)]
    return "".join(report.format(chain=False)).strip()


def _supervise(channel: socket.socket, output: int) -> None:
    """Run `_serve` in a child, report how it ended, and stay until every process that it started has ended too."""
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    if sys.platform == "linux":  # The child's orphans become this process's children, so that they can be found.
        ctypes.CDLL(None).prctl(_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(output, 1)
    os.dup2(output, 2)
    os.close(output)
    if not (child := os.fork()):
        _serve(channel)
        return
    with contextlib.suppress(OSError):
        channel.sendall(json.dumps({"pid": os.getpid()}).encode() + b"\n")
    with contextlib.suppress(ChildProcessError):
        while True:
            pid, status = os.wait()
            if pid == child:
                with contextlib.suppress(OSError):
                    channel.sendall(b"\n" + json.dumps({"exit": os.waitstatus_to_exitcode(status)}).encode() + b"\n")


def main() -> None:
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # No fork is waited for.
    importlib.import_module("fastmcp.server")  # hud would import it in every fork, at ten times the episode's cost.
    gc.freeze()  # Otherwise each fork's garbage collector would copy the pages that the forks share.
    requests = socket.socket(fileno=os.dup(0))
    requests.sendall(b"\n")
    while descriptors := socket.recv_fds(requests, 1, 2)[1]:
        if not os.fork():
            status = 1
            try:
                requests.close()
                os.set_inheritable(descriptors[0], False)
                _supervise(socket.socket(fileno=descriptors[0]), descriptors[1])
                status = 0
            except BaseException:
                traceback.print_exc()
            finally:
                os._exit(status)
        for descriptor in descriptors:
            os.close(descriptor)


if __name__ == "__main__":
    main()
