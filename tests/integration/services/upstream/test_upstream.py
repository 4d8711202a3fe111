"""The cache, budgets and recordings, seen through replicas of the real services."""

import asyncio

import pytest
from aiohttp import web

from afm.agent.toolbox import Toolbox
from afm.core.errors import Exhausted, Outage
from afm.core.habits import ToolHabits
from afm.core.trajectory import ToolCall
from afm.core.upstream import Spending, Upstream
from afm.ports.reward import ScoreRequest
from afm.ports.search import DescribeWebSearchRequest, SearchRequest
from afm.ports.store import GetSpendingRequest
from afm_services.upstream.cache import SqliteCache
from afm_services.upstream.single_flight import SingleFlightCache
from tests.support.stand_ins import chat_model, chat_settings, reply, serper, serper_settings, summariser
from tests.support.valkey import PASSWORD


@pytest.fixture(params=["sqlite", "valkey"])
def cache(request):
    return {"cache_url": request.getfixturevalue("valkey").url} if request.param == "valkey" else {}


async def search(services, query, **fields):
    return (await services.search.search(SearchRequest(corpus="web", query=query, **fields))).hits


async def slow_serper(request):
    await asyncio.sleep(0.5)
    return await serper(request)


async def test_200_identical_searches_on_two_replicas_reach_the_provider_once(start, stand_ins, cache):
    server = await stand_ins(slow_serper)
    replicas = [await start(**serper_settings(server), **cache) for _ in range(2)]
    found = await asyncio.gather(*(search(replicas[number % 2], "otters") for number in range(200)))
    assert (len(server.requests), len(set(found)), len(found[0])) == (1, 1, 5)

    assert len(await search(replicas[1], " otters\n", limit=8)) == 8
    assert len(server.requests) == 1
    counts = [await replica.search.describe_web_search(DescribeWebSearchRequest()) for replica in replicas]
    assert (sum(count.searches for count in counts), sum(count.cache_hits for count in counts)) == (201, 200)
    await search(replicas[0], "otters", project="other")
    assert len(server.requests) == 2


async def test_an_entry_expires(start, stand_ins, cache):
    server = await stand_ins(serper)
    services = await start(**serper_settings(server), **cache, cache_seconds=0.2)
    await search(services, "otters")
    await asyncio.sleep(0.3)
    await search(services, "otters")
    assert len(server.requests) == 2


async def test_a_failure_is_shared_by_those_who_waited_and_not_kept(start, stand_ins, cache):
    async def failing_once(request):
        await asyncio.sleep(1)
        server.handler = serper
        return reply(500)

    server = await stand_ins(failing_once)
    services = await start(**serper_settings(server), **cache, provider_rounds=1)
    results = await asyncio.gather(*(search(services, "otters") for _ in range(5)), return_exceptions=True)
    assert all(isinstance(result, Outage) for result in results)
    assert await search(services, "otters")
    assert len(server.requests) == 2


async def test_searches_go_on_when_the_cache_is_down(start, stand_ins, valkey, caplog):
    services = await start(**serper_settings(await stand_ins(serper)), cache_url=valkey.url)
    before = await search(services, "otters")
    valkey.process.kill()
    valkey.process.wait()
    assert await search(services, "otters") == before
    assert "without the cache" in caplog.text
    assert PASSWORD not in caplog.text


async def test_a_shared_call_outlives_one_caller_and_ends_with_the_last(tmp_path):
    cache = SqliteCache(tmp_path / "cache", 2**20)
    merging, started, ended = SingleFlightCache(cache), asyncio.Event(), asyncio.Event()

    async def endless():
        started.set()
        try:
            await asyncio.Event().wait()
        finally:
            ended.set()

    first, second = (asyncio.create_task(merging.get("key", endless)) for _ in range(2))
    await started.wait()
    first.cancel()
    await asyncio.sleep(0.1)
    assert not ended.is_set()
    second.cancel()
    await ended.wait()
    assert await merging.get("key", lambda: asyncio.sleep(0, (b"reply", 10))) == b"reply"
    await cache.close()


