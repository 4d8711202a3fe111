"""Decides on each gRPC call: by its key and role before its message is read, and then by the project that it names."""

import hmac
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from pydantic import SecretStr

from afm.core.errors import Forbidden, Unauthenticated
from afm.ports.access import (
    MAX_KEY_CHARACTERS,
    SERVICE_KEY,
    Access,
    CheckTokenRequest,
    FindKeyRequest,
    Role,
    digest_of_key,
    is_token,
)
from afm.runtime.access.caller import ACTOR, ACTOR_HEADER, PROJECT_HEADER, Actor
from afm.runtime.access.key_cache import FoundKey, KeyCache, bearer_of
from afm.runtime.access.key_usage import KeyUsage
from afm.runtime.access.metering import METERED, UsageMeter, cost_after
from afm.runtime.access.roles import LEAST_ROLES, insufficient_role_error
from afm.runtime.access.rollout_keys import read_rollout_key
from afm.runtime.grpc.contracts import Method
from afm.runtime.settings import Settings


class Authorizer:
    def __init__(self, settings: Settings) -> None:
        self.prices = settings.prices
        self._service_key, self._sandbox_key = settings.service_key, settings.sandbox_key
        self._keys = KeyCache(self._find)

    def use_access_service(self, access: Access) -> None:
        """Sets where keys are looked up. It is set late, since the store may be on the server that this protects."""
        self._access, self.meter = access, UsageMeter(access)

    async def admit(self, method: Method, metadata: Iterable[tuple[str, Any]]) -> "AuthorizedCall":
        """Raises if the call is not allowed. Otherwise, call `end` on the result when the call is over."""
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
        if rpc == "CallRollout" and read_rollout_key(secret, self._service_key):
            return AuthorizedCall(self, method)
        key_usage = await self._keys.usage_of_key(secret, headers.get(PROJECT_HEADER, ""))
        if not key_usage.key.role.includes(least):
            raise insufficient_role_error(rpc, least, key_usage.key)
        if rpc in METERED:
            key_usage.require_budget()
        key_usage.count_call(counted=rpc != "WhoAmI")  # The gateway asks that by itself, at no cost to its callers.
        key_usage.running += 1
        key = key_usage.key
        # People sign in with tokens. A higher role may list anyone's notes anyway.
        ACTOR.set(Actor(key.id, key.project, key.name if key.issuer and key.role is Role.CALLER else ""))
        return AuthorizedCall(self, method, key_usage)

    async def aclose(self) -> None:
        await self.meter.aclose()
        await self._keys.aclose()

    async def _find(self, secret: str, project: str) -> FoundKey:
        if is_token(secret):
            checked = await self._access.check_token(CheckTokenRequest(token=secret, preferred_project=project))
            if not checked.key:
                raise Unauthenticated(checked.refusal)
            return FoundKey(checked.key, checked.expires)
        if len(secret) > MAX_KEY_CHARACTERS:
            raise Unauthenticated(
                "This is neither an API key nor a JWT. Of an OIDC provider's tokens, use the ID token"
            )
        if not (key := await self._access.find_key(FindKeyRequest(digest=digest_of_key(secret)))):
            raise Unauthenticated("The key is not known, or was revoked")
        return FoundKey(key)


@dataclass
class AuthorizedCall:
    """One admitted call. Only a project's key is held to a project, and charged."""

    authorizer: Authorizer
    method: Method
    key_usage: KeyUsage | None = None
    dollars: float = 0.0

    def check(self, message: Any) -> None:
        """A message that names no project is given the key's."""
        if self.key_usage and self.key_usage.key.project and (scope := self.method.scope_of(message)) is not None:
            scope.project = scope.project or self.key_usage.key.project
            ACTOR.get().require(scope.project)

    def count(self, result: object) -> None:
        if self.key_usage and self.key_usage.key.project and self.method.descriptor.name in METERED:
            self.dollars = cost_after(result, self.dollars, self.authorizer.prices)

    def end(self) -> None:
        if self.key_usage:
            self.key_usage.running -= 1
            if self.dollars:
                self.authorizer.meter.charge(self.key_usage, self.dollars)


def _is(secret: str, known: SecretStr | None) -> bool:
    return known is not None and hmac.compare_digest(secret, known.get_secret_value())
