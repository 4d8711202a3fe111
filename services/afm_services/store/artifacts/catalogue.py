"""Which artifacts exist, what they are named and what they were made from."""

from collections import defaultdict
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import sqlalchemy as sa

from afm.core.errors import NotFound
from afm.ports.store import Artifact, Kind, ListArtifactsRequest, ListArtifactsResponse, Manifest
from afm_services.store.database.connection import EPOCH, in_utc, insert, lock, now, upsert
from afm_services.store.database.schema import artifact_names, artifacts

_PAGE_CHARACTERS = 8 * 2**20
_MICROSECOND = timedelta(microseconds=1)


def lock_catalogue(db: sa.Connection, project: str, *, to_remove: bool = False) -> None:
    """The first lock of a write that comes to need an artifact, or removes one. Only removers make others wait."""
    lock(db, "artifacts", project, shared=not to_remove)


def find(db: sa.Connection, project: str, reference: str, kind: str = "") -> Artifact:
    """By id, or else by name. An id comes first, so no name can stand in for one."""
    query = sa.select(artifacts).filter_by(project=project, **({"kind": kind} if kind else {}))
    named = sa.select(artifact_names.c.artifact).filter_by(project=project, kind=kind, name=reference).scalar_subquery()
    row = db.execute(query.filter_by(id=reference)).first() or db.execute(query.filter_by(id=named)).first()
    if row is None and kind == Kind.RUNS:
        raise NotFound(f"Project {project!r} has no teacher runs for {reference!r}: `afm distill` makes them")
    if row is None:
        advice = ": fill it with `afm index`" if kind == Kind.CORPUS else ""
        raise NotFound(f"Project {project!r} has no {kind or 'artifact'} {reference!r}{advice}")
    return _described(db, project, [row])[0]


def list_page(db: sa.Connection, request: ListArtifactsRequest) -> ListArtifactsResponse:
    order = artifacts.c.created, artifacts.c.id
    query = sa.select(artifacts).filter_by(project=request.project, kind=request.kind).order_by(*order)
    if request.page_token:
        microseconds, last_id = request.page_token.split("-")
        query = query.where(sa.tuple_(*order) > (EPOCH + int(microseconds) * _MICROSECOND, last_id))
    page: list[sa.Row[Any]] = []
    size, token = 0, ""
    with db.execute(query.limit(request.page_size + 1).execution_options(yield_per=32)) as rows:
        for row in rows:
            if len(page) == request.page_size or size > _PAGE_CHARACTERS:
                token = f"{(in_utc(page[-1].created) - EPOCH) // _MICROSECOND}-{page[-1].id}"
                break
            page.append(row)
            size += len(row.manifest)
    return ListArtifactsResponse(artifacts=_described(db, request.project, page), next_page_token=token)


def require_parents(db: sa.Connection, project: str, manifest: Manifest) -> None:
    if manifest.parents:
        query = sa.select(artifacts.c.id).filter_by(project=project).where(artifacts.c.id.in_(manifest.parents))
        if missing := set(manifest.parents).difference(db.scalars(query)):
            raise NotFound(f"Project {project!r} has no artifact {min(missing)!r}")


def add(db: sa.Connection, project: str, manifest: Manifest, name: str) -> Artifact:
    key, stored = {"project": project, "id": manifest.artifact_id}, {"last_stored": now()}
    row = {**key, **stored, "kind": manifest.kind, "manifest": manifest.model_dump_json(), "created": now()}
    db.execute(insert(db, artifacts).values(row).on_conflict_do_update(index_elements=list(key), set_=stored))
    if name:
        named = {"project": project, "kind": manifest.kind, "name": name, "artifact": manifest.artifact_id}
        db.execute(upsert(db, artifact_names), named)
    return find(db, project, manifest.artifact_id)


def lineage(db: sa.Connection, project: str, artifact_id: str) -> list[Artifact]:
    found = [find(db, project, artifact_id)]
    seen = {artifact_id}
    for artifact in found:
        for parent in artifact.manifest.parents:
            if parent not in seen:
                seen.add(parent)
                found.append(find(db, project, parent))
    return found


def _described(db: sa.Connection, project: str, rows: Sequence[sa.Row[Any]]) -> tuple[Artifact, ...]:
    names: dict[str, list[str]] = defaultdict(list)
    of_these = artifact_names.c.artifact.in_([row.id for row in rows])
    for named in db.execute(sa.select(artifact_names).filter_by(project=project).where(of_these)):
        names[named.artifact].append(named.name)
    return tuple(
        Artifact(
            id=row.id,
            manifest=Manifest.model_validate_json(row.manifest),
            created=in_utc(row.created),
            names=tuple(sorted(names[row.id])),
        )
        for row in rows
    )
