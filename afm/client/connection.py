"""Clients that implement the ports over gRPC, and raise the errors that the services raised."""

import asyncio
import json
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

import grpc
from google.protobuf.message import Message

from afm.client.credentials import Credentials, Metadata
from afm.client.grpc_errors import as_afm_errors, broken_connection
from afm.core.concurrency import is_being_cancelled
from afm.core.errors import RetriesExhausted, Unauthenticated
from afm.core.records import Record
from afm.ports.services import Services
from afm.runtime.grpc.contracts import CONTRACTS, KEEPALIVE, MESSAGE_LIMITS, Method, contracts_of
from afm.runtime.grpc.telemetry import trace_metadata
from afm.runtime.grpc.tls import channel_credentials
from afm.runtime.settings.access import AccessSettings, load_access_settings

if TYPE_CHECKING:
    from afm.runtime.settings import ServiceName

# For messages. A channel does not tell what it dials.
_ADDRESSES: WeakKeyDictionary[grpc.aio.Channel, str] = WeakKeyDictionary()
# The agent service retries its own calls, so retrying it would multiply the attempts. A team's tool may have effects.
_NOT_RETRIED = ("agent", "rollouts", "tools")
_RETRIES = {
    "name": [{"service": contract.full_name} for name, contract in CONTRACTS.items() if name not in _NOT_RETRIED],
    "retryPolicy": {
        "maxAttempts": 3,
        "initialBackoff": "0.1s",
        "maxBackoff": "1s",
        "backoffMultiplier": 3,
        "retryableStatusCodes": ["UNAVAILABLE"],
    },
}
_CHANNEL_OPTIONS = [
    *MESSAGE_LIMITS,
    *KEEPALIVE,
    # Calls are balanced over all the addresses of a name. By default a name is looked up at most every 30 seconds.
    ("grpc.service_config", json.dumps({"methodConfig": [_RETRIES], "loadBalancingConfig": [{"round_robin": {}}]})),
    ("grpc.dns_min_time_between_resolutions_ms", 1000),
    ("grpc.enable_http_proxy", 0),
    # A service that was restarted is found again within seconds, and not after gRPC's two minutes.
    ("grpc.max_reconnect_backoff_ms", 2000),
]


@asynccontextmanager
async def connect(
    address: str,
    elsewhere: "Mapping[ServiceName, str] | None" = None,
    settings: AccessSettings | None = None,
    project: str = "",
) -> AsyncIterator[Services]:
    """Every service at `address`, but for those that have one of their own. Nothing is dialled before a call.

    Here and below, keys and TLS come from the AFM_* variables unless settings are given. `project` chooses
    among the projects of a token.
    """
    settings = settings or load_access_settings()
    async with open_channels(address, elsewhere or {}, settings) as channels:
        yield services_on(channels, Credentials.of(settings, project))


@asynccontextmanager
async def open_channels(
    address: str, elsewhere: "Mapping[ServiceName, str]", settings: AccessSettings
) -> AsyncIterator[dict[str, grpc.aio.Channel]]:
    """By contract. Those with one address share a channel."""
    places = dict.fromkeys(CONTRACTS, address)
    places |= {name: place for service, place in elsewhere.items() for name in contracts_of(service)}
    async with AsyncExitStack() as stack:
        channels = {
            place: await stack.enter_async_context(open_channel(place, settings)) for place in set(places.values())
        }
        yield {name: channels[place] for name, place in places.items()}


def open_channel(address: str, settings: AccessSettings | None = None) -> grpc.aio.Channel:
    channel: grpc.aio.Channel = dial(grpc.aio, address, settings or load_access_settings())
    _ADDRESSES[channel] = address
    return channel


def dial(module: Any, address: str, settings: AccessSettings, *, tls: bool = False) -> Any:
    """A channel of `grpc`, or of `grpc.aio`."""
    if not (tls or settings.tls_ca_file or settings.tls_name):
        return module.insecure_channel(address, _CHANNEL_OPTIONS)
    expected = [("grpc.ssl_target_name_override", settings.tls_name)] if settings.tls_name else []
    return module.secure_channel(address, channel_credentials(settings.tls_ca_file), _CHANNEL_OPTIONS + expected)


def services_on(
    channel: grpc.aio.Channel | Mapping[str, grpc.aio.Channel], credentials: Credentials | None = None
) -> Services:
    """On one channel, or on each contract's own."""
    channels = channel if isinstance(channel, Mapping) else dict.fromkeys(CONTRACTS, channel)
    credentials = credentials or Credentials.of(load_access_settings())
    clients = {
        name: _client(channels[name], name, credentials.metadata, credentials.are_the_services) for name in CONTRACTS
    }
    return Services(**clients | {"sandbox": _sandbox_client(channels, credentials)})


def _sandbox_client(channels: Mapping[str, grpc.aio.Channel], credentials: Credentials) -> Any:
    """A snippet that escaped could read whatever reaches the sandbox, so no key goes there but its own.

    A call with an API key goes to the agent service, which checks it and passes it on.
    """
    direct = _client(channels["sandbox"], "sandbox", lambda: credentials.for_sandbox, credentials.are_the_services)
    if credentials.are_the_services:
        return direct
    relayed = _client(channels["agent"], "sandbox", credentials.metadata, False)
    return SimpleNamespace(execute=lambda request: (relayed if credentials.metadata() else direct).execute(request))


def _client(channel: grpc.aio.Channel, contract: str, metadata: Callable[[], Metadata], is_a_service: bool) -> Any:
    methods = CONTRACTS[contract].methods
    return SimpleNamespace(**{method.name: _caller(channel, method, metadata, is_a_service) for method in methods})


def _caller(
    channel: grpc.aio.Channel, method: Method, metadata: Callable[[], Metadata], is_a_service: bool
) -> Callable[..., Any]:
    codecs = (method.request_class.SerializeToString, None)
    rpc = getattr(channel, method.shape)(method.path, *codecs)
    address = _ADDRESSES.get(channel, "")

    @contextmanager
    def started(request: Any) -> Iterator[Any]:
        # gRPC answers a failing request stream by cancelling the call, and drops the failure.
        failures: list[Exception] = []
        outgoing = _messages(request, method, failures) if method.takes_stream else method.write_request(request)
        call = rpc(outgoing, timeout=method.deadline_seconds, metadata=metadata() + trace_metadata())
        try:
            with as_afm_errors(method, address):
                yield call
        except BaseException as error:
            call.cancel()
            if failures:
                raise failures[0] from None
            # It also cancels a call whose connection breaks between two writes, though no one asked for that.
            if method.takes_stream and isinstance(error, asyncio.CancelledError) and not is_being_cancelled():
                raise broken_connection(method, address) from None
            if is_a_service and isinstance(error, Unauthenticated):  # No fault of the caller's, or of the model's.
                raise RetriesExhausted(f"The {method.contract_name} service refuses this process's own key") from None
            raise

    async def one_result(request: Any) -> Any:
        with started(request) as call:
            return await method.decode_result(await call)

    async def results(request: Any) -> AsyncIterator[Any]:
        with started(request) as call:
            async for message in call:
                yield await method.decode_result(message)

    return results if method.gives_stream else one_result


async def _messages(
    requests: AsyncIterator[Record], method: Method, failures: list[Exception]
) -> AsyncIterator[Message]:
    try:
        async for request in requests:
            yield method.write_request(request)
    except Exception as failure:
        failures.append(failure)
        raise
