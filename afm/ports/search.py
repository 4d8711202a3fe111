"""The search service: indexes a corpus, and searches it or the web."""

from collections.abc import AsyncIterator
from enum import StrEnum
from typing import Annotated, Literal, Protocol

from pydantic import AfterValidator, Field

from afm.core.records import DEFAULT_CORPUS, WEB, Label, Name, Record, Request
from afm.core.trajectory import Hit
from afm.core.upstream import UpstreamRequest

MAX_DOCUMENT_CHARACTERS = 4_000_000
MAX_QUERY_CHARACTERS = 2000
MAX_SNIPPET_CHARACTERS = 20_000
MAX_HITS = 100

Url = Annotated[str, Field(min_length=1, max_length=4096)]
Query = Annotated[str, Field(max_length=MAX_QUERY_CHARACTERS)]
Stemmer = Literal[
    "none", "arabic", "danish", "dutch", "english", "finnish", "french", "german", "greek", "hungarian", "italian",
    "norwegian", "portuguese", "romanian", "russian", "spanish", "swedish", "tamil", "turkish",
]  # fmt: skip


class Retrieval(StrEnum):
    BM25 = "bm25"
    DENSE = "dense"
    HYBRID = "hybrid"


class Document(Record):
    url: Url
    title: str = Field(default="", max_length=4096)
    text: str = Field(default="", max_length=MAX_DOCUMENT_CHARACTERS)
    id: Label = ""


class SearchRequest(UpstreamRequest):
    corpus: Label = DEFAULT_CORPUS
    query: Annotated[Query, Field(pattern=r"\S")]
    limit: int = Field(default=5, ge=1, le=MAX_HITS)
    snippet_characters: int = Field(default=400, ge=1, le=MAX_SNIPPET_CHARACTERS)
    retrieval: Retrieval | None = None


class SearchResponse(Record):
    hits: tuple[Hit, ...] = ()


class GetDocumentRequest(Request):
    corpus: Label = DEFAULT_CORPUS
    url: Url


def _is_local(corpus: str) -> str:
    if corpus == WEB:
        raise ValueError(f"{WEB!r} stands for the web: give the corpus another name")
    return corpus


class IndexCorpusRequest(Request):
    corpus: Annotated[Name, AfterValidator(_is_local)] = DEFAULT_CORPUS
    documents: tuple[Document, ...] = ()
    stemmer: Stemmer = "english"
    dense: bool = False


class IndexCorpusResponse(Record):
    artifact: str = ""
    documents: int = 0


class DescribeWebSearchRequest(Record):
    pass


class DescribeWebSearchResponse(Record):
    providers: tuple[str, ...] = ()
    searches: int = 0
    cache_hits: int = 0
    replays: bool = False


class Search(Protocol):
    async def search(self, request: SearchRequest) -> SearchResponse: ...

    async def get_document(self, request: GetDocumentRequest) -> Document | None: ...

    def index_corpus(self, requests: AsyncIterator[IndexCorpusRequest]) -> AsyncIterator[IndexCorpusResponse]: ...

    async def describe_web_search(self, request: DescribeWebSearchRequest) -> DescribeWebSearchResponse: ...
