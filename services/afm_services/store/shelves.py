"""Where artifacts' files are kept: in a bucket if one is set, and else in the home."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from afm.ports.store import Manifest
from afm.runtime.extras import require_extra
from afm.runtime.folder_shelf import FolderShelf
from afm.runtime.settings import Settings
from afm.runtime.transfer import Shelf

if TYPE_CHECKING:
    from afm_services.store.bucket import Bucket

Shelves = Callable[[str, Manifest], Shelf]
"""The shelf of a project's artifact."""


def open_shelves(settings: Settings) -> Shelves:
    if settings.s3_url is None:
        return shelves_in(settings.home)
    return _bucket_of(settings).shelf


def holds_artifacts(settings: Settings) -> bool:
    if settings.s3_url is None:
        return any(settings.home.glob("artifacts/*/[!.]*/*"))
    return _bucket_of(settings).holds_artifacts()


def shelves_in(home: Path) -> Shelves:
    return lambda project, manifest: FolderShelf(manifest, home / "artifacts" / project / manifest.artifact_id)


def _bucket_of(settings: Settings) -> "Bucket":
    require_extra("cluster")
    from afm_services.store.bucket import Bucket

    return Bucket(settings)
