"""One episode's session with an MCP server, through the official client."""

import asyncio
import base64
import json
import logging
import os
import sys
import threading
from collections import deque
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, nullcontext, suppress
from functools import partial
from pathlib import Path
from typing import Any, Self

import httpx2
import psutil
from mcp import ClientSession, MCPError, StdioServerParameters, stdio_client, types
from mcp.client.streamable_http import streamable_http_client
from mcp.shared.exceptions import ConnectionClosedError

from trimtab.core.errors import first_line
from trimtab.envs.mcp_server import McpServer
from trimtab.envs.tools import EnvTool, EpisodeError, ServerUnavailableError, ToolResult, bounded, content_of, failure

_CLOSE_SECONDS = 10
_HEAD_START_SECONDS = 5
_LAST_WORDS_SECONDS = 1
_LINES_KEPT, _LONGEST_LINE = 30, 2**12
_BLAME_THE_REQUEST = (400, 413, 422)
_MAY_CARRY_A_TOOL_ERROR = (404, 500)


def quieten_client() -> None:
    """It would print what servers send, and URLs with their secrets. Its failures reach us as exceptions too."""
    for logger in map(logging.getLogger, ("mcp", "client")):
        logger.propagate = False
        logger.handlers = logger.handlers or [logging.NullHandler()]


class McpSession:
    def __init__(self, server: McpServer, name: str, time_limit: float, starting: asyncio.Semaphore) -> None:
        """`server` has its variables filled in, and `name`, which errors use, has not."""
        self._server, self._name, self._time_limit, self._starting = server, name, time_limit, starting
        self._output: deque[str] = deque(maxlen=_LINES_KEPT)
        self._reader: threading.Thread | None = None
        self._ready: asyncio.Future[ClientSession] = asyncio.get_running_loop().create_future()
        self._closing = asyncio.Event()
        self._holder: asyncio.Task[None] | None = None
        self._outage: int | None = None
        """The HTTP status of the latest request, if it says that the service has failed, and not the call."""

    @property
    def title(self) -> str:
        """The name that an open server gives itself, if any."""
        return getattr(self._ready.result().server_info, "name", "")

    async def open(self) -> list[EnvTool]:
        # Programs that all start at once would each use up their time limit waiting for a core.
        async with self._starting if self._server.command else nullcontext():
            self._holder = asyncio.create_task(self._hold())
            await asyncio.wait([self._ready], timeout=min(_HEAD_START_SECONDS, self._time_limit))
        async with self._watched("at its start"):
            client, listed, cursor = await self._ready, [], None
            while True:
                page = await client.list_tools(params=types.PaginatedRequestParams(cursor=cursor) if cursor else None)
                listed += page.tools
                if not (cursor := page.next_cursor):
                    break
        return [
            EnvTool(
                self._server.prefix + tool.name,
                (tool.description or "").strip(),
                tool.input_schema,
                partial(self._call, tool.name),
            )
            for tool in listed
        ]

    async def request(self, name: str, arguments: dict[str, Any]) -> types.CallToolResult:
        """A call that the server refuses is a result with `is_error`. Any other failure costs the episode."""
        async with self._watched(f"in a call of {name}"):
            try:
                return await self._ready.result().call_tool(name, arguments)
            except MCPError as error:
                # Over HTTP, the client reports a gateway's failure or a lost session with codes of the protocol too.
                if isinstance(error, ConnectionClosedError) or self._outage:
                    raise
                return types.CallToolResult(content=[types.TextContent(text=f"Error: {error.message}")], is_error=True)

    async def close(self) -> None:
        if self._holder:
            self._closing.set()
            if self._ready.cancelled() or not self._ready.done():
                self._holder.cancel()
            await asyncio.wait([self._holder], timeout=_CLOSE_SECONDS)
            self._holder.cancel()

    def error(self, what: str, kind: type[EpisodeError] = EpisodeError) -> EpisodeError:
        output = "".join(self._output.copy()).rstrip()
        return kind(f"The MCP server {self._name} {what}" + f"\nIts error output:\n{output}" * bool(output))

    async def _call(self, name: str, arguments: dict[str, Any]) -> ToolResult:
        try:
            return outcome_from(await self.request(name, arguments))
        except ValueError:
            raise self.error(f"sent an image that is not base64, from {name}.") from None

    @asynccontextmanager
    async def _watched(self, when: str) -> AsyncIterator[None]:
        self._outage = None
        try:
            async with asyncio.timeout(self._time_limit):
                yield
        except TimeoutError:
            raise self.error(f"gave no answer {when} within {self._time_limit:g} s (env.timeout_seconds).") from None
        except Exception as error:
            if self._reader:
                await asyncio.to_thread(self._reader.join, _LAST_WORDS_SECONDS)
            cause = _innermost(error)
            words = f"failed {when}: {first_line(cause).rstrip('.')}"
            if self._outage:
                raise self.error(f"{words} (HTTP status {self._outage}).", ServerUnavailableError) from None
            is_unreachable = isinstance(cause, httpx2.ConnectError | httpx2.ConnectTimeout | httpx2.ProxyError)
            raise self.error(f"{words}.", ServerUnavailableError if is_unreachable else EpisodeError) from None

    async def _hold(self) -> None:
        """The client must be closed in the task that opened it, and cancels that task if its transport fails."""
        try:
            async with AsyncExitStack() as stack:
                incoming, outgoing = await (self._start(stack) if self._server.command else self._connect(stack))
                messages: Any = _WithContent(incoming)
                session = ClientSession(messages, outgoing, validate_tool_results=False)
                client = await stack.enter_async_context(session)
                await _greet(client)
                self._ready.set_result(client)
                await self._closing.wait()
        except Exception as error:
            if not self._ready.done():
                self._ready.set_exception(error)

    async def _connect(self, stack: AsyncExitStack) -> Any:
        http = httpx2.AsyncClient(
            headers=dict(self._server.headers),
            timeout=httpx2.Timeout(None, connect=self._time_limit / 2),  # To tell a dead host from a call that hangs.
            event_hooks={"response": [self._note_status]},
        )
        await stack.enter_async_context(http)
        transport = streamable_http_client(
            str(self._server.url), http_client=http, max_sse_event_size=None, keep_open_on_network_error=True
        )
        return await stack.enter_async_context(transport)

    async def _note_status(self, response: httpx2.Response) -> None:
        if response.request.method != "POST":
            return
        status, code = response.status_code, None
        if status in _MAY_CARRY_A_TOOL_ERROR:
            with suppress(ValueError, LookupError, TypeError):
                body = json.loads(await response.aread())
                code = body["error"]["code"] if body["jsonrpc"] else None
        is_tool_error = code is not None and (status == 500 or code in (types.METHOD_NOT_FOUND, types.INVALID_PARAMS))
        self._outage = status if status >= 300 and status not in _BLAME_THE_REQUEST and not is_tool_error else None

    async def _start(self, stack: AsyncExitStack) -> Any:
        server, guard = self._server, list[str]()
        if sys.platform != "win32":
            script, library = Path(__file__).with_name("guard.py"), Path(psutil.__file__).parents[1]
            guard = [sys.executable, "-I", "-S", str(script), str(os.getpid()), str(library)]
        words = [*guard, str(server.command), *server.args]
        parameters = StdioServerParameters(command=words[0], args=words[1:], env=dict(server.env), cwd=server.cwd)
        source, sink = os.pipe()
        self._reader = threading.Thread(target=self._keep_output, args=[source], daemon=True)
        self._reader.start()
        with os.fdopen(sink, "w") as errors:
            return await stack.enter_async_context(stdio_client(parameters, errors))

    def _keep_output(self, source: int) -> None:
        """In memory only, since it may hold secrets. A long line goes whole, so that no secret is left cut in two."""
        with os.fdopen(source, encoding="utf-8", errors="replace") as lines:
            is_whole = True
            while line := lines.readline(_LONGEST_LINE):
                is_cut = len(line) == _LONGEST_LINE and not line.endswith("\n")
                if is_whole:
                    self._output.append("(a very long line)\n" if is_cut else line)
                is_whole = not is_cut


