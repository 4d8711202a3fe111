"""Processes an item and buffers its result for the ledger, in a command and in a worker alike."""

import asyncio
import math
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress

from afm.client.retries import retry_outages
from afm.core.errors import Outage
from afm.ports.ledger import BATCH_BYTES, MAX_BATCH, ItemResult, PutResultsRequest, first_batch
from afm.telemetry.metrics import ITEMS
from afm_trainers.jobs.job_type import ItemOutcome, ItemT, ResultT
from afm_trainers.jobs.ledger_client import LedgerClient, encode_body


async def process_item(
    process: Callable[[ItemT], Awaitable[ItemOutcome[ResultT]]], name: str, item: ItemT, retry_seconds: float
) -> ItemResult:
    """Processes one item. The pauses after an outage keep doubling, because each attempt may cost money."""
    done = await retry_outages(lambda: process(item), retry_seconds, math.inf)
    ITEMS.record(1, "spoilt" if done.unscored else "done")
    body = encode_body(done.result, f"The result of item {name}")
    return ItemResult(id=name, body=body, dollars=done.dollars, spoilt=done.unscored)


def too_many_unscored(in_a_row: int) -> Outage:
    return Outage(f"Outages left {in_a_row:,} items in a row unscored. Run this again when the services are back")


class ResultBuffer:
    """Sends results in batches. While the ledger is away it fills up, and then holds the work back."""

    def __init__(
        self,
        client: LedgerClient,
        linger_seconds: float = 0,
        on_sent: Callable[[Sequence[ItemResult]], None] = lambda batch: None,
    ) -> None:
        self._client = client
        self._linger_seconds = linger_seconds
        self._on_sent = on_sent
        self._unsent: list[ItemResult] = []
        self._bytes = 0
        self._has_some, self._has_batch, self._has_room = asyncio.Event(), asyncio.Event(), asyncio.Event()

    async def put(self, result: ItemResult) -> None:
        self._unsent.append(result)
        self._bytes += len(result.body)
        self._signal()
        await asyncio.sleep(0)  # Work that never waits would keep the sender from running.
        await self._has_room.wait()

    async def keep_sending(self) -> None:
        while True:
            await self._has_some.wait()
            with suppress(TimeoutError):
                async with asyncio.timeout(self._linger_seconds):
                    await self._has_batch.wait()
            await self._send_batch()

    async def flush(self) -> None:
        """For when `keep_sending` has been cancelled. Its last batch may go twice, and counts once."""
        while self._unsent:
            await self._send_batch()

    async def _send_batch(self) -> None:
        batch = first_batch(self._unsent, lambda result: len(result.body))
        await self._client.ask(self._client.ledger.put_results, PutResultsRequest, results=batch)
        del self._unsent[: len(batch)]
        self._bytes -= sum(len(result.body) for result in batch)
        self._signal()
        self._on_sent(batch)

    def _signal(self) -> None:
        batches = max(len(self._unsent) / MAX_BATCH, self._bytes / BATCH_BYTES)
        for event, holds in (
            (self._has_some, batches > 0),
            (self._has_batch, batches >= 1),
            (self._has_room, batches < 2),
        ):
            event.set() if holds else event.clear()
