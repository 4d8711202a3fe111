"""Web search through whichever providers are set, each query paid for once."""

from afm.errors import Conflict
from afm.passages import most_relevant
from afm.ports.search import MAX_HITS, DescribeWebSearchResponse, SearchRequest, SearchResponse
from afm_services.search.providers import PAGE_SIZE, WebQuery, provider_named
from afm_services.upstream.caller import Outside
from afm_services.upstream.providers import Providers

_EMPTY_SECONDS = 300  # No results may be a provider's hiccup that it does not admit.


class WebSearch:
    def __init__(self, outside: Outside) -> None:
        self._outside = outside
        self._names = outside.settings.search_order
        self._providers = Providers([provider_named(name, outside) for name in self._names], outside.settings)
        self._searches = self._cache_hits = 0

    async def search(self, request: SearchRequest) -> SearchResponse:
        caller = self._outside.caller_of(request)
        # Providers charge by the page, so requests for fewer results share one call.
        query = WebQuery(" ".join(request.query.split()), PAGE_SIZE if request.limit <= PAGE_SIZE else MAX_HITS)
        call = ("search", query.text, query.count)
        fetched = False

        async def fetch() -> SearchResponse:
            nonlocal fetched
            fetched = True
            if not self._names:
                raise Conflict("No web search provider is set: set AFM_SERPER_KEYS, AFM_BRAVE_KEYS or AFM_SEARXNG_URL")
            return await self._providers.ask(query, caller)

        self._searches += 1
        found = await caller.recorded(
            SearchResponse, call, lambda: caller.cached(SearchResponse, call, fetch, _how_long_to_keep)
        )
        self._cache_hits += not fetched
        hits = (
            hit.model_copy(update={"snippet": most_relevant(hit.snippet, query.text, request.snippet_characters)})
            for hit in found.hits[: request.limit]
        )
        return SearchResponse(hits=tuple(hits))

    def describe(self) -> DescribeWebSearchResponse:
        return DescribeWebSearchResponse(
            providers=self._names,
            searches=self._searches,
            cache_hits=self._cache_hits,
            replays=bool(self._outside.settings.replay),
        )


def _how_long_to_keep(found: SearchResponse) -> float:
    return float("inf") if found.hits else _EMPTY_SECONDS
