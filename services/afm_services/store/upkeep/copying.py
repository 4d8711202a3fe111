"""Copies a store into an empty one, of either kind. The source is only read, and the copy can be run again.

Files go first, so that no row is without them. The tables are the ones that the migrations made, whoever defines them.
"""

from collections.abc import Callable, Iterator, Mapping
from datetime import datetime
from typing import Any

import sqlalchemy as sa
from tenacity import Retrying, retry_if_exception_type, stop_after_attempt

from afm.core.errors import Conflict, Corrupt
from afm.core.records import Record
from afm.ports.store import Manifest
from afm.runtime.files.transfer import ArtifactStorage, is_intact, receive, send
from afm_services.store.artifacts.storage import StorageFactory
from afm_services.store.database.connection import Database, in_utc, insert
from afm_services.store.database.schema import artifacts, loose_files

_NOT_COPIED = ("alembic_version", loose_files.name)
_ROWS_AT_ONCE = 100

ProgressCallback = Callable[[str], None]
_Key = tuple[str, str]
Stored = dict[_Key, Manifest]
"""By project and id."""


class Copied(Record):
    artifacts: int
    size: int
    rows: dict[str, int]
    """By table."""
    damaged: tuple[str, ...]
    """Why each artifact that is damaged at the source has no files in the copy."""

    @classmethod
    def of(cls, stored: Stored, damaged: Mapping[_Key, str], rows: dict[str, int]) -> "Copied":
        sizes = [manifest.size for key, manifest in stored.items() if key not in damaged]
        return cls(artifacts=len(sizes), size=sum(sizes), rows=rows, damaged=tuple(damaged.values()))


def copy_store(
    source: Database,
    source_files: StorageFactory,
    target: Database,
    target_files: StorageFactory,
    on_progress: ProgressCallback,
) -> Copied:
    # As a write, though it changes nothing, so that no one else changes the source meanwhile.
    with source.transaction(writes=True) as source_db:
        tables = _Tables(source_db, target)
        if foreign_row := tables.first_foreign_row():
            raise Conflict(f"{target.name} holds {foreign_row} that the source does not: copy into an empty database")
        stored = stored_manifests(source_db)
        damaged = copy_files(stored, source_files, target_files, on_progress)
        rows = copy_rows(source_db, target, on_progress)
        if foreign_row := tables.first_foreign_row():
            raise Corrupt(f"After the copy, {target.name} holds {foreign_row} that the source does not")
    return Copied.of(stored, damaged, rows)


def stored_manifests(db: sa.Connection) -> Stored:
    rows = db.execute(sa.select(artifacts.c.project, artifacts.c.id, artifacts.c.manifest))
    return {(project, artifact): Manifest.model_validate_json(text) for project, artifact, text in rows}


def copy_files(
    stored: Stored, source: StorageFactory, target: StorageFactory, on_progress: ProgressCallback
) -> dict[_Key, str]:
    """Returns what is wrong with each artifact that is damaged."""
    damaged = {}
    for (project, artifact), manifest in stored.items():
        on_progress(f"{project}: {manifest.kind} {artifact[:12]}, {manifest.size:,} bytes")
        try:
            _copy_artifact(source(project, manifest), target(project, manifest))
        except Corrupt as error:
            damaged[project, artifact] = f"{project}: {error}"
    return damaged


def copy_rows(source: sa.Connection, target: Database, on_progress: ProgressCallback) -> dict[str, int]:
    tables, rows = _Tables(source, target), {}
    for name in tables.names:
        rows[name] = tables.copy(name)
        on_progress(f"{name}: {rows[name]:,} rows")
    return rows


def _copy_artifact(source: ArtifactStorage, target: ArtifactStorage) -> None:
    # If the damage was in the target's partial copy, the first attempt drops that.
    retrying = Retrying(retry=retry_if_exception_type(Corrupt), stop=stop_after_attempt(2), reraise=True)
    retrying(lambda: receive(target, send(source, target.held())))
    if not all(is_intact(target, file) for file in target.manifest.files):
        raise Corrupt(f"Artifact {target.manifest.artifact_id} does not read back as it was written")


class _Tables:
    def __init__(self, source_db: sa.Connection, target: Database) -> None:
        self._source_db, self._target = source_db, target
        self._source_schema, self._target_schema = sa.MetaData(), sa.MetaData()
        self._source_schema.reflect(source_db)
        self.names = [table.name for table in self._source_schema.sorted_tables if table.name not in _NOT_COPIED]
        with target.transaction(writes=False) as db:
            self._target_schema.reflect(db, only=self.names)

    def first_foreign_row(self) -> str:
        """Names a row of the target's that is not, value for value, one of the source's."""
        for name in self.names:
            source_table = self._source_schema.tables[name]
            key = source_table.primary_key.columns.keys()
            lookup = sa.select(source_table).filter_by(**{column: sa.bindparam(column) for column in key})
            with self._target.transaction(writes=False) as db:
                for batch in _batches(db, self._target_schema.tables[name]):
                    for row in batch:
                        found = self._source_db.execute(lookup, {column: row[column] for column in key}).first()
                        if found is None or _values(found) != row:
                            return f"a row of {name}"
        return ""

    def copy(self, name: str) -> int:
        source_table, target_table = self._source_schema.tables[name], self._target_schema.tables[name]
        total = _count(self._source_db, source_table)
        if self._count_in_target(target_table) < total:
            for batch in _batches(self._source_db, source_table):
                with self._target.transaction(writes=True) as db:
                    db.execute(insert(db, target_table).on_conflict_do_nothing(), batch)
        if (arrived := self._count_in_target(target_table)) != total:
            raise Corrupt(f"After the copy, {self._target.name} has {arrived:,} rows of {name}, and not {total:,}")
        if (
            self._target.engine.dialect.name == "postgresql"
            and (serial := target_table.autoincrement_column) is not None
        ):
            with self._target.transaction(writes=True) as db:
                sequence = sa.func.pg_get_serial_sequence(name, serial.name)
                db.execute(sa.select(sa.func.setval(sequence, sa.func.max(serial))))
        return total

    def _count_in_target(self, table: sa.Table) -> int:
        with self._target.transaction(writes=False) as db:
            return _count(db, table)


def _count(db: sa.Connection, table: sa.Table) -> int:
    return db.execute(sa.select(sa.func.count()).select_from(table)).scalar_one()


def _batches(db: sa.Connection, table: sa.Table) -> Iterator[list[dict[str, Any]]]:
    with db.execute(sa.select(table).execution_options(yield_per=_ROWS_AT_ONCE)) as rows:
        for batch in rows.partitions():
            yield list(map(_values, batch))


def _values(row: sa.Row[Any]) -> dict[str, Any]:
    return {name: in_utc(value) if isinstance(value, datetime) else value for name, value in row._asdict().items()}
