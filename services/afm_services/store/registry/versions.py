"""Numbered versions of a model, and the references that name them."""

import re
from collections import defaultdict

import sqlalchemy as sa

from afm.core.errors import InvalidInput, NotFound
from afm.core.records import PRODUCTION
from afm.ports.store import Kind, ModelVersion, RegisterVersionRequest
from afm_services.store.artifacts import catalogue
from afm_services.store.database.connection import in_utc, lock, now
from afm_services.store.database.schema import aliases, versions

_REFERENCE = re.compile(r"(?P<model>[^:@]+)(:(?P<version>[0-9]{1,9})|@(?P<alias>[^:@]+))?")


def register(db: sa.Connection, request: RegisterVersionRequest) -> ModelVersion:
    catalogue.lock_catalogue(db, request.project)
    lock(db, "model", request.project, request.model)
    catalogue.find(db, request.project, request.checkpoint, Kind.CHECKPOINT)
    if not list_versions(db, request.project, request.model, checkpoint=request.checkpoint):
        latest = db.scalar(
            sa.select(sa.func.max(versions.c.version)).filter_by(project=request.project, model=request.model)
        )
        db.execute(sa.insert(versions).values(**request.model_dump(), version=(latest or 0) + 1, created=now()))
    return list_versions(db, request.project, request.model, checkpoint=request.checkpoint)[0]


def list_versions(db: sa.Connection, /, project: str, model: str, **filters: object) -> list[ModelVersion]:
    scope = {"project": project, **({"model": model} if model else {})}
    names: dict[tuple[str, int], list[str]] = defaultdict(list)
    for alias in db.execute(sa.select(aliases).filter_by(**scope).order_by(aliases.c.alias)):
        names[alias.model, alias.version].append(alias.alias)
    query = sa.select(versions).filter_by(**scope, **filters).order_by(versions.c.model, versions.c.version)
    return [
        ModelVersion(
            model=row.model,
            version=row.version,
            checkpoint=row.checkpoint,
            run=row.run,
            stage=row.stage,
            aliases=tuple(names[row.model, row.version]),
            created=in_utc(row.created),
        )
        for row in db.execute(query)
    ]


def get_version(db: sa.Connection, project: str, model: str, version: int) -> ModelVersion:
    if not (found := list_versions(db, project, model, version=version)):
        raise NotFound(f"Project {project!r} has no model {model}:{version}; `afm models` lists them")
    return found[0]


def holder_of(db: sa.Connection, project: str, model: str, alias: str) -> int:
    """The version that has the alias, or 0."""
    return db.scalar(sa.select(aliases.c.version).filter_by(project=project, model=model, alias=alias)) or 0


def resolve(db: sa.Connection, project: str, reference: str) -> ModelVersion:
    parts = _REFERENCE.fullmatch(reference or _only_production_model(db, project))
    if parts is None:
        raise InvalidInput(f"{reference!r} is not a model reference: write NAME, NAME@ALIAS or NAME:VERSION")
    model, alias = parts["model"], parts["alias"] or PRODUCTION
    if parts["version"]:
        return get_version(db, project, model, int(parts["version"]))
    if not (version := holder_of(db, project, model, alias)):
        raise NotFound(f"Project {project!r} has no model {model}@{alias}; `afm models` lists them")
    return get_version(db, project, model, version)


def _only_production_model(db: sa.Connection, project: str) -> str:
    models: list[str] = sorted(db.scalars(sa.select(aliases.c.model).filter_by(project=project, alias=PRODUCTION)))
    if not models:
        raise NotFound(
            f"Project {project!r} has no model in production yet. `afm run` trains one, and promotes it if it passes "
            "the gate. To use a version that `afm models` lists, name it (--model NAME:1), or promote it with "
            "`afm promote NAME:1 --override REASON`"
        )
    if len(models) > 1:
        raise InvalidInput(f"Several models are in production, so name one: {', '.join(models)}")
    return models[0]
