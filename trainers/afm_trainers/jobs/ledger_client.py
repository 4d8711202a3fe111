"""One job's page of the ledger, through calls that outlast a restart of the store or its database."""

import asyncio
import json
import logging
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from typing import TypeVar

from pydantic_core import PydanticSerializationError

from afm.core.errors import AfmError, Exhausted, InvalidInput, Outage
from afm.core.records import Record, validated
from afm.ports.ledger import MAX_BATCH, MAX_BODY_BYTES, GetResultsRequest, ItemResult, JobRequest, Ledger
from afm.runtime.http.errors import backoff

_LONGEST_PAUSE_SECONDS = 1
_LAST_WORD_SECONDS = 5

RequestT = TypeVar("RequestT", bound=JobRequest)
ReplyT = TypeVar("ReplyT")

logger = logging.getLogger(__name__)


async def patiently(
    call: Callable[[], Awaitable[ReplyT]], seconds: float, longest_pause: float = _LONGEST_PAUSE_SECONDS
) -> ReplyT:
    """Tries again for this long after the first outage. A full disk or a spent budget will not pass by itself."""
    deadline, failures = 0.0, 0
    while True:
        try:
            return await call()
        except Outage as outage:
            deadline, failures = deadline or time.monotonic() + seconds, failures + 1
            if isinstance(outage, Exhausted) or time.monotonic() >= deadline:
                raise
        await asyncio.sleep(min(backoff(min(failures, 20)), longest_pause, deadline - time.monotonic()))


def body_of(record: Record, name: str) -> bytes:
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
    patience_seconds: float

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
        return await patiently(lambda: call(request), self.patience_seconds)

    async def results(self, ids: Iterable[str], *, with_bodies: bool) -> AsyncIterator[ItemResult]:
        unasked = iter(ids)
        while page := list(islice(unasked, MAX_BATCH)):
            while page:
                reply = await self.ask(self.ledger.get_results, GetResultsRequest, ids=page, with_bodies=with_bodies)
                for result in reply.results:
                    yield result
                page = page[page.index(reply.results[-1].id) + 1 :] if reply.more else []


async def last_word(saying: Awaitable[object]) -> None:
    """For a process on its way out, which must neither hang nor hide why it is leaving."""
    with suppress(AfmError, TimeoutError):
        await asyncio.wait_for(saying, _LAST_WORD_SECONDS)
