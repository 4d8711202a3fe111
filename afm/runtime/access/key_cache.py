"""The keys that a process has seen. Each is looked up again every few seconds, and stands while the store is away."""

import asyncio
import time
from collections.abc import Callable, Coroutine
from dataclasses import dataclass
from typing import Any

from afm.core.errors import Exhausted, Outage, Unauthenticated
from afm.ports.access import ApiKey, digest_of_key
from afm.runtime.access.key_usage import KeyUsage

FRESH_SECONDS = 5.0
STALE_SECONDS = 600.0
MAX_KEY_CHARACTERS = 200
MAX_STRANGERS = 256
"""Unknown keys that are being looked up. Past them, guesses cost the store nothing."""
_PATIENCE_SECONDS = 1  # For a known key's look-up, which then goes on behind its calls.


def bearer_of(authorization: object) -> str:
    """The key in a header, or blank."""
    scheme, _, key = authorization.partition(" ") if isinstance(authorization, str) else ("", "", "")
    key = key.strip()
    fits = len(key) <= MAX_KEY_CHARACTERS and key.isascii() and key.isprintable()
    return key if fits and scheme.lower() == "bearer" else ""


@dataclass
class _Known:
    account: KeyUsage
    confirmed: float
    asked: float


class KeyCache:
    def __init__(self, look_up: Callable[[str], Coroutine[Any, Any, ApiKey | None]]) -> None:
        self._look_up = look_up
        self._known: dict[str, _Known] = {}
        self._asking: dict[str, asyncio.Task[Outage | None]] = {}

    async def account_of(self, secret: str) -> KeyUsage:
        if not secret:
            raise Unauthenticated("A key is needed: set AFM_API_KEY, or send `Authorization: Bearer KEY`")
        digest, now = digest_of_key(secret), time.monotonic()
        known = self._known.get(digest)
        if known and now - known.confirmed < FRESH_SECONDS:
            return known.account
        if known and now - known.confirmed < STALE_SECONDS:
            if now - known.asked >= FRESH_SECONDS and digest not in self._asking:
                known.asked = now
                self._ask(digest, secret)
            if (asking := self._asking.get(digest)) and (patience := known.asked + _PATIENCE_SECONDS - now) > 0:
                await asyncio.wait([asking], timeout=patience)
        else:
            if digest not in self._asking:
                if len(self._asking) >= MAX_STRANGERS:
                    raise Exhausted("Too many unknown keys are being checked")
                self._ask(digest, secret)
            if outage := await asyncio.shield(self._asking[digest]):
                raise type(outage)(f"The key cannot be checked. {outage}")
        if digest not in self._known:
            raise Unauthenticated("The key is not known, or was revoked")
        return self._known[digest].account

    async def aclose(self) -> None:
        for task in self._asking.values():
            task.cancel()
        await asyncio.gather(*self._asking.values(), return_exceptions=True)

    def _ask(self, digest: str, secret: str) -> None:
        self._asking[digest] = asyncio.create_task(self._refresh(digest, secret))

    async def _refresh(self, digest: str, secret: str) -> Outage | None:
        try:
            key = await self._look_up(secret)
        except Outage as outage:
            return outage
        finally:
            del self._asking[digest]
        known = self._known.pop(digest, None)
        if key:
            account, now = known.account if known else KeyUsage(key), time.monotonic()
            account.key = key
            self._known[digest] = _Known(account, now, now)
        return None
