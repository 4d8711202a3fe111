"""Reads a project's artifacts straight from the store. No copy is kept, so the store decides on every request."""

from dataclasses import dataclass
from typing import Any

from pydantic_core import from_json

from afm.client.artifacts import RECORD_FILE
from afm.client.paging import pages_of
from afm.core.errors import Conflict, NotFound
from afm.ports.store import (
    MAX_BATCH,
    Artifact,
    DownloadArtifactRequest,
    GetArtifactRequest,
    Kind,
    ListArtifactsRequest,
    Store,
)
from afm_services.gateway.endpoints import RouteContext

MAX_ARTIFACTS = 50_000
MAX_FILE_BYTES = 64 * 2**20


@dataclass(frozen=True)
class ArtifactReader:
    store: Store
    project: str

    @classmethod
    def of(cls, endpoints: RouteContext) -> "ArtifactReader":
        return cls(endpoints.services.store, endpoints.project)

    async def find(self, kind: Kind, reference: str) -> Artifact:
        return await self.store.get_artifact(GetArtifactRequest(project=self.project, kind=kind, reference=reference))

    async def every(self, kind: Kind) -> list[Artifact]:
        """Oldest first."""
        found: list[Artifact] = []
        request = ListArtifactsRequest(project=self.project, kind=kind, page_size=MAX_BATCH)
        async for page in pages_of(self.store.list_artifacts, request):
            found += page.artifacts
            if len(found) > MAX_ARTIFACTS:
                remedy = "`afm store prune` removes old ones"
                raise Conflict(f"There are over {MAX_ARTIFACTS:,} artifacts of kind {kind}: {remedy}")
        return found

    async def named(self, kind: Kind) -> dict[str, Artifact]:
        return {name: artifact for artifact in await self.every(kind) for name in artifact.names}

    async def file(self, artifact: Artifact, name: str) -> bytes:
        """The store is told that the other files are here already, so it sends this one alone."""
        others = {file.name: file.size for file in artifact.manifest.files}
        if name not in others:
            raise NotFound(f"The artifact {artifact.id} has no file {name}")
        if others.pop(name) > MAX_FILE_BYTES:
            raise Conflict(f"The file {name} of artifact {artifact.id} is over {MAX_FILE_BYTES // 2**20} MiB")
        request = DownloadArtifactRequest(project=self.project, id=artifact.id, offsets=others)
        return b"".join([chunk.data async for chunk in self.store.download_artifact(request)])

    async def record(self, artifact: Artifact, name: str = RECORD_FILE) -> Any:
        """As plain JSON, since most records' classes belong to the trainers."""
        return from_json(await self.file(artifact, name))
