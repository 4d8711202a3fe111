"""The command `afm promote`."""

import asyncio
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from afm.core.errors import InvalidInput
from afm.core.extras import require_extra
from afm_cli.commands.gate_options import Candidate, Floor, Margin, MinTasks, RunName, SliceFloors, gate_overrides
from afm_cli.commands.options import (
    Alias,
    AnswerKey,
    AsJson,
    ContextKey,
    Encoding,
    Home,
    Include,
    Preset,
    Project,
    QuestionKey,
    Sheets,
    SourceKey,
    TagKeys,
    read_options,
    without_none,
)
from afm_cli.commands.program_options import AgentCalls, AgentCommand, AgentEnv, AgentSeconds, AgentUrl, program_of
from afm_cli.host.promotion import promote_here
from afm_cli.host.run_command import on_platform
from afm_cli.output.terminal import print_stderr

if TYPE_CHECKING:
    from afm.evaluation.gate import GateEvidence
    from afm.ports.store import ModelVersion
    from afm_cli.host.platform import Platform

app = typer.Typer()

_CONCURRENCY = 32


def _on_a_cluster(text: str, **more: Any) -> Any:
    return typer.Option(help=text, rich_help_panel="On a cluster", **more)


@app.command()
def promote(
    reference: Candidate,
    alias: Alias = "production",
    run: RunName = "",
    tasks: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE",
            help="A task file on which to compare the version with the one that has the alias. Default: the test "
            "tasks of a run.",
        ),
    ] = None,
    margin: Margin = None,
    floor: Floor = None,
    slice_floors: SliceFloors = None,
    min_tasks: MinTasks = None,
    verifier: Annotated[
        str | None,
        typer.Option(
            help="The verifier that scores the tasks of --tasks that name none, such as exact, math or judge. "
            "Default: the one that the file's layout calls for."
        ),
    ] = None,
    concurrency: Annotated[
        int | None,
        typer.Option(min=1, help=f"With --tasks, the most episodes to run at once. Default: {_CONCURRENCY}."),
    ] = None,
    preset: Preset = None,
    question_key: QuestionKey = None,
    answer_key: AnswerKey = None,
    context_key: ContextKey = None,
    source_key: SourceKey = None,
    tag_keys: TagKeys = None,
    sheets: Sheets = None,
    encoding: Encoding = None,
    include: Include = None,
    override: Annotated[
        str | None,
        typer.Option(
            metavar="REASON", help="Move the alias without running the gate, and record this text as the reason."
        ),
    ] = None,
    wait: Annotated[
        bool,
        typer.Option(
            "--wait",
            help="With --agent-model, wait for the Promotion's decision and exit with its code. Without "
            "--agent-model, the command always waits.",
        ),
    ] = False,
    agent_model: Annotated[
        str | None,
        _on_a_cluster(
            "Create a Promotion on the cluster for the AgentModel with this name. Default: the gate runs in this"
            " process."
        ),
    ] = None,
    rollout: Annotated[
        Path | None,
        _on_a_cluster(
            "A YAML file with the Promotion's canary steps, limits and approval. Default: a Promotion's own defaults.",
            metavar="FILE",
        ),
    ] = None,
    name: Annotated[
        str | None,
        _on_a_cluster(
            "The name of the Promotion. Default: one derived from the request, so that repeating the command "
            "rejoins it."
        ),
    ] = None,
    timeout: Annotated[
        int | None,
        _on_a_cluster(
            "The most seconds that --wait waits. Then the command exits with 1, and the Promotion goes on. "
            "Default: no limit.",
            min=0,
        ),
    ] = None,
    namespace: Annotated[
        str | None,
        _on_a_cluster("The Kubernetes namespace of the AgentModel. Default: that of the kubeconfig's context."),
    ] = None,
    context: Annotated[str | None, _on_a_cluster("The kubeconfig context to use. Default: the current one.")] = None,
    kubeconfig: Annotated[
        Path | None,
        _on_a_cluster(
            "The kubeconfig file with which to reach the cluster. Default: KUBECONFIG or ~/.kube/config, or else"
            " the pod's service account.",
            metavar="FILE",
        ),
    ] = None,
    agent_command: AgentCommand = None,
    agent_url: AgentUrl = None,
    agent_env: AgentEnv = None,
    agent_seconds: AgentSeconds = None,
    agent_calls: AgentCalls = None,
    as_json: AsJson = False,
    project: Project = "default",
    home: Home = None,
) -> None:
    """Put a model version through the promotion gate, and give it the alias if it passes."""
    limits = gate_overrides(slice_floors, margin=margin, floor=floor, min_tasks=min_tasks)
    program = program_of(agent_command, agent_url, agent_env, agent_seconds, agent_calls)
    own_agent = {"agent_command": agent_command, "agent_url": agent_url}
    if agent_model is not None:
        _refuse_flags("cannot go with --agent-model: a Promotion's gate uses the program of the run", **own_agent)
    if override is not None:
        gating = {"margin": margin, "floor": floor, "slice_floor": slice_floors, "min_tasks": min_tasks}
        _refuse_flags("is for the gate, which --override does not run", tasks=tasks, **gating, **own_agent)
    if tasks is None:
        keys = {"question_key": question_key, "answer_key": answer_key, "tag_key": tag_keys}
        keys |= {"context_key": context_key, "source_key": source_key}
        layout = {"preset": preset, "encoding": encoding, "include": include, "sheet": sheets, **keys}
        _refuse_flags("is for a task file, which needs --tasks", verifier=verifier, concurrency=concurrency, **layout)
    else:
        _refuse_flags("uses a run's test tasks, so it cannot go with --tasks", run=run or None, agent_model=agent_model)

    async def run_gate(platform: "Platform", candidate: "ModelVersion") -> tuple[str, "GateEvidence"]:
        from afm.readers.tasks import read_tasks
        from afm_cli.host.gate import gate_on_file, gate_on_run
        from afm_trainers.evaluation.task_file_eval import default_verifier
        from afm_trainers.evaluation.task_file_gate import TaskFileGate

        if tasks is None:
            return await gate_on_run(platform, candidate, run, alias, limits, program=program)
        reading = read_options(
            preset,
            question_key,
            answer_key,
            encoding,
            include,
            tag_keys,
            sheets,
            context_key=context_key,
            source_key=source_key,
        )
        read = await asyncio.to_thread(read_tasks, tasks, reading, verifier, for_program=bool(program))
        scorer = verifier or default_verifier(read)
        gate = TaskFileGate(tasks, read.tasks, scorer, alias, limits, concurrency or _CONCURRENCY, program)
        return await gate_on_file(platform, candidate, gate)

    if agent_model is None:
        place = {"namespace": namespace, "context": context, "kubeconfig": kubeconfig}
        reason = "is for a Promotion on a cluster, which needs --agent-model"
        _refuse_flags(reason, rollout=rollout, name=name, timeout=timeout, **place)
        ground = run_gate if override is None else override
        raise typer.Exit(
            on_platform(home, project, lambda platform: promote_here(platform, reference, alias, ground, as_json))
        )
    if override is not None:
        raise InvalidInput("--override makes no Promotion: leave out --agent-model, and name the store by AFM_ADDRESS")

    from afm.recipe.loading import read_yaml, validate_strictly
    from afm.recipe.promotion import PromotionSpec, RolloutSpec

    steps = validate_strictly(RolloutSpec, read_yaml(rollout), str(rollout)) if rollout else RolloutSpec()
    target = {"agentModel": agent_model, "candidate": reference, "run": run or None, "gate": limits.written()}
    spec = validate_strictly(PromotionSpec, steps.model_dump(mode="json", by_alias=True) | target)
    require_extra("kubernetes")
    from afm.client.promotions import PromotionClient
    from afm_cli.output.promotions import show_outcome

    client = PromotionClient.open(kubeconfig, context, namespace)
    promotion = client.create_or_rejoin(spec, name or "", project, alias, print_stderr)
    if wait:
        promotion = client.wait(promotion, timeout, print_stderr)
    raise typer.Exit(show_outcome(promotion, waited=wait, as_json=as_json))


def _refuse_flags(reason: str, **flags: object) -> None:
    if given := without_none(**flags):
        raise InvalidInput(f"--{min(given).replace('_', '-')} {reason}")
