"""Web search through whichever providers are set, each page of results paid for once."""

from functools import partial

from afm.core.errors import Conflict, RetriesExhausted
from afm.core.offload import offloaded
from afm.core.trajectory import Hit
from afm.ports.search import MAX_HITS, DescribeWebSearchResponse, SearchRequest, SearchResponse
from afm.text.passages import most_relevant
from afm_services.search.providers import PAGE_SIZE, WebQuery, provider_named
from afm_services.upstream.caller import UpstreamClients
from afm_services.upstream.providers import ProviderChain

_EMPTY_SECONDS = 300  # No results may be a provider's hiccup that it does not admit.


class WebSearch:
    def __init__(self, upstream: UpstreamClients) -> None:
        self._upstream = upstream
        self._names = upstream.settings.search_order
        self._providers = ProviderChain([provider_named(name, upstream) for name in self._names], upstream.settings)
        self._searches = self._cache_hits = 0

    async def search(self, request: SearchRequest) -> SearchResponse:
        caller = self._upstream.caller_of(request)
        text, most_pages = " ".join(request.query.split()), -(-request.limit // PAGE_SIZE)
        fetched = False

        async def fetch(page: int) -> SearchResponse:
            nonlocal fetched
            fetched = True
            if not self._names:
                raise Conflict("No web search provider is set: set AFM_SERPER_KEYS, AFM_BRAVE_KEYS or AFM_SEARXNG_URL")
            return await self._providers.ask(WebQuery(text, page), caller)

        async def gather_pages() -> SearchResponse:
            """Each is charged, retried and cached by itself, so a page that fails wastes none of the others."""
            hits: dict[str, Hit] = {}
            for page in range(1, most_pages + 1):
                call = ("search", text, "page", page)
                found = await caller.cached(SearchResponse, call, partial(fetch, page), _cache_seconds)
                hits |= (new := {hit.url: hit for hit in found.hits if hit.url not in hits})
                if not new or len(hits) >= most_pages * PAGE_SIZE:
                    break
            return SearchResponse(hits=tuple(hits.values())[: most_pages * PAGE_SIZE])

        self._searches += 1
        try:
            found = await caller.recorded(SearchResponse, ("search", text, most_pages * PAGE_SIZE), gather_pages)
        except RetriesExhausted:
            if not caller.terms.replay or most_pages == 1:
                raise
            # Older recordings hold every search for over ten results as one for the most.
            found = await caller.recorded(SearchResponse, ("search", text, MAX_HITS), gather_pages)
        hits = found.hits[: request.limit]
        self._cache_hits += not fetched
        characters = sum(len(hit.snippet) for hit in hits)
        return await offloaded(characters, _with_short_snippets, hits, text, request.snippet_characters)

    def describe(self) -> DescribeWebSearchResponse:
        return DescribeWebSearchResponse(
            providers=self._names,
            searches=self._searches,
            cache_hits=self._cache_hits,
            replays=bool(self._upstream.settings.replay),
        )


def _with_short_snippets(hits: tuple[Hit, ...], query: str, characters: int) -> SearchResponse:
    short = (hit.model_copy(update={"snippet": most_relevant(hit.snippet, query, characters)}) for hit in hits)
    return SearchResponse(hits=tuple(short))


def _cache_seconds(found: SearchResponse) -> float:
    return float("inf") if found.hits else _EMPTY_SECONDS
