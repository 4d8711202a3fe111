"""Asks providers in order until one answers.

A round tries each provider that is not resting, with each of its keys that is not. Between rounds the caller backs
off, for at least as long as the providers asked. A provider that keeps failing rests, for longer each time.
"""

import asyncio
import logging
import random
import time
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from typing import Generic, Protocol, TypeVar

from pydantic import SecretStr

from afm.core.errors import RetriesExhausted
from afm.runtime.http.errors import ProviderError, ProviderKeyError, ProviderRejection, backoff
from afm.runtime.settings import Settings
from afm.telemetry.metrics import PROVIDER_CALLS, PROVIDER_COST
from afm_services.upstream.caller import UpstreamCaller

FAILURES_BEFORE_REST = 5
_FIRST_REST_SECONDS = 5
_LONGEST_REST_SECONDS = 120

logger = logging.getLogger(__name__)

QuestionT = TypeVar("QuestionT", contravariant=True)
AnswerT = TypeVar("AnswerT", covariant=True)


class Provider(Protocol[QuestionT, AnswerT]):
    name: str
    keys: Sequence[SecretStr]

    def highest_price(self, question: QuestionT) -> float: ...

    async def ask(self, question: QuestionT, key: str) -> tuple[AnswerT, float]:
        """The answer and what it cost. Raises Trouble."""


class _Standing(Generic[QuestionT, AnswerT]):
    """What this process knows of one provider's health."""

    def __init__(self, provider: Provider[QuestionT, AnswerT], concurrency: int) -> None:
        self.provider = provider
        self.slots = asyncio.Semaphore(concurrency)
        self.last_trouble = ""
        self._keys = deque(dict.fromkeys(provider.keys) or [SecretStr("")])
        self._keys.rotate(random.randrange(len(self._keys)))
        self._key_ready_at = dict.fromkeys(self._keys, 0.0)
        self._ready_at = 0.0
        self._failures = 0
        self._next_rest = _FIRST_REST_SECONDS

    @property
    def ready_at(self) -> float:
        return max(self._ready_at, min(self._key_ready_at.values()))

    def keys_in_turn(self) -> Iterator[SecretStr]:
        """Those that are not resting, the least recently used first."""
        for key in list(self._keys):
            if time.monotonic() >= max(self._ready_at, self._key_ready_at[key]):
                self._keys.remove(key)
                self._keys.append(key)
                yield key

    def answered(self) -> None:
        self._failures, self._next_rest = 0, _FIRST_REST_SECONDS

    def failed(self, key: SecretStr, trouble: ProviderError) -> None:
        self.last_trouble, now = str(trouble), time.monotonic()
        if isinstance(trouble, ProviderKeyError):
            self._key_ready_at[key] = max(self._key_ready_at[key], now + trouble.wait)
        elif not isinstance(trouble, ProviderRejection):
            self._failures += 1
            # Calls that were already under way when a rest began do not lengthen it.
            if self._failures >= FAILURES_BEFORE_REST and now >= self._ready_at:
                logger.warning("%s rests for %d seconds: %s", self.provider.name, self._next_rest, trouble)
                self._ready_at = now + self._next_rest
                self._next_rest = min(2 * self._next_rest, _LONGEST_REST_SECONDS)
            self._ready_at = max(self._ready_at, now + trouble.wait)


class ProviderChain(Generic[QuestionT, AnswerT]):
    def __init__(
        self,
        providers: Sequence[Provider[QuestionT, AnswerT]],
        settings: Settings,
        concurrency: Mapping[str, int] | None = None,
    ) -> None:
        self._standings = [
            _Standing(provider, (concurrency or {}).get(provider.name, settings.provider_concurrency))
            for provider in providers
        ]
        self._rounds = settings.provider_rounds
        self._patience = settings.provider_patience_seconds

    async def ask(self, question: QuestionT, caller: UpstreamCaller) -> AnswerT:
        """Raises GaveUp with each provider's trouble, or Exhausted when the run's budget is spent."""
        hopeful, patience = list(self._standings), self._patience
        for round_number in range(1, self._rounds + 1):
            for standing in list(hopeful):
                try:
                    return await self._ask_one(standing, question, caller)
                except ProviderRejection:
                    hopeful.remove(standing)
                except ProviderError:
                    continue
            if not hopeful or round_number == self._rounds:
                break
            asked = min(standing.ready_at for standing in hopeful) - time.monotonic()
            wait = max(0, asked) + backoff(round_number)
            if wait > patience:
                break
            patience -= wait
            await asyncio.sleep(wait)
        raise RetriesExhausted(
            "; ".join(f"{standing.provider.name}: {standing.last_trouble}" for standing in self._standings)
        )

    async def _ask_one(
        self, standing: _Standing[QuestionT, AnswerT], question: QuestionT, caller: UpstreamCaller
    ) -> AnswerT:
        async with standing.slots:
            for key in standing.keys_in_turn():
                reserved = standing.provider.highest_price(question)
                await caller.reserve(reserved)
                try:
                    answer, price = await standing.provider.ask(question, key.get_secret_value())
                except asyncio.CancelledError:
                    # Or callers with short deadlines would never get past a provider that hangs.
                    if standing is not self._standings[-1]:
                        standing.failed(key, ProviderError("no reply before its caller left"))
                    raise
                except ProviderError as trouble:
                    standing.failed(key, trouble)
                    PROVIDER_CALLS.record(1, standing.provider.name, "failed")
                    await caller.refund(1, reserved)
                    if not isinstance(trouble, ProviderKeyError):
                        raise
                else:
                    standing.answered()
                    PROVIDER_CALLS.record(1, standing.provider.name, "answered")
                    PROVIDER_COST.record(price, caller.project, standing.provider.name)
                    await caller.refund(0, reserved - price)
                    return answer
        raise ProviderError(standing.last_trouble)
