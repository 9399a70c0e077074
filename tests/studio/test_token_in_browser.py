import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

import pytest
from playwright.sync_api import expect

from tests.browser_support import IN_BROWSER, expect_text, go
from tests.studio_support import make_run

pytestmark = IN_BROWSER


@pytest.fixture
def neighbor():
    """Another server on 127.0.0.1. Yields its address, and the path and headers of each request that it gets."""
    received = []

    class Recorder(BaseHTTPRequestHandler):
        def do_GET(self):
            received.append(f"{self.path}\n{self.headers}")
            self.send_response(200)
            self.send_header("Content-Type", "text/html")
            self.end_headers()
            self.wfile.write(b"<p>A neighbor")

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Recorder) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}", received
        server.shutdown()


def test_the_token_reaches_only_the_studio(visit, neighbor):
    make_run("runs/first")
    address, received = neighbor
    page, _ = visit()
    go(page, "Samples")
    token = page.evaluate("localStorage.getItem('trimtab-token')")
    assert len(token) >= 32
    assert token not in page.url
    page.reload()
    expect_text(page, ".card-title", "Step 3")

    tab = page.context.new_page()  # `visit` would count the neighbor as a foreign request of its own page.
    tab.goto(page.url)
    expect_text(tab, ".card-title", "Step 3")
    path = urlsplit(tab.url).path
    tab.evaluate("(url) => { history.replaceState(null, '', path_prefix + '/'); location.href = url }", address + path)
    expect_text(tab, "p", "A neighbor")
    visible = tab.evaluate("JSON.stringify([document.cookie, document.referrer, localStorage, sessionStorage, name])")
    assert received
    assert token not in "".join([visible, *received])
    assert "referer" not in received[0].lower()
    assert page.context.cookies() == []
    tab.go_back()
    expect_text(tab, ".run", "first")

    # A link of an earlier launch leads on with the stored token. If that is out of date too, the page says what to do.
    tab.goto("/token/old/samples")
    expect_text(tab, ".card-title", "Step 3")
    tab.evaluate("localStorage.setItem('trimtab-token', 'old')")
    tab.reload()
    expect(tab).to_have_url(re.compile("token=old"))
    expect_text(tab, "p", "open the link")
