"""The `afm datasets` commands."""

import re
from collections.abc import Awaitable, Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal, TypeVar

import typer

from afm.core.errors import InvalidInput
from afm_cli.commands.options import AsJson, Home, Project
from afm_cli.host.run_command import on_platform
from afm_cli.output.registry import show_lineage
from afm_cli.output.terminal import show, show_json, show_table

if TYPE_CHECKING:
    from afm.client.artifacts import ArtifactClient
    from afm.ports.store import Artifact

app = typer.Typer()

Reference = Annotated[
    str,
    typer.Argument(
        metavar="NAME",
        help="The data set: NAME:VERSION, an artifact's id, or a run's name for that run's latest data set.",
    ),
]

_ResultT = TypeVar("_ResultT")


@app.callback(invoke_without_command=True)
def datasets(context: typer.Context, as_json: AsJson = False, project: Project = "default", home: Home = None) -> None:
    """List the data sets, show one, or export one for another trainer."""
    if context.invoked_subcommand:
        context.default_map = {context.invoked_subcommand: {"as_json": as_json, "project": project, "home": home}}
        return

    async def read(artifacts: "ArtifactClient") -> "list[Artifact]":
        from afm.ports.store import Kind

        return [artifact async for artifact in artifacts.list(Kind.DATASET)]

    found = _with_artifacts(read, project, home)
    if as_json:
        show_json(found)
        return
    rows = [
        (
            ", ".join(artifact.names) or artifact.id,
            artifact.manifest.labels.get("dialect", "-"),
            artifact.manifest.labels.get("rows", "-"),
            f"{sum(file.size for file in artifact.manifest.files):,}",
            f"{artifact.created:%F %H:%M}",
        )
        for artifact in found
    ]
    show_table(["names", "dialect", "rows", "bytes", "created (UTC)"], rows)


@app.command("show")
def show_dataset(name: Reference, as_json: AsJson = False, project: Project = "default", home: Home = None) -> None:
    """Print a data set's card, and the artifacts that it was made from."""

    async def read(artifacts: "ArtifactClient") -> None:
        from afm.ports.store import GetLineageRequest
        from afm_trainers.data.datasets import DataSet

        dataset = await DataSet.fetch(artifacts, name)
        lineage = await artifacts.store.get_lineage(GetLineageRequest(project=project, id=dataset.artifact.id))
        if as_json:
            show_json({**dict(dataset.artifact), "card": dataset.card, "lineage": lineage})
        else:
            show(dataset.card)
            show_lineage(lineage)

    _with_artifacts(read, project, home)


@app.command()
def export(
    name: Reference,
    layout: Annotated[
        Literal["messages", "llama-factory", "alpaca", "verl-sft", "verl-rl"],
        typer.Option(
            "--format",
            help="The format to write. messages, llama-factory, alpaca and verl-sft write the data set's "
            "trajectories, and verl-rl writes the tasks of the run NAME.",
        ),
    ],
    output: Annotated[
        Path,
        typer.Option(
            metavar="DIR", file_okay=False, help="The folder to write to. It is created if it does not exist."
        ),
    ],
    split: Annotated[
        Literal["rl", "train", "validation", "test"] | None,
        typer.Option(
            help="Which of the run's tasks --format verl-rl writes. Default: those that were selected for RL, or else"
            " the train split."
        ),
    ] = None,
    data_source: Annotated[
        str | None,
        typer.Option(
            help="With --format verl-rl, the value of the data_source column, by which verl picks its reward "
            "function. Default: afm/VERIFIER, after the run's verifier."
        ),
    ] = None,
    project: Project = "default",
    home: Home = None,
) -> None:
    """Write a data set, or a run's tasks, in the format of another trainer."""
    if layout != "verl-rl" and (split or data_source):
        raise InvalidInput("--split and --data-source are for --format verl-rl")
    stem = re.sub(r"[^\w.-]", "-", name.replace(":", "-v"))

    async def fetch(artifacts: "ArtifactClient") -> Callable[[], tuple[Path, int]]:
        from afm_trainers.data.datasets import DataSet
        from afm_trainers.data.exports import export_dataset
        from afm_trainers.data.verl_export import RunTasks, export_tasks

        if layout == "verl-rl":
            return partial(export_tasks, await RunTasks.fetch(artifacts, name, split), output, stem, data_source)
        return partial(export_dataset, await DataSet.fetch(artifacts, name), layout, output, stem)

    # It is written outside the event loop, where Ctrl-C stops it at once.
    path, rows = _with_artifacts(fetch, project, home)()
    show(f"Wrote {rows:,} rows to {path}")


def _with_artifacts(
    work: Callable[["ArtifactClient"], Awaitable[_ResultT]], project: str, home: Path | None
) -> _ResultT:
    from afm.core.extras import require_extra

    require_extra("services")
    return on_platform(home, project, lambda platform: work(platform.artifacts))
