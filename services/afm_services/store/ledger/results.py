"""Stores and reads a job's results. A result that is sent twice counts once."""

from collections.abc import Collection

import sqlalchemy as sa

from afm.core.errors import Conflict
from afm.ports.ledger import GetResultsRequest, GetResultsResponse, ItemResult, PutResultsRequest, first_batch
from afm_services.store.database.connection import upsert
from afm_services.store.database.schema import NANODOLLARS
from afm_services.store.ledger.jobs import JobRow, key_of
from afm_services.store.ledger.schema import FORMAT_VERSION, queue, results


def settled(db: sa.Connection, job: JobRow, ids: Collection[str]) -> set[str]:
    """Those that this round need not do."""
    stands = ~results.c.spoilt | (results.c.round == job.row.round)
    return set(db.scalars(sa.select(results.c.id).filter_by(**job.key).where(results.c.id.in_(ids), stands)))


def put(db: sa.Connection, request: PutResultsRequest) -> None:
    job = JobRow.locked(db, request)
    given = {result.id: result for result in request.results}
    db.execute(sa.delete(queue).filter_by(**job.key).where(queue.c.id.in_(given)))
    known = settled(db, job, given)
    if new := [result for result in given.values() if result.id not in known]:
        shared = {**job.key, "round": job.row.round, "format_version": FORMAT_VERSION}
        db.execute(
            upsert(db, results), [{**shared, "id": one.id, "spoilt": one.spoilt, "body": one.body} for one in new]
        )
        nanodollars, in_a_row = job.row.nanodollars, job.row.spoilt_in_a_row
        for one in new:
            nanodollars += round(one.dollars * NANODOLLARS)
            in_a_row = in_a_row + 1 if one.spoilt else 0
        job.change(db, nanodollars=nanodollars, spoilt_in_a_row=in_a_row)


def get(db: sa.Connection, request: GetResultsRequest) -> GetResultsResponse:
    key = key_of(request)
    size = sa.func.length(results.c.body).label("size")
    heads = sa.select(results.c.id, results.c.spoilt, results.c.format_version, size)
    rows = {row.id: row for row in db.execute(heads.filter_by(**key).where(results.c.id.in_(request.ids)))}
    if any(row.format_version != FORMAT_VERSION for row in rows.values()):
        raise Conflict("The job has results in a format that this release does not read: upgrade afm-platform")
    found = [name for name in dict.fromkeys(request.ids) if name in rows]
    page, bodies = found, {}
    if request.with_bodies:
        page = first_batch(found, lambda name: rows[name].size)
        wanted = sa.select(results.c.id, results.c.body).filter_by(**key).where(results.c.id.in_(page))
        bodies = {row.id: row.body for row in db.execute(wanted)}
    return GetResultsResponse(
        results=tuple(ItemResult(id=name, spoilt=rows[name].spoilt, body=bodies.get(name, b"")) for name in page),
        more=len(page) < len(found),
    )
