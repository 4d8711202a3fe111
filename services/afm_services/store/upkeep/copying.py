"""Copies a store into an empty one, of either kind. The source is only read, and the copy can be run again.

Files go first, so that no row is without them. The tables are the ones that the migrations made, whoever defines them.
"""

from collections.abc import Callable, Iterator, Mapping
from datetime import datetime
from typing import Any

import sqlalchemy as sa

from afm.core.errors import Conflict, Corrupt
from afm.core.records import Record
from afm.ports.store import Manifest
from afm.runtime.files.transfer import ArtifactStorage, is_intact, receive, send
from afm_services.store.artifacts.storage import Shelves
from afm_services.store.database.connection import Database, in_utc, insert
from afm_services.store.database.schema import artifacts, loose_files

_NOT_COPIED = ("alembic_version", loose_files.name)
_ROWS_AT_ONCE = 100

Report = Callable[[str], None]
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
    def of(cls, stored: Stored, faults: Mapping[_Key, str], rows: dict[str, int]) -> "Copied":
        sizes = [manifest.size for key, manifest in stored.items() if key not in faults]
        return cls(artifacts=len(sizes), size=sum(sizes), rows=rows, damaged=tuple(faults.values()))


def copy_store(source: Database, source_files: Shelves, target: Database, target_files: Shelves, say: Report) -> Copied:
    # As a write, though it changes nothing, so that no one else changes the source meanwhile.
    with source.transaction(writes=True) as home:
        tables = _Tables(home, target)
        if stranger := tables.first_stranger():
            raise Conflict(f"{target.name} holds {stranger} that the source does not: copy into an empty database")
        stored = stored_in(home)
        faults = copy_files(stored, source_files, target_files, say)
        rows = copy_rows(home, target, say)
        if stranger := tables.first_stranger():
            raise Corrupt(f"After the copy, {target.name} holds {stranger} that the source does not")
    return Copied.of(stored, faults, rows)


def stored_in(db: sa.Connection) -> Stored:
    rows = db.execute(sa.select(artifacts.c.project, artifacts.c.id, artifacts.c.manifest))
    return {(project, artifact): Manifest.model_validate_json(text) for project, artifact, text in rows}


def copy_files(stored: Stored, source: Shelves, target: Shelves, say: Report) -> dict[_Key, str]:
    """Gives the faults of those that are damaged."""
    faults = {}
    for (project, artifact), manifest in stored.items():
        say(f"{project}: {manifest.kind} {artifact[:12]}, {manifest.size:,} bytes")
        try:
            _copy_shelf(source(project, manifest), target(project, manifest))
        except Corrupt as fault:
            faults[project, artifact] = f"{project}: {fault}"
    return faults


def copy_rows(source: sa.Connection, target: Database, say: Report) -> dict[str, int]:
    tables, rows = _Tables(source, target), {}
    for name in tables.names:
        rows[name] = tables.copy(name)
        say(f"{name}: {rows[name]:,} rows")
    return rows


def _copy_shelf(source: ArtifactStorage, target: ArtifactStorage) -> None:
    try:
        receive(target, send(source, target.held()))
    except Corrupt:  # If the fault lay in what the target held, it has now dropped that.
        receive(target, send(source, target.held()))
    if not all(is_intact(target, file) for file in target.manifest.files):
        raise Corrupt(f"Artifact {target.manifest.artifact_id} does not read back as it was written")


class _Tables:
    def __init__(self, home: sa.Connection, target: Database) -> None:
        self._home, self._target = home, target
        self._ours, self._theirs = sa.MetaData(), sa.MetaData()
        self._ours.reflect(home)
        self.names = [table.name for table in self._ours.sorted_tables if table.name not in _NOT_COPIED]
        with target.transaction(writes=False) as db:
            self._theirs.reflect(db, only=self.names)

    def first_stranger(self) -> str:
        """Names a row of the target's that is not, value for value, one of the home's."""
        for name in self.names:
            ours = self._ours.tables[name]
            key = ours.primary_key.columns.keys()
            lookup = sa.select(ours).filter_by(**{column: sa.bindparam(column) for column in key})
            with self._target.transaction(writes=False) as db:
                for batch in _batches(db, self._theirs.tables[name]):
                    for row in batch:
                        found = self._home.execute(lookup, {column: row[column] for column in key}).first()
                        if found is None or _values(found) != row:
                            return f"a row of {name}"
        return ""

    def copy(self, name: str) -> int:
        ours, theirs = self._ours.tables[name], self._theirs.tables[name]
        total = _count(self._home, ours)
        if self._count_there(theirs) < total:
            for batch in _batches(self._home, ours):
                with self._target.transaction(writes=True) as db:
                    db.execute(insert(db, theirs).on_conflict_do_nothing(), batch)
        if (arrived := self._count_there(theirs)) != total:
            raise Corrupt(f"After the copy, {self._target.name} has {arrived:,} rows of {name}, and not {total:,}")
        if self._target.engine.dialect.name == "postgresql" and (serial := theirs.autoincrement_column) is not None:
            with self._target.transaction(writes=True) as db:
                sequence = sa.func.pg_get_serial_sequence(name, serial.name)
                db.execute(sa.select(sa.func.setval(sequence, sa.func.max(serial))))
        return total

    def _count_there(self, table: sa.Table) -> int:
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
