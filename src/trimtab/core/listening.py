"""Opens the listening socket of the studio or of the API server."""

import errno
import re
import socket

from trimtab.core.errors import InputError

LOOPBACK_HOST = re.compile(r"(127(\.\d{1,3}){3}|localhost|\[::1\])(:\d{1,5})?", re.IGNORECASE)
"""The `Host` headers that no web page can get through DNS. Any port is allowed, since an SSH tunnel has its own."""


def listen(host: str, port: int) -> socket.socket:
    """Return a socket that listens, or raise an `InputError` that names the flag at fault. Port 0 is any free one."""
    if not 0 <= port < 2**16:
        raise InputError(f"{port} is not a valid port.", key="--port", remedy="Give a number up to 65535.")
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server((host, port), family=family, backlog=1024)
    except OSError as error:
        is_port = error.errno in (errno.EADDRINUSE, errno.EACCES)
        key, where = ("--port", port) if is_port else ("--host", host)
        reason = str(error.strerror or error).partition(" (")[0]
        raise InputError(f"cannot listen on {where}: {reason}.", key=key, remedy="Choose another.") from None
