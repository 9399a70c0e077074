"""Starting the studio: its socket, its routes, and the link that opens it."""

import secrets
import signal
import socket
import sys
import threading
import webbrowser
from contextlib import suppress
from pathlib import Path

from trimtab.core.errors import InputError
from trimtab.studio.draft import Draft
from trimtab.studio.run_index import Shelf

_USUAL_PORT = 8642


def serve_studio(recipe: str | None, port: int | None, runs: str) -> None:
    shelf, draft = Shelf(runs), Draft()
    if recipe not in (None, "demo"):
        draft.open_file(Path(str(recipe)))
    listener, token = _listen(port), secrets.token_urlsafe(24)
    port = listener.getsockname()[1]
    link = f"http://127.0.0.1:{port}/?token={token}"
    # A browser that comes early waits in the socket's queue, so it can start while the rest is imported.
    print(f"trimtab studio: {link}\nCtrl-C ends the studio. Runs go on without it.", flush=True)
    if sys.stdout.isatty():
        threading.Thread(target=_open_browser, args=[link], daemon=True).start()

    import uvicorn

    from trimtab.studio.auth import Gate
    from trimtab.studio.routes import application

    gate = Gate(application(shelf, draft), token, port)
    config = uvicorn.Config(gate, log_level="warning", ws="wsproto", proxy_headers=False, timeout_graceful_shutdown=2)
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # Either ends it in good order.
    with suppress(KeyboardInterrupt):
        uvicorn.Server(config).run([listener])


def _listen(port: int | None) -> socket.socket:
    if port is None:
        with suppress(InputError):
            return _listen(_USUAL_PORT)
    if not 0 <= (port or 0) < 2**16:
        raise InputError(f"--port: {port} is no port. Give a number up to 65535.")
    try:
        return socket.create_server(("127.0.0.1", port or 0))
    except OSError as error:
        raise InputError(f"--port {port}: {str(error.strerror).partition(' (')[0]}. Choose another.") from None


def _open_browser(link: str) -> None:
    with suppress(webbrowser.Error):
        # A text browser would take over the terminal, and cannot show the studio.
        if type(browser := webbrowser.get()) is not webbrowser.GenericBrowser:
            browser.open(link)
