"""The model service: samples tokens from a checkpoint, or from a policy whose weights a trainer updates."""

from collections.abc import AsyncIterator
from enum import StrEnum
from typing import Annotated, Protocol

from pydantic import Field

from afm.core.records import Digest, Label, Record, Request, Seed
from afm.core.trajectory import Sampling, TopLogprobs

MAX_ADAPTER_RANK = 512
MAX_TOP_LOGPROBS = 20
MAX_STOP_STRINGS = 16

JsonSchema = Annotated[str, Field(max_length=100_000)]
StopString = Annotated[str, Field(min_length=1, max_length=256)]


class FinishReason(StrEnum):
    STOP_STRING = "stop_string"
    END_OF_TEXT = "end_of_text"
    LENGTH = "length"


class DescribeModelRequest(Request):
    model: Label


class DescribeModelResponse(Record):
    habits_json: str
    tokenizer_json: str
    takes_adapters: bool = False
    chat_template_json: str = ""


class GenerateRequest(Request):
    model: Label = ""
    token_ids: tuple[int, ...] = Field(min_length=1, max_length=1_048_576)
    max_tokens: int = Field(ge=1)
    sampling: Sampling = Field(default_factory=Sampling)
    stop: tuple[StopString, ...] = Field(default=(), max_length=MAX_STOP_STRINGS)
    seed: Seed | None = None
    affinity: Label = ""
    json_schema: JsonSchema = ""
    top_logprobs: int = Field(default=0, ge=0, le=MAX_TOP_LOGPROBS)


class GenerateResponse(Record):
    token_ids: tuple[int, ...] = ()
    logprobs: tuple[float, ...] = ()
    text: str = ""
    finish_reason: FinishReason
    weight_version: int = 0
    top_logprobs: tuple[TopLogprobs, ...] = ()


class GenerateStreamRequest(Record):
    generate: GenerateRequest


class GenerateStreamResponse(Record):
    token_ids: tuple[int, ...] = ()
    result: GenerateResponse | None = None


class Adapter(Record):
    rank: int = Field(ge=1, le=MAX_ADAPTER_RANK)
    alpha: float = Field(gt=0)


class OpenPolicyRequest(Request):
    checkpoint: Digest
    adapter: Adapter | None = None
    owner: Label = ""


class UpdateWeightsRequest(Request):
    policy: Label = ""
    weight_version: int = 0
    data: bytes = b""
    scratch_file: str = Field(default="", pattern=r"^([0-9a-f]{32}/\w{1,32}/\w{1,32}\.safetensors)?$")


class ClosePolicyRequest(Request):
    policy: Label


class Model(Protocol):
    async def describe_model(self, request: DescribeModelRequest) -> DescribeModelResponse: ...

    async def generate(self, request: GenerateRequest) -> GenerateResponse: ...

    def generate_stream(self, request: GenerateStreamRequest) -> AsyncIterator[GenerateStreamResponse]: ...

    async def open_policy(self, request: OpenPolicyRequest) -> str: ...

    async def update_weights(self, requests: AsyncIterator[UpdateWeightsRequest]) -> None: ...

    async def close_policy(self, request: ClosePolicyRequest) -> None: ...
