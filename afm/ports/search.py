from collections.abc import AsyncIterator
from typing import Annotated, Protocol

from pydantic import Field

from afm.records import DEFAULT_CORPUS, Digest, Label, Name, Record, Request

MAX_DOCUMENT_CHARACTERS = 4_000_000

Url = Annotated[str, Field(min_length=1, max_length=4096)]
Query = Annotated[str, Field(max_length=2000)]


class Document(Record):
    url: Url
    title: str = Field(default="", max_length=4096)
    text: str = Field(default="", max_length=MAX_DOCUMENT_CHARACTERS)


class Hit(Record):
    url: str
    title: str = ""
    snippet: str = ""
    score: float = 0.0


class SearchRequest(Request):
    run: Label = ""
    corpus: Label = DEFAULT_CORPUS
    query: Annotated[Query, Field(pattern=r"\S")]
    limit: int = Field(default=5, ge=1, le=100)
    snippet_characters: int = Field(default=400, ge=1, le=20_000)


class SearchResponse(Record):
    hits: tuple[Hit, ...] = ()


class GetDocumentRequest(Request):
    corpus: Label = DEFAULT_CORPUS
    url: Url


class IndexCorpusRequest(Request):
    corpus: Name = DEFAULT_CORPUS
    documents: tuple[Document, ...] = ()


class IndexCorpusResponse(Record):
    artifact: Digest
    documents: int


class Search(Protocol):
    async def search(self, request: SearchRequest) -> SearchResponse: ...

    async def get_document(self, request: GetDocumentRequest) -> Document | None: ...

    async def index_corpus(self, requests: AsyncIterator[IndexCorpusRequest]) -> IndexCorpusResponse: ...
