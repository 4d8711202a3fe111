"""Tools of MCP servers, reached by the official SDK over stdio or streamable HTTP."""

import asyncio
import json
import os
from contextlib import AsyncExitStack
from pathlib import Path
from typing import Any, Literal, Self

import httpx2
from mcp import Client, MCPError, StdioServerParameters, types
from mcp.client.streamable_http import streamable_http_client
from pydantic import ConfigDict, Field, model_validator

from afm.errors import InvalidInput, Outage
from afm.habits import ToolDescription
from afm.ports.tools import CallToolResponse
from afm.readers.text import read_text
from afm.records import Record, checked

MAX_TOOLS = 10_000

_MAX_FILE_CHARACTERS = 2**20
_START_SECONDS = 60


class _Entry(Record):
    model_config = ConfigDict(extra="ignore")

    type: Literal["stdio", "http", "streamable-http"] | None = None
    command: str = ""
    args: tuple[str, ...] = ()
    env: dict[str, str] = Field(default_factory=dict)
    url: str = ""
    headers: dict[str, str] = Field(default_factory=dict)

    @model_validator(mode="after")
    def _has_one_way_in(self) -> Self:
        if bool(self.command) == bool(self.url):
            raise ValueError("Set command or url")
        return self


class _File(Record):
    model_config = ConfigDict(extra="ignore")

    servers: dict[str, _Entry] = Field(alias="mcpServers", max_length=100)


def read_servers(path: Path) -> list["McpServer"]:
    try:
        values = json.loads(read_text(path, _MAX_FILE_CHARACTERS))
    except (ValueError, RecursionError) as error:
        raise InvalidInput(f"{path} is not valid JSON: {error}") from None
    return [McpServer(name, entry, path.parent) for name, entry in checked(_File, values, str(path)).servers.items()]


class McpServer:
    """Connects on first use, and again after a failure. One task holds the connection, as the SDK requires."""

    def __init__(self, name: str, entry: _Entry, folder: Path) -> None:
        self.name = name
        self._entry = entry
        self._folder = folder
        self._holder: asyncio.Task[None] | None = None
        self._client: asyncio.Future[Client | Outage] = asyncio.get_running_loop().create_future()

    async def tools(self) -> list["McpTool"]:
        client, cursor = await self._connected(), None
        listed: list[types.Tool] = []
        try:
            async with asyncio.timeout(_START_SECONDS):
                while cursor != "" and len(listed) < MAX_TOOLS:
                    page = await client.list_tools(cursor=cursor)
                    listed, cursor = listed + page.tools, page.next_cursor or ""
        except Exception as error:  # noqa: BLE001  Each transport fails in ways of its own.
            raise await self._failure(error, client) from None
        return [McpTool(self, tool) for tool in listed]

    async def call(self, name: str, arguments: dict[str, Any]) -> CallToolResponse:
        client = await self._connected()
        try:
            result = await client.call_tool(name, arguments)
        except Exception as error:  # noqa: BLE001
            if isinstance(error, MCPError) and error.code == types.INVALID_PARAMS:
                return CallToolResponse(text=error.message, is_error=True)
            raise await self._failure(error, client) from None
        parts = [part.text if isinstance(part, types.TextContent) else f"[{part.type}]" for part in result.content]
        text = "\n".join(parts) or (json.dumps(result.structured_content) if result.structured_content else "")
        return CallToolResponse(text=text, is_error=bool(result.is_error))

    async def aclose(self) -> None:
        if holder := self._holder:
            self._holder = None
            holder.cancel()
            await asyncio.gather(holder, return_exceptions=True)

    async def _connected(self) -> Client:
        if self._holder is None or self._holder.done():
            self._client = asyncio.get_running_loop().create_future()
            self._holder = asyncio.create_task(self._hold(self._client))
        if isinstance(client := await asyncio.shield(self._client), Outage):
            raise client
        return client

    async def _hold(self, connected: "asyncio.Future[Client | Outage]") -> None:
        cause: BaseException = asyncio.CancelledError()
        try:
            async with asyncio.timeout(_START_SECONDS) as starting, AsyncExitStack() as stack:
                connected.set_result(await stack.enter_async_context(Client(await self._transport(stack))))
                starting.reschedule(None)
                await asyncio.Event().wait()
        except Exception as error:  # noqa: BLE001
            cause = error
        finally:
            if not connected.done():
                connected.set_result(self._outage(cause))

    async def _transport(self, stack: AsyncExitStack) -> Any:
        """`${NAME}` in the file stands for a variable, so that it need hold no secret."""
        entry, expand = self._entry, os.path.expandvars
        if entry.command:
            variables = {name: expand(value) for name, value in entry.env.items()}
            arguments = list(map(expand, entry.args))
            return StdioServerParameters(command=entry.command, args=arguments, env=variables, cwd=self._folder)
        headers = {name: expand(value) for name, value in entry.headers.items()}
        http = httpx2.AsyncClient(headers=headers, timeout=httpx2.Timeout(None, connect=30))
        return streamable_http_client(expand(entry.url), http_client=await stack.enter_async_context(http))

    async def _failure(self, error: Exception, client: Client) -> Outage:
        """An error that the server itself sent leaves the connection, and the other calls on it, alone."""
        is_broken = not isinstance(error, MCPError) or error.code == types.CONNECTION_CLOSED
        if is_broken and self._client.done() and self._client.result() is client:
            await self.aclose()
        return self._outage(error)

    def _outage(self, error: BaseException) -> Outage:
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        return Outage(f"The MCP server {self.name!r} failed ({type(error).__name__})")  # Its text may hold a secret.


class McpTool:
    def __init__(self, server: McpServer, tool: types.Tool) -> None:
        self.name = tool.name
        self._server = server
        self._tool = tool

    @property
    def description(self) -> ToolDescription:
        fields = {"description": self._tool.description or "", "parameters_json": json.dumps(self._tool.input_schema)}
        return checked(ToolDescription, {"name": self.name, **fields}, f"The tool {self.name[:200]!r}")

    async def call(self, arguments: dict[str, Any]) -> CallToolResponse:
        return await self._server.call(self.name, arguments)
