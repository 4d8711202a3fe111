"""The SQLite database, which several processes may share.

Work runs on threads, one transaction for each call. A write takes the lock when it begins, so what it reads
cannot change before it commits.
"""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Concatenate, ParamSpec, TypeVar

import alembic.command
import alembic.config
import alembic.util
import sqlalchemy as sa
from filelock import FileLock

from afm.errors import Conflict, Corrupt, Exhausted, Outage

_LOCK_WAIT_SECONDS = 60

Arguments = ParamSpec("Arguments")
ResultT = TypeVar("ResultT")


def now() -> datetime:
    return datetime.now(UTC)


def in_utc(stored: datetime) -> datetime:
    """SQLite keeps no zone, and all that we store is UTC."""
    return stored.replace(tzinfo=stored.tzinfo or UTC)


class Database:
    def __init__(self, path: Path) -> None:
        self._path = path
        url = sa.URL.create("sqlite", database=str(path))
        self.engine = sa.create_engine(url, connect_args={"timeout": _LOCK_WAIT_SECONDS}, hide_parameters=True)
        sa.event.listen(self.engine, "connect", _configure)
        with FileLock(path.with_suffix(".lock")):
            self._migrate()

    async def read(
        self,
        work: Callable[Concatenate[sa.Connection, Arguments], ResultT],
        *args: Arguments.args,
        **kwargs: Arguments.kwargs,
    ) -> ResultT:
        return await asyncio.to_thread(self._run, "BEGIN", lambda db: work(db, *args, **kwargs))

    async def write(
        self,
        work: Callable[Concatenate[sa.Connection, Arguments], ResultT],
        *args: Arguments.args,
        **kwargs: Arguments.kwargs,
    ) -> ResultT:
        return await asyncio.to_thread(self._run, "BEGIN IMMEDIATE", lambda db: work(db, *args, **kwargs))

    def _run(self, begin: str, work: Callable[[sa.Connection], ResultT]) -> ResultT:
        with self._own_errors(), self.engine.begin() as db:
            db.exec_driver_sql(begin)
            return work(db)

    def _migrate(self) -> None:
        def upgrade(db: sa.Connection) -> None:
            config = alembic.config.Config(attributes={"connection": db})
            config.set_main_option("script_location", "afm_services.store:migrations")
            alembic.command.upgrade(config, "head")

        try:
            self._run("BEGIN IMMEDIATE", upgrade)
        except alembic.util.CommandError as error:
            raise Conflict(f"{self._path} was written by a newer release: upgrade afm-platform ({error})") from None

    @contextmanager
    def _own_errors(self) -> Iterator[None]:
        try:
            yield
        except sa.exc.DatabaseError as error:
            name = getattr(error.orig, "sqlite_errorname", "")
            if name == "SQLITE_FULL":
                raise Exhausted(f"The disk that holds {self._path} is full") from None
            if name.startswith(("SQLITE_CORRUPT", "SQLITE_NOTADB")):
                raise Corrupt(f"{self._path} is damaged: {error.orig}") from None
            if isinstance(error, sa.exc.OperationalError):
                raise Outage(f"Cannot use {self._path}: {error.orig}") from None
            raise


def _configure(connection: Any, _: Any) -> None:
    connection.isolation_level = None  # The driver's own BEGIN comes too late, and never before a schema change.
    connection.execute("PRAGMA journal_mode=WAL")
