"""An artifact's files as a stream of chunks, in constant memory and checked against its manifest."""

import asyncio
import hashlib
from collections.abc import AsyncIterator
from pathlib import Path

from afm.errors import Corrupt
from afm.ports.store import ArtifactFile, FileChunk, Manifest

CHUNK_BYTES = 2**20


def describe_files(folder: Path) -> tuple[ArtifactFile, ...]:
    return tuple(
        ArtifactFile(name=path.name, size=path.stat().st_size, sha256=sha256_of(path))
        for path in sorted(folder.iterdir())
    )


def sha256_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


async def read_chunks(folder: Path, manifest: Manifest) -> AsyncIterator[FileChunk]:
    for entry in manifest.files:
        if not (folder / entry.name).is_file():
            raise Corrupt(f"Artifact {manifest.artifact_id} has lost its file {entry.name}")
        with (folder / entry.name).open("rb") as file:
            while data := await asyncio.to_thread(file.read, CHUNK_BYTES):
                yield FileChunk(name=entry.name, data=data)


async def write_chunks(chunks: AsyncIterator[FileChunk], manifest: Manifest, folder: Path) -> None:
    """Returns only if the folder then holds exactly what the manifest lists."""
    room = {entry.name: entry.size for entry in manifest.files}
    digests = {name: hashlib.sha256() for name in room}
    for name in room:
        (folder / name).touch()

    def append(chunk: FileChunk) -> None:
        digests[chunk.name].update(chunk.data)
        with (folder / chunk.name).open("ab") as file:
            file.write(chunk.data)

    async for chunk in chunks:
        if len(chunk.data) > room.get(chunk.name, -1):
            raise Corrupt(f"Artifact {manifest.artifact_id} has more data for {chunk.name} than its manifest lists")
        room[chunk.name] -= len(chunk.data)
        await asyncio.to_thread(append, chunk)
    for entry in manifest.files:
        if digests[entry.name].hexdigest() != entry.sha256:
            raise Corrupt(f"The file {entry.name} of artifact {manifest.artifact_id} does not match its checksum")
