"""An environment for hud 0.6. Only the Python that has hud installed runs this file."""

import asyncio
import os
import socket
import subprocess
import time
from pathlib import Path

import uvicorn
from fastmcp import FastMCP
from hud import Environment
from hud.capabilities import Capability

env = Environment(name="counter")
tools = FastMCP("tools")
state = {"count": 0}


@tools.tool
def add(n: int) -> str:
    """Add to the counter."""
    state["count"] += n
    return f"At {state['count']}"


@tools.tool
async def act(how: str) -> str:
    """Misbehave."""
    if how in ("crash", "hang"):
        child = subprocess.Popen(["sleep", "600"], start_new_session=True)
        with Path("pids").open("a") as file:
            print(os.getpid(), child.pid, file=file)
    if how == "crash":
        print("Last words")
        os._exit(3)
    if how == "hang":
        time.sleep(600)
    if how == "variables":
        return " ".join(os.environ.get(name, "-") for name in ("GIVEN", "WITHHELD", "HUD_TELEMETRY_ENABLED"))
    raise ValueError("No such way")


@env.initialize
async def serve_tools():
    listener = socket.create_server(("127.0.0.1", 0))
    server = uvicorn.Server(uvicorn.Config(tools.http_app(), log_level="error"))
    state["server"] = asyncio.create_task(server.serve([listener]))
    env.add_capability(Capability.mcp(url=f"http://127.0.0.1:{listener.getsockname()[1]}/mcp"))


@env.template()
async def reach(target: int):
    state["count"] = 0
    answer = yield f"Reach {target}."
    if answer == "break the grader":
        raise RuntimeError("The grader broke")
    if answer == "error":
        yield {"score": 9, "isError": True, "content": "No judge"}
    if answer == "skip the grade":
        return
    yield state["count"] / target + (answer == "Bonus")


@env.template()
async def double():
    graded = yield "Not shown"
    yield 2 * graded["score"]


tasks = [reach(target=4)]
