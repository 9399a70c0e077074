"""Runs an ASGI app on a thread of its own, so that the model's steps on the calling thread never block it."""

import asyncio
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import uvicorn
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from trimtab.server.errors import shutting_down

_ANSWER_SECONDS = 0.5
"""At shutdown, a request whose response has not begun after this long gets a 503 error."""
_SHUTDOWN_SECONDS = 2
"""A connection that is still open after this long is dropped, since its client is not reading."""
_KEEP_ALIVE_SECONDS = 75
"""Longer than clients keep an idle connection, so that none sends a request just as the server closes it."""


@contextmanager
def serving_http(app: ASGIApp, listener: socket.socket) -> Iterator[None]:
    """Answer on the socket until the block ends. The requests that are open then get a moment to finish."""
    # Without this, a small response can wait 40 ms for the acknowledgement of its headers.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    requests = _OpenRequests(app)
    config = uvicorn.Config(
        requests,
        log_config=None,
        log_level="error",
        lifespan="off",
        ws="none",
        proxy_headers=False,
        timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        timeout_graceful_shutdown=2 * _SHUTDOWN_SECONDS,
    )
    server = _Server(config, requests)
    thread = threading.Thread(target=server.run, args=[[listener]], name="http", daemon=True)
    thread.start()
    try:
        yield
    finally:
        server.should_exit = True
        thread.join()


class _OpenRequests:
    """Wraps an app, so that a shutdown can answer the requests that are still being uploaded or prepared."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app
        self._unanswered: set[asyncio.Timeout] = set()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        timeout, has_begun = asyncio.timeout(None), False

        async def watched_send(message: Message) -> None:
            nonlocal has_begun
            has_begun = True
            self._unanswered.discard(timeout)
            await send(message)

        try:
            async with timeout:
                self._unanswered.add(timeout)
                await self._app(scope, receive, watched_send)
        except TimeoutError:
            if not timeout.expired():
                raise
            if not has_begun:
                await shutting_down().response()(scope, receive, send)
        finally:
            self._unanswered.discard(timeout)

    def refuse_unanswered(self) -> None:
        for timeout in self._unanswered:
            timeout.reschedule(0)


class _Server(uvicorn.Server):
    """Ends every request at shutdown. uvicorn would cancel those that remain, and print a traceback for each."""

    def __init__(self, config: uvicorn.Config, requests: _OpenRequests) -> None:
        super().__init__(config)
        self._requests = requests

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        loop = asyncio.get_running_loop()
        loop.call_later(_ANSWER_SECONDS, self._requests.refuse_unanswered)
        loop.call_later(_SHUTDOWN_SECONDS, self._drop_connections)
        await super().shutdown(sockets)

    def _drop_connections(self) -> None:
        for connection in list(self.server_state.connections):
            connection.transport.abort()
