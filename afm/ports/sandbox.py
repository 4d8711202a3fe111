from enum import StrEnum
from typing import Protocol

from pydantic import Field

from afm.records import Label, Record, Request


class ExecutionStatus(StrEnum):
    OK = "ok"
    FAILED = "failed"
    TIME_LIMIT = "time_limit"
    MEMORY_LIMIT = "memory_limit"
    OUTPUT_LIMIT = "output_limit"


class ExecuteRequest(Request):
    run: Label = ""
    code: str = Field(default="", max_length=200_000)
    stdin: str = Field(default="", max_length=4_000_000)


class ExecuteResponse(Record):
    status: ExecutionStatus
    exit_code: int = 0
    stdout: str = ""
    stderr: str = ""


class Sandbox(Protocol):
    async def execute(self, request: ExecuteRequest) -> ExecuteResponse: ...
