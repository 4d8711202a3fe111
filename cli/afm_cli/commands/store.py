"""afm store and its commands. They work on the database and the files themselves, not through a service."""

import asyncio
import shutil
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from afm.core.errors import InvalidInput, NotFound
from afm.core.exit_codes import ExitCode
from afm_cli.commands.options import AsJson, Home, Project, age_of
from afm_cli.output.terminal import complain, show, show_json, show_table

if TYPE_CHECKING:
    from afm.runtime.settings import Settings
    from afm_services.store.upkeep.copying import Copied
    from afm_services.store.upkeep.retention import Pruned

app = typer.Typer(
    no_args_is_help=True, help="Prune, migrate, back up and restore the store, or copy a home into a cluster's."
)


@app.command()
def prune(
    older_than: Annotated[str, typer.Option(metavar="AGE", help="Such as 30d, 12h or 45m. Newer things stay.")],
    kinds: Annotated[list[str] | None, typer.Option("--kind", help="Remove only artifacts of these kinds.")] = None,
    runs: Annotated[bool, typer.Option("--runs", help="Also forget old runs, which then cannot resume.")] = False,
    records: Annotated[
        bool, typer.Option("--records", help="Also remove old requests, trajectories, jobs and traffic counts.")
    ] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Say what would go, and remove nothing.")] = False,
    as_json: AsJson = False,
    project: Project = "default",
    home: Home = None,
) -> None:
    """Remove old artifacts that no name, alias, rollback or lineage needs."""
    from afm.core.extras import require_extra
    from afm.core.records import Request, validated
    from afm.ports.store import Kind
    from afm.runtime.settings import load_settings

    validated(Request, {"project": project})
    age, settings = age_of(older_than), load_settings(home)
    if unknown := set(kinds or ()).difference(Kind):
        raise InvalidInput(f"--kind: there is no kind {min(unknown)!r}. The kinds are {', '.join(Kind)}")
    require_extra("services")
    from afm_services.store.artifacts.storage import open_storage
    from afm_services.store.database.connection import now
    from afm_services.store.startup import open_database
    from afm_services.store.upkeep.expiry import Expiry
    from afm_services.store.upkeep.retention import Retention, RetentionPolicy

    _require_own_store(settings)
    policy = RetentionPolicy(project, now() - age, frozenset(kinds or ()), runs)
    with closing(open_database(settings)) as database:
        retention = Retention(database, open_storage(settings), policy)
        pruned = retention.preview() if dry_run else retention.prune()
        expiry = Expiry(database, project, policy.before, dry_run)
        removers = {
            "trajectories": expiry.remove_trajectories,
            "requests": expiry.remove_requests,
            "jobs": expiry.remove_jobs,
            "windows": expiry.remove_windows,
        }
        counts = {what: remove() for what, remove in removers.items() if records}
    for artifact in () if dry_run else pruned.artifacts:
        shutil.rmtree(settings.home / "cache" / project / artifact.id, ignore_errors=True)
    if as_json:
        show_json({"dry_run": dry_run, **dict(pruned), **counts})
    else:
        _show_pruned(pruned, counts, dry_run)


@app.command()
def copy(as_json: AsJson = False, home: Home = None) -> None:
    """Copy this home's store to AFM_DATABASE_URL and the AFM_S3_ bucket, and check the copy."""
    from afm.core.extras import require_extra
    from afm.runtime.settings import load_settings

    settings = load_settings(home)
    if not (settings.database_url and settings.s3_url):
        raise InvalidInput("Say where to copy to, with AFM_DATABASE_URL and the AFM_S3_ variables")
    require_extra("services")
    from afm_services.store.artifacts.storage import open_storage, storage_in
    from afm_services.store.startup import open_database
    from afm_services.store.upkeep.copying import copy_store

    _require_store_in(settings.home)
    embedded = settings.model_copy(update={"database_url": None, "s3_url": None})
    with closing(open_database(embedded)) as source, closing(open_database(settings, restoring=True)) as target:
        copied = copy_store(source, storage_in(settings.home), target, open_storage(settings), complain)
    _conclude(copied, as_json)


