"""One worker's loop on one job: it claims items, processes many at once, and renews its lease with each claim."""

import asyncio
import logging
import uuid
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from importlib.metadata import entry_points
from typing import Any

from afm.core.concurrency import until_first_ends
from afm.core.errors import AfmError, Conflict, InvalidInput, NotFound, is_transient
from afm.ports import ledger as port
from afm.ports.services import Services
from afm.runtime.settings import Settings
from afm_trainers.jobs.execution import ResultBuffer, process_item
from afm_trainers.jobs.job_type import ItemOutcome, JobType
from afm_trainers.jobs.ledger_client import LedgerClient, best_effort

_CLAIM_SECONDS = 0.5

logger = logging.getLogger(__name__)


class _FatalJobError(Exception):
    """An error that any other worker would meet too, so it ends the job."""

    def __init__(self, place: str, cause: Exception) -> None:
        kind = "" if isinstance(cause, AfmError) else f"{type(cause).__name__}: "
        message = f"{place}: {kind}{cause}".encode(errors="replace").decode()[: port.MAX_FAILURE_CHARACTERS]
        super().__init__(message)
        self.bug = None if isinstance(cause, AfmError) else cause
        self.report = port.JobFailure(message=message, of_input=isinstance(cause, InvalidInput | NotFound))


class WorkerLoop:
    def __init__(self, client: LedgerClient, services: Services, settings: Settings, capacity: int) -> None:
        self._client, self._services, self._settings, self._capacity = client, services, settings, capacity
        self._id = uuid.uuid4().hex
        self._round = self._done = 0
        self._holding: set[str] = set()
        """The items that this worker has claimed, until the ledger has their results."""
        self._running: set[asyncio.Task[None]] = set()
        self._buffer = ResultBuffer(client, on_sent=self._release)
        self._wake = asyncio.Event()
        self._failure: _FatalJobError | None = None

    def drain(self) -> None:
        """Stops claiming items. The loop ends when those that it holds are done."""
        self._capacity = 0
        self._wake.set()

    async def work(self) -> None:
        """Processes items until the job ends. If cancelled, it saves the finished results and releases the rest."""
        client = self._client
        job = await client.ask(client.ledger.get_job, port.JobRequest)
        if not job.open:
            return
        self._round = job.round
        try:
            await self._process_job(job)
        except _FatalJobError as failure:
            logger.error("Job %.12s failed. %s", client.job, failure, exc_info=failure.bug)
            await client.ask(client.ledger.stop_job, port.StopJobRequest, round=self._round, failure=failure.report)
        finally:
            await best_effort(self._leave())

    async def _process_job(self, job: port.GetJobResponse) -> None:
        try:
            job_type = _job_type_named(job.work)
            plan, project = job_type.plan_type.model_validate_json(job.plan), self._client.project
            # The store checked the key of whoever began the job, but cannot read its plan. Ours opens every project.
            if getattr(plan, "project", project) != project:
                raise InvalidInput(f"The job is in the project {project!r}, and its plan names another")
            if job_type.runs_a_program(plan):
                raise InvalidInput("The job's plan names a program, and a worker runs none")
            async with job_type.open(plan, self._services, self._settings) as process:
                logger.info("Job %.12s (%s): joined.", self._client.job, job.work)
                try:
                    with suppress(NotFound):  # The job has been forgotten.
                        await until_first_ends(self._keep_claiming(job_type, process, job), self._buffer.keep_sending())
                finally:
                    for task in self._running:
                        task.cancel()
                    await asyncio.gather(*self._running, return_exceptions=True)
                    logger.info("Job %.12s: leaving after %d items.", self._client.job, self._done)
        except _FatalJobError:
            raise
        except Exception as error:
            if is_transient(error):
                raise  # The outage may be this worker's alone, or pass before the next invitation.
            raise _FatalJobError("On a worker", error) from error

    async def _keep_claiming(
        self,
        job_type: JobType[Any, Any, Any],
        process: Callable[[Any], Awaitable[ItemOutcome[Any]]],
        job: port.GetJobResponse,
    ) -> None:
        async def process_one(item: port.JobItem) -> None:
            try:
                parsed = job_type.item_type.model_validate_json(item.body)
                await self._buffer.put(await process_item(process, item.id, parsed, self._client.retry_seconds))
            except Exception as error:  # noqa: BLE001  The loop below raises it.
                self._failure = self._failure or _FatalJobError(f"Item {item.id}", error)
                self._wake.set()

        while not self._failure:
            self._wake.clear()
            holding = frozenset(self._holding)
            reply = await self._claim(holding, self._capacity)
            # After a lapsed lease, it may be handed what it still has.
            for item in (item for item in reply.items if item.id not in holding):
                self._holding.add(item.id)
                self._running.add(task := asyncio.create_task(process_one(item)))
                task.add_done_callback(self._running.discard)
            if not (self._holding or (reply.open and self._capacity)):
                return
            with suppress(TimeoutError):
                async with asyncio.timeout(0 if reply.more else min(_CLAIM_SECONDS, job.lease_seconds / 8)):
                    await self._wake.wait()
        raise self._failure

    async def _claim(self, holding: frozenset[str], capacity: int) -> port.ClaimItemsResponse:
        fields = {"shift": self._id, "round": self._round, "holding": holding, "capacity": capacity}
        return await self._client.ask(self._client.ledger.claim_items, port.ClaimItemsRequest, **fields)

    def _release(self, sent: Sequence[port.ItemResult]) -> None:
        self._holding.difference_update(result.id for result in sent)
        self._done += len(sent)
        self._wake.set()

    async def _leave(self) -> None:
        await self._buffer.flush()
        await self._claim(frozenset(), 0)


def _job_type_named(name: str) -> JobType[Any, Any, Any]:
    installed = entry_points(group="afm.work")
    if name not in installed.names:
        raise Conflict(f"The work {name!r} is not installed; there are: {', '.join(sorted(installed.names))}")
    job_type: JobType[Any, Any, Any] = installed[name].load()
    return job_type
