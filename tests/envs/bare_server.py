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

if __name__ == "__main__":
    for request in map(json.loads, sys.stdin):
        given = request.get("params", {})
        if request["method"] == "initialize":
            info = {"name": "bare", "version": "1"}
            result = {"protocolVersion": given["protocolVersion"], "capabilities": {"tools": {}}, "serverInfo": info}
        elif request["method"] == "tools/list":
            result = {"tools": [{"name": name, "inputSchema": {"type": "object"}} for name in TOOLS]}
        elif request["method"] == "tools/call":
            value = TOOLS[given["name"]](**given["arguments"])
            result = {"content": [{"type": "text", "text": value if isinstance(value, str) else json.dumps(value)}]}
        else:
            continue
        print(json.dumps({"jsonrpc": "2.0", "id": request["id"], "result": result}), flush=True)
