"""Pairs each port with its gRPC service. Clients and servers are both built from these pairs.

The port's method `get_artifact` is the RPC `GetArtifact`. It returns either a record named like the RPC's
response, which mirrors it, or the value of the response's only field.
"""

from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeVar, get_args, get_origin, get_type_hints

import grpc
from google.protobuf.message import Message
from google.protobuf.message_factory import GetMessageClass
from pydantic import TypeAdapter
from pydantic.alias_generators import to_snake

from afm.core.concurrency import in_thread
from afm.core.errors import (
    AfmError,
    Conflict,
    Corrupt,
    Exhausted,
    Forbidden,
    InvalidInput,
    NotFound,
    Outage,
    Unauthenticated,
)
from afm.core.records import Record, validated
from afm.ports.access import Access
from afm.ports.agent import Agent
from afm.ports.crawl import Crawl
from afm.ports.environment import Environments
from afm.ports.ledger import Ledger
from afm.ports.metrics import MetricsStore
from afm.ports.model import Model
from afm.ports.notes import Notes
from afm.ports.requests import Requests
from afm.ports.reward import Reward
from afm.ports.rollouts import Rollouts
from afm.ports.routes import Routes
from afm.ports.runs import Runs
from afm.ports.sandbox import Sandbox
from afm.ports.search import Search
from afm.ports.store import Store
from afm.ports.tools import Tools
from afm.runtime.grpc.message_limits import require_within_limits
from afm.runtime.grpc.protobuf import from_message, has_many_values, to_fields
from afm.v1 import (
    access_pb2,
    agent_pb2,
    crawl_pb2,
    environment_pb2,
    ledger_pb2,
    metrics_pb2,
    model_pb2,
    notes_pb2,
    requests_pb2,
    reward_pb2,
    rollouts_pb2,
    routes_pb2,
    runs_pb2,
    sandbox_pb2,
    search_pb2,
    store_pb2,
    tools_pb2,
)

MAX_MESSAGE_BYTES = 64 * 2**20
MESSAGE_LIMITS = [
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
    ("grpc.max_send_message_length", MAX_MESSAGE_BYTES),
]
LONG_CALL_SECONDS = 3600
TRANSFER_SECONDS = 48 * 3600
# A peer that vanishes without a word, as a pod does with its node, is noticed within a minute.
KEEPALIVE = [
    ("grpc.keepalive_time_ms", 30_000),
    ("grpc.keepalive_timeout_ms", 30_000),
    ("grpc.http2.max_pings_without_data", 0),
]

STATUS_CODES: dict[type[AfmError], grpc.StatusCode] = {
    InvalidInput: grpc.StatusCode.INVALID_ARGUMENT,
    NotFound: grpc.StatusCode.NOT_FOUND,
    Unauthenticated: grpc.StatusCode.UNAUTHENTICATED,
    Forbidden: grpc.StatusCode.PERMISSION_DENIED,
    Conflict: grpc.StatusCode.FAILED_PRECONDITION,
    Corrupt: grpc.StatusCode.DATA_LOSS,
    Exhausted: grpc.StatusCode.RESOURCE_EXHAUSTED,
    Outage: grpc.StatusCode.UNAVAILABLE,
}

_QUICK_BYTES = 32 * 1024
# Few threads, since each competes with the event loop for the GIL. No other pool will do: theirs wait for messages.
_CONVERTERS = ThreadPoolExecutor(2, "convert")

DataT = TypeVar("DataT", bytes, str)
ResultT = TypeVar("ResultT")


async def decode_off_loop(decode: Callable[[DataT], ResultT], data: DataT) -> ResultT:
    """Off the event loop, unless there is so little that a thread would cost more."""
    return decode(data) if len(data) <= _QUICK_BYTES else await in_thread(decode, data, threads=_CONVERTERS)


