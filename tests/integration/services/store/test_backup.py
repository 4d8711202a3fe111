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
from tests.support.stores import open_site
from tests.support.with_keys import KEYS

TRAJECTORIES = [Trajectory(id=f"\0{number}", run="r\1", stop_reason="answered") for number in range(250)]
QUERIES = {
    "list_versions": port.ListVersionsRequest(),
    "list_alias_moves": port.ListAliasMovesRequest(model="m"),
    "resolve_model": port.ResolveModelRequest(reference="m@production"),
    "list_artifacts": port.ListArtifactsRequest(kind="checkpoint"),
    "list_trajectories": port.ListTrajectoriesRequest(project="other", page_size=1000),
}


async def fill(site):
    await put_trajectories(site.store, "other", TRAJECTORIES)
    for version, content in enumerate(("one", "two"), 1):
        await site.store.register_version(port.RegisterVersionRequest(model="m", checkpoint=await site.put(content)))
        await site.store.move_alias(port.MoveAliasRequest(model="m", version=version, override_reason="So."))


async def contents_of(site):
    return {call: await getattr(site.store, call)(request) for call, request in QUERIES.items()}


def back_up(site, folder):
    return backups.back_up(site.service.database, open_storage(site.settings), folder, lambda line: None)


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
    async with open_site(Settings(**source)) as site:
        await fill(site)
        made = await site.service.database.write(keys.create, CreateKeyRequest(name="shop", role="caller"))
        expected, copied = await contents_of(site), command("backup", source)
    assert (copied["artifacts"], expected["list_trajectories"].trajectories) == (2, tuple(TRAJECTORIES))
    before = files_in(folder)

    empty = {"home": tmp_path / "pod", "database_url": postgres.new_database(), **seaweed.new_settings()}
    for places in (empty, {"home": tmp_path / "laptop"}):
        assert command("restore", places) == copied
        async with open_site(Settings(**places)) as site:
            assert await contents_of(site) == expected
            assert await site.read(expected["resolve_model"].checkpoint) == b"two"
            assert (
                await site.store.roll_back_alias(port.RollBackAliasRequest(model="m", from_version=2))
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
    site, tmp_path, monkeypatch
):
    folder, copy_rows = tmp_path / "backup", backups.copy_rows
    await fill(site)
    passing = await site.put("state", port.Kind.TRAINING_STATE)
    assert back_up(site, folder).artifacts == 3
    await site.store.delete_artifact(port.DeleteArtifactRequest(id=passing))
    later = await site.put("later", port.Kind.TRAINING_STATE)

    def breaking(*arguments):
        copy_rows(*arguments)
        raise Outage("Broken")

    monkeypatch.setattr(backups, "copy_rows", breaking)
    with pytest.raises(Outage):
        back_up(site, folder)
    assert restore(folder, Settings(home=tmp_path / "earlier")).damaged == ()

    def deleting(*arguments):
        rows = copy_rows(*arguments)
        with site.service.database.transaction(writes=True) as db:
            db.execute(artifacts.delete().filter_by(id=newest))
        return rows

    newest = await site.put("newest", port.Kind.TRAINING_STATE)
    site.damage(newest, None)
    monkeypatch.setattr(backups, "copy_rows", deleting)
    renewed = back_up(site, folder)
    assert (renewed.artifacts, renewed.damaged) == (3, ())
    assert {passing, later, newest} & {path.name for path in folder.glob("artifacts/default/*")} == {later}


async def test_a_folder_of_something_else_is_neither_written_nor_restored(settings, tmp_path):
    async with open_site(settings) as site:
        with pytest.raises(InvalidInput, match="no backup"):
            back_up(site, settings.home)
    with pytest.raises(NotFound, match="no finished backup"):
        restore(settings.home, Settings(home=tmp_path / "new"))


async def test_a_write_protected_backup_is_restored_from_a_copy_that_can_be_written(settings, tmp_path, monkeypatch):
    def opened(path, refuse):
        assert path.stat().st_mode & stat.S_IWUSR  # Root would write to it regardless.
        return Database(path, refuse)

    folder = tmp_path / "backup"
    async with open_site(settings) as site:
        await site.put("one")
        back_up(site, folder)
    (folder / SQLITE_FILE).chmod(0o400)
    monkeypatch.setattr(backups, "Database", opened)
    assert restore(folder, Settings(home=tmp_path / "new")).artifacts == 1
