"""Serper, Brave and SearXNG: each one's request, reply and own ways of failing."""

import html
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal

from pydantic import BaseModel, SecretStr

from afm.core.trajectory import Hit
from afm.ports.search import MAX_HITS, MAX_SNIPPET_CHARACTERS, SearchResponse
from afm.runtime.http.errors import REFUSED_KEY_SECONDS, ProviderError, ProviderKeyError, retry_after
from afm_services.upstream.caller import UpstreamClients
from afm_services.upstream.http import Reply
from afm_services.upstream.providers import Provider

PAGE_SIZE = 10  # Serper's, whatever `num` says. The others' pages are longer.
_MAX_LABEL_CHARACTERS = 1000


@dataclass(frozen=True)
class WebQuery:
    text: str
    page: int
    """From 1."""


def provider_named(name: str, upstream: UpstreamClients) -> Provider[WebQuery, SearchResponse]:
    if name == "serper":
        return Serper(upstream)
    return Brave(upstream) if name == "brave" else Searxng(upstream)


def _found(results: Iterable[tuple[str | None, ...]]) -> SearchResponse:
    """From each result's URL, snippet, title, date and source. A URL counts once."""
    hits: dict[str, Hit] = {}
    for url, snippet, *labels in results:
        if url and url not in hits and len(hits) < MAX_HITS:
            title, date, source = ((label or "")[:_MAX_LABEL_CHARACTERS] for label in labels)
            text = (snippet or "")[:MAX_SNIPPET_CHARACTERS]
            hits[url] = Hit(url=url, snippet=text, title=title, date=date, source=source)
    return SearchResponse(hits=tuple(hits.values()))


class _SerperResult(BaseModel):
    link: str | None = None
    title: str | None = None
    snippet: str | None = None
    date: str | None = None
    source: str | None = None


class _SerperReply(BaseModel):
    organic: list[_SerperResult]


class Serper:
    name = "serper"

    def __init__(self, upstream: UpstreamClients) -> None:
        self._http, self._settings = upstream.http, upstream.settings
        self.keys: Sequence[SecretStr] = upstream.settings.serper_keys

    def highest_price(self, request: WebQuery) -> float:
        return self._settings.serper_price

    async def ask(self, request: WebQuery, key: str) -> tuple[SearchResponse, float]:
        reply = await self._http.send(
            "POST",
            self._settings.serper_url,
            self._settings.search_seconds,
            json={"q": request.text, "page": request.page},
            headers={"X-API-KEY": key},
        )
        if reply.status == 400 and b"credits" in reply.body:
            raise ProviderKeyError("the key is out of credit", REFUSED_KEY_SECONDS)
        results = (
            (page.link, page.snippet, page.title, page.date, page.source) for page in reply.read(_SerperReply).organic
        )
        return _found(results), self.highest_price(request)


class _BraveProfile(BaseModel):
    name: str | None = None


class _BraveResult(BaseModel):
    url: str
    title: str = ""
    description: str = ""
    age: str | None = None
    profile: _BraveProfile | None = None


class _BraveResults(BaseModel):
    results: list[_BraveResult] = []


class _BraveReply(BaseModel):
    type: Literal["search"]
    web: _BraveResults | None = None


class Brave:
    name = "brave"
    _MAX_COUNT, _MAX_WORDS, _MAX_CHARACTERS = 20, 50, 400

    def __init__(self, upstream: UpstreamClients) -> None:
        self._http, self._settings = upstream.http, upstream.settings
        self.keys: Sequence[SecretStr] = upstream.settings.brave_keys

    def highest_price(self, request: WebQuery) -> float:
        return self._settings.brave_price

    async def ask(self, request: WebQuery, key: str) -> tuple[SearchResponse, float]:
        text = " ".join(request.text.split()[: self._MAX_WORDS])[: self._MAX_CHARACTERS]
        reply = await self._http.send(
            "GET",
            self._settings.brave_url,
            self._settings.search_seconds,
            params={"q": text, "count": self._MAX_COUNT, "offset": request.page - 1, "text_decorations": "false"},
            headers={"X-Subscription-Token": key},
        )
        if reply.status == 422 and b"SUBSCRIPTION_TOKEN_INVALID" in reply.body:
            raise ProviderKeyError("the key is refused", REFUSED_KEY_SECONDS)
        if reply.status == 429 and "Retry-After" not in reply.headers:
            raise ProviderKeyError("HTTP 429, over its rate", _seconds_to_reset(reply))
        web = reply.read(_BraveReply).web or _BraveResults()
        results = (
            (page.url, html.unescape(page.description), html.unescape(page.title), page.age, profile.name)
            for page in web.results
            for profile in [page.profile or _BraveProfile()]
        )
        return _found(results), self.highest_price(request)


def _seconds_to_reset(reply: Reply) -> float:
    """Brave lists each of its windows. One whose limit is 0 has none."""
    columns = (
        reply.headers.get(f"X-RateLimit-{name}", "").replace(" ", "").split(",")
        for name in ("Limit", "Remaining", "Reset")
    )
    spent = (retry_after(reset) for limit, left, reset in zip(*columns, strict=False) if left == "0" and limit != "0")
    return min(max(spent, default=0), REFUSED_KEY_SECONDS)


class _SearxngResult(BaseModel):
    url: str | None = None
    title: str | None = None
    content: str | None = None
    publishedDate: str | None = None


class _SearxngReply(BaseModel):
    results: list[_SearxngResult]
    unresponsive_engines: list[object] = []


class Searxng:
    name = "searxng"
    keys: Sequence[SecretStr] = ()
    # A word that starts with one of these picks engines, a language or a time limit, or asks for a redirect.
    _COMMAND = re.compile(r"(?<!\S)[!:<]+")

    def __init__(self, upstream: UpstreamClients) -> None:
        self._http, self._settings = upstream.http, upstream.settings

    def highest_price(self, request: WebQuery) -> float:
        return 0.0

    async def ask(self, request: WebQuery, key: str) -> tuple[SearchResponse, float]:
        if not (text := self._COMMAND.sub("", request.text).strip()):
            return SearchResponse(), 0.0
        url = str(self._settings.searxng_url).rstrip("/").removesuffix("/search") + "/search"
        form = {"q": text, "format": "json", "pageno": str(request.page)}
        reply = await self._http.send("POST", url, self._settings.search_seconds, data=form)
        if reply.status == 403:
            raise ProviderError("HTTP 403: add json to search.formats in its settings.yml")
        found = reply.read(_SearxngReply)
        # Some engine is nearly always down, so a later page that is empty is taken for the end.
        if found.unresponsive_engines and not found.results and request.page == 1:
            raise ProviderError("its engines do not answer")
        results = ((page.url, page.content, page.title, page.publishedDate, "") for page in found.results)
        return _found(results), 0.0
