from typing import Protocol

from pydantic import Field

from afm.ports.search import Query, Url
from afm.records import DEFAULT_CORPUS, Label, Record, Request


class CrawlRequest(Request):
    run: Label = ""
    corpus: Label = DEFAULT_CORPUS
    urls: tuple[Url, ...] = Field(min_length=1, max_length=10)
    query: Query = ""
    max_characters: int = Field(default=4000, ge=1, le=200_000)


class Page(Record):
    url: str
    title: str = ""
    text: str = ""
    error: str = ""


class CrawlResponse(Record):
    pages: tuple[Page, ...] = ()


class Crawl(Protocol):
    async def crawl(self, request: CrawlRequest) -> CrawlResponse: ...
