"""The tools service: describes and calls a team's own tools."""

from typing import Protocol

from pydantic import Field

from afm.core.habits import MAX_TOOLS, ToolDescription, ToolId
from afm.core.records import Record, Text
from afm.core.upstream import UpstreamRequest

MAX_RESULT_CHARACTERS = 200_000


class DescribeToolsRequest(Record):
    names: tuple[ToolId, ...] = Field(default=(), max_length=MAX_TOOLS)


class CallToolRequest(UpstreamRequest):
    name: ToolId
    arguments_json: Text = Field(default="{}", min_length=1)


class CallToolResponse(Record):
    text: str = ""
    is_error: bool = False


class Tools(Protocol):
    async def describe_tools(self, request: DescribeToolsRequest) -> list[ToolDescription]: ...

    async def call_tool(self, request: CallToolRequest) -> CallToolResponse: ...
