"""The /crawl_page route, which reads and summarises pages."""

from typing import Literal

from pydantic import Field

from afm.core.records import validated
from afm.ports.crawl import MAX_INTENT_CHARACTERS, MAX_PAGE_CHARACTERS, MAX_URLS, CrawlRequest, Page, Summary
from afm.ports.search import MAX_QUERY_CHARACTERS, Url
from afm_services.gateway.endpoints import RequestBody, RouteContext, with_envelope

_SUMMARIES = {"page": Summary.EACH, "once": Summary.JOINT, "none": Summary.NONE}
_SUMMARY_CHARACTERS = 6000


class CrawlBody(RequestBody):
    urls: list[Url] = Field(min_length=1, max_length=MAX_URLS)
    web_search_query: str | None = None
    think_content: str | None = None
    task: str | None = None
    summary_type: Literal["page", "once", "none"] = "page"
    api_url: str | None = None
    api_key: str | None = Field(default=None, repr=False)
    model: str | None = None


async def crawl_page(body: CrawlBody, endpoints: RouteContext) -> object:
    summary = _SUMMARIES[body.summary_type]
    summariser = {"url": body.api_url, "model": body.model or "", "key": (body.api_key or "").strip()}
    half = MAX_INTENT_CHARACTERS // 2 - 1
    fields = {
        "corpus": endpoints.settings.gateway_corpus,
        "urls": body.urls,
        "query": (body.web_search_query or body.task or "")[:MAX_QUERY_CHARACTERS],
        "intent": f"{(body.task or '')[:half]}\n{(body.think_content or '')[-half:]}".strip(),
        "summary": summary,
        "max_characters": MAX_PAGE_CHARACTERS if summary is Summary.NONE else _SUMMARY_CHARACTERS,
        "summariser": summariser if body.api_url else None,
    }
    return await with_envelope(_observe(validated(CrawlRequest, {**endpoints.scope, **fields}), endpoints))


async def _observe(request: CrawlRequest, endpoints: RouteContext) -> str:
    """A page that cannot be read keeps its number."""
    result = await endpoints.services.crawl.crawl(request)
    entries = [_entry(number, page) for number, page in enumerate(result.pages, 1) if page.text or page.error]
    return "\n\n".join(filter(None, [result.summary, *entries]))


def _entry(number: int, page: Page) -> str:
    return f"Page {number} [{page.url}] Summary:\n{page.text or f'[Page content not accessible: {page.error}]'}"
