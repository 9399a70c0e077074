"""Access control. Anyone who reaches the studio can run code as its user, so every request and WebSocket is checked."""

import secrets

from starlette.datastructures import MutableHeaders
from starlette.requests import HTTPConnection
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send
from starlette.websockets import WebSocketClose

from trimtab.core.listening import LOOPBACK_HOST

_WITHOUT_TOKEN = "This is trimtab studio. To use it, open the link that `trimtab studio` printed in its terminal.\n"
_HEADERS = {
    # Vue compiles its templates in the page, which needs the two unsafe sources.
    "Content-Security-Policy": "default-src 'self' 'unsafe-inline' 'unsafe-eval' data: blob:; frame-ancestors 'none'",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}


class AuthMiddleware:
    """Admits a request only if it has a loopback `Host`, no foreign `Origin`, and the token in its URL or a cookie."""

    def __init__(self, app: ASGIApp, token: str, port: int) -> None:
        self._app, self._token = app, token
        self._cookie = f"trimtab-{port}"  # Browsers share cookies among a host's ports.

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            return await self._app(scope, receive, send)
        request = HTTPConnection(scope)
        has_token_in_url = self._is_token(request.query_params.get("token"))

        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                headers.update(_HEADERS)
                if has_token_in_url and not refusal:
                    headers.append("Set-Cookie", f"{self._cookie}={self._token}; HttpOnly; Path=/; SameSite=Strict")
            await send(message)

        refusal = self._refusal(request, has_token_in_url)
        if refusal and scope["type"] == "websocket":
            return await WebSocketClose()(scope, receive, send)
        return await (refusal or self._app)(scope, receive, send_with_headers)

    def _refusal(self, request: HTTPConnection, has_token_in_url: bool) -> PlainTextResponse | None:
        host = request.headers.get("host", "")
        if not LOOPBACK_HOST.fullmatch(host):
            return PlainTextResponse("trimtab studio answers only at 127.0.0.1 and localhost.\n", 403)
        if request.headers.get("origin") not in (None, f"http://{host}"):
            return PlainTextResponse("trimtab studio answers only its own pages.\n", 403)
        if has_token_in_url or self._is_token(request.cookies.get(self._cookie)):
            return None
        return PlainTextResponse(_WITHOUT_TOKEN, 200 if request.scope["path"] == "/" else 403)

    def _is_token(self, given: str | None) -> bool:
        return secrets.compare_digest((given or "").encode(errors="replace"), self._token.encode())
