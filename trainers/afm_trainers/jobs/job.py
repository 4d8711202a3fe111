"""A resumable batch job, as the command that starts it sees it: run it, and read its progress and results."""

import logging
import math
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Generic

from afm.core.concurrency import map_bounded, until_first_ends
from afm.core.errors import AfmError, NotFound
from afm.core.extras import require_extra
from afm.core.records import digest_of, validated
from afm.ports.ledger import JobItem, JobRequest, StartJobRequest
from afm.ports.services import Services
from afm.runtime.http.errors import PROVIDER_REFUSED
from afm.runtime.settings import Settings
from afm_trainers.jobs.execution import ResultBuffer, process_item, too_many_unscored
from afm_trainers.jobs.job_type import ItemT, JobType, PlanT, ResultT
from afm_trainers.jobs.ledger_client import LedgerClient, best_effort, encode_body

_UNSAVED_SECONDS = 0.5
_NANODOLLAR_DIGITS = 9

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class JobProgress:
    """Counts of the job's items, including those that earlier commands finished."""

    items: int
    done: int
    unscored: int
    """How many of the done items an outage left unscored."""
    dollars: float
    """What the whole job has cost."""

    @property
    def left(self) -> int:
        return self.items - self.done


@dataclass
class Job(Generic[PlanT, ItemT, ResultT]):
    """A job is identified by its project, type and plan. Running the same job again skips the finished items."""

    job_type: JobType[PlanT, ItemT, ResultT]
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

    async def progress(self) -> JobProgress:
        """Reads the job's progress from the ledger, without starting it."""
        try:
            dollars = (await self._client.ask(self._client.ledger.get_job, JobRequest)).dollars
        except NotFound:
            dollars = 0.0
        unscored = [result.spoilt async for result in self._client.results(self.items, with_bodies=False)]
        return JobProgress(len(self.items), len(unscored), sum(unscored), dollars)

    async def to_do(self) -> list[str]:
        """The ids that `run` would process. Unscored items come last, so that ones which always fail block no other."""
        unscored = {result.id: result.spoilt async for result in self._client.results(self.items, with_bodies=False)}
        return [name for name in self.items if name not in unscored] + [name for name in unscored if unscored[name]]

    async def run(
        self, concurrency: int, max_dollars: float | None = None, on_done: Callable[[int], None] = lambda done: None
    ) -> JobProgress:
        """Returns with items left only if the budget is spent. Items that have begun by then are finished."""
        client = self._client
        terms = {"concurrency": concurrency, "max_dollars": max_dollars, "lease_seconds": self.settings.lease_seconds}
        plan = encode_body(self.plan, "The job's plan")
        started = await client.ask(
            client.ledger.start_job, StartJobRequest, work=self.job_type.name, plan=plan, **terms
        )
        left = await self.to_do()

        def count(done: int) -> None:
            on_done(len(self.items) - len(left) + done)

        try:
            if left and self.settings.broker_url and not self.job_type.runs_a_program(self.plan):
                await self._run_on_workers(left, started.round, concurrency, count)
            elif left:
                await self._run_locally(left, concurrency, started.dollars, max_dollars, count)
        except AfmError as error:
            # Where only unscored items were left, the same few may always be refused, and the rest still stand.
            if PROVIDER_REFUSED not in str(error) or (await self.progress()).left:
                raise
            self.say(str(error))
        return await self.progress()

    async def results(self) -> AsyncIterator[tuple[str, ResultT]]:
        """Yields the done items' results in the items' order. They are fetched a page at a time."""
        async for result in self._client.results(self.items, with_bodies=True):
            yield result.id, self.job_type.result_type.model_validate_json(result.body)

    async def forget(self) -> None:
        """Deletes its results and what it has spent, so that it starts afresh."""
        await self._client.ask(self._client.ledger.delete_job, JobRequest)

    @cached_property
    def _client(self) -> LedgerClient:
        identity = digest_of(self.job_type.name, self.identity or self.plan.model_dump(mode="json"))
        return LedgerClient(self.services.ledger, self.project, identity, self.settings.job_retry_seconds)

    def _max_unscored(self, concurrency: int) -> float:
        return concurrency + (self.job_type.max_unscored_in_a_row or math.inf)

    async def _run_locally(
        self,
        left: Sequence[str],
        concurrency: int,
        spent: float,
        max_dollars: float | None,
        on_done: Callable[[int], None],
    ) -> None:
        """Takes no lease, so a command that follows a killed one has nothing to wait for."""
        buffer, done, in_a_row = ResultBuffer(self._client, _UNSAVED_SECONDS), 0, 0
        async with self.job_type.open(self.plan, self.services, self.settings) as process:

            async def process_one(name: str) -> None:
                nonlocal spent, done, in_a_row
                if in_a_row >= self._max_unscored(concurrency):
                    raise too_many_unscored(in_a_row)
                if max_dollars is None or round(spent, _NANODOLLAR_DIGITS) < max_dollars:
                    result = await process_item(process, name, self.items[name], self.settings.job_retry_seconds)
                    spent, done, in_a_row = spent + result.dollars, done + 1, in_a_row + 1 if result.spoilt else 0
                    on_done(done)
                    await buffer.put(result)

            try:
                await until_first_ends(map_bounded(process_one, left, concurrency), buffer.keep_sending())
                await buffer.flush()
            finally:
                await best_effort(buffer.flush())

    async def _run_on_workers(
        self, left: Sequence[str], round_: int, concurrency: int, on_done: Callable[[int], None]
    ) -> None:
        require_extra("cluster")
        from afm_trainers.jobs.scheduler import Scheduler

        def item_named(name: str) -> JobItem:
            return validated(JobItem, {"id": name, "body": encode_body(self.items[name], f"Item {name}")})

        scheduler = Scheduler(
            self._client, self.settings, round_, concurrency, self._max_unscored(concurrency), self.say
        )
        await scheduler.run(left, item_named, on_done)
