"""Reads the pages of a local corpus. It opens no connection to the URLs it is given."""

import asyncio

from afm.concurrency import gather_or_cancel
from afm.passages import most_relevant
from afm.ports.crawl import CrawlRequest, CrawlResponse, Page
from afm.ports.search import GetDocumentRequest, Search


class CorpusCrawl:
    def __init__(self, search: Search) -> None:
        self._search = search

    async def crawl(self, request: CrawlRequest) -> CrawlResponse:
        return CrawlResponse(pages=tuple(await gather_or_cancel(self._read(url, request) for url in request.urls)))

    async def _read(self, url: str, request: CrawlRequest) -> Page:
        wanted = GetDocumentRequest(project=request.project, corpus=request.corpus, url=url)
        document = await self._search.get_document(wanted)
        if document is None:
            return Page(url=url, error="There is no page at this URL.")
        text = await asyncio.to_thread(most_relevant, document.text, request.query, request.max_characters)
        return Page(url=url, title=document.title, text=text)
