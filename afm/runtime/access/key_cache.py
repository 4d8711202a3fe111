"""A cache of API keys. Each is looked up again every few seconds, and stays valid for a while if the store is down."""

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
MAX_UNKNOWN_LOOKUPS = 256
"""How many unknown keys may be looked up at once. Further guesses are refused without a call to the store."""
_REFRESH_WAIT_SECONDS = 1  # A call waits this long for a known key's look-up, which then goes on without it.


def bearer_of(authorization: object) -> str:
    """The key in a header, or blank."""
    scheme, _, key = authorization.partition(" ") if isinstance(authorization, str) else ("", "", "")
    key = key.strip()
    fits = len(key) <= MAX_KEY_CHARACTERS and key.isascii() and key.isprintable()
    return key if fits and scheme.lower() == "bearer" else ""


@dataclass
class _CachedKey:
    key_usage: KeyUsage
    confirmed: float
    asked: float


class KeyCache:
    def __init__(self, look_up: Callable[[str], Coroutine[Any, Any, ApiKey | None]]) -> None:
        self._look_up = look_up
        self._known: dict[str, _CachedKey] = {}
        self._lookups: dict[str, asyncio.Task[Outage | None]] = {}

    async def usage_of_key(self, secret: str) -> KeyUsage:
        if not secret:
            raise Unauthenticated("A key is needed: set AFM_API_KEY, or send `Authorization: Bearer KEY`")
        digest, now = digest_of_key(secret), time.monotonic()
        known = self._known.get(digest)
        if known and now - known.confirmed < FRESH_SECONDS:
            return known.key_usage
        if known and now - known.confirmed < STALE_SECONDS:
            if now - known.asked >= FRESH_SECONDS and digest not in self._lookups:
                known.asked = now
                self._start_lookup(digest, secret)
            if (lookup := self._lookups.get(digest)) and (
                wait_seconds := known.asked + _REFRESH_WAIT_SECONDS - now
            ) > 0:
                await asyncio.wait([lookup], timeout=wait_seconds)
        else:
            if digest not in self._lookups:
                if len(self._lookups) >= MAX_UNKNOWN_LOOKUPS:
                    raise Exhausted("Too many unknown keys are being checked")
                self._start_lookup(digest, secret)
            if outage := await asyncio.shield(self._lookups[digest]):
                raise type(outage)(f"The key cannot be checked. {outage}")
        if digest not in self._known:
            raise Unauthenticated("The key is not known, or was revoked")
        return self._known[digest].key_usage

    async def aclose(self) -> None:
        for task in self._lookups.values():
            task.cancel()
        await asyncio.gather(*self._lookups.values(), return_exceptions=True)

    def _start_lookup(self, digest: str, secret: str) -> None:
        self._lookups[digest] = asyncio.create_task(self._refresh(digest, secret))

    async def _refresh(self, digest: str, secret: str) -> Outage | None:
        try:
            key = await self._look_up(secret)
        except Outage as outage:
            return outage
        finally:
            del self._lookups[digest]
        known = self._known.pop(digest, None)
        if key:
            key_usage, now = known.key_usage if known else KeyUsage(key), time.monotonic()
            key_usage.key = key
            self._known[digest] = _CachedKey(key_usage, now, now)
        return None
