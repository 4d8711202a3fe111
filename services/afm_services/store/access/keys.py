"""API keys, of which only digests are kept, and what each has spent in each month."""

import secrets
from typing import Any

import sqlalchemy as sa

from afm.core.errors import Exhausted, NotFound
from afm.ports.access import (
    MAX_KEYS,
    ApiKey,
    CreateKeyRequest,
    CreateKeyResponse,
    KeyLimits,
    LimitKeyRequest,
    RevokeKeyRequest,
    Role,
    digest_of_key,
)
from afm_services.store.access import audit
from afm_services.store.database.connection import in_utc, insert, lock, now
from afm_services.store.database.schema import NANODOLLARS, api_keys, key_spending

_CALLERS_LIMITS = KeyLimits(calls_per_minute=6000, calls_at_once=128)
_OTHERS_LIMITS = KeyLimits(calls_per_minute=600_000, calls_at_once=10_000)


def create(db: sa.Connection, request: CreateKeyRequest) -> CreateKeyResponse:
    lock(db, "keys", request.project)
    working = sa.select(sa.func.count()).select_from(api_keys).filter_by(project=request.project, revoked=None)
    if db.execute(working).scalar_one() >= MAX_KEYS:
        raise Exhausted(f"Project {request.project!r} has {MAX_KEYS:,} keys already: revoke some")
    key_id, secret = secrets.token_hex(6), f"afm_{secrets.token_hex(24)}"
    defaults = _CALLERS_LIMITS if request.role is Role.CALLER else _OTHERS_LIMITS
    limits = defaults.model_dump(exclude_none=True) | request.limits.model_dump(exclude_none=True)
    holder = request.model_dump(exclude={"limits"})
    db.execute(sa.insert(api_keys).values(id=key_id, digest=digest_of_key(secret), created=now(), **holder, **limits))
    audit.record(
        db, request.project, "create-key", key_id, _listed({"name": request.name, "role": request.role} | limits)
    )
    return CreateKeyResponse(key=get(db, key_id), secret=secret)


def limit(db: sa.Connection, request: LimitKeyRequest) -> ApiKey:
    get(db, request.id, project=request.project)
    if limits := request.limits.model_dump(exclude_none=True):
        db.execute(sa.update(api_keys).filter_by(id=request.id).values(**limits))
        audit.record(db, request.project, "limit-key", request.id, _listed(limits))
    return get(db, request.id)


def revoke(db: sa.Connection, request: RevokeKeyRequest) -> ApiKey:
    key = get(db, request.id, project=request.project)
    if db.execute(sa.update(api_keys).filter_by(id=key.id, revoked=None).values(revoked=now())).rowcount:
        audit.record(db, request.project, "revoke-key", key.id, _listed({"name": key.name}))
    return get(db, key.id)


def get(db: sa.Connection, /, key_id: str, **filters: str) -> ApiKey:
    if not (row := db.execute(_query(id=key_id, **filters)).first()):
        raise NotFound(f"The project has no key {key_id}; `afm keys list` lists them")
    return _key_of(row)


def find(db: sa.Connection, digest: str) -> ApiKey | None:
    row = db.execute(_query(digest=digest, revoked=None)).first()
    return _key_of(row) if row else None


def has_unrevoked_key(db: sa.Connection) -> bool:
    """In any project."""
    return db.scalar(sa.select(api_keys.c.id).filter_by(revoked=None).limit(1)) is not None


def list_all(db: sa.Connection, project: str) -> list[ApiKey]:
    revoked = _query(project=project).where(api_keys.c.revoked.is_not(None)).order_by(api_keys.c.revoked.desc())
    rows = [*db.execute(_query(project=project, revoked=None)), *db.execute(revoked.limit(MAX_KEYS))]
    return [_key_of(row) for row in sorted(rows, key=lambda row: row.created)]


def charge(db: sa.Connection, key_id: str, dollars: float) -> ApiKey:
    """For what has been spent already, so it is never refused."""
    place, amount = {"key": key_id, "month": _this_month()}, round(dollars * NANODOLLARS)
    adding = insert(db, key_spending).values(**place, nanodollars=amount)
    added = {"nanodollars": key_spending.c.nanodollars + amount}
    db.execute(adding.on_conflict_do_update(index_elements=list(place), set_=added))
    return get(db, key_id)


def reserve(db: sa.Connection, key_id: str, dollars: float) -> None:
    """For what is about to be spent, or for a refund. A refusal rolls the transaction back."""
    key = charge(db, key_id, dollars)
    if dollars > 0 and (cap := key.limits.monthly_dollars) is not None and key.spent_dollars > cap:
        raise Exhausted(f"This key has too little left of its ${cap:g} for this month")


def _this_month() -> str:
    return f"{now():%Y-%m}"


def _query(**filters: object) -> sa.Select[Any]:
    spent = sa.select(key_spending.c.nanodollars).filter_by(key=api_keys.c.id, month=_this_month())
    return sa.select(api_keys, spent.scalar_subquery().label("spent")).filter_by(**filters)


def _key_of(row: Any) -> ApiKey:
    return ApiKey(
        id=row.id,
        project=row.project,
        role=row.role,
        name=row.name,
        limits=KeyLimits(**{name: getattr(row, name) for name in KeyLimits.model_fields}),
        spent_dollars=(row.spent or 0) / NANODOLLARS,
        created=in_utc(row.created),
        revoked=row.revoked and in_utc(row.revoked),
    )


def _listed(values: dict[str, Any]) -> str:
    return " ".join(f"{name}={value}" for name, value in values.items())
