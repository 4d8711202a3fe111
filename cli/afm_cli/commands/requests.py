"""The `afm requests` commands, for stored production requests."""

from datetime import UTC, datetime
from typing import TYPE_CHECKING, Annotated

import typer

from afm.core.errors import InvalidInput
from afm_cli.commands.options import AsJson, Home, Project, parse_age
from afm_cli.host.run_command import on_platform
from afm_cli.output.terminal import show, show_json, show_table

if TYPE_CHECKING:
    from afm_cli.host.platform import Platform

app = typer.Typer(no_args_is_help=True, help="List or delete stored production requests.")

User = Annotated[
    str | None,
    typer.Option(help="Take only the requests whose `user` field has this value. Default: those of all users."),
]


@app.command("list")
def list_requests(
    user: User = None,
    with_feedback: Annotated[
        bool, typer.Option("--with-feedback", help="List only the requests that have feedback.")
    ] = False,
    limit: Annotated[int, typer.Option(min=1, help="The most requests to print, newest first.")] = 20,
    as_json: AsJson = False,
    project: Project = "default",
    home: Home = None,
) -> None:
    """List stored requests and their feedback. With --json, print each in full on one line."""
    from afm.client.paging import stored_requests
    from afm.core.records import validated
    from afm.ports.requests import ListRequestsRequest
    from afm.ports.store import MAX_BATCH

    filters = {"project": project, "user": _named(user), "with_feedback": with_feedback}
    wanted = validated(ListRequestsRequest, filters | {"page_size": min(limit, MAX_BATCH)})
    rows: list[tuple[object, ...]] = []

    async def read(platform: "Platform") -> None:
        left = limit
        async for found in stored_requests(platform.services.requests, wanted):
            if as_json:
                show_json(found)
            else:
                said = (found.feedback.rating, found.feedback.right_answer[:40]) if found.feedback else ("", "")
                texts = (found.question[:80], found.answer[:40], *(part or "-" for part in said))
                rows.append((found.id, f"{found.created:%F %H:%M}", found.model, *texts))
            if not (left := left - 1):
                return

    on_platform(home, project, read)
    if not as_json:
        show_table(["id", "asked (UTC)", "model", "question", "answer", "rating", "right answer"], rows)


@app.command()
def delete(
    ids: Annotated[
        list[str] | None,
        typer.Argument(metavar="[ID]...", help="The ids of the requests to delete, as their responses gave them."),
    ] = None,
    user: User = None,
    older_than: Annotated[
        str | None,
        typer.Option(
            metavar="AGE",
            help="Delete only the requests older than this age, such as 30d, 12h or 45m. With 0s, any age matches.",
        ),
    ] = None,
    project: Project = "default",
    home: Home = None,
) -> None:
    """Delete the stored requests that match every filter given, with their trajectories and feedback."""
    from afm.core.records import validated
    from afm.ports.requests import DeleteRequestsRequest

    before = None if older_than is None else datetime.now(UTC) - parse_age(older_than)
    filters = {"project": project, "ids": ids or (), "user": _named(user), "before": before}
    wanted = validated(DeleteRequestsRequest, filters)

    async def remove(platform: "Platform") -> int:
        count = 0
        while deleted := (await platform.services.requests.delete_requests(wanted)).deleted:
            count += deleted
        return count

    show(f"Deleted {on_platform(home, project, remove):,} requests.")


def _named(user: str | None) -> str:
    """A script's unset variable must not widen a deletion to every user."""
    if user == "":
        raise InvalidInput("--user: Must not be blank")
    return user or ""
