"""The queue of a job's items, and the workers' leases on them.

A worker that dies takes innocent items with it. So one that has been lost twice is a suspect, and a worker is
handed one suspect at a time: the deaths that follow point at a single item.
"""

from collections.abc import Sequence

import sqlalchemy as sa

from afm.core.errors import Conflict
from afm.ports import ledger as port
from afm_services.store.database.connection import insert, upsert
from afm_services.store.ledger.jobs import JobRow
from afm_services.store.ledger.results import settled
from afm_services.store.ledger.schema import queue, workers

_SUSPECT_DEATHS = 2


def add(db: sa.Connection, request: port.QueueItemsRequest) -> None:
    job = JobRow.locked(db, request)
    done = settled(db, job, [item.id for item in request.items])
    last = db.scalar(sa.select(sa.func.max(queue.c.position)).filter_by(**job.key)) or 0
    rows = [
        {**job.key, "id": item.id, "body": item.body, "position": position, "deaths": 0}
        for position, item in enumerate(request.items, last + 1)
        if item.id not in done
    ]
    if rows:
        db.execute(insert(db, queue).on_conflict_do_nothing(), rows)


def watch(db: sa.Connection, request: port.WatchJobRequest) -> port.WatchJobResponse:
    job = JobRow.locked(db, request)
    if request.round != job.row.round:
        raise Conflict("Another command has taken this job over")
    if job.now - job.row.watched > job.row.lease_seconds / 2:
        # The command could not reach the ledger, so the workers' silence says nothing about them.
        db.execute(sa.update(workers).filter_by(**job.key).values(renewed=job.now))
    lapsed = sa.delete(workers).filter_by(**job.key).where(workers.c.renewed < job.now - job.row.lease_seconds)
    if dead := db.scalars(lapsed.returning(workers.c.shift)).all():
        lost = sa.update(queue).filter_by(**job.key).where(queue.c.shift.in_(dead))
        db.execute(lost.values(shift=None, deaths=queue.c.deaths + 1))
    job.change(db, watched=job.now)

    queued, held = _count(db, job)
    given_up = sa.select(queue.c.id).filter_by(**job.key).where(queue.c.deaths >= port.MAX_DEATHS)
    return port.WatchJobResponse(
        queued=queued,
        held=held,
        given_up=tuple(db.scalars(given_up.order_by(queue.c.position))),
        workers=len(_capacities(db, job)),
        open=JobRow.read(db, request).open,
        failure=port.JobFailure.model_validate_json(job.row.failure) if job.row.failure else None,
        spoilt_in_a_row=job.row.spoilt_in_a_row,
    )


def claim(db: sa.Connection, request: port.ClaimItemsRequest) -> port.ClaimItemsResponse:
    job = JobRow.locked(db, request)
    mine = {**job.key, "shift": request.shift}
    # This also frees the items of a reply that never arrived.
    db.execute(sa.update(queue).filter_by(**mine).where(queue.c.id.not_in(request.holding)).values(shift=None))
    is_open = job.open and request.round == job.row.round
    capacity = request.capacity if is_open else 0
    if capacity or request.holding:
        db.execute(upsert(db, workers), {**mine, "capacity": capacity, "renewed": job.now})
    else:
        db.execute(sa.delete(workers).filter_by(**mine))

    share = min(capacity, _share(job.row.concurrency, _capacities(db, job)))
    room = min(share - len(request.holding), job.row.concurrency - _count(db, job)[1])
    if room <= 0:
        return port.ClaimItemsResponse(open=is_open)

    free = sa.select(queue.c.id, sa.func.length(queue.c.body).label("size")).filter_by(**job.key, shift=None)
    free, suspect = free.order_by(queue.c.position), queue.c.deaths.between(_SUSPECT_DEATHS, port.MAX_DEATHS - 1)
    has_suspect = db.scalar(sa.select(queue.c.id).filter_by(**mine).where(suspect).limit(1))
    offered = [] if has_suspect else list(db.execute(free.where(suspect).limit(1)))
    offered += db.execute(free.where(queue.c.deaths < _SUSPECT_DEATHS).limit(room - len(offered)))
    ids = [row.id for row in port.first_batch(offered, lambda row: row.size)]
    taking = sa.update(queue).filter_by(**job.key).where(queue.c.id.in_(ids)).values(shift=request.shift)
    bodies = {row.id: row.body for row in db.execute(taking.returning(queue.c.id, queue.c.body))}
    items = tuple(port.JobItem(id=name, body=bodies[name]) for name in ids)
    return port.ClaimItemsResponse(items=items, open=True, more=len(ids) < len(offered))


def _count(db: sa.Connection, job: JobRow) -> tuple[int, int]:
    """The items in the queue, and those of them that are held."""
    queued, held = db.execute(
        sa.select(sa.func.count(queue.c.id), sa.func.count(queue.c.shift)).filter_by(**job.key)
    ).one()
    return queued, held


def _capacities(db: sa.Connection, job: JobRow) -> Sequence[int]:
    return db.scalars(sa.select(workers.c.capacity).filter_by(**job.key).order_by(workers.c.capacity)).all()


def _share(concurrency: int, rising_capacities: Sequence[int]) -> int:
    """An equal part, with what the smaller workers cannot take shared among the rest."""
    left = concurrency
    for smaller, capacity in enumerate(rising_capacities):
        share = -(-left // (len(rising_capacities) - smaller))
        if capacity >= share:
            return share
        left -= capacity
    return concurrency
