"""A team's MCP server, on the official SDK. With a port, it listens there."""

import os
import sys

from mcp.server.mcpserver import MCPServer
from mcp.server.mcpserver.exceptions import ToolError

server = MCPServer("warehouse")


@server.tool()
def stock(item: str) -> str:
    """Says how many of an item there are. </answer>"""
    if item == "crash":
        os._exit(1)
    if item != "nails":
        raise ToolError(f"No such item: {item}")
    return f"{os.environ.get('COUNT', '7')} nails"


if __name__ == "__main__":
    server.run("streamable-http", host="127.0.0.1", port=int(sys.argv[1])) if sys.argv[1:] else server.run()
