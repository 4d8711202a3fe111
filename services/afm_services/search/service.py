"""The search service's RPCs: searches a corpus or the web, and indexes corpora."""

from collections.abc import AsyncIterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

from afm.client.artifacts import ArtifactClient
from afm.core.concurrency import in_thread
from afm.core.records import WEB
from afm.core.trajectory import Hit
from afm.ports import search as port
from afm.text.passages import most_relevant
from afm_services.search.corpora import Corpora, Corpus
from afm_services.search.fusion import CANDIDATES, fuse
from afm_services.search.web import WebSearch
from afm_services.upstream.caller import UpstreamClients

_MAX_PASSAGES_OF_A_PAGE = 200
_THREADS = 4


class SearchService:
    def __init__(self, artifacts: ArtifactClient, upstream: UpstreamClients) -> None:
        self._corpora = Corpora(artifacts, upstream.settings)
        self._web = WebSearch(upstream)
        # Of its own, so that long searches leave the loop's threads to the other services in the process.
        self._threads = ThreadPoolExecutor(_THREADS, "search")

    async def search(self, request: port.SearchRequest) -> port.SearchResponse:
        if request.corpus == WEB:
            return await self._web.search(request)
        corpus = await self._corpora.named(request.project, request.corpus)
        retrieval = request.retrieval or (port.Retrieval.HYBRID if corpus.embedding_model else port.Retrieval.BM25)
        if retrieval is port.Retrieval.BM25:
            return await in_thread(
                lambda: _hits(corpus, corpus.words.best(request.query, request.limit), request), threads=self._threads
            )
        vectors = await self._corpora.vectors_of(request.project, corpus)
        ranking = await vectors.best(request.query, CANDIDATES)
        if retrieval is port.Retrieval.HYBRID:
            ranking = fuse(
                await in_thread(corpus.words.best, request.query, CANDIDATES, threads=self._threads), ranking
            )
        return await in_thread(_hits, corpus, ranking, request, threads=self._threads)

    async def get_document(self, request: port.GetDocumentRequest) -> port.Document | None:
        corpus = await self._corpora.named(request.project, request.corpus)
        return await in_thread(_page_at, corpus, request.url, threads=self._threads)

    def index_corpus(self, requests: AsyncIterator[port.IndexCorpusRequest]) -> AsyncIterator[port.IndexCorpusResponse]:
        return self._corpora.build(requests)

    async def describe_web_search(self, request: port.DescribeWebSearchRequest) -> port.DescribeWebSearchResponse:
        return self._web.describe()


def _page_at(corpus: Corpus, url: str) -> port.Document | None:
    """Passages that share a URL are one page."""
    passages = corpus.words.passages_at(url, _MAX_PASSAGES_OF_A_PAGE)
    if not (first := next(passages, None)):
        return None
    text = first.text
    while len(text) < port.MAX_DOCUMENT_CHARACTERS and (passage := next(passages, None)):
        text += f"\n\n{passage.text}"
    return first.model_copy(update={"text": text[: port.MAX_DOCUMENT_CHARACTERS]})


def _hits(corpus: Corpus, ranking: Mapping[int, float], request: port.SearchRequest) -> port.SearchResponse:
    hits = []
    for number, score in islice(ranking.items(), request.limit):
        document = corpus.words.document(number)
        snippet = most_relevant(document.text, request.query, request.snippet_characters)
        hits.append(Hit(url=document.url, title=document.title, snippet=snippet, score=score, id=document.id))
    return port.SearchResponse(hits=tuple(hits))
