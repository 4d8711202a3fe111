"""Clients that implement the ports over gRPC, and raise the errors that the services raised."""

import json
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager
from types import SimpleNamespace
from typing import Any

import grpc
from google.protobuf.message import Message

from afm.errors import Outage
from afm.ports.services import Services
from afm.records import Record
from afm.runtime.contracts import CONTRACTS, MESSAGE_LIMITS, STATUS_CODES, Contract, Method

_ERRORS = {code: error for error, code in STATUS_CODES.items()}
# The agent service retries its own calls, so retrying it would multiply the attempts.
_RETRIES = {
    "name": [{"service": contract.full_name} for name, contract in CONTRACTS.items() if name != "agent"],
    "retryPolicy": {
        "maxAttempts": 3,
        "initialBackoff": "0.1s",
        "maxBackoff": "1s",
        "backoffMultiplier": 3,
        "retryableStatusCodes": ["UNAVAILABLE"],
    },
}


@asynccontextmanager
async def connect(address: str) -> AsyncIterator[Services]:
    options = [
        *MESSAGE_LIMITS,
        ("grpc.service_config", json.dumps({"methodConfig": [_RETRIES]})),
        ("grpc.enable_http_proxy", 0),
    ]
    async with grpc.aio.insecure_channel(address, options) as channel:
        yield Services(**{name: _client(channel, contract) for name, contract in CONTRACTS.items()})


def _client(channel: grpc.aio.Channel, contract: Contract) -> Any:
    return SimpleNamespace(**{method.name: _caller(channel, method) for method in contract.methods})


def _caller(channel: grpc.aio.Channel, method: Method) -> Callable[..., Any]:
    shape = "unary_stream" if method.gives_stream else "stream_unary" if method.takes_stream else "unary_unary"
    rpc = getattr(channel, shape)(method.path, method.request_class.SerializeToString, method.response_class.FromString)

    async def unary_unary(request: Record) -> Any:
        with _own_errors(method):
            return method.read_result(await rpc(method.write_request(request), timeout=method.deadline_seconds))

    async def unary_stream(request: Record) -> AsyncIterator[Any]:
        call = rpc(method.write_request(request), timeout=method.deadline_seconds)
        try:
            with _own_errors(method):
                async for message in call:
                    yield method.read_result(message)
        finally:
            call.cancel()

    async def stream_unary(requests: AsyncIterator[Record]) -> Any:
        # gRPC answers a failing request stream by cancelling the call, and drops the failure.
        failures: list[Exception] = []

        async def messages() -> AsyncIterator[Message]:
            try:
                async for request in requests:
                    yield method.write_request(request)
            except Exception as failure:
                failures.append(failure)
                raise

        try:
            with _own_errors(method):
                return method.read_result(await rpc(messages(), timeout=method.deadline_seconds))
        except BaseException:
            if failures:
                raise failures[0] from None
            raise

    return unary_stream if method.gives_stream else stream_unary if method.takes_stream else unary_unary


@contextmanager
def _own_errors(method: Method) -> Iterator[None]:
    try:
        yield
    except grpc.aio.AioRpcError as error:
        error_type = _ERRORS.get(error.code(), Outage)
        context = f"{method.descriptor.name} failed ({error.code().name}): " if error_type is Outage else ""
        raise error_type(f"{context}{error.details()}") from None
