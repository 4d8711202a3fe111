"""Each provider's own requests and replies, and how providers stand in for one another."""

import asyncio
import json
from collections import Counter
from datetime import UTC, datetime, timedelta
from email.utils import format_datetime

import pytest
from aiohttp import web

from afm.core.errors import Conflict, InvalidInput, Outage
from afm.ports.search import SearchRequest
from afm.runtime.http.errors import retry_after
from afm.runtime.settings import load_settings
from afm_services.upstream.providers import FAILURES_BEFORE_COOLDOWN
from tests.support.stand_ins import KEY, brave, brave_settings, reply, searxng, serper, serper_settings

PROVIDERS = {
    "serper": (serper, serper_settings),
    "brave": (brave, brave_settings),
    "searxng": (searxng, lambda server: {"searxng_url": server.url}),
}


async def hits_for(services, query, **fields):
    return (await services.search.search(SearchRequest(corpus="web", query=query, **fields))).hits


async def always_failing(request):
    return reply(500)


@pytest.mark.parametrize(
    ("name", "first", "pages"),
    [
        ("serper", {"title": "Serper", "date": "May 1, 2024"}, 5),
        ("brave", {"title": "Brave's", "source": "Pages"}, 3),
        ("searxng", {"title": "SearXNG"}, 2),
    ],
)
async def test_each_provider_is_asked_and_read_in_its_own_way(start, stand_ins, name, first, pages):
    handler, settings_for = PROVIDERS[name]
    services = await start(**settings_for(server := await stand_ins(handler)))
    hits = await hits_for(services, "otters & 水獺=?", limit=3)
    assert len(hits) == 3
    assert hits[0].model_dump(exclude_defaults=True) == {
        "url": "https://pages.example/first",
        "snippet": "About otters & 水獺=?",
        **first,
    }
    later = [f"https://pages.example/otters-{number}" for number in range(2, 51)]
    assert [hit.url for hit in await hits_for(services, "otters", limit=50)][1:] == later
    assert len(server.requests) == 1 + pages
    assert len(await hits_for(services, "otters", limit=100)) == 65
    assert await hits_for(services, "nothing") == ()
    assert await hits_for(services, "!!g " + "long " * 300)


async def test_a_page_of_results_is_paid_for_once_even_if_the_next_fails(start, stand_ins):
    server = await stand_ins(serper)
    services = await start(**serper_settings(server), provider_rounds=1)
    assert len(await hits_for(services, "otters", limit=5)) == 5
    server.first.append(reply(500))
    with pytest.raises(Outage):
        await hits_for(services, "otters", limit=15)
    assert len(await hits_for(services, "otters", limit=15)) == 15
    assert [json.loads(request.body)["page"] for request in server.requests] == [1, 2, 2]


async def test_a_recording_of_the_most_results_replays_a_search_for_fewer(start, stand_ins):
    recording = await start(**serper_settings(await stand_ins(serper)), record="tape")
    hits = await hits_for(recording, "otters", limit=100)
    assert await hits_for(await start(replay="tape"), "otters", limit=20) == hits[:20]


@pytest.mark.parametrize(
    ("name", "failure", "cause"),
    [
        ("serper", lambda: reply(503), "HTTP 503"),
        ("serper", lambda: reply(200, {"message": "Try later"}), "documented form"),
        ("serper", lambda: reply(307, Location="/elsewhere"), "HTTP 307"),
        ("brave", lambda: web.Response(text="<html>Sign in to the Wi-Fi</html>"), "documented form"),
        ("searxng", lambda: reply(403), "search.formats"),
        ("searxng", lambda: reply(200, {"results": [], "unresponsive_engines": [["one", "timeout"]]}), "engines"),
    ],
)
async def test_an_outage_is_an_error_that_is_not_kept(start, stand_ins, name, failure, cause):
    handler, settings_for = PROVIDERS[name]
    server = await stand_ins(handler)
    server.first.append(failure())
    services = await start(**settings_for(server), provider_rounds=1)
    with pytest.raises(Outage, match=f"{name}: .*{cause}"):
        await hits_for(services, "otters")
    assert len(server.requests) == 1
    assert await hits_for(services, "otters")


@pytest.mark.parametrize(
    ("name", "refusal", "least_wait"),
    [
        ("serper", lambda: reply(429, Retry_After="2"), 2),
        ("serper", lambda: reply(503, Retry_After="2"), 2),
        ("serper", lambda: reply(500), 0.5),
        (
            "brave",
            lambda: reply(429, X_RateLimit_Limit="1, 0", X_RateLimit_Remaining="0, 0", X_RateLimit_Reset="2, 999999"),
            2,
        ),
    ],
)
async def test_a_retry_waits_as_long_as_it_is_asked_to(start, stand_ins, name, refusal, least_wait):
    handler, settings_for = PROVIDERS[name]
    server = await stand_ins(handler)
    server.first.append(refusal())
    assert await hits_for(await start(**settings_for(server)), "otters")
    refused, retried = server.requests
    assert retried.time - refused.time >= least_wait


async def test_a_wait_too_long_to_sit_out_is_still_honoured(start, stand_ins):
    server = await stand_ins(serper)
    server.first.append(reply(429, Retry_After="3600"))
    services = await start(**serper_settings(server))
    for query in ("otters", "herons"):
        with pytest.raises(Outage, match="over its rate"):
            await hits_for(services, query)
    assert len(server.requests) == 1


