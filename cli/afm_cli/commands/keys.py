"""afm keys and afm audit."""

from collections.abc import Awaitable, Callable, Iterable
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, TypeVar

import typer

from afm_cli.commands.options import AsJson, Home, Project, given
from afm_cli.host.run_command import on_platform
from afm_cli.output.terminal import complain, show, show_json, show_table

if TYPE_CHECKING:
    from afm.ports.access import Access, ApiKey, AuditEvent, CreateKeyResponse
    from afm_cli.host.platform import Platform

app = typer.Typer(no_args_is_help=True, help="Make, list, limit and revoke a project's API keys.")
audit_app = typer.Typer()

ResultT = TypeVar("ResultT")
KeyId = Annotated[str, typer.Argument(metavar="ID", help="As `afm keys list` shows it.")]
PerMinute = Annotated[int | None, typer.Option(help="For each replica of each service.")]
AtOnce = Annotated[int | None, typer.Option(help="Running calls, for each replica of each service.")]
Monthly = Annotated[float | None, typer.Option(help="For tokens and outside calls, in each calendar month.")]


class RoleChoice(StrEnum):
    CALLER = "caller"
    TRAINER = "trainer"
    PROMOTER = "promoter"
    ADMIN = "admin"


@app.command()
def create(
    name: Annotated[str, typer.Argument(help="Who or what will hold it.")],
    role: Annotated[RoleChoice, typer.Option(help="Each may do all that those before it may.")] = RoleChoice.CALLER,
    calls_per_minute: PerMinute = None,
    calls_at_once: AtOnce = None,
    monthly_dollars: Monthly = None,
    as_json: AsJson = False,
    project: Project = "default",
    home: Home = None,
) -> None:
    """Make a key, and print its secret this once."""
    from afm.core.records import validated
    from afm.ports.access import NO_KEY, CreateKeyRequest, WhoAmIRequest

    limits = given(calls_per_minute=calls_per_minute, calls_at_once=calls_at_once, monthly_dollars=monthly_dollars)
    request = validated(CreateKeyRequest, {"project": project, "name": name, "role": role.value, "limits": limits})

    async def make(platform: "Platform") -> "CreateKeyResponse":
        if platform.is_joined and await platform.services.access.who_am_i(WhoAmIRequest()) == NO_KEY:
            complain(f"Keys are not checked at {platform.address}. To check them, restart it with AFM_SERVICE_KEY set.")
        return await platform.services.access.create_key(request)

    made = on_platform(home, project, make)
    if as_json:
        show_json(made)
    else:
        complain(f"Key {made.key.id} is a {role} of {project}. Its secret is not stored, so keep it now.")
        show(made.secret)


@app.command("list")
def list_keys(as_json: AsJson = False, project: Project = "default", home: Home = None) -> None:
    """List the keys, with their limits and this month's spending."""
    from afm.ports.access import ListKeysRequest

    keys = _ask(home, project, lambda access: access.list_keys(ListKeysRequest(project=project)))
    show_json(keys) if as_json else _show_keys(keys)


@app.command()
def limit(
    key_id: KeyId,
    calls_per_minute: PerMinute = None,
    calls_at_once: AtOnce = None,
    monthly_dollars: Monthly = None,
    as_json: AsJson = False,
    project: Project = "default",
    home: Home = None,
) -> None:
    """Change a key's limits."""
    from afm.core.records import validated
    from afm.ports.access import LimitKeyRequest

    limits = given(calls_per_minute=calls_per_minute, calls_at_once=calls_at_once, monthly_dollars=monthly_dollars)
    request = validated(LimitKeyRequest, {"project": project, "id": key_id, "limits": limits})
    key = _ask(home, project, lambda access: access.limit_key(request))
    show_json(key) if as_json else _show_keys([key])


@app.command()
def revoke(key_id: KeyId, as_json: AsJson = False, project: Project = "default", home: Home = None) -> None:
    """End a key for good."""
    from afm.core.records import validated
    from afm.ports.access import RevokeKeyRequest

    request = validated(RevokeKeyRequest, {"project": project, "id": key_id})
    key = _ask(home, project, lambda access: access.revoke_key(request))
    show_json(key) if as_json else _show_keys([key])


@audit_app.command()
def audit(
    limit: Annotated[int, typer.Option(min=1, help="The most events to show.")] = 100,
    as_json: AsJson = False,
    project: Project = "default",
    home: Home = None,
) -> None:
    """Show who moved aliases and changed keys, newest first."""
    from afm.client.paging import pages_of
    from afm.ports.access import MAX_EVENTS, ListAuditEventsRequest

    async def read(access: "Access") -> list["AuditEvent"]:
        events: list[AuditEvent] = []
        request = ListAuditEventsRequest(project=project, page_size=min(limit, MAX_EVENTS))
        async for page in pages_of(access.list_audit_events, request):
            events += page.events
            if len(events) >= limit:
                break
        return events[:limit]

    events = _ask(home, project, read)
    if as_json:
        show_json(events)
    else:
        rows = [(f"{one.time:%F %T}", one.actor or "-", one.action, one.subject, one.detail) for one in events]
        show_table(["time (UTC)", "key", "action", "subject", "detail"], rows)


def _ask(home: Path | None, project: str, call: Callable[["Access"], Awaitable[ResultT]]) -> ResultT:
    return on_platform(home, project, lambda platform: call(platform.services.access))


def _show_keys(keys: Iterable["ApiKey"]) -> None:
    rows = [
        (
            key.id,
            key.name,
            key.role,
            key.limits.calls_per_minute,
            key.limits.calls_at_once,
            f"${key.spent_dollars:.4f}",
            "-" if key.limits.monthly_dollars is None else f"${key.limits.monthly_dollars:g}",
            f"{key.revoked:%F %H:%M}" if key.revoked else "-",
        )
        for key in keys
    ]
    show_table(["id", "name", "role", "a minute", "at once", "spent this month", "cap", "revoked (UTC)"], rows)
