import asyncio

import pytest
from starlette.responses import PlainTextResponse

from trimtab.studio.auth import AuthMiddleware

HERE = {"host": "127.0.0.1:8642"}


async def inner(scope, receive, send):
    if scope["type"] == "websocket":
        return await send({"type": "accepted"})
    return await PlainTextResponse(f"{scope['path']} under {scope['root_path']}")(scope, receive, send)


def ask(headers, path="/", query="", kind="http", app=None):
    """The status, the headers and the body. A socket has the kind of its first message in place of a status."""
    sent = []

    async def send(message):
        sent.append(message)

    pairs = [(name.encode(), value.encode()) for name, value in headers.items() if value]
    scope = {"type": kind, "path": path, "query_string": query.encode(), "headers": pairs}
    asyncio.run((app or AuthMiddleware(inner, "secret"))(scope, None, send))
    return sent[0].get("status", sent[0]["type"]), dict(sent[0].get("headers", ())), sent[-1].get("body")


def test_the_token_in_the_link_or_in_the_path_lets_a_browser_in_and_leaves_no_cookie():
    _, headers, body = ask(HERE, "/run", "token=secret")
    assert body == b"/token/secret/run under /token/secret"
    assert (b"set-cookie" in headers, headers[b"referrer-policy"]) == (False, b"same-origin")
    assert ask({"host": "localhost:9000", "origin": "http://localhost:9000"}, "/token/secret/run")[2] == body
    assert ask(HERE, "/token/secret/socket", kind="websocket")[0] == "accepted"


@pytest.mark.parametrize("query", ["", "token=", "token=secre", "token=%C3%A9"])
def test_without_the_token_there_is_only_a_plain_page(query):
    status, _, body = ask(HERE, query=query)
    assert (status, b"open the link" in body, b"secret" in body) == (200, True, False)
    for path in ("/recipe", "/token/secre/", "/token/secrets/", "/token//", "/token/é/"):
        assert ask(HERE, path, query)[0] == 403
        assert ask(HERE, path, query, kind="websocket")[0] == "websocket.close"


def test_the_link_on_the_browsers_command_line_works_once():
    app = AuthMiddleware(inner, "secret", "launch")
    assert ask(HERE, query="token=launch", app=app)[1][b"location"] == b"/?token=secret"
    assert b"location" not in ask(HERE, query="token=launch", app=app)[1]


@pytest.mark.parametrize(
    "change",
    [
        *({"host": host} for host in (None, "other.test:8642", "127.0.0.1.other.test", "localhost:8642@other.test")),
        *({"origin": origin} for origin in ("null", "http://other.test", "http://127.0.0.1:9000")),
    ],
)
def test_another_host_or_origin_is_refused_even_with_the_token(change):
    assert ask(HERE | change, query="token=secret")[0] == 403
    assert ask(HERE | change, "/token/secret/", kind="websocket")[0] == "websocket.close"