async def test_the_sqlite_cache_keeps_to_its_size(tmp_path):
    cache = SqliteCache(tmp_path / "cache", 2**21)
    for number in range(400):
        await cache.add(str(number), bytes(50_000), 1000)
    assert (await cache.get("0"), await cache.get("399")) == (None, bytes(50_000))
    await cache.close()
    assert (tmp_path / "cache").stat().st_size < 3 * 2**20


@pytest.mark.parametrize("budget", [Upstream(max_calls=7), Upstream(max_dollars=0.0075)])
async def test_a_budget_holds_across_replicas(start, stand_ins, cache, budget):
    server = await stand_ins(slow_serper)
    replicas = [await start(**serper_settings(server), **cache) for _ in range(2)]
    calls = (search(replicas[number % 2], f"query {number}", run="a", upstream=budget) for number in range(40))
    results = await asyncio.gather(*calls, return_exceptions=True)
    answered = [number for number, result in enumerate(results) if not isinstance(result, Exhausted)]
    assert len(answered) == len(server.requests) == 7
    assert await replicas[0].store.get_spending(GetSpendingRequest(run="a")) == Spending(calls=7, dollars=0.007)
    assert await search(replicas[0], f"query {answered[0]}", run="a", upstream=budget)

    spent, fresh = await asyncio.gather(
        *(search(replicas[0], "shared", run=run, upstream=budget) for run in "ab"), return_exceptions=True
    )
    assert "budget" in str(spent) or spent == fresh
    assert len(fresh) == 5


async def test_the_servers_budget_caps_the_callers_and_failures_cost_nothing(start, stand_ins):
    server = await stand_ins(serper)
    server.first += [reply(500)]
    services = await start(**serper_settings(server), max_calls=1)
    assert await search(services, "otters", upstream=Upstream(max_calls=100))
    with pytest.raises(Exhausted, match="budget of 1 external calls"):
        await search(services, "herons", upstream=Upstream(max_calls=100))


async def test_a_recorded_run_replays_to_the_same_observations_with_the_providers_stopped(start, stand_ins):
    async def changing_site(request):
        return web.Response(text=f"Visit {len(site.requests)}.") if request.path == "/page" else reply(404)

    judge = await stand_ins(chat_model(lambda case: '{"rationale": "Same.", "judgement": "correct"}'))
    site, provider, model = await stand_ins(changing_site), await stand_ins(serper), await stand_ins(summariser)
    calls = [
        ToolCall(name="web_search", arguments_json='{"query": "otters"}'),
        ToolCall(name="web_search", arguments_json='{"query": "nothing"}'),
        ToolCall(name="crawl_page", arguments_json=f'{{"url": "{site.url}/page", "query": "visits"}}'),
        ToolCall(name="crawl_page", arguments_json=f'{{"url": "{site.url}/gone"}}'),
    ]

    async def observe(services, upstream, calls=calls):
        tools = Toolbox(services, ToolHabits(corpus="web"), run="a", upstream=upstream)
        answer = ScoreRequest(verifier="judge", prediction="a", answers=["b"], upstream=upstream)
        return [*[(await tools.result_of(call)).text for call in calls], await services.reward.score(answer)]

    live = await start(
        **serper_settings(provider) | chat_settings("summary", model) | chat_settings("judge", judge),
        crawl_allowed_hosts=f"127.0.0.1:{site.port}",
        cache_seconds=0.001,
    )
    recorded = await observe(live, Upstream(record="tape"))
    assert "On visits: Visit 2." in recorded[2]
    assert "HTTP 404" in recorded[3]
    assert await observe(live, Upstream(record="tape")) == recorded
    assert await observe(live, Upstream()) != recorded
    for server in (site, provider, model, judge):
        await server.stop()

    assert await observe(await start(), Upstream(replay="tape")) == recorded
    assert await observe(await start(replay="tape"), Upstream(record="other")) == recorded
    new_call = ToolCall(name="web_search", arguments_json='{"query": "herons"}')
    with pytest.raises(Outage, match="'tape' has no reply to this search"):
        await observe(live, Upstream(replay="tape"), [new_call])
    with pytest.raises(Outage, match="no reply"):
        await search(live, "otters", project="other", upstream=Upstream(replay="tape"))
