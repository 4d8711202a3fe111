"""Artifacts' files, as plain folders that other programs can read."""

import asyncio
from collections.abc import AsyncIterator
from pathlib import Path

from afm.ports.store import FileChunk, Manifest
from afm.runtime.scratch import Scratch, publish_folder
from afm.runtime.transfer import read_chunks, write_chunks


class ArtifactFolders:
    def __init__(self, root: Path, scratch: Scratch) -> None:
        self._root = root
        self._scratch = scratch

    async def write(self, project: str, manifest: Manifest, chunks: AsyncIterator[FileChunk]) -> None:
        with self._scratch.folder() as folder:
            await write_chunks(chunks, manifest, folder)
            await asyncio.to_thread(publish_folder, folder, self._root / project / manifest.artifact_id)

    def read(self, project: str, manifest: Manifest) -> AsyncIterator[FileChunk]:
        return read_chunks(self._root / project / manifest.artifact_id, manifest)
