"""A job's own row. Every write locks the job first, so replicas change one job one at a time."""

import secrets
import time
from dataclasses import dataclass
from typing import Any

import sqlalchemy as sa

from afm.core.errors import NotFound
from afm.ports.ledger import GetJobResponse, JobRequest, StartJobRequest, StartJobResponse, StopJobRequest
from afm_services.store.database.connection import insert, lock
from afm_services.store.database.schema import NANODOLLARS
from afm_services.store.ledger.schema import jobs, queue, results, workers


@dataclass(frozen=True)
class JobRow:
    key: dict[str, str]
    row: Any
    now: float

    @classmethod
    def read(cls, db: sa.Connection, request: JobRequest) -> "JobRow":
        key = key_of(request)
        row = db.execute(sa.select(*(column for column in jobs.c if column.name != "plan")).filter_by(**key)).first()
        if row is None:
            raise NotFound(f"The store has no job {request.job[:12]} in the project {request.project!r}")
        return cls(key, row, _clock(db))

    @classmethod
    def locked(cls, db: sa.Connection, request: JobRequest) -> "JobRow":
        _lock(db, request)
        return cls.read(db, request)

    @property
    def open(self) -> bool:
        row = self.row
        spent = row.max_nanodollars is not None and row.nanodollars >= row.max_nanodollars
        return not (spent or row.stopped or self.now - row.watched > row.lease_seconds)

    def change(self, db: sa.Connection, **values: object) -> None:
        db.execute(sa.update(jobs).filter_by(**self.key).values(values))


def key_of(request: JobRequest) -> dict[str, str]:
    return {"project": request.project, "job": request.job}


def start(db: sa.Connection, request: StartJobRequest) -> StartJobResponse:
    """Live workers keep what they hold, so that it is not paid for twice. Nothing else of the last round stays."""
    _lock(db, request)
    key, now = key_of(request), _clock(db)
    terms = {
        "work": request.work,
        "plan": request.plan,
        "concurrency": request.concurrency,
        "max_nanodollars": None if request.max_dollars is None else round(request.max_dollars * NANODOLLARS),
        "lease_seconds": request.lease_seconds,
        "watched": now,
        "stopped": False,
        "failure": None,
        "spoilt_in_a_row": 0,
    }
    # By chance, so that the command and the workers of a deleted job do not take its successor's round for theirs.
    new = insert(db, jobs).values(**key, **terms, round=1 + secrets.randbelow(2**30), nanodollars=0)
    statement = new.on_conflict_do_update(index_elements=list(key), set_={**terms, "round": jobs.c.round + 1})
    row = db.execute(statement.returning(jobs.c.round, jobs.c.nanodollars)).one()

    db.execute(sa.delete(workers).filter_by(**key).where(workers.c.renewed < now - request.lease_seconds))
    alive = sa.select(workers.c.shift).filter_by(**key)
    db.execute(sa.delete(queue).filter_by(**key).where(queue.c.shift.is_(None) | queue.c.shift.not_in(alive)))
    return StartJobResponse(round=row.round, dollars=row.nanodollars / NANODOLLARS)


def describe(db: sa.Connection, request: JobRequest) -> GetJobResponse:
    job = JobRow.read(db, request)
    return GetJobResponse(
        work=job.row.work,
        plan=db.execute(sa.select(jobs.c.plan).filter_by(**job.key)).scalar_one(),
        round=job.row.round,
        dollars=job.row.nanodollars / NANODOLLARS,
        lease_seconds=job.row.lease_seconds,
        open=job.open,
    )


def stop(db: sa.Connection, request: StopJobRequest) -> None:
    job = JobRow.locked(db, request)
    if request.round == job.row.round and not job.row.stopped:
        job.change(db, stopped=True, failure=request.failure.model_dump_json() if request.failure else None)


def delete(db: sa.Connection, request: JobRequest) -> None:
    _lock(db, request)
    for table in (results, queue, workers, jobs):
        db.execute(sa.delete(table).filter_by(**key_of(request)))


def _lock(db: sa.Connection, request: JobRequest) -> None:
    lock(db, "job", request.project, request.job)


def _clock(db: sa.Connection) -> float:
    if db.dialect.name == "sqlite":
        return time.time()
    return float(db.execute(sa.select(sa.extract("epoch", sa.func.clock_timestamp()))).scalar_one())
