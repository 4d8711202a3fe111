"""Opens the store's database, and waits for a database and a bucket that start at the same time as the store."""

import math
from collections.abc import Callable

from tenacity import AsyncRetrying, RetryCallState, retry_if_exception_type, stop_after_delay, wait_fixed

from afm.core.errors import Corrupt, Outage
from afm.runtime.settings import Settings
from afm_services.store.artifacts.storage import holds_artifacts, open_storage
from afm_services.store.database.connection import SQLITE_FILE, Database

_PAUSE_SECONDS = 1


async def wait_for_store(settings: Settings, on_progress: Callable[[str], None], seconds: float = math.inf) -> None:
    """Until the database is migrated and the bucket is there. Only an outage is waited for."""
    last_message = ""

    def report(state: RetryCallState) -> None:
        nonlocal last_message
        if state.outcome and (message := f"Waiting. {state.outcome.exception()}") != last_message:
            on_progress(last_message := message)

    async for attempt in AsyncRetrying(
        retry=retry_if_exception_type(Outage),
        wait=wait_fixed(_PAUSE_SECONDS),
        stop=stop_after_delay(seconds),
        before_sleep=report,
        reraise=True,
    ):
        with attempt:
            open_database(settings).close()
            open_storage(settings)


def open_database(settings: Settings, *, restoring: bool = False) -> Database:
    """Artifacts with no records show that the records were lost. A new store would hide that."""
    path = settings.home / SQLITE_FILE

    def refuse_if_lost() -> None:
        if not restoring and holds_artifacts(settings):
            files = "name another AFM_S3_PREFIX" if settings.s3_url else f"move {settings.home / 'artifacts'} away"
            if settings.database_url:
                raise Corrupt(
                    "The database that AFM_DATABASE_URL names is empty, but the store has artifacts. Name the one "
                    "with their records, or fill it with `afm store restore BACKUP` or `afm store copy`. "
                    f"To start a new store, {files}"
                )
            raise Corrupt(
                f"{path} is empty or missing, but the store has artifacts, so its records were lost. "
                "Put the file back, run `afm store restore BACKUP`, or set AFM_DATABASE_URL if they are in PostgreSQL. "
                f"To start a new store, {files}"
            )

    return Database(settings.database_url or path, refuse_if_lost)
