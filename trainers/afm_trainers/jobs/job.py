"""A job as the command that started it sees it."""

import logging
import math
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Generic

from afm.core.concurrency import map_bounded
from afm.core.errors import AfmError, NotFound
from afm.core.extras import require_extra
from afm.core.records import digest_of, validated
from afm.ports.ledger import JobItem, JobRequest, StartJobRequest
from afm.ports.services import Services
from afm.runtime.http.errors import PROVIDER_REFUSED
from afm.runtime.settings import Settings
from afm_trainers.jobs.execution import ResultBuffer, result_of, too_many_spoilt, until_first_ends
from afm_trainers.jobs.job_type import ItemT, JobType, PlanT, ResultT
from afm_trainers.jobs.ledger_client import LedgerClient, body_of, last_word

_UNSAVED_SECONDS = 0.5
_NANODOLLAR_DIGITS = 9

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class JobProgress:
    """Of the job's items, whichever run did them."""

    items: int
    done: int
    spoilt: int
    """Among the done."""
    dollars: float
    """Of the whole job."""

    @property
    def left(self) -> int:
        return self.items - self.done


@dataclass
class Job(Generic[PlanT, ItemT, ResultT]):
    """Its identity is its project, its work and its plan. What such a job has done is not done again."""

    work: JobType[PlanT, ItemT, ResultT]
    plan: PlanT
    items: Mapping[str, ItemT]
    """By an id of at most 64 letters, digits and ._:/-, which differs for items that differ."""
    project: str
    services: Services
    settings: Settings
    identity: str = ""
    """Stands in for the plan, where parts of that may change between runs. Items are done by the latest plan."""
    say: Callable[[str], None] = logger.warning
    """Tells the user why nothing is happening."""

    async def standing(self) -> JobProgress:
        """Writes nothing."""
        try:
            dollars = (await self._account.ask(self._account.ledger.get_job, JobRequest)).dollars
        except NotFound:
            dollars = 0.0
        spoilt = [result.spoilt async for result in self._account.results(self.items, with_bodies=False)]
        return JobProgress(len(self.items), len(spoilt), sum(spoilt), dollars)

    async def to_do(self) -> list[str]:
        """What a run would do. The spoilt come last, so that any which are always spoilt cannot hold the rest up."""
        spoilt = {result.id: result.spoilt async for result in self._account.results(self.items, with_bodies=False)}
        return [name for name in self.items if name not in spoilt] + [name for name in spoilt if spoilt[name]]

    async def run(
        self, concurrency: int, max_dollars: float | None = None, on_done: Callable[[int], None] = lambda done: None
    ) -> JobProgress:
        """Returns with items left only if the budget is spent. Items that have begun by then are finished."""
        account = self._account
        terms = {"concurrency": concurrency, "max_dollars": max_dollars, "lease_seconds": self.settings.lease_seconds}
        plan = body_of(self.plan, "The job's plan")
        started = await account.ask(account.ledger.start_job, StartJobRequest, work=self.work.name, plan=plan, **terms)
        left = await self.to_do()

        def count(done: int) -> None:
            on_done(len(self.items) - len(left) + done)

        try:
            if left and self.settings.broker_url:
                await self._hand_out(left, started.round, concurrency, count)
            elif left:
                await self._do_here(left, concurrency, started.dollars, max_dollars, count)
        except AfmError as error:
            # Where only spoilt items were left, the same few may always be refused, and the rest still stand.
            if PROVIDER_REFUSED not in str(error) or (await self.standing()).left:
                raise
            self.say(str(error))
        return await self.standing()

    async def results(self) -> AsyncIterator[tuple[str, ResultT]]:
        """Of the done items, in the items' order, a page at a time."""
        async for result in self._account.results(self.items, with_bodies=True):
            yield result.id, self.work.result_type.model_validate_json(result.body)

    async def forget(self) -> None:
        """Deletes its results and what it has spent, so that it starts afresh."""
        await self._account.ask(self._account.ledger.delete_job, JobRequest)

    @cached_property
    def _account(self) -> LedgerClient:
        identity = digest_of(self.work.name, self.identity or self.plan.model_dump(mode="json"))
        return LedgerClient(self.services.ledger, self.project, identity, self.settings.job_patience_seconds)

    def _most_spoilt(self, concurrency: int) -> float:
        return concurrency + (self.work.most_spoilt_in_a_row or math.inf)

    async def _do_here(
        self,
        left: Sequence[str],
        concurrency: int,
        spent: float,
        max_dollars: float | None,
        on_done: Callable[[int], None],
    ) -> None:
        """Takes no lease, so a command that follows a killed one has nothing to wait for."""
        outbox, done, in_a_row = ResultBuffer(self._account, _UNSAVED_SECONDS), 0, 0
        async with self.work.open(self.plan, self.services, self.settings) as do:

            async def do_one(name: str) -> None:
                nonlocal spent, done, in_a_row
                if in_a_row >= self._most_spoilt(concurrency):
                    raise too_many_spoilt(in_a_row)
                if max_dollars is None or round(spent, _NANODOLLAR_DIGITS) < max_dollars:
                    result = await result_of(do, name, self.items[name], self.settings.job_patience_seconds)
                    spent, done, in_a_row = spent + result.dollars, done + 1, in_a_row + 1 if result.spoilt else 0
                    on_done(done)
                    await outbox.put(result)

            try:
                await until_first_ends(map_bounded(do_one, left, concurrency), outbox.keep_sending())
                await outbox.flush()
            finally:
                await last_word(outbox.flush())

    async def _hand_out(
        self, left: Sequence[str], round_: int, concurrency: int, on_done: Callable[[int], None]
    ) -> None:
        require_extra("cluster")
        from afm_trainers.jobs.scheduler import Scheduler

        def item_named(name: str) -> JobItem:
            return validated(JobItem, {"id": name, "body": body_of(self.items[name], f"Item {name}")})

        foreman = Scheduler(self._account, self.settings, round_, concurrency, self._most_spoilt(concurrency), self.say)
        await foreman.see_to(left, item_named, on_done)
