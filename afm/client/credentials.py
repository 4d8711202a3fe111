"""The keys that a client sends with each gRPC call."""

from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, field

from afm.runtime.access.caller import ACTOR, ACTOR_HEADER
from afm.runtime.settings.access import AccessSettings

Metadata = tuple[tuple[str, str], ...]

FORWARDED_KEY = ContextVar("forwarded_key", default="")
"""The API key of the HTTP request that the gateway is serving."""


def with_bearer_key(key: str) -> Metadata:
    return (("authorization", f"Bearer {key}"),) if key else ()


@dataclass(frozen=True)
class Credentials:
    metadata: Callable[[], Metadata] = field(repr=False)
    for_sandbox: Metadata = field(default=(), repr=False)
    are_the_services: bool = False

    @classmethod
    def of(cls, settings: AccessSettings) -> "Credentials":
        if not settings.service_key:
            given = with_bearer_key(settings.api_key.get_secret_value() if settings.api_key else "")
            return cls(lambda: given)
        own = with_bearer_key(settings.service_key.get_secret_value())

        def for_the_actor() -> Metadata:
            return (*own, (ACTOR_HEADER, "/".join(actor))) if (actor := ACTOR.get()).key else own

        return cls(
            for_the_actor, with_bearer_key((settings.sandbox_key or settings.service_key).get_secret_value()), True
        )


FORWARDING = Credentials(lambda: with_bearer_key(FORWARDED_KEY.get()))
"""Sends only the key of the request that is being served, and so has no rights of its own."""
