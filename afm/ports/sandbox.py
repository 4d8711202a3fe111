"""The sandbox service: runs untrusted Python within limits."""

from enum import StrEnum
from typing import Protocol

from pydantic import Field

from afm.core.records import Label, Record, Request

MAX_CODE_CHARACTERS = 200_000
MAX_OUTPUT_BYTES = 8 * 2**20
QUEUE_IS_FULL = "The sandbox's queue is full"


class ExecutionStatus(StrEnum):
    OK = "ok"
    FAILED = "failed"
    TIME_LIMIT = "time_limit"
    MEMORY_LIMIT = "memory_limit"
    OUTPUT_LIMIT = "output_limit"
    PROCESS_LIMIT = "process_limit"
    DISK_LIMIT = "disk_limit"


class ExecuteRequest(Request):
    run: Label = ""
    code: str = Field(default="", max_length=MAX_CODE_CHARACTERS)
    stdin: str = Field(default="", max_length=48_000_000)
    cpu_seconds: float | None = Field(default=None, gt=0)
    output_bytes: int | None = Field(default=None, ge=1, le=MAX_OUTPUT_BYTES)
    seconds: float | None = Field(default=None, gt=0)


class ExecuteResponse(Record):
    status: ExecutionStatus
    exit_code: int = 0
    stdout: str = ""
    stderr: str = ""
    seconds: float = 0.0


class Sandbox(Protocol):
    async def execute(self, request: ExecuteRequest) -> ExecuteResponse: ...
