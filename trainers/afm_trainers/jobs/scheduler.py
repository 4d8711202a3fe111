"""The command's side of a job that runs on workers: it queues items, invites workers and watches their leases."""

import asyncio
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from afm.core.concurrency import until_first_ends
from afm.core.errors import AfmError, InvalidInput, Outage
from afm.ports import ledger as port
from afm.runtime.settings import Settings
from afm_trainers.jobs.broker import celery_app, invite
from afm_trainers.jobs.execution import too_many_unscored
from afm_trainers.jobs.ledger_client import LedgerClient, best_effort

_WATCH_SECONDS = 0.25
_INVITE_SECONDS = 1
_SAY_AFTER_SECONDS = 3
_SAY_AGAIN_SECONDS = 60
_NAMED_ITEMS = 10
_SHOWN_BYTES = 200


@dataclass
class Scheduler:
    client: LedgerClient
    settings: Settings
    round: int
    concurrency: int
    max_unscored: float
    say: Callable[[str], None]
    _status: port.WatchJobResponse = field(default_factory=port.WatchJobResponse)

    async def run(
        self, names: Sequence[str], item_named: Callable[[str], port.JobItem], on_done: Callable[[int], None]
    ) -> None:
        """Returns when all are done or the budget is spent."""
        try:
            await until_first_ends(self._watch(names, item_named, on_done), self._keep_inviting())
        finally:
            await best_effort(self.client.ask(self.client.ledger.stop_job, port.StopJobRequest, round=self.round))
        if given_up := self._status.given_up:
            wanted = set(names)
            lines = [
                f"{name} {item_named(name).body[:_SHOWN_BYTES].decode(errors='ignore') if name in wanted else ''}"
                for name in given_up[:_NAMED_ITEMS]
            ]
            count = f"{len(given_up):,} of the job's items"
            raise AfmError("\n".join([f"Gave up on {count}, as {port.MAX_DEATHS} workers died holding each:", *lines]))

    async def _watch(
        self, names: Sequence[str], item_named: Callable[[str], port.JobItem], on_done: Callable[[int], None]
    ) -> None:
        client, unqueued, enqueued, done = self.client, map(item_named, names), 0, 0
        while True:
            status = self._status = await client.ask(client.ledger.watch_job, port.WatchJobRequest, round=self.round)
            if status.failure:
                raise (InvalidInput if status.failure.of_input else AfmError)(status.failure.message)
            if enqueued - status.queued > done:
                on_done(done := enqueued - status.queued)
            undone = status.queued - len(status.given_up)
            if (enqueued == len(names) and not undone) or not (status.open or status.held):
                return
            if status.spoilt_in_a_row >= self.max_unscored:
                raise too_many_unscored(status.spoilt_in_a_row)
            if enqueued < len(names) and undone < port.MAX_BATCH + 2 * self.concurrency:
                batch = port.first_batch(unqueued, lambda item: len(item.body))
                await client.ask(client.ledger.queue_items, port.QueueItemsRequest, items=batch)
                enqueued += len(batch)
            else:
                await asyncio.sleep(min(_WATCH_SECONDS, self.settings.lease_seconds / 8))

    async def _keep_inviting(self) -> None:
        """Sends one more invitation than there are busy workers, so that one reaches an idle worker."""
        assert self.settings.broker_url
        app, client = celery_app(self.settings.broker_url), self.client
        not_stuck = time.monotonic()
        say_at = not_stuck + _SAY_AFTER_SECONDS
        while True:
            broker_error = None
            try:
                if self._status.workers < self.concurrency:
                    await asyncio.to_thread(invite, app, client.project, client.job, self._status.workers + 1)
            except Outage as outage:
                broker_error = outage
            now = time.monotonic()
            if self._status.workers or not broker_error:
                not_stuck = now
            elif now - not_stuck > client.retry_seconds:
                raise broker_error
            if self._status.workers:
                say_at = now + _SAY_AFTER_SECONDS
            elif now >= say_at:
                say_at = now + _SAY_AGAIN_SECONDS
                self.say(
                    f"Waiting for a worker. {broker_error or 'Start `afm worker` with the same broker and store.'}"
                )
            await asyncio.sleep(_INVITE_SECONDS)
