"""afm promote, afm decisions, and the afm gate that a Promotion's Job runs."""

import asyncio
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from afm.core.errors import InvalidInput
from afm.core.exit_codes import ExitCode
from afm_cli.commands.options import GATE_EXIT_CODES, Alias, AsJson, Home, Project, given
from afm_cli.commands.registry import resolve, show_move
from afm_cli.host.run_command import on_platform
from afm_cli.host.sigterm import exit_on_sigterm, until_sigterm
from afm_cli.output.terminal import show_json, show_table

if TYPE_CHECKING:
    from afm.client.promotion_decisions import DecisionRecord
    from afm_cli.host.platform import Platform

app = typer.Typer()

Candidate = Annotated[str, typer.Argument(help="The candidate, as NAME:VERSION, or off a cluster also NAME@ALIAS.")]
RunName = Annotated[str, typer.Option(help="Whose test tasks and gate to use. Default: the candidate's run.")]


def _on_a_cluster(text: str, **more: Any) -> Any:
    return typer.Option(help=text, rich_help_panel="On a cluster", **more)


@app.command()
def promote(
    reference: Candidate,
    alias: Alias = "production",
    run: RunName = "",
    override: Annotated[str | None, typer.Option(metavar="REASON", help="Skip the gate, and record why.")] = None,
    wait: Annotated[bool, typer.Option("--wait", help="Wait for the decision, as always off a cluster.")] = False,
    agent_model: Annotated[str | None, _on_a_cluster("Make a Promotion for this AgentModel.")] = None,
    rollout: Annotated[Path | None, _on_a_cluster("YAML with its steps, limits and approval.", metavar="FILE")] = None,
    name: Annotated[str | None, _on_a_cluster("The Promotion's. Default: the same for the same request.")] = None,
    timeout: Annotated[int | None, _on_a_cluster("Seconds to wait. The Promotion goes on.", min=0)] = None,
    namespace: Annotated[str | None, _on_a_cluster("Default: the context's.")] = None,
    context: Annotated[str | None, _on_a_cluster("Default: the kubeconfig's current one.")] = None,
    kubeconfig: Annotated[Path | None, _on_a_cluster("Default: as for kubectl.", metavar="FILE")] = None,
    as_json: AsJson = False,
    project: Project = "default",
    home: Home = None,
) -> None:
    """Put a version through the gate, and give it the alias if it passes."""
    if agent_model is None:
        place = given(namespace=namespace, context=context, kubeconfig=kubeconfig)
        if misplaced := given(rollout=rollout, name=name, timeout=timeout) | place:
            raise InvalidInput(f"--{min(misplaced)} is for a Promotion on a cluster, which needs --agent-model")
        raise typer.Exit(asyncio.run(_promote_here(reference, alias, run, override, as_json, project, home)))
    if override is not None:
        raise InvalidInput("--override makes no Promotion: leave out --agent-model, and name the store by AFM_ADDRESS")

    from afm.core.extras import require_extra
    from afm.recipe.loading import read_yaml, strictly
    from afm.recipe.rollout import PromotionSpec, RolloutSpec

    steps = strictly(RolloutSpec, read_yaml(rollout), str(rollout)) if rollout else RolloutSpec()
    target = {"agentModel": agent_model, "candidate": reference, "run": run or None}
    spec = strictly(PromotionSpec, steps.model_dump(mode="json", by_alias=True) | target)
    require_extra("kubernetes")
    from afm_cli.commands import promoting

    cluster = promoting.Namespace.open(kubeconfig, context, namespace)
    promotion = promoting.join(cluster, spec, name or "", project, alias)
    if wait:
        promotion = promoting.follow(cluster, promotion, timeout)
    raise typer.Exit(promoting.report(promotion, waited=wait, as_json=as_json))


@app.command()
def decisions(
    reference: Annotated[str, typer.Argument(help="NAME or NAME:VERSION. Default: every model.")] = "",
    as_json: AsJson = False,
    project: Project = "default",
    home: Home = None,
) -> None:
    """List what Promotions decided, oldest first. With --json, each has its evidence."""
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
    name: Annotated[str, typer.Option(help="What the evidence is stored as.")],
    changes: Annotated[str, typer.Option(help="To the run's gate, in JSON.")] = "{}",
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
    from afm.recipe.rollout import GateOverrides
    from afm.runtime.settings import load_settings

    try:
        changed = validated(GateOverrides, json.loads(changes), "--changes").model_dump(exclude_none=True)
    except ValueError as error:
        raise InvalidInput(f"--changes is not JSON: {error}") from None
    require_extra("services")
    from afm_cli.commands.gating import gate_of
    from afm_cli.host.platform import open_platform
    from afm_trainers.evaluation.promotion import run_gate

    async def judge() -> None:
        async with open_platform(load_settings(home), project) as platform:
            candidate = await resolve(platform.services.store, project, reference)
            async with gate_of(platform, run or candidate.run, alias=alias, **changed) as (reopened, spec):
                show_json((await run_gate(reopened, candidate, spec, name))[1])

    asyncio.run(until_sigterm(judge))


async def _promote_here(
    reference: str, alias: str, run: str, override: str | None, as_json: bool, project: str, home: Path | None
) -> ExitCode:
    from afm.core.extras import require_extra
    from afm.core.records import validated
    from afm.ports.access import Role
    from afm.ports.store import MoveAliasRequest
    from afm.runtime.settings import load_settings
    from afm_cli.host.platform import open_platform

    async with open_platform(load_settings(home), project) as platform, platform.needing(Role.PROMOTER, "A promotion"):
        candidate = await resolve(platform.services.store, project, reference)
        target = {"project": project, "model": candidate.model, "alias": alias, "version": candidate.version}
        if override is not None:
            request = validated(MoveAliasRequest, {**target, "override_reason": override})
            show_move(await platform.services.store.move_alias(request), as_json)
            return ExitCode.DONE
        validated(MoveAliasRequest, {**target, "evidence": "to come"})
        require_extra("services")
        from afm_cli.commands.gating import gate_of
        from afm_cli.output.results import show_promotion
        from afm_trainers.evaluation.promotion import gate_and_promote, holder_of

        async with gate_of(platform, run or candidate.run, alias=alias) as (reopened, spec):
            evidence = await gate_and_promote(reopened, candidate, spec)
            holder = await holder_of(reopened, candidate.model, alias)
    if as_json:
        show_json(evidence)
    else:
        show_promotion(evidence, holder.reference if holder else "")
    return GATE_EXIT_CODES[evidence.decision]