def test_retry_after_is_a_number_or_a_date():
    assert retry_after(format_datetime(datetime.now(UTC) + timedelta(hours=1), usegmt=True)) == pytest.approx(
        3600, abs=60
    )
    assert [retry_after(header) for header in ("7", "", "soon", "-1", "nan", "inf")] == [7, 0, 0, 0, 0, 0]


async def test_keys_take_turns_and_bad_ones_are_set_aside(start, stand_ins):
    server = await stand_ins(serper)
    services = await start(**serper_settings(server, f"{KEY}1|wrong|spent, {KEY}2"))
    for number in range(12):
        assert await hits_for(services, f"query {number}")
    uses = Counter(request.headers["X-API-KEY"] for request in server.requests)
    assert (uses["wrong"], uses["spent"]) == (1, 1)
    assert uses[f"{KEY}1"] == uses[f"{KEY}2"] == 6


@pytest.mark.parametrize("how", ["failing", "hanging", "stopped"])
async def test_with_the_first_provider_down_no_call_fails_and_it_cools_down(start, stand_ins, how, caplog):
    first = await stand_ins(always_failing if how == "failing" else lambda request: asyncio.Event().wait())
    second = await stand_ins(brave)
    if how == "stopped":
        await first.stop()
    services = await start(**serper_settings(first), **brave_settings(second), search_seconds=3)
    found = await asyncio.gather(*(hits_for(services, f"query {number}") for number in range(100)))
    assert {hits[0].title for hits in found} == {"Brave's"}
    assert "serper is skipped" in caplog.text
    assert len(first.requests) < 100
    assert len(second.requests) == 100


async def test_a_hung_provider_is_rested_even_if_no_caller_waits_it_out(start, stand_ins):
    first, second = await stand_ins(lambda request: asyncio.Event().wait()), await stand_ins(brave)
    services = await start(**serper_settings(first), **brave_settings(second), search_seconds=120)
    outcomes = []
    for number in range(FAILURES_BEFORE_COOLDOWN + 3):
        hasty = asyncio.wait_for(hits_for(services, f"query {number}"), 1)
        outcomes += await asyncio.gather(hasty, return_exceptions=True)
    assert isinstance(outcomes[0], TimeoutError)
    assert outcomes[-1][0].title == "Brave's"


async def test_a_provider_gets_its_place_back_after_its_cooldown(start, stand_ins, monkeypatch):
    monkeypatch.setattr("afm_services.upstream.providers._FIRST_COOLDOWN_SECONDS", 1)
    first, second = await stand_ins(serper), await stand_ins(searxng)
    first.first += [reply(500) for _ in range(FAILURES_BEFORE_COOLDOWN)]
    services = await start(**serper_settings(first), searxng_url=second.url)
    for number in range(FAILURES_BEFORE_COOLDOWN):
        assert (await hits_for(services, f"query {number}"))[0].title == "SearXNG"
    await asyncio.sleep(1)
    assert (await hits_for(services, "later"))[0].title == "Serper"


async def test_keys_reach_no_error_log_or_file(start, stand_ins, caplog, tmp_path):
    caplog.set_level("DEBUG")
    first, second = await stand_ins(serper), await stand_ins(brave)
    refused = await start(**serper_settings(first, "hidden-1"), **brave_settings(second, "hidden-2"))
    with pytest.raises(Outage, match=r"serper: .*key is refused.*brave: the key is refused") as failure:
        await hits_for(refused, "otters")
    await hits_for(await start(**serper_settings(first), record="tape"), "otters")
    stored = b"".join(path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())
    assert b"About otters" in stored
    for key in ("hidden-1", "hidden-2", KEY):
        assert key not in f"{failure.value}{caplog.text}{stored}"


async def test_without_a_provider_the_error_says_what_to_set(services):
    with pytest.raises(Conflict, match="AFM_SERPER_KEYS"):
        await hits_for(services, "otters")


def test_the_authors_variables_are_read_and_mistakes_are_named(monkeypatch):
    monkeypatch.setenv("WEB_SEARCH_SERPER_API_KEY", "hidden-1|hidden-2")
    settings = load_settings()
    assert (settings.search_order, len(settings.serper_keys)) == (("serper",), 2)
    assert "hidden" not in repr(settings)
    mistakes = {
        "AFM_SEARCH_PROVIDERS": ("brave", "needs AFM_BRAVE_KEYS"),
        "AFM_CRAWL_PROVIDERS": ("direct,curl", "^AFM_CRAWL_PROVIDERS.1: "),
        "AFM_JUDGE_URL": ("localhost:8000", "^AFM_JUDGE_URL: Must be a URL"),
        "AFM_SUMMARY_URL": ("http://model.example/v1", "needs AFM_SUMMARY_MODEL"),
        "AFM_CACHE_URL": ("hidden@cache.example", "^AFM_CACHE_URL: Must start with valkey://"),
        "AFM_DEVICE": ("gpu", "^AFM_DEVICE: Use cpu"),
    }
    for name, (value, message) in mistakes.items():
        with monkeypatch.context() as patch:
            patch.setenv(name, value)
            with pytest.raises(InvalidInput, match=message) as failure:
                load_settings()
        assert "hidden" not in str(failure.value)
