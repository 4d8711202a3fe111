"""/search, in A²FM's form or AFM's, and AFM's /retrieve."""

import asyncio
from collections.abc import AsyncIterator, Mapping, Sequence
from typing import Annotated

from fastapi.responses import StreamingResponse
from pydantic import Field
from pydantic_core import to_json

from afm.agent.toolbox import numbered_hits, usual_corpus
from afm.core.concurrency import gather_or_cancel, map_bounded
from afm.core.errors import InvalidInput
from afm.core.records import DEFAULT_CORPUS, WEB, Question, Text
from afm.core.trajectory import Hit
from afm.ports.search import MAX_HITS, MAX_QUERY_CHARACTERS, MAX_SNIPPET_CHARACTERS, SearchRequest
from afm_services.gateway.endpoints import RequestBody, RouteContext

MAX_JOINED_QUERIES = 20
MAX_QUERIES = 2048
MAX_RETRIEVED_BYTES = 512 * 2**20

_TOP_UP = 3
_AT_ONCE = 64
_HITS_AT_ONCE = 640  # Replies that arrive together are encoded in one turn of the event loop.

_Count = Annotated[int, Field(ge=1, le=MAX_HITS)]


class SearchBody(RequestBody):
    q: Question
    num: _Count = 10
    timeout: float | None = Field(default=None, gt=0)


class RetrieveBody(RequestBody):
    queries: list[Text] = Field(max_length=MAX_QUERIES)
    topk: _Count | None = None
    return_scores: bool = False


async def search(body: SearchBody, endpoints: RouteContext) -> object:
    settings = endpoints.settings
    async with asyncio.timeout(body.timeout):
        corpus = settings.gateway_corpus or await usual_corpus(endpoints.services.search)
        if settings.gateway_search_form == "afm":
            hits = await _hits(endpoints, body.q, corpus=corpus, limit=body.num)
            return {"searchParameters": {"q": body.q, "num": body.num}, "organic": list(map(_as_serper, hits))}
        queries = list(dict.fromkeys(filter(None, map(str.strip, body.q.split("|")))))
        if not 0 < len(queries) <= MAX_JOINED_QUERIES:
            raise InvalidInput(f"q: give from 1 to {MAX_JOINED_QUERIES} queries, with | between them")
        found = await gather_or_cancel(_hits(endpoints, query, corpus=corpus, limit=body.num) for query in queries)
    return _as_summary(allocate_hits(dict(zip(queries, found, strict=True)), body.num))


async def retrieve(body: RetrieveBody, endpoints: RouteContext) -> object:
    """One list for each query, in order, also where it is empty."""
    corpus = endpoints.settings.gateway_corpus
    corpus = DEFAULT_CORPUS if corpus in ("", WEB) else corpus

    limit, size = body.topk or 3, 0

    async def documents(query: str) -> bytes:
        """As JSON, so that the whole reply is never encoded in one call."""
        nonlocal size
        hits = await _hits(endpoints, query, corpus=corpus, limit=limit, snippet_characters=MAX_SNIPPET_CHARACTERS)
        scored = [{"document": _as_document(hit), "score": hit.score} for hit in hits]
        found = to_json(scored if body.return_scores else [entry["document"] for entry in scored])
        if (size := size + len(found)) > MAX_RETRIEVED_BYTES:
            raise InvalidInput(f"queries: the reply is over {MAX_RETRIEVED_BYTES // 2**20} MiB. Send fewer at once")
        return found

    lists = await map_bounded(documents, body.queries, min(_AT_ONCE, _HITS_AT_ONCE // limit))
    return StreamingResponse(_as_result(lists), media_type="application/json")


async def _as_result(lists: Sequence[bytes]) -> AsyncIterator[bytes]:
    yield b'{"result":['
    for index, found in enumerate(lists):
        yield b"," + found if index else found
        await asyncio.sleep(0)  # Sending does not wait while the client keeps up.
    yield b"]}"


def allocate_hits(found: Mapping[str, Sequence[Hit]], wanted: int) -> dict[str, list[Hit]]:
    """Each query gets its share of what is left, and no link twice. The shortest lists make up any shortfall."""
    shown: dict[str, list[Hit]] = {query: [] for query in found}
    seen: set[str] = set()

    def take(query: str, count: int) -> None:
        for hit in found[query]:
            if count > 0 and hit.url not in seen:
                seen.add(hit.url)
                shown[query].append(hit)
                count -= 1

    for position, query in enumerate(found):
        take(query, max(1, (wanted - len(seen)) // (len(found) - position)))
    for query in sorted(found, key=lambda query: len(shown[query])):
        take(query, min(_TOP_UP, wanted - len(seen)))
    return shown


async def _hits(endpoints: RouteContext, query: str, **fields: object) -> Sequence[Hit]:
    """A model wrote the query, so a long one is searched by its start and does not fail its batch."""
    if not (query := query.strip()[:MAX_QUERY_CHARACTERS]):
        return ()
    return (
        await endpoints.services.search.search(
            SearchRequest.model_validate({**endpoints.scope, "query": query, **fields})
        )
    ).hits


def _as_summary(shown: Mapping[str, Sequence[Hit]]) -> str:
    sections = [
        f"## Query: '{query}'\nFound {len(hits)} results:" + "".join(f"\n\n{entry}" for entry in numbered_hits(hits))
        for query, hits in shown.items()
    ]
    return "\n\n".join([f"# Search Summary\nTotal results: {sum(map(len, shown.values()))}", *sections])


def _as_serper(hit: Hit) -> dict[str, str]:
    given = hit.model_dump(include={"date", "source"}, exclude_defaults=True)
    return {"title": hit.title, "link": hit.url, "snippet": hit.snippet, **given}


def _as_document(hit: Hit) -> dict[str, str]:
    """AFM's client takes the first line of `contents` for the title."""
    contents = '"{}"\n{}'.format(" ".join(hit.title.splitlines()), hit.snippet)
    return {"id": hit.id or hit.url, "title": hit.title, "text": hit.snippet, "contents": contents, "url": hit.url}
