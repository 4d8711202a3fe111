"""The Celery worker behind `afm worker`. Each task runs a WorkerLoop on one job.

Celery consumes on a thread of its own, and each task's thread waits while its WorkerLoop runs on the event loop. So one
process keeps hundreds of items in flight on one set of clients, and signals stay with the caller.
"""

import asyncio
import logging
import threading
from collections.abc import Awaitable
from typing import Any

from celery.worker import WorkController, state

from afm.core.concurrency import until_first_ends
from afm.core.errors import AfmError, NotFound, Outage
from afm.ports.services import Services
from afm.runtime.settings import Settings
from afm_trainers.jobs.broker import TASK, celery_app
from afm_trainers.jobs.ledger_client import LedgerClient
from afm_trainers.jobs.worker_loop import WorkerLoop

JOBS_AT_ONCE = 8
_CELERY_STOP_SECONDS = 3

logger = logging.getLogger(__name__)


class CeleryWorker:
    def __init__(self, services: Services, settings: Settings, capacity: int) -> None:
        self._services, self._settings, self._capacity = services, settings, capacity
        self._loops: dict[tuple[str, str], tuple[WorkerLoop, asyncio.Task[None]]] = {}
        self._stopping = False
        self.consuming = asyncio.Event()
        """Set once the broker has been reached."""

    async def work_until(self, stop: Awaitable[None]) -> None:
        """Works until `stop` ends. Running items then get the grace period, and the rest go back to the queue."""
        ended = asyncio.Event()
        self._start_celery(ended)
        try:
            await until_first_ends(stop, ended.wait())
            if ended.is_set():
                raise Outage("Celery has stopped: see the log above")
        finally:
            self._stopping = True
            await self._stop_loops()
            state.should_stop = 0  # type: ignore[assignment]  # It holds an exit status.
            await until_first_ends(ended.wait(), asyncio.sleep(_CELERY_STOP_SECONDS))

    def _start_celery(self, ended: asyncio.Event) -> None:
        assert self._settings.broker_url
        app, loop = celery_app(self._settings.broker_url), asyncio.get_running_loop()
        app.set_default()  # The pool's threads look their tasks up there.

        @app.task(name=TASK, shared=False)
        def join_job(project: str, job: str) -> None:
            if not self._stopping:
                asyncio.run_coroutine_threadsafe(self._join_job(project, job), loop).result()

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

    async def _join_job(self, project: str, job: str) -> None:
        if self._stopping or (project, job) in self._loops:
            return
        client = LedgerClient(self._services.ledger, project, job, self._settings.job_retry_seconds)
        worker_loop = WorkerLoop(client, self._services, self._settings, self._capacity)
        task = asyncio.create_task(self._run_logging_errors(worker_loop, job))
        self._loops[project, job] = worker_loop, task
        await asyncio.wait([task])
        del self._loops[project, job]

    async def _run_logging_errors(self, worker_loop: WorkerLoop, job: str) -> None:
        try:
            await worker_loop.work()
        except NotFound as error:
            logger.warning("%s: it has ended, or its command uses another store.", error)
        except AfmError as error:
            logger.warning("Job %.12s: %s", job, error)

    async def _stop_loops(self) -> None:
        for worker_loop, _ in self._loops.values():
            worker_loop.drain()
        if tasks := [task for _, task in self._loops.values()]:
            await asyncio.wait(tasks, timeout=self._settings.stop_grace_seconds)
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)