@app.command()
def backup(
    folder: Annotated[Path, typer.Argument(help="An empty folder, or an earlier backup to renew.")],
    as_json: AsJson = False,
    home: Home = None,
) -> None:
    """Copy every project's records and files to a folder, while the store is in use."""
    from afm.core.extras import require_extra
    from afm.runtime.settings import load_settings

    settings = load_settings(home)
    require_extra("services")
    from afm_services.store.artifacts.storage import open_storage
    from afm_services.store.startup import open_database
    from afm_services.store.upkeep.backups import back_up

    _require_own_store(settings)
    with closing(open_database(settings)) as source:
        _conclude(back_up(source, open_storage(settings), folder, complain), as_json)


@app.command()
def restore(
    folder: Annotated[Path, typer.Argument(help="What `afm store backup` made.")],
    as_json: AsJson = False,
    home: Home = None,
) -> None:
    """Fill an empty store from a backup, and check it."""
    from afm.core.extras import require_extra
    from afm.runtime.files.scratch import Scratch
    from afm.runtime.settings import load_settings

    settings = load_settings(home)
    require_extra("services")
    from afm_services.store.artifacts.storage import open_storage
    from afm_services.store.startup import open_database
    from afm_services.store.upkeep import backups

    _require_own_store(settings, may_be_new=True)
    with Scratch.under(settings.home) as scratch:
        open_target = partial(open_database, settings, restoring=True)
        _conclude(backups.restore(folder, open_target, open_storage(settings), scratch, complain), as_json)


@app.command()
def migrate(
    wait: Annotated[int, typer.Option(min=0, max=86_400, help="Seconds to wait for a server that is down.")] = 0,
    home: Home = None,
) -> None:
    """Bring the database up to this release, and make the bucket. A store also does so when it starts."""
    from afm.core.extras import require_extra
    from afm.runtime.settings import load_settings

    settings = load_settings(home)
    require_extra("services")
    from afm_services.store.startup import wait_for_store

    _require_own_store(settings)
    asyncio.run(wait_for_store(settings, complain, wait))
    show("The store is up to date.")


def _conclude(copied: "Copied", as_json: bool) -> None:
    for fault in copied.damaged:
        complain(f"Not copied: {fault}")
    if as_json:
        show_json(copied)
    else:
        files = f"{copied.artifacts:,} artifacts ({copied.size / 2**20:,.1f} MiB)"
        show(f"Copied and checked {sum(copied.rows.values()):,} rows and {files}.")
    raise typer.Exit(ExitCode.FAILED if copied.damaged else ExitCode.DONE)


def _require_own_store(settings: "Settings", *, may_be_new: bool = False) -> None:
    if not settings.database_url:
        if settings.address or "store" in settings.addresses:
            raise InvalidInput("The store runs elsewhere: run this with its home, or with its AFM_DATABASE_URL")
        if not may_be_new:
            _require_store_in(settings.home)


def _require_store_in(home: Path) -> None:
    from afm_services.store.database.connection import SQLITE_FILE

    if not ((home / SQLITE_FILE).is_file() or any(home.glob("artifacts/*/[!.]*/*"))):
        raise NotFound(f"{home} has no store: name the home with --home or AFM_HOME")


def _show_pruned(pruned: "Pruned", counts: dict[str, int], dry_run: bool) -> None:
    if pruned.artifacts:
        rows = [(artifact.id[:12], artifact.kind, f"{artifact.size:,}") for artifact in pruned.artifacts]
        show_table(["artifact", "kind", "bytes"], rows)
    if pruned.versions:
        show(f"With them, the versions {', '.join(pruned.versions)}.")
    size = sum(artifact.size for artifact in pruned.artifacts)
    counts = {f"artifacts ({size / 2**20:,.1f} MiB)": len(pruned.artifacts), "leftovers": pruned.leftovers, **counts}
    listed = ", ".join(f"{count:,} {what}" for what, count in counts.items())
    show(f"{'Would remove' if dry_run else 'Removed'} {listed}.")
