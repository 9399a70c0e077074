"""Starts the studio: listens on loopback, prints the link with its token, and serves until Ctrl-C."""

import secrets
import signal
import socket
import sys
import threading
import webbrowser
from contextlib import suppress
from pathlib import Path

from trimtab.core.errors import InputError
from trimtab.core.listening import listen
from trimtab.studio.draft import RecipeDraft
from trimtab.studio.run_index import RunIndex
from trimtab.studio.state import Studio

_DEFAULT_PORT = 8642


def serve_studio(recipe: str | None, port: int | None, runs: str) -> None:
    studio = Studio(RunIndex(runs), RecipeDraft(), opens_on_new_page=recipe is None)
    if recipe not in (None, "demo"):
        studio.draft.open_file(Path(str(recipe)))
    listener = _listen(port)
    token, launch_token = secrets.token_urlsafe(24), None
    link = f"http://127.0.0.1:{listener.getsockname()[1]}/?token="
    # A browser that comes early waits in the socket's queue, so it can start while the rest is imported.
    print(f"trimtab studio: {link}{token}\nCtrl-C stops the studio. Runs continue without it.", flush=True)
    if sys.stdout.isatty():
        launch_token = secrets.token_urlsafe(24)
        threading.Thread(target=_open_browser, args=[link + launch_token], daemon=True).start()

    import uvicorn

    from trimtab.studio.auth import AuthMiddleware
    from trimtab.studio.routes import create_app

    app = AuthMiddleware(create_app(studio), token, launch_token)
    config = uvicorn.Config(app, log_level="warning", ws="wsproto", proxy_headers=False, timeout_graceful_shutdown=2)
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # SIGTERM shuts down as cleanly as Ctrl-C.
    with suppress(KeyboardInterrupt):
        uvicorn.Server(config).run([listener])


def _listen(port: int | None) -> socket.socket:
    if port is None:
        with suppress(InputError):
            return _listen(_DEFAULT_PORT)
    return listen("127.0.0.1", port or 0)


def _open_browser(link: str) -> None:
    with suppress(webbrowser.Error):
        # A text browser would take over the terminal, and cannot show the studio.
        if type(browser := webbrowser.get()) is not webbrowser.GenericBrowser:
            browser.open(link)
