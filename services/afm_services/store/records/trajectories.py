"""Trajectories as rows: columns to filter by, and the record itself as JSON.

A page costs the same in a table of any size, whatever the filters. For each set of labels that a query can name, a row
has a digest of its project, those labels, its mode and its verdict, indexed with its serial number. A query is then at
most twelve digests, one for each mode and verdict that it allows, and reads one page of index entries for each.
A query that names an id or a task reads only the rows that have it.
"""

from collections.abc import Sequence
from functools import cache, lru_cache
from itertools import product
from typing import Any

import sqlalchemy as sa

from afm.core.concurrency import until_cancelled
from afm.core.errors import InvalidInput
from afm.core.records import seed_of
from afm.core.trajectory import Mode, Trajectory, Verdict
from afm.ports.store import ListTrajectoriesRequest, ListTrajectoriesResponse, PutTrajectoriesRequest
from afm_services.store.database.connection import now, upsert
from afm_services.store.database.schema import LOOKUPS, trajectories

FORMAT_VERSION = 2  # 1 had no messages, branches or part scores, and is read in the same way.
_PAGE_CHARACTERS = 8 * 2**20
_KEY = ("project", "id")
_LABELS = ("run", "stage", "model")

Row = dict[str, Any]


def rows_of(request: PutTrajectoriesRequest) -> list[Row]:
    """Of those with one id, the last stands."""
    shared = {"project": request.project, "format_version": FORMAT_VERSION, "created": now()}
    rows = {}
    for trajectory in until_cancelled(request.trajectories):
        if not trajectory.id:
            raise InvalidInput("trajectories: each needs an id")
        body = trajectory.model_dump_json()
        filters = {column: getattr(trajectory, column) for column in (*_LABELS, "mode", "verdict")}
        own = {"id": trajectory.id, "body": body, "characters": len(body)}
        own["by_task"] = task_lookup(request.project, trajectory.task_id)
        rows[trajectory.id] = shared | own | filters | lookups_of(request.project, **filters)
    return list(rows.values())


@lru_cache(maxsize=4096)
def lookups_of(project: str, mode: str | None, verdict: str, **labels: str) -> dict[str, int]:
    """These are stored, so a change here needs a migration."""
    return {
        lookup: seed_of(project, mode, verdict, *(labels[label] for label in named)) - 2**63
        for named, lookup in LOOKUPS.items()
    }


def task_lookup(project: str, task_id: str) -> int | None:
    """This is stored too."""
    return seed_of(project, task_id) - 2**63 if task_id else None


def put(db: sa.Connection, rows: list[Row]) -> None:
    if db.dialect.name == "sqlite":
        db.execute(upsert(db, trajectories, *_KEY), rows)
    else:
        db.execute(_upsert_of_arrays(db.dialect), {name: [row[name] for row in rows] for name in rows[0]})


@lru_cache(maxsize=4)
def _upsert_of_arrays(dialect: sa.Dialect) -> sa.TextClause:
    """A batch as one statement, so that PostgreSQL works on it while the next is decoded. As text, it is built once."""
    columns = [column for column in trajectories.c if not column.primary_key]
    names = ", ".join(column.name for column in columns)
    arrays = ", ".join(f"CAST(:{column.name} AS {column.type.compile(dialect)}[])" for column in columns)
    changes = ", ".join(f"{column.name} = excluded.{column.name}" for column in columns if column.name not in _KEY)
    rows = f"INSERT INTO trajectories ({names}) SELECT * FROM unnest({arrays})"
    return sa.text(f"{rows} ON CONFLICT ({', '.join(_KEY)}) DO UPDATE SET {changes}")


def list_page(db: sa.Connection, request: ListTrajectoriesRequest) -> ListTrajectoriesResponse:
    following = (_next_of_few if request.id or request.task_id else _next_of_many)(db, request)
    serials: list[int] = []
    size = 0
    for serial, characters in following[: request.page_size]:
        size += characters
        if serials and size > _PAGE_CHARACTERS:
            break
        serials.append(serial)
    columns = trajectories.c
    rows = db.execute(sa.select(columns.project, columns.body).where(columns.serial.in_(serials)).order_by("serial"))
    # The project is compared here, where it cannot draw the planner to another index.
    page = tuple(Trajectory.model_validate_json(body) for project, body in rows if project == request.project)
    more = len(following) > len(serials)
    return ListTrajectoriesResponse(trajectories=page, next_page_token=str(serials[-1]) if more else "")


def _next_of_many(db: sa.Connection, request: ListTrajectoriesRequest) -> Sequence[sa.Row[int, int]]:
    labels = {label: getattr(request, label) for label in _LABELS}
    lookup = LOOKUPS[tuple(label for label in _LABELS if labels[label])]
    modes = [request.mode] if request.mode else [None, *Mode]
    verdicts = [request.verdict] if request.verdict else list(Verdict)
    digests = {
        f"digest{number}": lookups_of(request.project, mode, verdict, **labels)[lookup]
        for number, (mode, verdict) in enumerate(product(modes, verdicts))
    }
    place = {"after": int(request.page_token or 0), "count": request.page_size + 1}
    return db.execute(_following(lookup, tuple(digests)), digests | place).all()


def _next_of_few(db: sa.Connection, request: ListTrajectoriesRequest) -> Sequence[sa.Row[int, int]]:
    filters = {name: value for name in ("id", *_LABELS, "mode", "verdict") if (value := getattr(request, name))}
    filters |= {"project": request.project} if request.id else {}
    filters |= {"by_task": task_lookup(request.project, request.task_id)} if request.task_id else {}
    columns = trajectories.c
    query = sa.select(columns.serial, columns.characters).filter_by(**filters).order_by(columns.serial)
    return db.execute(query.where(columns.serial > int(request.page_token or 0)).limit(request.page_size + 1)).all()


@cache
def _following(lookup: str, digest_names: tuple[str, ...]) -> sa.Executable:
    """The next rows' serial numbers and sizes."""
    key = trajectories.c[lookup], trajectories.c.serial
    after, count = sa.bindparam("after", type_=sa.BigInteger), sa.bindparam("count", type_=sa.Integer)
    branches = []
    for name in digest_names:
        digest = sa.bindparam(name, type_=sa.BigInteger)
        # Only the index gives this order. Asked for one digest, the planner may walk the table in the hope of a match.
        onwards = sa.select(*key).where(sa.tuple_(*key) > sa.tuple_(digest, after)).order_by(*key)
        entries = onwards.limit(count).subquery()
        branches.append(sa.select(entries.c.serial).where(entries.c[lookup] == digest))
    first = sa.union_all(*branches).order_by("serial").limit(count).subquery()
    size = sa.select(trajectories.c.characters).where(trajectories.c.serial == first.c.serial).scalar_subquery()
    return sa.select(first.c.serial, size).order_by(first.c.serial)
