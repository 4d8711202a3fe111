"""The command `afm register`."""

from typing import Annotated

import typer

from afm_cli.commands.options import (
    AsJson,
    Corpus,
    Dialect,
    Home,
    Instructions,
    Project,
    ToolNames,
    offered_tools,
)
from afm_cli.host.run_command import on_platform
from afm_cli.output.terminal import print_stderr, show, show_json

app = typer.Typer()


@app.command()
def register(
    source: Annotated[str, typer.Argument(help="The model to register: a folder, or a name on the Hugging Face hub.")],
    name: Annotated[
        str, typer.Option(help="The model's name in the registry. The checkpoint becomes a version of this name.")
    ],
    dialect: Dialect = None,
    instructions: Instructions = None,
    context_length: Annotated[
        int | None,
        typer.Option(
            help="The most tokens in an episode's context. Above the length that the model was trained for, YaRN "
            "extends its positions. Default: the checkpoint's agent settings, or else the dialect's."
        ),
    ] = None,
    tools: ToolNames = None,
    corpus: Corpus = None,
    as_json: AsJson = False,
    project: Project = "default",
    home: Home = None,
) -> None:
    """Add a checkpoint to the registry, so that it can be served and evaluated."""
    from afm.core.extras import require_extra
    from afm_trainers.base_model.registration import Registration

    registration = Registration.of(
        source,
        project,
        name,
        dialect=dialect,
        instructions=instructions,
        context_length=context_length,
        tools=offered_tools(tools),
        corpus=corpus,
    )
    require_extra("torch")
    version = on_platform(
        home, project, lambda platform: registration.register(platform.services, platform.artifacts, print_stderr)
    )
    if as_json:
        show_json(version)
    else:
        show(f"Registered {version.reference}, checkpoint {version.checkpoint}.")
