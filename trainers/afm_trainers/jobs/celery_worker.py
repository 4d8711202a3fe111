"""A Celery worker whose tasks are shifts.

Celery consumes on a thread of its own, and each task's thread waits while its shift runs on the event loop. So one
process keeps hundreds of items in flight on one set of clients, and signals stay with the caller.
"""

import asyncio
import logging
import threading
from collections.abc import Awaitable
from typing import Any

from celery.worker import WorkController, state

from afm.core.errors import AfmError, NotFound, Outage
from afm.ports.services import Services
from afm.runtime.settings import Settings
from afm_trainers.jobs.broker import TASK, celery_app
from afm_trainers.jobs.execution import until_first_ends
from afm_trainers.jobs.ledger_client import LedgerClient
from afm_trainers.jobs.worker_loop import WorkerLoop

JOBS_AT_ONCE = 8
_CELERY_STOP_SECONDS = 3

logger = logging.getLogger(__name__)


class CeleryWorker:
    def __init__(self, services: Services, settings: Settings, capacity: int) -> None:
        self._services, self._settings, self._capacity = services, settings, capacity
        self._shifts: dict[tuple[str, str], tuple[WorkerLoop, asyncio.Task[None]]] = {}
        self._stopping = False
        self.consuming = asyncio.Event()
        """Set once the broker has been reached."""

    async def work_until(self, stop: Awaitable[None]) -> None:
        """Then its items get the grace period to finish, and those that need longer go back to the queue."""
        ended = asyncio.Event()
        self._start_celery(ended)
        try:
            await until_first_ends(stop, ended.wait())
            if ended.is_set():
                raise Outage("Celery has stopped: see the log above")
        finally:
            self._stopping = True
            await self._end_shifts()
            state.should_stop = 0  # type: ignore[assignment]  # It holds an exit status.
            await until_first_ends(ended.wait(), asyncio.sleep(_CELERY_STOP_SECONDS))

    def _start_celery(self, ended: asyncio.Event) -> None:
        assert self._settings.broker_url
        app, loop = celery_app(self._settings.broker_url), asyncio.get_running_loop()
        app.set_default()  # The pool's threads look their tasks up there.

        @app.task(name=TASK, shared=False)
        def attend(project: str, job: str) -> None:
            if not self._stopping:
                asyncio.run_coroutine_threadsafe(self._attend(project, job), loop).result()

        options: dict[str, Any] = {"without_gossip": True, "without_mingle": True, "without_heartbeat": True}
        options["ready_callback"] = lambda consumer: loop.call_soon_threadsafe(self.consuming.set)
        controller = WorkController(app=app, pool_cls="threads", concurrency=JOBS_AT_ONCE, **options)

        def consume() -> None:
            try:
                controller.start()
            finally:
                if not loop.is_closed():
                    loop.call_soon_threadsafe(ended.set)

        threading.Thread(target=consume, name="celery", daemon=True).start()

    async def _attend(self, project: str, job: str) -> None:
        if self._stopping or (project, job) in self._shifts:
            return
        account = LedgerClient(self._services.ledger, project, job, self._settings.job_patience_seconds)
        shift = WorkerLoop(account, self._services, self._settings, self._capacity)
        task = asyncio.create_task(self._logged(shift, job))
        self._shifts[project, job] = shift, task
        await asyncio.wait([task])
        del self._shifts[project, job]

    async def _logged(self, shift: WorkerLoop, job: str) -> None:
        try:
            await shift.work()
        except NotFound as error:
            logger.warning("%s: it has ended, or its command uses another store.", error)
        except AfmError as error:
            logger.warning("Job %.12s: %s", job, error)

    async def _end_shifts(self) -> None:
        for shift, _ in self._shifts.values():
            shift.wind_down()
        if tasks := [task for _, task in self._shifts.values()]:
            await asyncio.wait(tasks, timeout=self._settings.stop_grace_seconds)
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)
