"""Access control. Anyone who reaches the studio can run code as its user, so every request and WebSocket is checked.

There is no cookie, because a browser sends a host's cookies to all of its ports. A request has the token in its URL:

- The printed link has it as `?token=`.
- A page's scripts, links and WebSocket have it as a prefix of their path, which NiceGUI adds as ASGI's `root_path`.
- Each page moves it from the address bar to `localStorage`, which only the same host and port can read.
- So a reload or a bookmark has no token. It gets a small page that asks again with the stored one.
"""

import re
import secrets

from starlette.datastructures import MutableHeaders
from starlette.requests import HTTPConnection
from starlette.responses import HTMLResponse, PlainTextResponse, RedirectResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send
from starlette.websockets import WebSocketClose

from trimtab.core.listening import LOOPBACK_HOST

STORE_TOKEN_SCRIPT = """<script>{
const address = new URL(location), prefixed = address.pathname.match(/^[/]token[/]([^/]+)(.*)/);
localStorage.setItem("trimtab-token", prefixed ? prefixed[1] : address.searchParams.get("token"));
if (prefixed) address.pathname = prefixed[2];
address.searchParams.delete("token");
history.replaceState(null, "", address);
}</script>"""
"""Goes in every page. If the browser has storage turned off, it stops early, and the token stays in the address."""

_WITHOUT_TOKEN = """<!doctype html><meta name="color-scheme" content="light dark"><title>trimtab studio</title>
<link rel="icon" href="data:,"><script>
const address = new URL(location), token = localStorage.getItem("trimtab-token");
address.pathname = address.pathname.replace(/^[/]token[/][^/]*/, "");
if (token && token !== address.searchParams.get("token")) {
  document.documentElement.hidden = true;
  address.searchParams.set("token", token);
  location.replace(address);
}
</script><p>This is trimtab studio. To use it, open the link that <code>trimtab studio</code> printed in its terminal.
"""
_TOKEN_PREFIX = re.compile(r"/token/([^/]+)(?=/)")
_HEADERS = {
    # Vue compiles its templates in the page, which needs the two unsafe sources.
    "Content-Security-Policy": "default-src 'self' 'unsafe-inline' 'unsafe-eval' data: blob:; frame-ancestors 'none'",
    "Referrer-Policy": "same-origin",  # Another port is another origin.
    "X-Content-Type-Options": "nosniff",
}


class AuthMiddleware:
    """Admits a request only if it has a loopback `Host`, no foreign `Origin`, and the token in its URL.

    `launch_token` is exchanged for the token once. It is for the browser's command line, which other users can read.
    """

    def __init__(self, app: ASGIApp, token: str, launch_token: str | None = None) -> None:
        self._app, self._token, self._launch_token = app, token, launch_token

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            return await self._app(scope, receive, send)

        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(_HEADERS)
            await send(message)

        if refusal := self._refusal(HTTPConnection(scope)):
            answer = WebSocketClose() if scope["type"] == "websocket" else refusal
            return await answer(scope, receive, send_with_headers)
        prefix = f"/token/{self._token}"
        path = prefix + scope["path"].removeprefix(prefix)
        return await self._app({**scope, "root_path": prefix, "path": path}, receive, send_with_headers)

    def _refusal(self, request: HTTPConnection) -> Response | None:
        host = request.headers.get("host", "")
        if not LOOPBACK_HOST.fullmatch(host):
            return PlainTextResponse("trimtab studio answers only at 127.0.0.1 and localhost.\n", 403)
        if request.headers.get("origin") not in (None, f"http://{host}"):
            return PlainTextResponse("trimtab studio answers only its own pages.\n", 403)
        prefixed = _TOKEN_PREFIX.match(request.scope["path"])
        given = prefixed[1] if prefixed else request.query_params.get("token", "")
        if _is_same(given, self._token):
            return None
        if self._launch_token and _is_same(given, self._launch_token):
            self._launch_token = None
            return RedirectResponse(f"/?token={self._token}")
        return HTMLResponse(_WITHOUT_TOKEN, 200 if request.scope["path"] == "/" else 403)


def _is_same(given: str, token: str) -> bool:
    return secrets.compare_digest(given.encode(errors="replace"), token.encode())
