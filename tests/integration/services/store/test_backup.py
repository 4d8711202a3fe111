"""A backup, restored into an empty installation."""

import json
import stat
from functools import partial

import pytest

from afm.client.bulk_upload import put_trajectories
from afm.client.connection import connect
from afm.core.errors import Conflict, InvalidInput, NotFound, Outage
from afm.core.trajectory import Trajectory
from afm.ports import store as port
from afm.ports.access import CreateKeyRequest, WhoAmIRequest
from afm.runtime.files.scratch import Scratch
from afm.runtime.settings import Settings
from afm.runtime.settings.access import AccessSettings
from afm_cli.host.platform import open_platform
from afm_services.store.access import keys
from afm_services.store.artifacts.storage import open_storage
from afm_services.store.database.connection import SQLITE_FILE, Database
from afm_services.store.database.schema import artifacts
from afm_services.store.startup import open_database
from afm_services.store.upkeep import backups
from tests.support.command import afm
from tests.support.stores import open_store_harness
from tests.support.with_keys import KEYS

TRAJECTORIES = [Trajectory(id=f"\0{number}", run="r\1", stop_reason="answered") for number in range(250)]
QUERIES = {
    "list_versions": port.ListVersionsRequest(),
    "list_alias_moves": port.ListAliasMovesRequest(model="m"),
    "resolve_model": port.ResolveModelRequest(reference="m@production"),
    "list_artifacts": port.ListArtifactsRequest(kind="checkpoint"),
    "list_trajectories": port.ListTrajectoriesRequest(project="other", page_size=1000),
}


async def fill(store_harness):
    await put_trajectories(store_harness.store, "other", TRAJECTORIES)
    for version, content in enumerate(("one", "two"), 1):
        await store_harness.store.register_version(
            port.RegisterVersionRequest(model="m", checkpoint=await store_harness.put(content))
        )
        await store_harness.store.move_alias(port.MoveAliasRequest(model="m", version=version, override_reason="So."))


async def contents_of(store_harness):
    return {call: await getattr(store_harness.store, call)(request) for call, request in QUERIES.items()}


def back_up(store_harness, folder):
    return backups.back_up(
        store_harness.service.database, open_storage(store_harness.settings), folder, lambda line: None
    )


def restore(folder, settings):
    with Scratch.under(settings.home) as scratch:
        open_target = partial(open_database, settings, restoring=True)
        return backups.restore(folder, open_target, open_storage(settings), scratch, lambda line: None)


def files_in(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


async def test_a_running_clusters_backup_gives_either_kind_of_store_the_same_contents(
    cluster, postgres, seaweed, tmp_path
):
    def command(name, places):
        variables = {f"AFM_{setting.upper()}": value for setting, value in places.items() if setting != "home"}
        return json.loads(afm("store", name, folder, "--json", home=places["home"], env=variables).stdout)

    folder, source = tmp_path / "backup", cluster | {"home": tmp_path / "source"}
    async with open_store_harness(Settings(**source)) as store_harness:
        await fill(store_harness)
        made = await store_harness.service.database.write(keys.create, CreateKeyRequest(name="shop", role="caller"))
        expected, copied = await contents_of(store_harness), command("backup", source)
    assert (copied["artifacts"], expected["list_trajectories"].trajectories) == (2, tuple(TRAJECTORIES))
    before = files_in(folder)

    empty = {"home": tmp_path / "pod", "database_url": postgres.new_database(), **seaweed.new_settings()}
    for places in (empty, {"home": tmp_path / "laptop"}):
        assert command("restore", places) == copied
        async with open_store_harness(Settings(**places)) as store_harness:
            assert await contents_of(store_harness) == expected
            assert await store_harness.read(expected["resolve_model"].checkpoint) == b"two"
            assert (
                await store_harness.store.roll_back_alias(port.RollBackAliasRequest(model="m", from_version=2))
            ).to_version == 1
        async with (
            open_platform(Settings(**places, **KEYS), "default") as platform,
            connect(platform.address, settings=AccessSettings(api_key=made.secret)) as product,
        ):
            assert await product.access.who_am_i(WhoAmIRequest()) == made.key
        with pytest.raises(Conflict, match="empty database"):
            restore(folder, Settings(**places))
    assert files_in(folder) == before


async def test_a_renewal_that_breaks_leaves_the_earlier_backup_and_a_deletion_meanwhile_is_no_damage(
    store_harness, tmp_path, monkeypatch
):
    folder, copy_rows = tmp_path / "backup", backups.copy_rows
    await fill(store_harness)
    passing = await store_harness.put("state", port.Kind.TRAINING_STATE)
    assert back_up(store_harness, folder).artifacts == 3
    await store_harness.store.delete_artifact(port.DeleteArtifactRequest(id=passing))
    later = await store_harness.put("later", port.Kind.TRAINING_STATE)

    def breaking(*arguments):
        copy_rows(*arguments)
        raise Outage("Broken")

    monkeypatch.setattr(backups, "copy_rows", breaking)
    with pytest.raises(Outage):
        back_up(store_harness, folder)
    assert restore(folder, Settings(home=tmp_path / "earlier")).damaged == ()

    def deleting(*arguments):
        rows = copy_rows(*arguments)
        with store_harness.service.database.transaction(writes=True) as db:
            db.execute(artifacts.delete().filter_by(id=newest))
        return rows

    newest = await store_harness.put("newest", port.Kind.TRAINING_STATE)
    store_harness.damage(newest, None)
    monkeypatch.setattr(backups, "copy_rows", deleting)
    renewed = back_up(store_harness, folder)
    assert (renewed.artifacts, renewed.damaged) == (3, ())
    assert {passing, later, newest} & {path.name for path in folder.glob("artifacts/default/*")} == {later}


async def test_a_folder_of_something_else_is_neither_written_nor_restored(settings, tmp_path):
    async with open_store_harness(settings) as store_harness:
        with pytest.raises(InvalidInput, match="no backup"):
            back_up(store_harness, settings.home)
    with pytest.raises(NotFound, match="no finished backup"):
        restore(settings.home, Settings(home=tmp_path / "new"))


async def test_a_write_protected_backup_is_restored_from_a_copy_that_can_be_written(settings, tmp_path, monkeypatch):
    def opened(path, refuse):
        assert path.stat().st_mode & stat.S_IWUSR  # Root would write to it regardless.
        return Database(path, refuse)

    folder = tmp_path / "backup"
    async with open_store_harness(settings) as store_harness:
        await store_harness.put("one")
        back_up(store_harness, folder)
    (folder / SQLITE_FILE).chmod(0o400)
    monkeypatch.setattr(backups, "Database", opened)
    assert restore(folder, Settings(home=tmp_path / "new")).artifacts == 1
