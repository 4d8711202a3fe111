"""Where each alias's requests go, and what became of them.

Each reporter overwrites its own running total (a `tally` row), and a reader sums them. So a report can be sent twice.
"""

from functools import reduce
from itertools import groupby
from operator import add

import sqlalchemy as sa

from afm.core.errors import Exhausted
from afm.ports.routes import (
    GetTrafficRequest,
    ListRoutesRequest,
    PutRouteRequest,
    ReportTrafficRequest,
    Route,
    RouteRequest,
    Traffic,
)
from afm_services.store.database.connection import Database, insert, now, upsert
from afm_services.store.database.schema import routes, traffic

FORMAT_VERSION = 1
MAX_ROUTES = 1000  # Every agent service reads them all each second.


class RouteService:
    def __init__(self, database: Database) -> None:
        self._database = database

    async def put_route(self, request: PutRouteRequest) -> None:
        await self._database.write(_put, request.route)

    async def list_routes(self, request: ListRoutesRequest) -> list[Route]:
        return await self._database.read(list_routes)

    async def delete_route(self, request: RouteRequest) -> None:
        await self._database.write(lambda db: db.execute(sa.delete(routes).filter_by(**_key_of(request))))

    async def report_traffic(self, request: ReportTrafficRequest) -> None:
        await self._database.write(_report, request)

    async def get_traffic(self, request: GetTrafficRequest) -> list[Traffic]:
        return await self._database.read(_sum, request)


def list_routes(db: sa.Connection, /, **filters: str) -> list[Route]:
    bodies = db.scalars(sa.select(routes.c.body).filter_by(**filters).order_by(*routes.primary_key))
    return [Route.model_validate_json(body) for body in bodies]


def _key_of(request: RouteRequest) -> dict[str, str]:
    return {"project": request.project, "model": request.model, "alias": request.alias}


def _put(db: sa.Connection, route: Route) -> None:
    db.execute(
        upsert(db, routes), {**_key_of(route), "format_version": FORMAT_VERSION, "body": route.model_dump_json()}
    )
    if db.execute(sa.select(sa.func.count()).select_from(routes)).scalar_one() > MAX_ROUTES:
        raise Exhausted(f"The store holds {MAX_ROUTES:,} routes already")


def _report(db: sa.Connection, request: ReportTrafficRequest) -> None:
    counted = request.traffic
    key = {**_key_of(request), "window": request.window, "version": counted.version, "tally": request.tally}
    totals = {
        "requests": counted.requests,
        "format_version": FORMAT_VERSION,
        "body": counted.model_dump_json(),
        "updated": now(),
    }
    is_newer = traffic.c.requests < counted.requests
    row = insert(db, traffic).values(**key, **totals)
    db.execute(row.on_conflict_do_update(index_elements=list(key), set_=totals, where=is_newer))


def _sum(db: sa.Connection, request: GetTrafficRequest) -> list[Traffic]:
    query = sa.select(traffic.c.body).filter_by(**_key_of(request), window=request.window).order_by(traffic.c.version)
    totals = map(Traffic.model_validate_json, db.scalars(query))
    return [reduce(add, own) for _, own in groupby(totals, lambda total: total.version)]
