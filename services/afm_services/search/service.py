"""Search over corpora that are kept in the store as artifacts."""

import asyncio
import re
from collections.abc import AsyncIterator

from afm.client.artifacts import Artifacts
from afm.errors import Conflict, InvalidInput
from afm.passages import most_relevant
from afm.ports.search import (
    MAX_DOCUMENT_CHARACTERS,
    Document,
    GetDocumentRequest,
    Hit,
    IndexCorpusRequest,
    IndexCorpusResponse,
    SearchRequest,
    SearchResponse,
)
from afm.ports.store import Kind
from afm.runtime.loading import LoadedCache
from afm_services.search.index import FORMAT_VERSION, CorpusIndex, IndexBuilder

MAX_DOCUMENTS = 100_000_000
_MAX_PASSAGES_OF_A_PAGE = 200
_OPEN_INDEXES = 16
_ARTIFACT_ID = re.compile("[0-9a-f]{64}")


class LocalSearch:
    def __init__(self, artifacts: Artifacts) -> None:
        self._artifacts = artifacts
        self._indexes = LoadedCache(self._open, _OPEN_INDEXES)

    async def search(self, request: SearchRequest) -> SearchResponse:
        return await asyncio.to_thread(_search, await self._index(request.project, request.corpus), request)

    async def get_document(self, request: GetDocumentRequest) -> Document | None:
        """Passages that share a URL are one page."""
        index = await self._index(request.project, request.corpus)
        passages = await asyncio.to_thread(index.pages_at, request.url, _MAX_PASSAGES_OF_A_PAGE)
        if not passages:
            return None
        text = "\n\n".join(passage.text for passage in passages)[:MAX_DOCUMENT_CHARACTERS]
        return Document(url=request.url, title=passages[0].title, text=text)

    async def index_corpus(self, requests: AsyncIterator[IndexCorpusRequest]) -> IndexCorpusResponse:
        first = await anext(requests, IndexCorpusRequest())
        with self._artifacts.scratch.folder() as folder:
            builder = IndexBuilder(folder)
            await asyncio.to_thread(builder.add, first.documents)
            async for request in requests:
                if builder.documents + len(request.documents) > MAX_DOCUMENTS:
                    raise InvalidInput(f"A corpus holds at most {MAX_DOCUMENTS:,} documents")
                await asyncio.to_thread(builder.add, request.documents)
            if not builder.documents:
                raise InvalidInput("The corpus has no documents")
            await asyncio.to_thread(builder.finish)
            labels = {"format": FORMAT_VERSION, "documents": str(builder.documents)}
            artifacts = self._artifacts.of_project(first.project)
            artifact = await artifacts.put(folder, Kind.CORPUS, name=first.corpus, labels=labels)
        return IndexCorpusResponse(artifact=artifact, documents=builder.documents)

    async def _index(self, project: str, corpus: str) -> CorpusIndex:
        """A name is looked up each time, so a corpus that is filled again is searched at once."""
        if not _ARTIFACT_ID.fullmatch(corpus):
            corpus = (await self._artifacts.of_project(project).describe(Kind.CORPUS, corpus)).id
        return await self._indexes.get(project, corpus)

    async def _open(self, project: str, artifact_id: str) -> CorpusIndex:
        artifacts = self._artifacts.of_project(project)
        if (await artifacts.describe(Kind.CORPUS, artifact_id)).manifest.labels.get("format") != FORMAT_VERSION:
            raise Conflict(f"Corpus {artifact_id} has an index format that this release does not read")
        return CorpusIndex(await artifacts.fetch(Kind.CORPUS, artifact_id))


def _search(index: CorpusIndex, request: SearchRequest) -> SearchResponse:
    hits = (
        Hit(
            url=document.url,
            title=document.title,
            snippet=most_relevant(document.text, request.query, request.snippet_characters),
            score=score,
        )
        for score, document in index.search(request.query, request.limit)
    )
    return SearchResponse(hits=tuple(hits))
