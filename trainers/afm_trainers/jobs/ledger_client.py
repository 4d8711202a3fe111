"""The ledger's client for one job. Its calls are retried through a restart of the store or its database."""

import asyncio
import json
import logging
import math
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from typing import TypeVar

from pydantic_core import PydanticSerializationError
from tenacity import AsyncRetrying, retry_if_exception

from afm.core.errors import AfmError, Exhausted, InvalidInput, Outage, is_transient
from afm.core.records import Record, validated
from afm.ports.ledger import MAX_BATCH, MAX_BODY_BYTES, GetResultsRequest, ItemResult, JobRequest, Ledger
from afm.runtime.http.errors import backoff

_LONGEST_PAUSE_SECONDS = 1
_BEST_EFFORT_SECONDS = 5

RequestT = TypeVar("RequestT", bound=JobRequest)
ReplyT = TypeVar("ReplyT")

logger = logging.getLogger(__name__)


async def retry_outages(
    call: Callable[[], Awaitable[ReplyT]], seconds: float, longest_pause: float = _LONGEST_PAUSE_SECONDS
) -> ReplyT:
    """Retries for this long after the first outage."""
    deadline = math.inf

    def seconds_left() -> float:
        nonlocal deadline
        deadline = min(deadline, time.monotonic() + seconds)
        return deadline - time.monotonic()

    retrying = AsyncRetrying(
        retry=retry_if_exception(is_transient),
        wait=lambda state: min(backoff(min(state.attempt_number, 20)), longest_pause, seconds_left()),
        stop=lambda state: seconds_left() <= 0,
        reraise=True,
    )

    async def attempt() -> ReplyT:  # tenacity awaits only a coroutine function, which a lambda is not.
        return await call()

    return await retrying(attempt)


def encode_body(record: Record, name: str) -> bytes:
    """JSON, in which half of a surrogate pair becomes a question mark."""
    try:
        body = record.model_dump_json().encode()
    except PydanticSerializationError:
        body = json.dumps(record.model_dump(mode="json"), ensure_ascii=False).encode(errors="replace")
    if len(body) > MAX_BODY_BYTES:
        raise InvalidInput(f"{name} takes {len(body):,} bytes, and the ledger's limit is {MAX_BODY_BYTES:,}")
    return body


@dataclass(frozen=True)
class LedgerClient:
    ledger: Ledger
    project: str
    job: str
    retry_seconds: float

    async def ask(
        self, call: Callable[[RequestT], Awaitable[ReplyT]], request_type: type[RequestT], **fields: object
    ) -> ReplyT:
        request = validated(request_type, {"project": self.project, "job": self.job, **fields})
        try:
            return await call(request)
        except Exhausted:
            raise
        except Outage as outage:
            logger.warning("Waiting for the store. %s", outage)
        return await retry_outages(lambda: call(request), self.retry_seconds)

    async def results(self, ids: Iterable[str], *, with_bodies: bool) -> AsyncIterator[ItemResult]:
        remaining = iter(ids)
        while page := list(islice(remaining, MAX_BATCH)):
            while page:
                reply = await self.ask(self.ledger.get_results, GetResultsRequest, ids=page, with_bodies=with_bodies)
                for result in reply.results:
                    yield result
                page = page[page.index(reply.results[-1].id) + 1 :] if reply.more else []


async def best_effort(call: Awaitable[object]) -> None:
    """Ignores errors and timeouts: an exiting process must neither hang nor hide why it is exiting."""
    with suppress(AfmError, TimeoutError):
        await asyncio.wait_for(call, _BEST_EFFORT_SECONDS)
