"""Runs an ASGI app on a thread of its own, so that the model's steps on the calling thread never block it."""

import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import uvicorn
from starlette.types import ASGIApp

_SHUTDOWN_SECONDS = 2
_KEEP_ALIVE_SECONDS = 75
"""Longer than clients keep an idle connection, so that none sends a request just as the server closes it."""


@contextmanager
def serving_http(app: ASGIApp, listener: socket.socket) -> Iterator[None]:
    """Answer on the socket until the block ends. The requests that are open then get a moment to finish."""
    # Without this, a small response can wait 40 ms for the acknowledgement of its headers.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    config = uvicorn.Config(
        app,
        log_config=None,
        log_level="error",
        lifespan="off",
        ws="none",
        proxy_headers=False,
        timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        timeout_graceful_shutdown=_SHUTDOWN_SECONDS,
    )
    server = uvicorn.Server(config)
    thread = threading.Thread(target=server.run, args=[[listener]], name="http", daemon=True)
    thread.start()
    try:
        yield
    finally:
        server.should_exit = True
        thread.join()
