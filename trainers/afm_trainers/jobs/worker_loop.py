"""One worker's stay on one job: it claims items, does many at once, and renews its lease with every claim."""

import asyncio
import logging
import uuid
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from importlib.metadata import entry_points
from typing import Any

from afm.core.errors import AfmError, Conflict, Exhausted, InvalidInput, NotFound, Outage
from afm.ports import ledger as port
from afm.ports.services import Services
from afm.runtime.settings import Settings
from afm_trainers.jobs.execution import ResultBuffer, result_of, until_first_ends
from afm_trainers.jobs.job_type import ItemOutcome, JobType
from afm_trainers.jobs.ledger_client import LedgerClient, last_word

_CLAIM_SECONDS = 0.5

logger = logging.getLogger(__name__)


class _Failure(Exception):
    """What no other worker would do better, so it ends the job."""

    def __init__(self, place: str, cause: Exception) -> None:
        kind = "" if isinstance(cause, AfmError) else f"{type(cause).__name__}: "
        message = f"{place}: {kind}{cause}".encode(errors="replace").decode()[: port.MAX_FAILURE_CHARACTERS]
        super().__init__(message)
        self.bug = None if isinstance(cause, AfmError) else cause
        self.report = port.JobFailure(message=message, of_input=isinstance(cause, InvalidInput | NotFound))


class WorkerLoop:
    def __init__(self, account: LedgerClient, services: Services, settings: Settings, capacity: int) -> None:
        self._account, self._services, self._settings, self._capacity = account, services, settings, capacity
        self._id = uuid.uuid4().hex
        self._round = self._done = 0
        self._holding: set[str] = set()
        """From the claim until the ledger has the result."""
        self._doing: set[asyncio.Task[None]] = set()
        self._outbox = ResultBuffer(account, on_sent=self._let_go)
        self._news = asyncio.Event()
        self._failure: _Failure | None = None

    def wind_down(self) -> None:
        """It takes no more, and ends when what it holds is done."""
        self._capacity = 0
        self._news.set()

    async def work(self) -> None:
        """If it is cancelled, it hands in what is done and hands back the rest."""
        account = self._account
        job = await account.ask(account.ledger.get_job, port.JobRequest)
        if not job.open:
            return
        self._round = job.round
        try:
            await self._work_on(job)
        except _Failure as failure:
            logger.error("Job %.12s failed. %s", account.job, failure, exc_info=failure.bug)
            await account.ask(account.ledger.stop_job, port.StopJobRequest, round=self._round, failure=failure.report)
        finally:
            await last_word(self._leave())

    async def _work_on(self, job: port.GetJobResponse) -> None:
        try:
            work = _work_named(job.work)
            plan, project = work.plan_type.model_validate_json(job.plan), self._account.project
            # The store checked the key of whoever began the job, but cannot read its plan. Ours opens every project.
            if getattr(plan, "project", project) != project:
                raise InvalidInput(f"The job is in the project {project!r}, and its plan names another")
            async with work.open(plan, self._services, self._settings) as do:
                logger.info("Job %.12s (%s): joined.", self._account.job, job.work)
                try:
                    with suppress(NotFound):  # The job has been forgotten.
                        await until_first_ends(self._keep_claiming(work, do, job), self._outbox.keep_sending())
                finally:
                    for task in self._doing:
                        task.cancel()
                    await asyncio.gather(*self._doing, return_exceptions=True)
                    logger.info("Job %.12s: leaving after %d items.", self._account.job, self._done)
        except _Failure:
            raise
        except Exception as error:
            if isinstance(error, Outage) and not isinstance(error, Exhausted):
                raise  # The trouble may be this worker's alone, or pass before the next invitation.
            raise _Failure("On a worker", error) from error

    async def _keep_claiming(
        self, work: JobType[Any, Any, Any], do: Callable[[Any], Awaitable[ItemOutcome[Any]]], job: port.GetJobResponse
    ) -> None:
        async def do_one(item: port.JobItem) -> None:
            try:
                parsed = work.item_type.model_validate_json(item.body)
                await self._outbox.put(await result_of(do, item.id, parsed, self._account.patience_seconds))
            except Exception as error:  # noqa: BLE001  The loop below raises it.
                self._failure = self._failure or _Failure(f"Item {item.id}", error)
                self._news.set()

        while not self._failure:
            self._news.clear()
            holding = frozenset(self._holding)
            reply = await self._claim(holding, self._capacity)
            # After a lapsed lease, it may be handed what it still has.
            for item in (item for item in reply.items if item.id not in holding):
                self._holding.add(item.id)
                self._doing.add(task := asyncio.create_task(do_one(item)))
                task.add_done_callback(self._doing.discard)
            if not (self._holding or (reply.open and self._capacity)):
                return
            with suppress(TimeoutError):
                async with asyncio.timeout(0 if reply.more else min(_CLAIM_SECONDS, job.lease_seconds / 8)):
                    await self._news.wait()
        raise self._failure

    async def _claim(self, holding: frozenset[str], capacity: int) -> port.ClaimItemsResponse:
        fields = {"shift": self._id, "round": self._round, "holding": holding, "capacity": capacity}
        return await self._account.ask(self._account.ledger.claim_items, port.ClaimItemsRequest, **fields)

    def _let_go(self, sent: Sequence[port.ItemResult]) -> None:
        self._holding.difference_update(result.id for result in sent)
        self._done += len(sent)
        self._news.set()

    async def _leave(self) -> None:
        await self._outbox.flush()
        await self._claim(frozenset(), 0)


def _work_named(name: str) -> JobType[Any, Any, Any]:
    installed = entry_points(group="afm.work")
    if name not in installed.names:
        raise Conflict(f"The work {name!r} is not installed; there are: {', '.join(sorted(installed.names))}")
    work: JobType[Any, Any, Any] = installed[name].load()
    return work
