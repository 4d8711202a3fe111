"""The commands `afm promote` and `afm decisions`, and the `afm gate` that a Promotion's Job runs."""

import asyncio
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from afm.core.errors import InvalidInput
from afm.core.exit_codes import ExitCode
from afm_cli.commands.options import Alias, AsJson, Home, Project, without_none
from afm_cli.host.run_command import on_platform
from afm_cli.host.sigterm import exit_on_sigterm, until_sigterm
from afm_cli.output.exit_codes import GATE_EXIT_CODES
from afm_cli.output.registry import show_move
from afm_cli.output.terminal import print_stderr, show_json, show_table

if TYPE_CHECKING:
    from afm.client.promotion_decisions import DecisionRecord
    from afm_cli.host.platform import Platform

app = typer.Typer()

Candidate = Annotated[
    str, typer.Argument(help="The version to promote, as NAME:VERSION. Without --agent-model, NAME@ALIAS works too.")
]
RunName = Annotated[
    str,
    typer.Option(help="The run whose test tasks and gate settings to use. Default: the run that made the candidate."),
]


def _on_a_cluster(text: str, **more: Any) -> Any:
    return typer.Option(help=text, rich_help_panel="On a cluster", **more)


@app.command()
def promote(
    reference: Candidate,
    alias: Alias = "production",
    run: RunName = "",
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
    as_json: AsJson = False,
    project: Project = "default",
    home: Home = None,
) -> None:
    """Put a model version through the promotion gate, and give it the alias if it passes."""
    if agent_model is None:
        place = without_none(namespace=namespace, context=context, kubeconfig=kubeconfig)
        if misplaced := without_none(rollout=rollout, name=name, timeout=timeout) | place:
            raise InvalidInput(f"--{min(misplaced)} is for a Promotion on a cluster, which needs --agent-model")
        raise typer.Exit(asyncio.run(_promote_here(reference, alias, run, override, as_json, project, home)))
    if override is not None:
        raise InvalidInput("--override makes no Promotion: leave out --agent-model, and name the store by AFM_ADDRESS")

    from afm.core.extras import require_extra
    from afm.recipe.loading import read_yaml, validate_strictly
    from afm.recipe.promotion import PromotionSpec, RolloutSpec

    steps = validate_strictly(RolloutSpec, read_yaml(rollout), str(rollout)) if rollout else RolloutSpec()
    target = {"agentModel": agent_model, "candidate": reference, "run": run or None}
    spec = validate_strictly(PromotionSpec, steps.model_dump(mode="json", by_alias=True) | target)
    require_extra("kubernetes")
    from afm.client.promotions import PromotionClient
    from afm_cli.output.promotions import show_outcome

    client = PromotionClient.open(kubeconfig, context, namespace)
    promotion = client.create_or_rejoin(spec, name or "", project, alias, print_stderr)
    if wait:
        promotion = client.wait(promotion, timeout, print_stderr)
    raise typer.Exit(show_outcome(promotion, waited=wait, as_json=as_json))


@app.command()
def decisions(
    reference: Annotated[
        str,
        typer.Argument(
            help="List only the decisions about this model or version, given as NAME or NAME:VERSION. Default: those "
            "about all."
        ),
    ] = "",
    as_json: AsJson = False,
    project: Project = "default",
    home: Home = None,
) -> None:
    """List what the cluster's Promotions decided, oldest first. With --json, each decision has its evidence."""
    from afm.client.promotion_decisions import list_decisions

    async def read(platform: "Platform") -> list["DecisionRecord"]:
        labels = {"candidate" if ":" in reference else "model": reference} if reference else {}
        return await list_decisions(platform.artifacts, **labels)

    found = on_platform(home, project, read)
    if as_json:
        show_json(found)
        return
    rows = [
        (
            f"{one.time:%F %H:%M}",
            one.promotion,
            one.candidate,
            one.ending or one.point,
            one.decision,
            ". ".join(one.reasons),
        )
        for one in found
    ]
    show_table(["decided (UTC)", "promotion", "candidate", "at", "decision", "why"], rows)


@app.command(hidden=True)
def gate(
    reference: Candidate,
    name: Annotated[str, typer.Option(help="The name under which the gate's evidence is stored.")],
    changes: Annotated[str, typer.Option(help="Changes to the run's gate settings, as a JSON object.")] = "{}",
    alias: Alias = "production",
    run: RunName = "",
    project: Project = "default",
    home: Home = None,
) -> None:
    """Run the gate and store its evidence, whatever it says. The alias stays."""
    exit_on_sigterm()
    import json

    from afm.core.extras import require_extra
    from afm.core.records import validated
    from afm.recipe.promotion import GateOverrides
    from afm.runtime.settings import load_settings

    try:
        changed = validated(GateOverrides, json.loads(changes), "--changes").model_dump(exclude_none=True)
    except ValueError as error:
        raise InvalidInput(f"--changes is not JSON: {error}") from None
    require_extra("services")
    from afm_cli.host.gate import open_stored_gate
    from afm_cli.host.platform import open_platform
    from afm_trainers.evaluation.promotion import run_gate

    async def run_and_show() -> None:
        async with open_platform(load_settings(home), project) as platform:
            candidate = await platform.resolve(reference)
            async with open_stored_gate(platform, run or candidate.run, alias=alias, **changed) as (reopened, spec):
                show_json((await run_gate(reopened, candidate, spec, name))[1])

    asyncio.run(until_sigterm(run_and_show))


async def _promote_here(
    reference: str, alias: str, run: str, override: str | None, as_json: bool, project: str, home: Path | None
) -> ExitCode:
    from afm.core.extras import require_extra
    from afm.core.records import validated
    from afm.ports.access import Role
    from afm.ports.store import MoveAliasRequest
    from afm.runtime.settings import load_settings
    from afm_cli.host.platform import open_platform

    async with (
        open_platform(load_settings(home), project) as platform,
        platform.requiring_role(Role.PROMOTER, "A promotion"),
    ):
        candidate = await platform.resolve(reference)
        target = {"project": project, "model": candidate.model, "alias": alias, "version": candidate.version}
        if override is not None:
            request = validated(MoveAliasRequest, {**target, "override_reason": override})
            show_move(await platform.services.store.move_alias(request), as_json)
            return ExitCode.DONE
        validated(MoveAliasRequest, {**target, "evidence": "to come"})  # Refuses a bad alias before the gate runs.
        require_extra("services")
        from afm_cli.host.gate import open_stored_gate
        from afm_cli.output.results import show_promotion
        from afm_trainers.evaluation.promotion import gate_and_promote, holder_of

        async with open_stored_gate(platform, run or candidate.run, alias=alias) as (reopened, spec):
            evidence = await gate_and_promote(reopened, candidate, spec)
            holder = await holder_of(reopened, candidate.model, alias)
    if as_json:
        show_json(evidence)
    else:
        show_promotion(evidence, holder.reference if holder else "")
    return GATE_EXIT_CODES[evidence.decision]
