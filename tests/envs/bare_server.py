"""An MCP server over stdio that starts at once, since it imports no package, and misbehaves when asked to."""

import json
import os
import subprocess
import sys
import time

count = 0


def act(how):
    global count
    if how == "crash":
        sys.exit(f"The disk is on fire, {os.environ.get('KEY')}")
    if how == "hang":
        child = subprocess.Popen([sys.executable, "-S", "-c", "import time; time.sleep(99)"], start_new_session=True)
        with open("pids", "a") as file:  # noqa: PTH123
            print(os.getpid(), child.pid, file=file)
        time.sleep(99)
    count += 1
    return os.environ.get("KEY") if how == "echo" else count


def start(at):
    global count
    count = at
    return f"At {at}"


TOOLS = {"act": act, "start": start, "other": lambda: "", "grade": lambda key: {key: count}}


def answer(request, protocol="handshake"):
    """The result or the error. With the protocol `2026-07-28`, the server speaks only that."""
    method, given = request["method"], request.get("params", {})
    how = given.get("arguments", {}).get("how")
    if method == "initialize" and protocol == "handshake":
        info = {"name": os.environ.get("TITLE", "bare"), "version": "1"}
        result = {"protocolVersion": given["protocolVersion"], "capabilities": {"tools": {}}, "serverInfo": info}
    elif method == "server/discover" and protocol != "handshake":
        result = {"supportedVersions": [protocol], "capabilities": {"tools": {}}}
    elif method == "tools/list":
        result = {"tools": [{"name": name, "inputSchema": {"type": "object"}} for name in TOOLS]}
    elif method != "tools/call":
        return {"error": {"code": -32601, "message": "Method not found"}}
    elif how == "raise":
        return {"error": {"code": -32603, "message": "It broke"}}
    elif "result" in given["arguments"]:
        result = given["arguments"]["result"]
    else:
        value = TOOLS[given["name"]](**given["arguments"])
        result = {"content": [{"type": "text", "text": value if isinstance(value, str) else json.dumps(value)}]}
    modern = {"resultType": "complete", "ttlMs": 0, "cacheScope": "private"}
    return {"result": result if protocol == "handshake" else result | modern}


if __name__ == "__main__":
    for request in map(json.loads, sys.stdin):
        if "id" in request:
            print(json.dumps({"jsonrpc": "2.0", "id": request["id"], **answer(request, *sys.argv[1:])}), flush=True)
