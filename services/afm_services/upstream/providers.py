"""Asks providers in order until one answers.

A round tries each provider and key that is not cooling down. Between rounds the caller backs off, for at least as
long as the providers asked. A provider that keeps failing is skipped for a cooldown, which doubles each time.
"""

import asyncio
import logging
import random
import time
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from typing import Generic, Protocol, TypeVar

from pydantic import SecretStr
from tenacity import AsyncRetrying, RetryCallState, retry_if_exception

from afm.core.errors import RetriesExhausted
from afm.runtime.http.errors import ProviderError, ProviderKeyError, ProviderRejection, backoff
from afm.runtime.settings import Settings
from afm.telemetry.metrics import PROVIDER_CALLS, PROVIDER_COST
from afm_services.upstream.caller import UpstreamCaller

FAILURES_BEFORE_COOLDOWN = 5
_FIRST_COOLDOWN_SECONDS = 5
_LONGEST_COOLDOWN_SECONDS = 120

logger = logging.getLogger(__name__)

RequestT = TypeVar("RequestT", contravariant=True)
AnswerT = TypeVar("AnswerT", covariant=True)


class Provider(Protocol[RequestT, AnswerT]):
    name: str
    keys: Sequence[SecretStr]

    def highest_price(self, request: RequestT) -> float: ...

    async def ask(self, request: RequestT, key: str) -> tuple[AnswerT, float]:
        """The answer and what it cost. Raises ProviderError."""


class _ProviderHealth(Generic[RequestT, AnswerT]):
    """What this process knows of one provider's health."""

    def __init__(self, provider: Provider[RequestT, AnswerT], concurrency: int) -> None:
        self.provider = provider
        self.slots = asyncio.Semaphore(concurrency)
        self.last_error = ""
        self._keys = deque(dict.fromkeys(provider.keys) or [SecretStr("")])
        self._keys.rotate(random.randrange(len(self._keys)))
        self._key_ready_at = dict.fromkeys(self._keys, 0.0)
        self._ready_at = 0.0
        self._failures = 0
        self._next_cooldown = _FIRST_COOLDOWN_SECONDS

    @property
    def ready_at(self) -> float:
        return max(self._ready_at, min(self._key_ready_at.values()))

    def keys_in_turn(self) -> Iterator[SecretStr]:
        """Those that are not cooling down, the least recently used first."""
        for key in list(self._keys):
            if time.monotonic() >= max(self._ready_at, self._key_ready_at[key]):
                self._keys.remove(key)
                self._keys.append(key)
                yield key

    def answered(self) -> None:
        self._failures, self._next_cooldown = 0, _FIRST_COOLDOWN_SECONDS

    def failed(self, key: SecretStr, error: ProviderError) -> None:
        self.last_error, now = str(error), time.monotonic()
        if isinstance(error, ProviderKeyError):
            self._key_ready_at[key] = max(self._key_ready_at[key], now + error.wait)
        elif not isinstance(error, ProviderRejection):
            self._failures += 1
            # Calls that were already under way when a cooldown began do not lengthen it.
            if self._failures >= FAILURES_BEFORE_COOLDOWN and now >= self._ready_at:
                logger.warning("%s is skipped for %d seconds: %s", self.provider.name, self._next_cooldown, error)
                self._ready_at = now + self._next_cooldown
                self._next_cooldown = min(2 * self._next_cooldown, _LONGEST_COOLDOWN_SECONDS)
            self._ready_at = max(self._ready_at, now + error.wait)


class ProviderChain(Generic[RequestT, AnswerT]):
    def __init__(
        self,
        providers: Sequence[Provider[RequestT, AnswerT]],
        settings: Settings,
        concurrency: Mapping[str, int] | None = None,
    ) -> None:
        self._health = [
            _ProviderHealth(provider, (concurrency or {}).get(provider.name, settings.provider_concurrency))
            for provider in providers
        ]
        self._rounds = settings.provider_rounds
        self._retry_seconds = settings.provider_retry_seconds

    async def ask(self, request: RequestT, caller: UpstreamCaller) -> AnswerT:
        """Raises RetriesExhausted with each provider's error, or Exhausted when the run's budget is spent."""
        remaining = list(self._health)

        async def ask_each() -> AnswerT:
            for health in list(remaining):
                try:
                    return await self._ask_one(health, request, caller)
                except ProviderRejection:
                    remaining.remove(health)
                except ProviderError:
                    continue
            raise ProviderError("; ".join(f"{health.provider.name}: {health.last_error}" for health in self._health))

        def wait(state: RetryCallState) -> float:
            asked = min(health.ready_at for health in remaining) - time.monotonic()
            return max(0, asked) + backoff(state.attempt_number)

        def stop(state: RetryCallState) -> bool:
            return state.attempt_number >= self._rounds or state.idle_for + state.upcoming_sleep > self._retry_seconds

        is_retryable = retry_if_exception(lambda error: isinstance(error, ProviderError) and bool(remaining))
        try:
            return await AsyncRetrying(retry=is_retryable, wait=wait, stop=stop, reraise=True)(ask_each)
        except ProviderError as error:
            raise RetriesExhausted(str(error)) from None

    async def _ask_one(
        self, health: _ProviderHealth[RequestT, AnswerT], request: RequestT, caller: UpstreamCaller
    ) -> AnswerT:
        async with health.slots:
            for key in health.keys_in_turn():
                reserved = health.provider.highest_price(request)
                await caller.reserve(reserved)
                try:
                    answer, price = await health.provider.ask(request, key.get_secret_value())
                except asyncio.CancelledError:
                    # Or callers with short deadlines would never get past a provider that hangs.
                    if health is not self._health[-1]:
                        health.failed(key, ProviderError("no reply before its caller left"))
                    raise
                except ProviderError as error:
                    health.failed(key, error)
                    PROVIDER_CALLS.record(1, health.provider.name, "failed")
                    await caller.refund(1, reserved)
                    if not isinstance(error, ProviderKeyError):
                        raise
                else:
                    health.answered()
                    PROVIDER_CALLS.record(1, health.provider.name, "answered")
                    PROVIDER_COST.record(price, caller.project, health.provider.name)
                    await caller.refund(0, reserved - price)
                    return answer
        raise ProviderError(health.last_error)
