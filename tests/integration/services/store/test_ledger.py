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


class Desk:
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
async def desk(request, start, tmp_path):
    place = {"database_url": request.getfixturevalue("database_url")} if request.param == "postgres" else {}
    replicas = [await start(**place), await start(**place)]
    database = open_database(Settings(home=tmp_path / "home", **place))
    yield Desk(replicas, database)
    database.close()


async def test_a_result_counts_once_and_only_a_later_round_replaces_a_spoilt_one(desk):
    await desk.start("abc")
    await asyncio.gather(*(desk.put("ab") for _ in range(8)), *(desk.put("cc", spoilt=True) for _ in range(8)))
    await desk.put("abc", b"late")
    assert ((await desk.call("get_job")).dollars, (await desk.watch()).queued) == (0.3, 0)

    await desk.start("abc")
    assert await desk.claim("one") == "c"
    await desk.put("abc", b"again")
    found = (await desk.call("get_results", ids=tuple("cxa"), with_bodies=True)).results
    assert [(one.id, one.body, one.spoilt) for one in found] == [("c", b"again", False), ("a", b"\0", False)]
    assert (await desk.call("get_job")).dollars == 0.4

    assert not (await desk.call("get_results", project="other", ids=["a"])).results
    with pytest.raises(NotFound):
        await desk.call("get_job", project="other")
    await desk.change(sa.update(schema.results).values(format_version=2))
    with pytest.raises(Conflict, match="format"):
        await desk.call("get_results", ids=["a"])


async def test_racing_workers_get_different_items_within_the_jobs_concurrency(desk):
    await desk.start("abcdefghijklmnopqrstuvwxyz", concurrency=10)
    claimed = await asyncio.gather(*(desk.claim(f"w{number}", capacity=3) for number in range(12)))
    assert sorted("".join(claimed)) == list("abcdefghij")


async def test_workers_share_a_job_and_a_lost_reply_loses_no_item(desk):
    await desk.start("abcdefghijklmnop", concurrency=7)
    assert [await desk.claim("one"), await desk.claim("one")] == ["abcdefg"] * 2
    assert [await desk.claim("two"), await desk.claim("small", capacity=1)] == ["", ""]
    await desk.put("abcdefg")
    assert [await desk.claim("one"), await desk.claim("two"), await desk.claim("small", capacity=1)] == [
        "hij",
        "klm",
        "n",
    ]
    await desk.claim("one", capacity=0)
    seen = await desk.watch()
    assert (seen.queued, seen.held, seen.workers) == (9, 4, 2)


async def test_a_silent_worker_loses_its_items_unless_the_ledger_was_away(desk):
    await desk.start("abcd")
    assert [await desk.claim(shift, capacity=2) for shift in ("dead", "slow")] == ["ab", "cd"]
    await desk.silence("dead")
    await desk.change(sa.update(schema.jobs).values(watched=schema.jobs.c.watched - LEASE - 1))
    assert not (await desk.call("get_job")).open
    assert (await desk.watch()).held == 4

    for shift in ("dead", "slow"):
        await desk.silence(shift)
    await desk.claim("slow", "cd", capacity=2)
    await desk.watch()
    assert await desk.claim("new") == "ab"


async def test_the_item_that_kills_workers_is_given_up_and_those_beside_it_are_not(desk):
    await desk.start("abKcd")
    deaths = 0
    for shift in map(str, range(20)):
        if "K" in (held := await desk.claim(shift)):
            deaths += 1
            await desk.silence(shift)
        elif held:
            await desk.put(held)
        seen = await desk.watch()
    assert (seen.given_up, seen.queued, deaths) == (("K",), 1, port.MAX_DEATHS)


async def test_a_new_round_takes_over_and_leaves_live_workers_their_items(desk):
    await desk.start("abcdef", max_dollars=0.1)
    assert [await desk.claim(shift, capacity=2) for shift in ("dead", "live")] == ["ab", "cd"]
    await desk.put("c")
    assert await desk.claim("other") == ""
    await desk.silence("dead")

    earlier = desk.round
    await desk.start("abcde", plan=b"[]")
    await desk.call("stop_job", round=earlier, failure={"message": "Late"})
    with pytest.raises(Conflict, match="taken"):
        await desk.call("watch_job", round=earlier)
    assert [await desk.claim("live", "d", round=earlier), await desk.claim("new")] == ["", "abe"]
    assert (await desk.call("get_job")).plan == b"[]"

    for message in ("First\0", "Second"):
        await desk.call("stop_job", round=desk.round, failure={"message": message})
    assert ((await desk.watch()).failure.message, await desk.claim("new")) == ("First\0", "")


async def test_a_job_that_is_deleted_and_started_again_shuts_out_those_of_the_old_plan(desk):
    await desk.start("a")
    earlier = desk.round
    await desk.call("delete_job")
    await desk.start("a", plan=b"[]")
    await desk.call("stop_job", round=earlier)
    with pytest.raises(Conflict, match="taken"):
        await desk.call("watch_job", round=earlier)
    assert [await desk.claim("old", round=earlier), await desk.claim("new")] == ["", "a"]
