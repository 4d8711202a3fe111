"""The model service: samples tokens from a checkpoint, or from a policy whose weights a trainer updates."""

from collections.abc import AsyncIterator
from enum import StrEnum
from typing import Annotated, Literal, Protocol

from pydantic import Field

from afm.core.records import Digest, Label, Record, Request, Seed
from afm.core.trajectory import Sampling, TopLogprobs

MAX_ADAPTER_RANK = 512
MAX_TOP_LOGPROBS = 20
MAX_STOP_STRINGS = 16
MAX_PROMPT_TOKENS = 1_048_576
POLICY_PREFIX = "policy-"

BackendName = Literal["embedded", "vllm"]
JsonSchema = Annotated[str, Field(max_length=100_000)]
StopString = Annotated[str, Field(min_length=1, max_length=256)]


class FinishReason(StrEnum):
    STOP_STRING = "stop_string"
    END_OF_TEXT = "end_of_text"
    LENGTH = "length"


class Transport(StrEnum):
    MEMORY = "memory"
    GLOO = "gloo"
    NCCL = "nccl"


class DescribeModelRequest(Request):
    model: Label


class DescribeModelResponse(Record):
    habits_json: str
    tokenizer_json: str
    takes_adapters: bool = False
    chat_template_json: str = ""


class GenerateRequest(Request):
    model: Label = ""
    token_ids: tuple[int, ...] = Field(min_length=1, max_length=MAX_PROMPT_TOKENS)
    max_tokens: int = Field(ge=1)
    sampling: Sampling = Field(default_factory=Sampling)
    stop: tuple[StopString, ...] = Field(default=(), max_length=MAX_STOP_STRINGS)
    seed: Seed | None = None
    affinity: Label = ""
    json_schema: JsonSchema = ""
    top_logprobs: int = Field(default=0, ge=0, le=MAX_TOP_LOGPROBS)
    scored_positions: tuple[int, ...] = Field(default=(), max_length=MAX_PROMPT_TOKENS)


class GenerateResponse(Record):
    token_ids: tuple[int, ...] = ()
    logprobs: tuple[float, ...] = ()
    text: str = ""
    finish_reason: FinishReason
    weight_version: int = 0
    top_logprobs: tuple[TopLogprobs, ...] = ()
    prompt_logprobs: tuple[float, ...] = ()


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
    policy: str = Field(default="", pattern=rf"^({POLICY_PREFIX}[0-9a-f]{{32}})?$")


class WeightGroup(Record):
    transport: Transport
    rendezvous: Label = Field(min_length=1)
    size: int = Field(ge=2, le=65_536)
    first_rank: int = Field(ge=1)
    ranks: int = Field(ge=1)


class TensorShape(Record):
    name: Label
    dtype: Literal["bfloat16", "float16", "float32", "float64", "bool", "uint8", "int32", "int64"]
    shape: tuple[int, ...] = Field(default=(), max_length=8)


class WeightBucket(Record):
    tensors: tuple[TensorShape, ...] = Field(min_length=1, max_length=16_384)


class UpdateWeightsRequest(Request):
    policy: Label = ""
    weight_version: int = 0
    data: bytes = b""
    scratch_file: str = Field(default="", pattern=r"^([0-9a-f]{32}/\w{1,32}/\w{1,32}\.safetensors)?$")
    group: WeightGroup | None = None
    buckets: tuple[WeightBucket, ...] = Field(default=(), max_length=4096)


class DescribeSamplerRequest(Request):
    policy: Label = ""


class PolicyState(Record):
    weight_version: int | None = None
    ranks: int = 0
    cache_tokens: int = 0
    takes_adapters: bool = False
    transport: Transport | None = None
    rendezvous: str = ""
    is_paused: bool = False


class DescribeSamplerResponse(Record):
    backend: BackendName
    process: str
    policy: PolicyState | None = None


class ClosePolicyRequest(Request):
    policy: Label


class Model(Protocol):
    async def describe_model(self, request: DescribeModelRequest) -> DescribeModelResponse: ...

    async def generate(self, request: GenerateRequest) -> GenerateResponse: ...

    def generate_stream(self, request: GenerateStreamRequest) -> AsyncIterator[GenerateStreamResponse]: ...

    async def open_policy(self, request: OpenPolicyRequest) -> str: ...

    async def update_weights(self, requests: AsyncIterator[UpdateWeightsRequest]) -> None: ...

    async def describe_sampler(self, request: DescribeSamplerRequest) -> DescribeSamplerResponse: ...

    async def close_policy(self, request: ClosePolicyRequest) -> None: ...