async def _greet(client: ClientSession) -> None:
    """The handshake comes first, since only it opens a session, in which a server can keep an episode's state."""
    try:
        await client.initialize()
    except ConnectionClosedError:
        raise
    except MCPError as refusal:
        try:
            await client.discover()  # Protocol 2026-07-28 has no handshake.
        except MCPError:
            raise refusal from None


class _WithContent:
    """A server's messages, with an empty `content` beside a lone `structuredContent`, which the client refuses."""

    def __init__(self, stream: Any) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    async def __aenter__(self) -> Self:
        await self._stream.__aenter__()
        return self

    async def __aexit__(self, *error: object) -> None:
        await self._stream.__aexit__(*error)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Any:
        item = await anext(self._stream)
        result = getattr(getattr(item, "message", None), "result", None)
        if isinstance(result, dict) and "structuredContent" in result and result.get("content") is None:
            result["content"] = []
        return item


def outcome_from(result: types.CallToolResult) -> ToolResult:
    """What the model is shown. A structured result is shown as JSON, unless the server has put it into text too."""
    parts = [_part(block) for block in result.content]
    if result.structured_content is not None and not any(part.get("text", "").strip() for part in parts):
        images = [part for part in parts if part["type"] == "image"]
        parts = [{"type": "text", "text": content_of(result.structured_content)}, *images]
    if not parts and result.is_error:
        return failure("the tool failed, and did not say why.")
    return ToolResult(bounded(parts), failed=bool(result.is_error))


def _part(block: Any) -> dict[str, Any]:
    if block.type == "image":
        return {"type": "image", "image": base64.b64decode(block.data)}
    inner = getattr(block, "resource", block)
    return {"type": "text", "text": getattr(inner, "text", f"[{block.type}: {getattr(inner, 'uri', 'not shown')}]")}


def _innermost(error: BaseException) -> BaseException:
    """The client wraps a cause in groups, and in an error of its own."""
    if isinstance(error, BaseExceptionGroup):
        return _innermost(error.exceptions[0])
    return error.__cause__ if isinstance(error.__cause__, httpx2.HTTPError) else error
