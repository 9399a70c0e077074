"""Run inside a fresh network namespace: serve, create a model from each folder, and answer the requests on stdin."""

import json
import socket
import subprocess
import sys
import time
from urllib.request import urlopen


def ask(request):
    route = request.pop("route", "api/chat" if "messages" in request else "api/generate")
    body = json.dumps(request | {"stream": False}).encode()
    return json.load(urlopen(f"http://127.0.0.1:11434/{route}", body))


if __name__ == "__main__":
    assert not subprocess.check_output(["ip", "-oneline", "link", "show", "up"]), "this is not a fresh namespace"
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    with subprocess.Popen(["ollama", "serve"], stdout=sys.stderr) as server:
        try:
            while server.poll() is None:
                with socket.socket() as probe:
                    if probe.connect_ex(("127.0.0.1", 11434)) == 0:
                        break
                time.sleep(0.1)
            for folder in sys.argv[1:]:
                subprocess.run(["ollama", "create", folder], cwd=folder, stdout=sys.stderr, check=True)
            print(json.dumps([ask(request) for request in json.load(sys.stdin)]))
        finally:
            server.terminate()
