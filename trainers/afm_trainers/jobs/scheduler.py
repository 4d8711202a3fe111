"""The command's side of a job that workers do: it feeds the queue, invites workers, and watches over their leases."""

import asyncio
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from afm.core.errors import AfmError, InvalidInput, Outage
from afm.ports import ledger as port
from afm.runtime.settings import Settings
from afm_trainers.jobs.broker import celery_app, invite
from afm_trainers.jobs.execution import too_many_spoilt, until_first_ends
from afm_trainers.jobs.ledger_client import LedgerClient, last_word

_WATCH_SECONDS = 0.25
_INVITE_SECONDS = 1
_SAY_AFTER_SECONDS = 3
_SAY_AGAIN_SECONDS = 60
_NAMED_ITEMS = 10
_SHOWN_BYTES = 200


@dataclass
class Scheduler:
    account: LedgerClient
    settings: Settings
    round: int
    concurrency: int
    most_spoilt: float
    say: Callable[[str], None]
    _seen: port.WatchJobResponse = field(default_factory=port.WatchJobResponse)

    async def see_to(
        self, names: Sequence[str], item_named: Callable[[str], port.JobItem], on_done: Callable[[int], None]
    ) -> None:
        """Returns when all are done or the budget is spent."""
        try:
            await until_first_ends(self._watch(names, item_named, on_done), self._keep_inviting())
        finally:
            await last_word(self.account.ask(self.account.ledger.stop_job, port.StopJobRequest, round=self.round))
        if given_up := self._seen.given_up:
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
        account, unqueued, fed, done = self.account, map(item_named, names), 0, 0
        while True:
            seen = self._seen = await account.ask(account.ledger.watch_job, port.WatchJobRequest, round=self.round)
            if seen.failure:
                raise (InvalidInput if seen.failure.of_input else AfmError)(seen.failure.message)
            if fed - seen.queued > done:
                on_done(done := fed - seen.queued)
            undone = seen.queued - len(seen.given_up)
            if (fed == len(names) and not undone) or not (seen.open or seen.held):
                return
            if seen.spoilt_in_a_row >= self.most_spoilt:
                raise too_many_spoilt(seen.spoilt_in_a_row)
            if fed < len(names) and undone < port.MAX_BATCH + 2 * self.concurrency:
                batch = port.first_batch(unqueued, lambda item: len(item.body))
                await account.ask(account.ledger.queue_items, port.QueueItemsRequest, items=batch)
                fed += len(batch)
            else:
                await asyncio.sleep(min(_WATCH_SECONDS, self.settings.lease_seconds / 8))

    async def _keep_inviting(self) -> None:
        """One more than are at work, so that the invitations get past those to a newcomer."""
        assert self.settings.broker_url
        app, account = celery_app(self.settings.broker_url), self.account
        not_stuck = time.monotonic()
        say_at = not_stuck + _SAY_AFTER_SECONDS
        while True:
            trouble = None
            try:
                if self._seen.workers < self.concurrency:
                    await asyncio.to_thread(invite, app, account.project, account.job, self._seen.workers + 1)
            except Outage as outage:
                trouble = outage
            now = time.monotonic()
            if self._seen.workers or not trouble:
                not_stuck = now
            elif now - not_stuck > account.patience_seconds:
                raise trouble
            if self._seen.workers:
                say_at = now + _SAY_AFTER_SECONDS
            elif now >= say_at:
                say_at = now + _SAY_AGAIN_SECONDS
                self.say(f"Waiting for a worker. {trouble or 'Start `afm worker` with the same broker and store.'}")
            await asyncio.sleep(_INVITE_SECONDS)
