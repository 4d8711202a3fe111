"""What each run has spent on external calls. Money is summed in whole nanodollars, so refunds are exact."""

import sqlalchemy as sa

from afm.core.errors import Exhausted
from afm.core.upstream import Spending
from afm.ports.store import ChargeRunRequest
from afm.runtime.access.caller import ACTOR
from afm_services.store.access import keys
from afm_services.store.database.connection import insert
from afm_services.store.database.schema import NANODOLLARS, spending


def total(db: sa.Connection, project: str, run: str) -> Spending:
    row = db.execute(sa.select(spending).filter_by(project=project, run=run)).first()
    return Spending(calls=row.calls, dollars=row.nanodollars / NANODOLLARS) if row else Spending()


def charge(db: sa.Connection, request: ChargeRunRequest) -> None:
    """A refusal rolls the transaction back."""
    run = {"project": request.project, "run": request.run}
    amount = {"calls": request.amount.calls, "nanodollars": round(request.amount.dollars * NANODOLLARS)}
    added = {name: spending.c[name] + value for name, value in amount.items()}
    adding = insert(db, spending).values(**run, **amount).on_conflict_do_update(index_elements=list(run), set_=added)
    row = db.execute(adding.returning(spending)).one()

    spender = f"The run {request.run!r}" if request.run else "The traffic that names no run"
    if request.max_calls is not None and amount["calls"] > 0 and row.calls > request.max_calls:
        raise Exhausted(f"{spender} has used its budget of {request.max_calls:,} external calls")
    limit = request.max_dollars
    if limit is not None and amount["nanodollars"] > 0 and row.nanodollars > round(limit * NANODOLLARS):
        raise Exhausted(f"{spender} has too little left of its budget of ${limit:g} for this call")
    if (actor := ACTOR.get()).project and request.amount.dollars:
        keys.reserve(db, actor.key, request.amount.dollars)
