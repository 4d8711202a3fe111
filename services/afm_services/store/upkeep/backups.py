"""A backup is a folder with the store's rows of one moment in a SQLite file, and its artifacts' files.

It is made while the store is in use. Made again in the same folder, only new files are sent, and the earlier backup
stands until the new one is whole.
"""

import shutil
from collections.abc import Callable
from contextlib import closing
from datetime import datetime
from pathlib import Path
from typing import Literal

from filelock import FileLock, Timeout

from afm.core.errors import Conflict, Corrupt, InvalidInput, NotFound
from afm.core.records import Record
from afm.runtime.files.scratch import Scratch, publish_text, publishing
from afm_services.store.artifacts.storage import StorageFactory, storage_in
from afm_services.store.database.connection import SQLITE_FILE, Database, now
from afm_services.store.upkeep.copying import (
    Copied,
    ProgressCallback,
    Stored,
    copy_files,
    copy_rows,
    copy_store,
    stored_manifests,
)

_INFO_FILE = "backup.json"
_ATTEMPTS = 3


class _BackupInfo(Record):
    version: Literal[1] = 1
    taken: datetime | None = None
    """Unset until the folder's first backup is whole."""


def back_up(source: Database, source_files: StorageFactory, folder: Path, on_progress: ProgressCallback) -> Copied:
    if not (folder / _INFO_FILE).exists():
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        if any(path.name != "lost+found" for path in folder.iterdir()):
            raise InvalidInput(f"{folder} holds something that is no backup: name an empty folder")
        publish_text(_BackupInfo().model_dump_json(), folder / _INFO_FILE)
    _info_of(folder)
    try:
        with FileLock(folder / "backup.lock", blocking=False), Scratch.under(folder) as scratch:
            return _update_backup(source, source_files, folder, scratch, on_progress)
    except Timeout:
        raise Conflict(f"Another backup is being made in {folder}") from None


def restore(
    folder: Path,
    open_target: Callable[[], Database],
    target_files: StorageFactory,
    scratch: Scratch,
    on_progress: ProgressCallback,
) -> Copied:
    """The folder is only read: an older release's backup is migrated in a copy. A bad one makes no new store."""

    def refuse() -> None:
        raise Corrupt(f"The backup is damaged: {folder / SQLITE_FILE} is empty or missing")

    if not (folder / _INFO_FILE).exists() or not _info_of(folder).taken:
        raise NotFound(f"{folder} holds no finished backup")
    if not (folder / SQLITE_FILE).exists():
        refuse()
    with scratch.folder() as place:
        shutil.copyfile(folder / SQLITE_FILE, place / SQLITE_FILE)  # Without its mode, which may forbid writing.
        with closing(Database(place / SQLITE_FILE, refuse)) as source, closing(open_target()) as target:
            return copy_store(source, storage_in(folder), target, target_files, on_progress)


def _update_backup(
    source: Database, source_files: StorageFactory, folder: Path, scratch: Scratch, on_progress: ProgressCallback
) -> Copied:
    # Most files go before the rows, so that little time passes between the rows and the last of their files.
    early = _listed(source)
    damaged = copy_files(early, source_files, storage_in(folder), on_progress)
    sent = early.keys() - damaged.keys()
    for _ in range(_ATTEMPTS):
        with scratch.folder() as place:
            with closing(Database(place / SQLITE_FILE)) as draft, source.transaction(writes=False) as moment:
                taken, rows, stored = now(), copy_rows(moment, draft, on_progress), stored_manifests(moment)
            late = {key: manifest for key, manifest in stored.items() if key not in sent}
            damaged = copy_files(late, source_files, storage_in(folder), on_progress)
            sent |= late.keys() - damaged.keys()
            if damaged.keys() <= _listed(source).keys():  # Else one was deleted meanwhile, and is not damaged.
                with publishing(folder / SQLITE_FILE) as published:
                    (place / SQLITE_FILE).replace(published)
                publish_text(_BackupInfo(taken=taken).model_dump_json(), folder / _INFO_FILE)
                for old in folder.glob("artifacts/*/*/"):
                    if (old.parent.name, old.name) not in stored:
                        shutil.rmtree(old)
                return Copied.of(stored, damaged, rows)
    raise Conflict("Artifacts were deleted faster than they could be copied: back up when no prune is running")


def _listed(source: Database) -> Stored:
    with source.transaction(writes=False) as db:
        return stored_manifests(db)


def _info_of(folder: Path) -> _BackupInfo:
    try:
        return _BackupInfo.model_validate_json((folder / _INFO_FILE).read_bytes())
    except ValueError:
        raise Conflict(f"{folder / _INFO_FILE} is damaged, or was written by a newer release") from None
