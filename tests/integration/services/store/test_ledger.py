"""The ledger's contract, over gRPC, on SQLite and PostgreSQL, with calls dealt round two replicas."""

import asyncio
import itertools

import pytest
import sqlalchemy as sa

from afm.core.errors import Conflict, NotFound
from afm.ports import ledger as port
from afm.runtime.grpc.contracts import CONTRACTS
from afm.runtime.settings import Settings
from afm_services.store.ledger import schema
from afm_services.store.startup import open_database

REQUESTS = {method.name: method.request_type for method in CONTRACTS["ledger"].methods}
LEASE = 600


class LedgerDriver:
    def __init__(self, replicas, database):
        self.replicas, self.database, self.round = itertools.cycle(replicas), database, 0

    async def call(self, method, **fields):
        return await getattr(next(self.replicas).ledger, method)(REQUESTS[method](job="a" * 64, **fields))

    async def start(self, names="", concurrency=100, **terms):
        terms = {"work": "w", "plan": b"{}", "concurrency": concurrency, "lease_seconds": LEASE, **terms}
        self.round = (await self.call("start_job", **terms)).round
        if names:
            await self.call("queue_items", items=[{"id": name, "body": b"\0"} for name in names])

    async def claim(self, shift, holding="", capacity=100, **fields):
        fields = {"shift": shift, "holding": tuple(holding), "capacity": capacity, "round": self.round, **fields}
        return "".join(item.id for item in (await self.call("claim_items", **fields)).items)

    async def put(self, names, body=b"\0", **fields):
        await self.call("put_results", results=[{"id": name, "body": body, "dollars": 0.1, **fields} for name in names])

    async def watch(self):
        return await self.call("watch_job", round=self.round)

    async def change(self, statement):
        await self.database.write(lambda db: db.execute(statement))

    async def silence(self, shift):
        workers = schema.workers
        await self.change(sa.update(workers).filter_by(shift=shift).values(renewed=workers.c.renewed - LEASE - 1))


@pytest.fixture(params=["sqlite", "postgres"])
async def driver(request, start, tmp_path):
    place = {"database_url": request.getfixturevalue("database_url")} if request.param == "postgres" else {}
    replicas = [await start(**place), await start(**place)]
    database = open_database(Settings(home=tmp_path / "home", **place))
    yield LedgerDriver(replicas, database)
    database.close()


async def test_a_result_counts_once_and_only_a_later_round_replaces_a_spoilt_one(driver):
    await driver.start("abc")
    await asyncio.gather(*(driver.put("ab") for _ in range(8)), *(driver.put("cc", spoilt=True) for _ in range(8)))
    await driver.put("abc", b"late")
    assert ((await driver.call("get_job")).dollars, (await driver.watch()).queued) == (0.3, 0)

    await driver.start("abc")
    assert await driver.claim("one") == "c"
    await driver.put("abc", b"again")
    found = (await driver.call("get_results", ids=tuple("cxa"), with_bodies=True)).results
    assert [(one.id, one.body, one.spoilt) for one in found] == [("c", b"again", False), ("a", b"\0", False)]
    assert (await driver.call("get_job")).dollars == 0.4

    assert not (await driver.call("get_results", project="other", ids=["a"])).results
    with pytest.raises(NotFound):
        await driver.call("get_job", project="other")
    await driver.change(sa.update(schema.results).values(format_version=2))
    with pytest.raises(Conflict, match="format"):
        await driver.call("get_results", ids=["a"])


async def test_racing_workers_get_different_items_within_the_jobs_concurrency(driver):
    await driver.start("abcdefghijklmnopqrstuvwxyz", concurrency=10)
    claimed = await asyncio.gather(*(driver.claim(f"w{number}", capacity=3) for number in range(12)))
    assert sorted("".join(claimed)) == list("abcdefghij")


async def test_workers_share_a_job_and_a_lost_reply_loses_no_item(driver):
    await driver.start("abcdefghijklmnop", concurrency=7)
    assert [await driver.claim("one"), await driver.claim("one")] == ["abcdefg"] * 2
    assert [await driver.claim("two"), await driver.claim("small", capacity=1)] == ["", ""]
    await driver.put("abcdefg")
    assert [await driver.claim("one"), await driver.claim("two"), await driver.claim("small", capacity=1)] == [
        "hij",
        "klm",
        "n",
    ]
    await driver.claim("one", capacity=0)
    seen = await driver.watch()
    assert (seen.queued, seen.held, seen.workers) == (9, 4, 2)


async def test_a_silent_worker_loses_its_items_unless_the_ledger_was_away(driver):
    await driver.start("abcd")
    assert [await driver.claim(shift, capacity=2) for shift in ("dead", "slow")] == ["ab", "cd"]
    await driver.silence("dead")
    await driver.change(sa.update(schema.jobs).values(watched=schema.jobs.c.watched - LEASE - 1))
    assert not (await driver.call("get_job")).open
    assert (await driver.watch()).held == 4

    for shift in ("dead", "slow"):
        await driver.silence(shift)
    await driver.claim("slow", "cd", capacity=2)
    await driver.watch()
    assert await driver.claim("new") == "ab"


async def test_the_item_that_kills_workers_is_given_up_and_those_beside_it_are_not(driver):
    await driver.start("abKcd")
    deaths = 0
    for shift in map(str, range(20)):
        if "K" in (held := await driver.claim(shift)):
            deaths += 1
            await driver.silence(shift)
        elif held:
            await driver.put(held)
        seen = await driver.watch()
    assert (seen.given_up, seen.queued, deaths) == (("K",), 1, port.MAX_DEATHS)


async def test_a_new_round_takes_over_and_leaves_live_workers_their_items(driver):
    await driver.start("abcdef", max_dollars=0.1)
    assert [await driver.claim(shift, capacity=2) for shift in ("dead", "live")] == ["ab", "cd"]
    await driver.put("c")
    assert await driver.claim("other") == ""
    await driver.silence("dead")

    earlier = driver.round
    await driver.start("abcde", plan=b"[]")
    await driver.call("stop_job", round=earlier, failure={"message": "Late"})
    with pytest.raises(Conflict, match="taken"):
        await driver.call("watch_job", round=earlier)
    assert [await driver.claim("live", "d", round=earlier), await driver.claim("new")] == ["", "abe"]
    assert (await driver.call("get_job")).plan == b"[]"

    for message in ("First\0", "Second"):
        await driver.call("stop_job", round=driver.round, failure={"message": message})
    assert ((await driver.watch()).failure.message, await driver.claim("new")) == ("First\0", "")


async def test_a_job_that_is_deleted_and_started_again_shuts_out_those_of_the_old_plan(driver):
    await driver.start("a")
    earlier = driver.round
    await driver.call("delete_job")
    await driver.start("a", plan=b"[]")
    await driver.call("stop_job", round=earlier)
    with pytest.raises(Conflict, match="taken"):
        await driver.call("watch_job", round=earlier)
    assert [await driver.claim("old", round=earlier), await driver.claim("new")] == ["", "a"]
