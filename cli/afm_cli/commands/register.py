"""afm register."""

import asyncio
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from afm_cli.commands.options import (
    AsJson,
    Corpus,
    Dialect,
    Home,
    Instructions,
    Project,
    ToolNames,
    given,
    offered_tools,
)
from afm_cli.host.run_command import on_platform
from afm_cli.output.terminal import show, show_json

if TYPE_CHECKING:
    from afm_cli.host.platform import Platform

app = typer.Typer()


@app.command()
def register(
    source: Annotated[str, typer.Argument(help="A model's folder, or its name on the Hugging Face hub.")],
    name: Annotated[str, typer.Option(help="Its name in the registry.")],
    dialect: Dialect = None,
    instructions: Instructions = None,
    context_length: Annotated[int | None, typer.Option(help="Over the model's positions, it takes YaRN.")] = None,
    tools: ToolNames = None,
    corpus: Corpus = None,
    as_json: AsJson = False,
    project: Project = "default",
    home: Home = None,
) -> None:
    """Bring a checkpoint into the registry, to serve and evaluate it."""
    from afm.agent.offered_tools import with_offered_tools
    from afm.core.extras import require_extra
    from afm.core.habits import HABITS_FILE, Habits
    from afm.core.records import validated
    from afm.core.yarn import yarn_overrides
    from afm.ports.store import Kind, ModelVersion, RegisterVersionRequest
    from afm.recipe.agent import AgentSpec

    target = {"project": project, "model": name, "stage": "register"}
    validated(RegisterVersionRequest, {**target, "checkpoint": "0" * 64})
    limits, tool_habits = given(context_length=context_length), given(offered=offered_tools(tools), corpus=corpus)
    own = Habits.load(Path(source)) if (Path(source) / HABITS_FILE).exists() else None
    flags = given(dialect=dialect or (own and own.dialect), instructions_file=instructions, tools=tool_habits)
    habits = validated(AgentSpec, {**flags, "limits": limits | given(output_tokens=context_length)}).habits()
    if own and own.dialect == habits.dialect:
        changes = {
            "instructions": habits.instructions if instructions else own.instructions,
            "limits": own.limits.model_copy(update=limits),
            "tools": own.tools.model_copy(update=given(corpus=corpus)),
        }
        habits = own.model_copy(update=changes)
    require_extra("torch")
    from afm_trainers.base_model.pretrained import link_pretrained_model

    async def bring_in(platform: "Platform") -> ModelVersion:
        described = await with_offered_tools(habits, offered_tools(tools), platform.services.tools)
        with platform.artifacts.scratch.folder() as folder:
            framing = await asyncio.to_thread(link_pretrained_model, folder, source)
            yarn_overrides(folder, habits.limits.context_length)
            described.model_copy(update={"framing": own.framing if own else framing}).save(folder)
            origin = Path(source).resolve().name if Path(source).is_dir() else source
            checkpoint = await platform.artifacts.put(folder, Kind.CHECKPOINT, labels={"origin": origin})
        request = validated(RegisterVersionRequest, {**target, "checkpoint": checkpoint})
        return await platform.services.store.register_version(request)

    version = on_platform(home, project, bring_in)
    if as_json:
        show_json(version)
    else:
        show(f"Registered {version.reference}, checkpoint {version.checkpoint}.")
