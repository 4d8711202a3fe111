"""Artifacts as folders and records on this machine."""

import asyncio
from collections.abc import AsyncIterator, Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from afm.ports.store import (
    Artifact,
    DownloadArtifactRequest,
    GetArtifactRequest,
    Kind,
    Manifest,
    Store,
    UploadArtifactRequest,
)
from afm.records import DEFAULT_PROJECT, Record, RecordT
from afm.runtime.scratch import Scratch, publish_folder
from afm.runtime.transfer import describe_files, read_chunks, write_chunks

RECORD_FILE = "record.json"


@dataclass(frozen=True)
class Artifacts:
    store: Store
    scratch: Scratch
    cache: Path
    project: str = DEFAULT_PROJECT

    def of_project(self, project: str) -> "Artifacts":
        return replace(self, project=project)

    async def put(
        self,
        folder: Path,
        kind: Kind,
        *,
        name: str = "",
        parents: Iterable[str] = (),
        labels: Mapping[str, str] | None = None,
    ) -> str:
        """Stores a folder and returns its id. Blank parents are passed over."""
        files = await asyncio.to_thread(describe_files, folder)
        known_parents = tuple(dict.fromkeys(filter(None, parents)))
        manifest = Manifest(kind=kind.value, files=files, parents=known_parents, labels=dict(labels or {}))

        async def parts() -> AsyncIterator[UploadArtifactRequest]:
            yield UploadArtifactRequest(project=self.project, manifest=manifest, name=name)
            async for chunk in read_chunks(folder, manifest):
                yield UploadArtifactRequest(project=self.project, chunk=chunk)

        return (await self.store.upload_artifact(parts())).id

    async def describe(self, kind: Kind, reference: str) -> Artifact:
        return await self.store.get_artifact(GetArtifactRequest(project=self.project, kind=kind, reference=reference))

    async def fetch(self, kind: Kind, reference: str) -> Path:
        """A local copy, checked when it was made. Others share it, so leave it as it is."""
        artifact = await self.describe(kind, reference)
        copy = self.cache / self.project / artifact.id
        if not copy.is_dir():
            with self.scratch.folder() as folder:
                chunks = self.store.download_artifact(DownloadArtifactRequest(project=self.project, id=artifact.id))
                await write_chunks(chunks, artifact.manifest, folder)
                await asyncio.to_thread(publish_folder, folder, copy)
        return copy

    async def put_record(
        self,
        record: Record,
        kind: Kind,
        *,
        name: str = "",
        parents: Iterable[str] = (),
        labels: Mapping[str, str] | None = None,
    ) -> str:
        with self.scratch.folder() as folder:
            (folder / RECORD_FILE).write_text(record.model_dump_json(), encoding="utf-8")
            return await self.put(folder, kind, name=name, parents=parents, labels=labels)

    async def get_record(self, record_type: type[RecordT], kind: Kind, reference: str) -> RecordT:
        return record_type.model_validate_json((await self.fetch(kind, reference) / RECORD_FILE).read_bytes())