class Method:
    """One RPC, and the conversions for both of its ends."""

    def __init__(self, contract: "Contract", descriptor: Any) -> None:
        self.descriptor = descriptor
        self.contract_name = next(name for name, one in CONTRACTS.items() if one is contract)
        self.name = to_snake(descriptor.name)
        self.path = f"/{contract.full_name}/{descriptor.name}"
        self.request_class = GetMessageClass(descriptor.input_type)
        self.response_class = GetMessageClass(descriptor.output_type)
        self.takes_stream: bool = descriptor.client_streaming
        self.gives_stream: bool = descriptor.server_streaming
        self.shape = "_".join("stream" if streams else "unary" for streams in (self.takes_stream, self.gives_stream))
        self.deadline_seconds = (
            TRANSFER_SECONDS if self.takes_stream or self.gives_stream else contract.deadline_seconds
        )

        hints = get_type_hints(getattr(contract.port, self.name)).values()
        self.request_type, self.result_type = (
            get_args(hint)[0] if get_origin(hint) is AsyncIterator else hint for hint in hints
        )
        self.mirrors_response = getattr(self.result_type, "__name__", "") == descriptor.output_type.name

    def scope_of(self, message: Message) -> Any:
        """The part of a request that names its project: itself, the one request that it wraps, or None."""
        fields = self.descriptor.input_type.fields_by_name
        if "project" in fields:
            return message
        wrapped = [
            name for name, one in fields.items() if one.message_type and "project" in one.message_type.fields_by_name
        ]
        return getattr(message, wrapped[0]) if wrapped else None

    def write_request(self, request: Record) -> Message:
        return self.request_class(**to_fields(vars(request).items(), self.descriptor.input_type))

    def parse_request(self, data: bytes) -> Message:
        require_within_limits(data, self.descriptor.input_type)
        return self.request_class.FromString(data)

    async def encode_result(self, result: Any) -> bytes:
        def encode() -> bytes:
            return self.write_result(result).SerializeToString()

        return await in_thread(encode, threads=_CONVERTERS) if has_many_values(result) else encode()

    async def decode_result(self, data: bytes) -> Any:
        return await decode_off_loop(lambda data: self.read_result(self.response_class.FromString(data)), data)

    def read_request(self, message: Message) -> Any:
        return validated(self.request_type, from_message(message))

    def write_result(self, result: Any) -> Message:
        response = self.descriptor.output_type
        values = vars(result) if self.mirrors_response else {field.name: result for field in response.fields}
        return self.response_class(**to_fields(values.items(), response))

    def read_result(self, message: Message) -> Any:
        values = from_message(message)
        if self.mirrors_response:
            return self._result_adapter.validate_python(values)
        unset: list[Any] | None = [] if get_origin(self.result_type) is list else None
        return self._result_adapter.validate_python(next(iter(values.values()), unset))

    @cached_property
    def _result_adapter(self) -> TypeAdapter[Any]:
        return TypeAdapter(self.result_type)


@dataclass(frozen=True)
class Contract:
    port: type
    service: Any
    deadline_seconds: float
    """For a unary call. Clients send it, and servers hold callers that sent none to it."""

    @property
    def full_name(self) -> str:
        return str(self.service.full_name)

    @cached_property
    def methods(self) -> list[Method]:
        return [Method(self, descriptor) for descriptor in self.service.methods]


# By the name of the field of Services that each one fills.
CONTRACTS = {
    "model": Contract(Model, model_pb2.DESCRIPTOR.services_by_name["ModelService"], LONG_CALL_SECONDS),
    "agent": Contract(Agent, agent_pb2.DESCRIPTOR.services_by_name["AgentService"], LONG_CALL_SECONDS),
    "rollouts": Contract(Rollouts, rollouts_pb2.DESCRIPTOR.services_by_name["RolloutService"], 600),
    "search": Contract(Search, search_pb2.DESCRIPTOR.services_by_name["SearchService"], 180),
    "crawl": Contract(Crawl, crawl_pb2.DESCRIPTOR.services_by_name["CrawlService"], 500),
    "sandbox": Contract(Sandbox, sandbox_pb2.DESCRIPTOR.services_by_name["SandboxService"], 600),
    "reward": Contract(Reward, reward_pb2.DESCRIPTOR.services_by_name["RewardService"], 1200),
    "store": Contract(Store, store_pb2.DESCRIPTOR.services_by_name["StoreService"], 120),
    "ledger": Contract(Ledger, ledger_pb2.DESCRIPTOR.services_by_name["LedgerService"], 120),
    "metrics": Contract(MetricsStore, metrics_pb2.DESCRIPTOR.services_by_name["MetricsService"], 120),
    "runs": Contract(Runs, runs_pb2.DESCRIPTOR.services_by_name["RunService"], 120),
    "routes": Contract(Routes, routes_pb2.DESCRIPTOR.services_by_name["RouteService"], 120),
    "requests": Contract(Requests, requests_pb2.DESCRIPTOR.services_by_name["RequestService"], 120),
    "notes": Contract(Notes, notes_pb2.DESCRIPTOR.services_by_name["NoteService"], 120),
    "tools": Contract(Tools, tools_pb2.DESCRIPTOR.services_by_name["ToolService"], 720),
    "environment": Contract(Environments, environment_pb2.DESCRIPTOR.services_by_name["EnvironmentService"], 600),
    "access": Contract(Access, access_pb2.DESCRIPTOR.services_by_name["AccessService"], 120),
}


def contracts_of(service: str) -> list[str]:
    """What shares the store's database is served with it, and rollouts are served with the agent service."""
    with_store = ["store", "ledger", "metrics", "runs", "routes", "requests", "notes", "access"]
    return {"store": with_store, "agent": ["agent", "rollouts"]}.get(service, [service])
