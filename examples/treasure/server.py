"""A treasure hunt, served over streamable HTTP. Each MCP session is one game.

Usage: python server.py [PORT]
"""

import sys
from dataclasses import dataclass
from typing import Literal

from mcp.server.mcpserver import Context, MCPServer

STEPS = {"north": (0, 1), "south": (0, -1), "east": (1, 0), "west": (-1, 0)}


@dataclass
class Game:
    """The treasure's position relative to the player, and its distance at the start of the game."""

    east: int
    north: int
    start: int = 0

    @property
    def distance(self) -> int:
        return abs(self.east) + abs(self.north)

    def hint(self) -> str:
        if not self.distance:
            return "You have the treasure."
        across, along = "east" if self.east > 0 else "west", "north" if self.north > 0 else "south"
        return f"The treasure is to the {across if abs(self.east) > abs(self.north) else along}."


server = MCPServer("treasure", log_level="WARNING")
games: dict[str, Game] = {}


@server.tool()
async def bury(east: int, north: int, context: Context) -> str:
    """Start a game."""
    game = games[context.headers["mcp-session-id"]] = Game(east, north, abs(east) + abs(north))
    return game.hint()


@server.tool()
async def move(direction: Literal["north", "south", "east", "west"], context: Context) -> str:
    """Take one step."""
    game = games[context.headers["mcp-session-id"]]
    if game.distance:
        game.east, game.north = game.east - STEPS[direction][0], game.north - STEPS[direction][1]
    return game.hint()


@server.tool()
async def score(context: Context) -> dict:
    """End the game. The reward is the fraction of the starting distance that the player covered."""
    game = games.pop(context.headers["mcp-session-id"])
    return {"reward": max(0, 1 - game.distance / game.start)}


if __name__ == "__main__":
    server.run("streamable-http", host="127.0.0.1", port=int(sys.argv[1]) if sys.argv[1:] else 8765)
