"""Turns a failed gRPC call into the error that the service raised, or into one that names the part that is down.

Only the caller next to a failure describes it. Those further out pass its words on unchanged.
"""

import re
from collections.abc import Iterator
from contextlib import contextmanager

import grpc

from afm.core.errors import AfmError, Outage
from afm.runtime.grpc.contracts import STATUS_CODES, Method, contracts_of

_ERRORS = {code: error for error, code in STATUS_CODES.items()}
# gRPC has one status for a service's own outage and for a failure to reach it. These begin its words for the second.
_NOT_FOUND = re.compile(
    r"DNS resolution failed|errors resolving|address lookup failed|empty address list", re.IGNORECASE
)
_NOT_REACHED = re.compile(r"failed to connect to all addresses|connections to all backends failing")
_BROKEN = re.compile(
    r"Socket closed|Stream removed|Cancelling all calls|(recv|send)msg|Connection reset by peer|Broken pipe"
    r"|ping timeout|keepalive watchdog|GOAWAY|Received RST_STREAM|Transport closed|Server shutdown|End of TCP stream",
    re.IGNORECASE,
)
_TLS = re.compile(r"\b(ssl|tls)\b|certificate|peer name|hostname verification", re.IGNORECASE)


@contextmanager
def as_afm_errors(method: Method, address: str) -> Iterator[None]:
    try:
        yield
    except grpc.RpcError as error:
        raise _error_of(error.code(), error.details() or "", method, address) from None


def broken_connection(method: Method, address: str) -> Outage:
    return Outage(f"{_service_at(method, address)} stopped during the call. Check that it is running, and try again")


def _error_of(code: grpc.StatusCode, details: str, method: Method, address: str) -> AfmError:
    service = _service_at(method, address)
    if code is grpc.StatusCode.UNAVAILABLE:
        if _NOT_FOUND.match(details):
            return Outage(
                f"{service} cannot be reached: its host name is not found. Check the address, and that it runs"
            )
        if _NOT_REACHED.match(details):
            if _TLS.search(details):
                return Outage(f"{service} cannot be reached: TLS failed. Check AFM_TLS_CA_FILE and AFM_TLS_NAME")
            start = f"Start it with `afm serve {_service_of(method)}` or `afm up`"
            return Outage(f"{service} does not answer. {start}, or check the address and whether it takes TLS")
    if code in _ERRORS and not (code is grpc.StatusCode.UNAVAILABLE and _BROKEN.match(details)):
        return _ERRORS[code](details)
    if code is grpc.StatusCode.UNIMPLEMENTED:
        server, cause = _at("The server", address), "it runs other services, or an older release"
        return Outage(f"{server} has no {method.path[1:]}: {cause}. Check the address")
    if code is grpc.StatusCode.DEADLINE_EXCEEDED:
        return Outage(f"{service} did not answer in time. It may be overloaded: see its log, and try again")
    if code is grpc.StatusCode.CANCELLED or _BROKEN.match(details):
        return broken_connection(method, address)
    return Outage(f"{service} failed. {details}")


def _service_of(method: Method) -> str:
    name = method.contract_name
    return next((service for service in ("store", "agent") if name in contracts_of(service)), name)


def _service_at(method: Method, address: str) -> str:
    return _at(f"The {_service_of(method)} service", address)


def _at(name: str, address: str) -> str:
    return f"{name} at {address}" if address else name
