import asyncio
from typing import TYPE_CHECKING, Any, Protocol

from pydantic_core import from_json

from afm.errors import InvalidInput, Outage
from afm.habits import BUILT_IN_TOOLS, ToolDescription
from afm.ports.tools import MAX_RESULT_CHARACTERS, CallToolRequest, CallToolResponse, DescribeToolsRequest
from afm_services.tools.functions import FunctionTool, installed_functions
from afm_services.upstream.caller import Outside

if TYPE_CHECKING:
    from afm_services.tools.servers import McpServer


class _Tool(Protocol):
    @property
    def description(self) -> ToolDescription: ...

    async def call(self, arguments: dict[str, Any]) -> CallToolResponse: ...


class ToolService:
    """Nothing is imported or started before a tool is asked for. Of two tools with one name, the first counts."""

    def __init__(self, outside: Outside) -> None:
        self._outside = outside
        self._functions = installed_functions()
        self._servers: list[McpServer] | None = None
        self._tools: dict[str, _Tool] = {}
        self._finding = asyncio.Lock()

    async def describe_tools(self, request: DescribeToolsRequest) -> list[ToolDescription]:
        if not request.names and (outages := await self._list_servers()):
            raise outages[0]
        return [(await self._find(name)).description for name in request.names or self._names()]

    async def call_tool(self, request: CallToolRequest) -> CallToolResponse:
        try:
            arguments = from_json(request.arguments_json)
        except ValueError as error:
            raise InvalidInput(f"arguments_json: {error}") from None
        if not isinstance(arguments, dict):
            raise InvalidInput("arguments_json: Must be an object")

        async def call() -> CallToolResponse:
            tool, seconds = await self._find(request.name), self._outside.settings.tool_seconds
            try:
                async with asyncio.timeout(seconds):
                    result = await tool.call(arguments)
            except TimeoutError:
                raise Outage(f"The tool gave no reply in {seconds:g} seconds") from None
            text = result.text[:MAX_RESULT_CHARACTERS].encode(errors="replace").decode()
            return result.model_copy(update={"text": text})

        return await self._outside.caller_of(request).recorded(
            CallToolResponse, ("tool", request.name, arguments), call
        )

    async def aclose(self) -> None:
        for server in self._servers or ():
            await server.aclose()

    def _names(self) -> list[str]:
        return sorted({*self._functions, *self._tools} - set(BUILT_IN_TOOLS))

    async def _find(self, name: str) -> _Tool:
        if name in self._tools:
            return self._tools[name]
        async with self._finding:
            if name not in self._tools and name in self._functions:
                self._tools[name] = await asyncio.to_thread(FunctionTool, self._functions[name])
            if name not in self._tools and (outages := await self._list_servers()) and name not in self._tools:
                raise outages[0]
        if name not in self._tools:
            raise InvalidInput(f"There is no tool {name!r}; there are: {', '.join([*BUILT_IN_TOOLS, *self._names()])}")
        return self._tools[name]

    async def _list_servers(self) -> list[Outage]:
        """A server that is down does not hide the others' tools."""
        if self._servers is None and (file := self._outside.settings.mcp_servers):
            from afm_services.tools.servers import read_servers

            self._servers = read_servers(file)
        outages = []
        for server in self._servers or ():
            try:
                for tool in await server.tools():
                    if tool.name not in self._functions:
                        self._tools.setdefault(tool.name, tool)
            except Outage as outage:
                outages.append(outage)
        return outages
