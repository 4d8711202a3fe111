"""The crawl service: fetches pages as text, and may summarise them."""

from enum import StrEnum
from typing import Protocol

from pydantic import Field

from afm.core.records import Label, Record
from afm.core.upstream import UpstreamRequest
from afm.ports.search import Query, Url

MAX_URLS = 10
MAX_PAGE_CHARACTERS = 200_000
MAX_INTENT_CHARACTERS = 4000


class Summary(StrEnum):
    EACH = "each"
    JOINT = "joint"
    NONE = "none"


class Summariser(Record):
    url: Url
    model: Label = ""
    key: str = Field(default="", pattern=r"^[!-~]*$", max_length=4096, repr=False)


class CrawlRequest(UpstreamRequest):
    corpus: Label = ""
    urls: tuple[Url, ...] = Field(min_length=1, max_length=MAX_URLS)
    query: Query = ""
    max_characters: int = Field(default=4000, ge=1, le=MAX_PAGE_CHARACTERS)
    summary: Summary = Summary.EACH
    intent: str = Field(default="", max_length=MAX_INTENT_CHARACTERS)
    summariser: Summariser | None = None


class Page(Record):
    url: str
    title: str = ""
    text: str = ""
    error: str = ""


class CrawlResponse(Record):
    pages: tuple[Page, ...] = ()
    summary: str = ""


class Crawl(Protocol):
    async def crawl(self, request: CrawlRequest) -> CrawlResponse: ...
