"""An artifact's files as a plain folder. They gather in a draft folder, which gets the real name by one rename."""

import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock

from afm.core.errors import Exhausted, Outage, is_full_disk
from afm.ports.store import ArtifactFile, Manifest
from afm.runtime.files.scratch import publish_folder
from afm.runtime.files.transfer import CHUNK_BYTES, ChecksumMismatch


class FolderStorage:
    """One writer at a time: others wait, and then find the files there."""

    def __init__(self, manifest: Manifest, folder: Path) -> None:
        self.manifest = manifest
        self._folder = folder
        self._draft = folder.parent / f".{folder.name}.draft"

    def held(self) -> dict[str, int]:
        held = {}
        for file in self.manifest.files:
            if _size_of(self._folder / file.name) == file.size:
                held[file.name] = file.size
            elif (size := _size_of(self._draft / file.name)) is not None:
                held[file.name] = min(size, file.size)
        return held

    @contextmanager
    def receiving(self) -> Iterator[None]:
        lock = self._draft.with_suffix(".lock")
        try:
            self._folder.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(lock):
                try:
                    self._draft.mkdir(exist_ok=True)
                    for file in self.manifest.files:  # An old draft must not replace a file that is whole.
                        if _size_of(self._folder / file.name) == file.size:
                            (self._draft / file.name).unlink(missing_ok=True)
                    yield
                    publish_folder(self._draft, self._folder)
                finally:
                    with suppress(OSError):
                        self._draft.rmdir()
                    lock.unlink(missing_ok=True)
        except OSError as error:
            if not is_full_disk(error):
                raise
            shutil.rmtree(self._draft, ignore_errors=True)
            raise Exhausted(f"The disk is full: free some space for {self._folder.parent}") from None

    def write(self, file: ArtifactFile, offset: int, pieces: Iterable[bytes]) -> None:
        path = self._draft / file.name
        if offset > (_size_of(path) or 0):
            raise Outage(f"The start of {file.name} is no longer here: ask for the progress again")
        try:
            with path.open("ab") as written:
                written.truncate(offset)
                written.writelines(pieces)
        except ChecksumMismatch:
            path.unlink()
            raise

    def read(self, file: ArtifactFile, offset: int) -> Iterator[bytes]:
        with suppress(FileNotFoundError), self._path_of(file).open("rb") as stored:
            stored.seek(offset)
            while data := stored.read(CHUNK_BYTES):
                yield data

    def drop(self, file: ArtifactFile) -> None:
        self._path_of(file).unlink(missing_ok=True)

    def clear(self) -> None:
        for folder in (self._draft, self._folder):
            with suppress(FileNotFoundError):
                shutil.rmtree(folder)

    def _path_of(self, file: ArtifactFile) -> Path:
        published, draft = self._folder / file.name, self._draft / file.name
        return draft if _size_of(published) != file.size and _size_of(draft) == file.size else published


def _size_of(path: Path) -> int | None:
    try:
        return path.stat().st_size
    except FileNotFoundError:
        return None
