"""Moving a home to PostgreSQL and S3, and what is said when either is set up wrongly."""

import json
import socket
from contextlib import closing
from itertools import islice

import pytest

from afm.client.bulk_upload import put_trajectories
from afm.core.errors import AfmError, Conflict, Corrupt, InvalidInput, Outage
from afm.core.trajectory import Trajectory
from afm.core.upstream import Spending
from afm.ports import store as port
from afm.ports.ledger import JobRequest, StartJobRequest
from afm.runtime.settings import Settings, load_settings
from afm_cli.host import doctor
from afm_services.store.artifacts.s3 import Bucket, BucketStorage
from afm_services.store.artifacts.storage import open_storage
from afm_services.store.ledger import jobs
from afm_services.store.ledger.schema import metadata
from afm_services.store.startup import open_database
from afm_services.store.upkeep import copying
from tests.support.command import afm
from tests.support.postgres import PASSWORD
from tests.support.seaweed import SECRET_KEY
from tests.support.stores import open_store_harness

TRAJECTORIES = [Trajectory(id=f"\0{number}", run="r\1", stop_reason="answered") for number in range(250)]
JOB = StartJobRequest(job="a" * 64, work="w", plan=b"\0plan", concurrency=1, lease_seconds=30)


def variables_of(settings):
    return {f"AFM_{name.upper()}": value for name, value in settings.items()}


@pytest.fixture
async def home(settings):
    """An embedded store with something of each sort."""
    async with open_store_harness(settings) as store_harness:
        await put_trajectories(store_harness.store, "default", TRAJECTORIES)
        for version, content in enumerate(("one", "two"), 1):
            checkpoint = await store_harness.put(content, name=content)
            await store_harness.store.register_version(port.RegisterVersionRequest(model="m", checkpoint=checkpoint))
            await store_harness.store.move_alias(
                port.MoveAliasRequest(model="m", version=version, override_reason="So.")
            )
        await store_harness.store.charge_run(port.ChargeRunRequest(amount=Spending(calls=3)))
        await store_harness.service.database.write(jobs.start, JOB)
        yield store_harness


@pytest.fixture
def there(cluster, tmp_path):
    return Settings(home=tmp_path / "pod", **cluster)


def copy(home, there):
    with closing(open_database(there)) as target:
        files = open_storage(home.settings), open_storage(there)
        return copying.copy_store(home.service.database, files[0], target, files[1], lambda message: None)


async def test_a_copied_home_has_everything_and_can_be_worked_on(home, cluster, there):
    result = afm("store", "copy", "--json", home=home.settings.home, env=variables_of(cluster))
    copied = json.loads(result.stdout)
    assert set(copied["rows"]) >= set(metadata.tables) - {"loose_files"}
    assert (copied["artifacts"], copied["rows"]["trajectories"]) == (2, 250)
    async with open_store_harness(there) as store_harness:
        for call, request in {
            "list_versions": port.ListVersionsRequest(),
            "list_alias_moves": port.ListAliasMovesRequest(model="m"),
            "list_artifacts": port.ListArtifactsRequest(kind="checkpoint"),
            "get_spending": port.GetSpendingRequest(),
        }.items():
            assert await getattr(store_harness.store, call)(request) == await getattr(home.store, call)(request)
        assert (await store_harness.service.database.read(jobs.describe, JobRequest(job=JOB.job))).plan == JOB.plan
        assert await store_harness.read("one") == b"one"

        another = Trajectory(id="new", run="r\1", stop_reason="answered")
        await put_trajectories(store_harness.store, "default", [another])
        assert await store_harness.trajectories(run="r\1") == [*TRAJECTORIES, another]
        assert (
            await store_harness.store.roll_back_alias(port.RollBackAliasRequest(model="m", from_version=2))
        ).to_version == 1
    with pytest.raises(Conflict, match="copy into an empty database"):
        copy(home, there)


async def test_a_copy_that_broke_off_goes_on_and_sends_no_file_twice(home, there, monkeypatch):
    batches = copying._batches

    def breaking(db, table):
        yield from islice(batches(db, table), 1)
        if (db.dialect.name, table.name) == ("sqlite", "trajectories"):
            raise Outage("Broken")

    with monkeypatch.context() as patch:
        patch.setattr(copying, "_batches", breaking)
        with pytest.raises(Outage, match="Broken"):
            copy(home, there)
    monkeypatch.delattr(BucketStorage, "write")
    assert copy(home, there) == copy(home, there)
    async with open_store_harness(there) as store_harness:
        assert await store_harness.trajectories() == TRAJECTORIES


async def test_a_damaged_artifact_is_named_and_the_rest_are_copied(home, there):
    damaged = await home.put("one")
    home.damage(damaged, b"eno")
    copied = copy(home, there)
    assert (copied.artifacts, [damaged in fault for fault in copied.damaged]) == (1, [True])


async def test_a_row_that_arrives_changed_is_found(home, there):
    with closing(open_database(there)) as target, target.transaction(writes=True) as db:
        db.exec_driver_sql("ALTER TABLE jobs ALTER watched TYPE real")
    with pytest.raises(Corrupt, match="a row of jobs"):
        copy(home, there)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"s3_secret_key": f"{SECRET_KEY}-not"}, Conflict, "AFM_S3_SECRET_KEY"),
        ({"s3_secret_key": ""}, InvalidInput, "also needs AFM_S3_SECRET_KEY"),
        ({"s3_access_key": f"{SECRET_KEY}\nx"}, InvalidInput, "a key has a character"),
        ({"s3_url": f"http://afm:{SECRET_KEY}@127.0.0.1"}, InvalidInput, "AFM_S3_URL"),
        ({"s3_bucket": "Not A Bucket"}, InvalidInput, "bucket name"),
        ({"s3_prefix": "../up"}, InvalidInput, "AFM_S3_PREFIX"),
    ],
)
def test_wrong_s3_settings_are_explained_without_the_keys(seaweed, monkeypatch, change, error, message):
    for name, value in variables_of(seaweed.new_settings() | change).items():
        monkeypatch.setenv(name, value)
    with pytest.raises(AfmError, match=message) as failure:
        Bucket(load_settings())
    assert failure.type is error
    assert SECRET_KEY not in str(failure.value)


async def test_doctor_tries_the_database_and_the_bucket(cluster, tmp_path, monkeypatch):
    async def findings(**changes):
        found = await doctor.diagnose(Settings(home=tmp_path, **cluster | changes))
        assert not any(secret in str(found) for secret in (PASSWORD, SECRET_KEY))
        return {finding.part: finding.ok for finding in found if finding.part in ("database", "bucket")}

    monkeypatch.setattr(doctor, "_check_torch", lambda: doctor.CheckResult("torch", True, "It takes long to import."))
    assert await findings() == {"database": True, "bucket": True}
    read_only = f"{cluster['database_url']}?options=-cdefault_transaction_read_only=on"
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        refusing = f"http://127.0.0.1:{deaf.getsockname()[1]}"
        assert await findings(database_url=read_only, s3_url=refusing) == {"database": False, "bucket": False}
