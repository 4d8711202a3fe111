"""Finds damage in an artifact's stored files, within the time that a call may take."""

import hashlib
import logging
import time
from concurrent.futures import ThreadPoolExecutor

from afm.ports.store import ArtifactFile
from afm.runtime.files.transfer import ArtifactStorage

READING_SECONDS = 30
_FILES_AT_ONCE = 8

logger = logging.getLogger(__name__)


def find_damage(storage: ArtifactStorage) -> str:
    """The first problem, or blank. Every size is checked, and checksums from the smallest file up while time lasts."""
    files, held = sorted(storage.manifest.files, key=lambda file: file.size), storage.held()
    for file in files:
        if held.get(file.name) != file.size:
            return f"{file.name} is missing, or is not its {file.size:,} bytes long"
    deadline = time.monotonic() + READING_SECONDS

    def matches(file: ArtifactFile) -> bool | None:
        digest = hashlib.sha256()
        for data in storage.read(file, 0):
            if time.monotonic() > deadline:
                return None
            digest.update(data)
        return digest.hexdigest() == file.sha256

    with ThreadPoolExecutor(_FILES_AT_ONCE) as pool:
        results = list(pool.map(matches, files))
    if False in results:
        return f"{files[results.index(False)].name} does not match its checksum"
    if unread := results.count(None):
        logger.warning("%d files of artifact %s were checked by their size alone", unread, storage.manifest.artifact_id)
    return ""
