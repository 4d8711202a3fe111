"""The crawl service's RPC: reads each URL from a corpus or the web, and summarises it if asked."""

from afm.core.concurrency import gather_or_cancel
from afm.core.errors import NotFound
from afm.core.records import DEFAULT_CORPUS, WEB
from afm.ports.crawl import CrawlRequest, CrawlResponse, Page, Summary
from afm.ports.search import GetDocumentRequest, Search
from afm_services.crawl.address_guard import AddressGuard
from afm_services.crawl.summaries import PageSummariser
from afm_services.crawl.web import WebPages
from afm_services.upstream.caller import UpstreamCaller, UpstreamClients

_RECORDED_BY = {"urls", "query", "intent", "summary", "max_characters"}


class CrawlService:
    def __init__(self, search: Search, upstream: UpstreamClients, address_guard: AddressGuard | None = None) -> None:
        self._search = search
        self._upstream = upstream
        self._web = WebPages(upstream, address_guard or AddressGuard())
        self._summaries = PageSummariser(upstream)

    async def crawl(self, request: CrawlRequest) -> CrawlResponse:
        caller = self._upstream.caller_of(request)
        # A corpus's id is left out: indexing the same documents again gives another.
        call = ("crawl", request.corpus == WEB, request.model_dump(mode="json", include=_RECORDED_BY))
        return await caller.recorded(CrawlResponse, call, lambda: self._crawl(request, caller))

    async def aclose(self) -> None:
        await self._web.aclose()

    async def _crawl(self, request: CrawlRequest, caller: UpstreamCaller) -> CrawlResponse:
        pages = await gather_or_cancel(self._page(url, request, caller) for url in request.urls)
        if request.summary is not Summary.JOINT:
            return CrawlResponse(pages=tuple(pages))
        readable = [page for page in pages if not page.error]
        summary = await self._summaries.of(readable, request, caller) if readable else ""
        return CrawlResponse(pages=tuple(page.model_copy(update={"text": ""}) for page in pages), summary=summary)

    async def _page(self, url: str, request: CrawlRequest, caller: UpstreamCaller) -> Page:
        page = (await self._whole_page(url, request, caller)).model_copy(update={"url": url})
        if page.error or request.summary is Summary.JOINT:
            return page
        if request.summary is Summary.NONE:
            return page.model_copy(update={"text": page.text[: request.max_characters]})
        return page.model_copy(update={"text": await self._summaries.of([page], request, caller)})

    async def _whole_page(self, url: str, request: CrawlRequest, caller: UpstreamCaller) -> Page:
        if request.corpus != WEB:
            wanted = GetDocumentRequest(project=request.project, corpus=request.corpus or DEFAULT_CORPUS, url=url)
            try:
                if document := await self._search.get_document(wanted):
                    return Page(url=url, title=document.title, text=document.text)
            except NotFound:
                if request.corpus:
                    raise
            if request.corpus:
                return Page(url=url, error="There is no page at this URL.")
        return await self._web.read(url, caller)
