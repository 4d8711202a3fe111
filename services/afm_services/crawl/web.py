"""A web page's main text, from the cache or from the first reader that works."""

import socket
from contextlib import suppress

import aiohttp
from yarl import URL

from afm.ports.crawl import Page
from afm.runtime.processes.pool import ProcessPool
from afm_services.crawl.address_guard import NOT_PUBLIC, AddressGuard, is_allowed
from afm_services.crawl.direct import DirectReader, PageRequest
from afm_services.crawl.fetching import Fetcher, Unreadable, web_url
from afm_services.crawl.jina import JinaReader
from afm_services.upstream.caller import UpstreamCaller, UpstreamClients
from afm_services.upstream.providers import Provider, ProviderChain

_MAX_WAITING_PAGES = 20_000  # The fetcher has its own limit, which a page does not count against while it waits.


class WebPages:
    def __init__(self, upstream: UpstreamClients, address_guard: AddressGuard) -> None:
        self._settings = settings = upstream.settings
        self._address_guard = address_guard
        self._fetcher = Fetcher(settings, address_guard)
        self._parsers = ProcessPool(settings.workers)
        readers: dict[str, Provider[PageRequest, Page]] = {
            "direct": DirectReader(self._fetcher, self._parsers, settings),
            "jina": JinaReader(upstream),
        }
        concurrency = {"direct": _MAX_WAITING_PAGES}
        self._public = ProviderChain([readers[name] for name in settings.crawl_order], settings, concurrency)
        self._internal = ProviderChain([readers["direct"]], settings, concurrency)

    async def read(self, text: str, caller: UpstreamCaller) -> Page:
        try:
            url = web_url(text)
            # With the allow-list in the key, taking a host off it also closes what the cache has of that host.
            call = ("page", str(url), sorted(self._settings.crawl_allowed_hosts))
            return await caller.cached(Page, call, lambda: self._fetch(url, caller), _cache_seconds)
        except Unreadable as reason:
            return Page(url=text, error=str(reason))

    async def aclose(self) -> None:
        await self._fetcher.aclose()
        await self._parsers.aclose()

    async def _fetch(self, url: URL, caller: UpstreamCaller) -> Page:
        internal = is_allowed(url, self._settings.crawl_allowed_hosts)
        if not internal and "jina" in self._settings.crawl_order:
            await self._refuse_if_private(url)
        return await (self._internal if internal else self._public).ask(PageRequest(url, caller), caller)

    async def _refuse_if_private(self, url: URL) -> None:
        """Jina connects by itself, but it is not told of a name that we know to be private."""
        resolver = self._address_guard.resolver or aiohttp.ThreadedResolver()
        with suppress(OSError, UnicodeError):
            addresses = await resolver.resolve(str(url.raw_host), family=socket.AF_UNSPEC)
            if not all(self._address_guard.is_public(address["host"]) for address in addresses):
                raise Unreadable(NOT_PUBLIC)


def _cache_seconds(page: Page) -> float:
    return 0 if page.error else float("inf")
