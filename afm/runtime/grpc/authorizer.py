"""Decides on each gRPC call: by its key and role before its message is read, and then by the project that it names."""

import hmac
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from pydantic import SecretStr

from afm.core.errors import Forbidden, Unauthenticated
from afm.ports.access import SERVICE_KEY, Access, ApiKey, FindKeyRequest, digest_of_key
from afm.runtime.access.caller import ACTOR, ACTOR_HEADER, Actor
from afm.runtime.access.key_cache import KeyCache, bearer_of
from afm.runtime.access.key_usage import KeyUsage
from afm.runtime.access.metering import METERED, UsageMeter, cost_after
from afm.runtime.access.roles import LEAST_ROLES, too_low
from afm.runtime.grpc.contracts import Method
from afm.runtime.settings import Settings


class Authorizer:
    def __init__(self, settings: Settings) -> None:
        self.prices = settings.prices
        self._service_key, self._sandbox_key = settings.service_key, settings.sandbox_key
        self._keyring = KeyCache(self._find)

    def consult(self, access: Access) -> None:
        """Before the first call. The store may be behind the very server that this guards."""
        self._access, self.meter = access, UsageMeter(access)

    async def admit(self, method: Method, metadata: Iterable[tuple[str, Any]]) -> "AuthorizedCall":
        """The caller ends the visit."""
        headers, rpc = dict(metadata), method.descriptor.name
        secret = bearer_of(headers.get("authorization"))
        if (least := LEAST_ROLES.get((method.contract_name, rpc))) is None:
            raise Forbidden(f"{rpc} has been given no role")
        if _is(secret, self._service_key):
            ACTOR.set(Actor(*headers.get(ACTOR_HEADER, SERVICE_KEY.id).split("/", 1)))
            return AuthorizedCall(self, method)
        if method.contract_name == "sandbox" and _is(secret, self._sandbox_key):
            return AuthorizedCall(self, method)
        if not self._service_key:
            raise Unauthenticated("This server takes only AFM_SANDBOX_KEY. With an API key, call the agent service")
        account = await self._keyring.account_of(secret)
        if not account.key.role.includes(least):
            raise too_low(rpc, least, account.key.role)
        if rpc in METERED:
            account.require_funds()
        account.take_turn(counted=rpc != "WhoAmI")  # The gateway asks that by itself, at no cost to its callers.
        account.running += 1
        ACTOR.set(Actor(account.key.id, account.key.project))
        return AuthorizedCall(self, method, account)

    async def aclose(self) -> None:
        await self.meter.aclose()
        await self._keyring.aclose()

    async def _find(self, secret: str) -> ApiKey | None:
        return await self._access.find_key(FindKeyRequest(digest=digest_of_key(secret)))


@dataclass
class AuthorizedCall:
    """One admitted call. Only a project's key is held to a project, and charged."""

    guard: Authorizer
    method: Method
    account: KeyUsage | None = None
    dollars: float = 0.0

    def check(self, message: Any) -> None:
        """A message that names no project is given the key's."""
        if self.account and self.account.key.project and (scope := self.method.scope_of(message)) is not None:
            scope.project = scope.project or self.account.key.project
            ACTOR.get().require(scope.project)

    def count(self, result: object) -> None:
        if self.account and self.account.key.project and self.method.descriptor.name in METERED:
            self.dollars = cost_after(result, self.dollars, self.guard.prices)

    def end(self) -> None:
        if self.account:
            self.account.running -= 1
            if self.dollars:
                self.guard.meter.charge(self.account, self.dollars)


def _is(secret: str, known: SecretStr | None) -> bool:
    return known is not None and hmac.compare_digest(secret, known.get_secret_value())
