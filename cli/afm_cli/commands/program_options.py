"""The flags with which `afm eval` and `afm promote` measure a model inside a team's own agent."""

from typing import TYPE_CHECKING, Annotated, Any

import typer

from afm.core.errors import InvalidInput
from afm_cli.commands.options import without_none

if TYPE_CHECKING:
    from afm.recipe.program import ProgramSpec


def _flag(text: str, **more: Any) -> Any:
    return typer.Option(help=text, rich_help_panel="Inside your own agent", **more)


AgentCommand = Annotated[
    str | None,
    _flag(
        "A shell command that is started for each episode, gets the task on its input, and prints its answer. "
        "Default: the platform's agent loop, or the program of the run whose tasks are used.",
        metavar="COMMAND",
    ),
]
AgentUrl = Annotated[
    str | None,
    _flag(
        "The URL of an agent that is already running, to which each episode is posted. Default: no such agent.",
        metavar="URL",
    ),
]
AgentEnv = Annotated[
    list[str] | None,
    _flag(
        "The name of an environment variable that --agent-command inherits, or NAME=VALUE to set one. A value is "
        "stored, so give a key by its name. Repeat it for several. Default: only the likes of PATH and HOME.",
        metavar="NAME",
    ),
]
AgentSeconds = Annotated[
    float | None,
    _flag(
        "The most seconds that the agent may take for one task, apart from waiting for the model. Default: 600, or "
        "the limit of the run whose tasks are used."
    ),
]
AgentCalls = Annotated[
    int | None,
    _flag(
        "The most calls to the model that the agent may make for one task. Default: 100, or the limit of the run "
        "whose tasks are used."
    ),
]


def program_of(
    command: str | None, url: str | None, variables: list[str] | None, seconds: float | None, calls: int | None
) -> "ProgramSpec | None":
    if command is None and url is None:
        if given := without_none(env=variables, seconds=seconds, calls=calls):
            raise InvalidInput(f"--agent-{min(given)} needs --agent-command or --agent-url")
        return None
    if url is not None and (command is not None or variables):
        raise InvalidInput(
            "--agent-url is for an agent that runs already, so it takes no --agent-command or --agent-env"
        )

    from afm.core.records import validated
    from afm.recipe.program import ProgramSpec

    limits = without_none(seconds=seconds, calls=calls)
    values = dict(one.split("=", 1) for one in variables or () if "=" in one)
    inherited = [one for one in variables or () if "=" not in one]
    fields = {"command": command, "url": url, "env": values, "passEnv": inherited, "limits": limits}
    return validated(ProgramSpec, fields, "--agent-command" if url is None else "--agent-url")
