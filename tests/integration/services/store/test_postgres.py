"""What only PostgreSQL can get wrong: replicas that start together, a restart, a pooler, and a secret URL."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import psycopg
import pytest
import sqlalchemy as sa
from pydantic import SecretStr

from afm.client.bulk_upload import put_trajectories
from afm.core.errors import AfmError, Conflict, InvalidInput, Outage
from afm.core.trajectory import Trajectory
from afm.core.upstream import Spending
from afm.ports import store as port
from afm.runtime.settings import Settings, load_settings
from afm_services.store.database.connection import Database
from afm_services.store.startup import open_database
from tests.support.postgres import PASSWORD, pgbouncer
from tests.support.stores import open_store_harness


def test_replicas_that_start_together_migrate_once(database_url):
    with ThreadPoolExecutor(4) as pool:
        for database in list(pool.map(Database, [SecretStr(database_url)] * 4)):
            with closing(database), database.transaction(writes=False) as db:
                assert db.scalar(sa.text("SELECT count(*) FROM alembic_version")) == 1


async def test_a_restart_is_an_outage_that_loses_nothing(start, postgres, database_url):
    store = (await start(database_url=database_url)).store
    charge = port.ChargeRunRequest(amount=Spending(calls=1))
    await store.charge_run(charge)
    with postgres.stopped(), pytest.raises(Outage, match="Cannot use PostgreSQL at") as failure:
        await store.charge_run(charge)
    assert PASSWORD not in str(failure.value)
    await asyncio.gather(*(store.charge_run(charge) for _ in range(4)))
    postgres.restart()
    assert (await store.get_spending(port.GetSpendingRequest())).calls == 5


async def test_writes_and_uploads_ride_out_a_restart(postgres, database_url, tmp_path):
    batch = [Trajectory(id=str(number), answer="x" * 2**18, stop_reason="answered") for number in range(20)]
    async with open_store_harness(Settings(home=tmp_path, database_url=database_url)) as store_harness:
        with postgres.stopped():
            writing = asyncio.gather(
                put_trajectories(store_harness.store, "default", iter(batch)), store_harness.put("whole")
            )
            await asyncio.wait([writing], timeout=1.5)
        _, artifact = await writing
        assert await store_harness.trajectories() == batch
        assert await store_harness.read(artifact) == b"whole"


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ((PASSWORD, f"{PASSWORD}-not"), Outage, "password authentication failed"),
        ((PASSWORD, f"a@{PASSWORD}"), InvalidInput, "AFM_DATABASE_URL"),
        (("@127.0.0.1:", "/"), InvalidInput, "AFM_DATABASE_URL"),
        (("postgresql:", "mysql:"), InvalidInput, "AFM_DATABASE_URL"),
        (("", ""), Outage, "does not exist"),
        (("/absent", "/absent?colour=red"), InvalidInput, "colour"),
        (("/absent", "/absent?pgbouncer=true"), InvalidInput, "no option 'pgbouncer'"),
        (("/absent", "/absent?autocommit=false"), InvalidInput, "no option 'autocommit'"),
        (("/absent", "/absent?row_factory=x"), InvalidInput, "no option 'row_factory'"),
        (("/absent", "/absent?plugin=x"), InvalidInput, "no option 'plugin'"),
        (("/absent", "/absent?prepare_threshold=-1"), InvalidInput, "whole number"),
        (("/absent", "/absent?client_encoding=latin1"), InvalidInput, "must be UTF8"),
        (("/absent", "/absent?sslmode=require&sslmode=disable"), InvalidInput, "'sslmode' is given twice"),
        (("/absent", "/absent?sslmode=yes"), InvalidInput, "invalid sslmode value"),
        (("/absent", "/absent?connect_timeout=soon"), InvalidInput, "connect_timeout"),
        (("/absent", "/absent?keepalives_idle=soon"), InvalidInput, "keepalives_idle"),
        (("/absent", "/absent?port=x"), InvalidInput, "AFM_DATABASE_URL"),
    ],
)
def test_a_bad_url_is_explained_without_its_password(postgres, monkeypatch, change, error, message):
    monkeypatch.setenv("AFM_DATABASE_URL", postgres.url("absent").replace(*change))
    with pytest.raises(AfmError, match=message) as failure:
        open_database(load_settings())
    assert failure.type is error
    assert PASSWORD not in str(failure.value)


@pytest.mark.parametrize(("threshold", "prepares"), [("0", False), ("None", False), ("2", True)])
def test_the_url_says_whether_statements_are_prepared(database_url, threshold, prepares):
    url = SecretStr(f"{database_url}?prepare_threshold={threshold}")
    with closing(Database(url)) as database, database.transaction(writes=False) as db:
        counts = [db.scalar(sa.text("SELECT count(*) FROM pg_prepared_statements")) for _ in range(10)]
    assert bool(counts[-1]) is prepares


@pytest.mark.parametrize("options", ["", "?prepare_threshold=0"])
async def test_behind_a_pooler_the_store_works_and_leaves_nothing_in_a_session(database_url, tmp_path, options):
    batch = [Trajectory(id=f"\0{number}", stop_reason="answered") for number in range(30)]
    with pgbouncer(database_url) as url:
        async with open_store_harness(Settings(home=tmp_path, database_url=url + options)) as store_harness:
            store = store_harness.store
            await asyncio.gather(*(put_trajectories(store, "default", [one]) for one in batch))
            charge = port.ChargeRunRequest(amount=Spending(calls=1))
            await asyncio.gather(*(store.charge_run(charge) for _ in range(100)))
            for checkpoint in await asyncio.gather(*(store_harness.put(str(number)) for number in range(8))):
                await store.register_version(port.RegisterVersionRequest(model="m", checkpoint=checkpoint))
            moves = [port.MoveAliasRequest(model="m", version=number, override_reason="So.") for number in range(1, 9)]
            await asyncio.gather(*map(store.move_alias, moves))

            history = await store.list_alias_moves(port.ListAliasMovesRequest(model="m"))
            assert [move.from_version for move in history] == [0] + [move.to_version for move in history[:-1]]
            assert (await store.get_spending(port.GetSpendingRequest())).calls == 100
            assert {one.id for one in await store_harness.trajectories()} == {one.id for one in batch}
            assert len([artifact async for artifact in store_harness.artifacts.list(port.Kind.CHECKPOINT)]) == 8
            with store_harness.service.database.transaction(writes=True) as db:
                assert db.scalar(sa.text("SHOW lock_timeout")) == "1min"

        left = """SELECT current_setting('lock_timeout'), current_setting('idle_in_transaction_session_timeout'),
            (SELECT count(*) FROM pg_prepared_statements), (SELECT count(*) FROM pg_cursors WHERE name != ''),
            (SELECT count(*) FROM pg_locks WHERE locktype = 'advisory' AND pid = pg_backend_pid())"""
        with psycopg.connect(url) as one, psycopg.connect(url) as other:
            assert [session.execute(left).fetchone() for session in (one, other)] == [("0", "0", 0, 0, 0)] * 2


def test_what_a_pooler_cannot_do_is_named(database_url):
    with pgbouncer(database_url) as url:
        with pytest.raises(InvalidInput, match="unsupported startup parameter"):
            Database(SecretStr(f"{url}?options=-cwork_mem=8MB"))

        def prepare_on_more_connections_than_the_pooler_has():
            for _ in range(3):
                database = Database(SecretStr(f"{url}?prepare_threshold=1"))
                with closing(database), database.transaction(writes=False) as db:
                    for _ in range(3):
                        db.scalar(sa.text("SELECT 1"))

        with pytest.raises(Conflict, match="take prepare_threshold out"):
            prepare_on_more_connections_than_the_pooler_has()


def test_a_database_that_cannot_hold_every_character_is_refused(postgres):
    with pytest.raises(Conflict, match="LATIN1"):
        Database(SecretStr(postgres.new_database("ENCODING 'LATIN1' TEMPLATE template0")))
