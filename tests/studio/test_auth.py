import asyncio

import pytest
from starlette.responses import PlainTextResponse

from trimtab.studio.auth import AuthMiddleware

HERE = {"host": "127.0.0.1:8642", "cookie": "trimtab-8642=secret"}


def ask(headers, path="/", query="", kind="http"):
    """The status, the headers and the body. A socket has the kind of its first message in place of a status."""
    sent = []

    async def inner(scope, receive, send):
        await (PlainTextResponse("inside")(scope, receive, send) if kind == "http" else send({"type": "accepted"}))

    async def send(message):
        sent.append(message)

    pairs = [(name.encode(), value.encode()) for name, value in headers.items() if value]
    scope = {"type": kind, "path": path, "query_string": query.encode(), "headers": pairs}
    asyncio.run(AuthMiddleware(inner, "secret", 8642)(scope, None, send))
    return sent[0].get("status", sent[0]["type"]), dict(sent[0].get("headers", ())), sent[-1].get("body")


def test_the_link_lets_a_browser_in_and_leaves_a_cookie():
    _, headers, body = ask(HERE | {"cookie": None}, query="token=secret")
    assert body == b"inside"
    assert headers[b"set-cookie"] == b"trimtab-8642=secret; HttpOnly; Path=/; SameSite=Strict"
    assert ask(HERE | {"host": "localhost:9000", "origin": "http://localhost:9000"})[2] == b"inside"
    assert ask(HERE, kind="websocket")[0] == "accepted"


@pytest.mark.parametrize("query", ["", "token=", "token=secre", "token=%C3%A9"])
def test_without_the_token_there_is_only_a_plain_page(query):
    outsider = HERE | {"cookie": "trimtab-8642=old"}
    status, headers, body = ask(outsider, query=query)
    assert (status, b"trimtab studio" in body, b"link" in body, b"set-cookie" in headers) == (200, True, True, False)
    assert ask(outsider, "/recipe", query)[0] == 403
    assert ask(outsider, query=query, kind="websocket")[0] == "websocket.close"


@pytest.mark.parametrize(
    "change",
    [
        *({"host": host} for host in (None, "other.test:8642", "127.0.0.1.other.test", "localhost:8642@other.test")),
        *({"origin": origin} for origin in ("null", "http://other.test", "http://127.0.0.1:9000")),
    ],
)
def test_another_host_or_origin_is_refused_even_with_the_token(change):
    assert ask(HERE | change, query="token=secret")[0] == 403
    assert ask(HERE | change, kind="websocket")[0] == "websocket.close"
