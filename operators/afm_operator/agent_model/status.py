"""Writes what a reconcile found and did into the AgentModel's status."""

from typing import Literal

from afm.ports.routes import Route
from afm_operator.agent_model.observed import ObservedState
from afm_operator.agent_model.plan import DesiredState, RolloutPlan
from afm_operator.agent_model.resource import AgentModelSpec, AgentModelStatus, CanaryStatus, VersionStatus
from afm_operator.core.context import ReconcileContext
from afm_operator.core.workload_status import Problem

ModelContext = ReconcileContext[AgentModelSpec, AgentModelStatus]


def mark_refused(ctx: ModelContext, owner: str) -> None:
    ctx.status = AgentModelStatus(phase="Refused", conditions=ctx.status.conditions)
    message = f"The AgentModel {owner} already serves {ctx.spec.model}@{ctx.spec.alias}"
    ctx.set_condition("Ready", False, "AliasTaken", message, warning=True)
    ctx.set_condition("UpToDate", False, "AliasTaken")


def mark_waiting(ctx: ModelContext) -> None:
    spec = ctx.spec
    ctx.set_status(phase="Waiting")
    message = f"In the project {spec.project}, no version of {spec.model} has the alias {spec.alias} yet"
    ctx.set_condition("Ready", False, "NoAlias", message)
    ctx.set_condition("UpToDate", False, "NoAlias")


def mark_serving(
    ctx: ModelContext,
    observed: ObservedState,
    desired: DesiredState,
    planned: RolloutPlan,
    route: Route | None,
    draining: list[VersionStatus],
) -> None:
    main = route.main.version if route else None
    versions = [
        VersionStatus(
            version=version,
            role=_role_of(version, main, desired),
            replicas=replicas,
            ready_replicas=observed.counts(version).ready,
        )
        for version, replicas in planned.replicas.items()
    ]
    ctx.set_status(
        version=main,
        alias_version=desired.version,
        ready_replicas=observed.counts(main).ready if main else 0,
        canary=_canary(ctx, observed, desired, route),
        versions=sorted([*versions, *draining], key=lambda one: one.version),
    )
    _report_ready(ctx, observed, desired, route)
    _report_up_to_date(ctx, observed, desired, main)
    if main is None:
        phase = "Starting"
    elif main != desired.version:
        phase = "Updating"
    elif not ctx.status.holds("Ready"):
        phase = "Starting" if ctx.status.phase in ("", "Waiting", "Starting") else "Degraded"
    else:
        phase = "Canary" if ctx.status.canary else "Ready"
    ctx.set_status(phase=phase)


def _role_of(version: int, main: int | None, desired: DesiredState) -> Literal["main", "next", "canary"]:
    return "main" if version == main else "next" if version == desired.version else "canary"


def _canary(
    ctx: ModelContext, observed: ObservedState, desired: DesiredState, route: Route | None
) -> CanaryStatus | None:
    asked = ctx.spec.canary
    if asked is None or (route and route.main.version == asked.version):
        return None
    if desired.canary is None:
        return CanaryStatus(version=asked.version, trouble=f"The registry has no {ctx.spec.model}:{asked.version}")
    if route is None or desired.version not in (route.main.version, asked.version):
        return CanaryStatus(version=asked.version, trouble=f"{ctx.spec.model}:{desired.version} is not served yet")
    weight = route.weight if route.canary and route.canary.version == asked.version else 0
    problem = observed.problem(asked.version)
    return CanaryStatus(
        version=asked.version,
        weight=weight,
        window=route.window,
        ready=(weight, route.window) == (asked.weight, asked.window),
        trouble=": ".join(problem) if problem else "",
    )


def _report_ready(ctx: ModelContext, observed: ObservedState, desired: DesiredState, route: Route | None) -> None:
    name = f"{ctx.spec.model}:{route.main.version if route else desired.version}"
    busiest = route and (route.canary if route.canary and route.weight == 100 else route.main)
    if not busiest:
        _report_false(ctx, "Ready", observed.problem(desired.version), "Starting", f"No pod of {name} is ready yet")
    elif not busiest.address:
        message = f"{name} has no ready pod, so the shared model service answers for it"
        _report_false(ctx, "Ready", observed.problem(busiest.version), "NoModelPods", message)
    elif not observed.counts(None).ready:
        _report_false(ctx, "Ready", observed.problem(None), "NoAgentPods", "No agent pod is ready")
    else:
        ctx.set_condition("Ready", True, "Serving", f"Answering with {name}")


def _report_up_to_date(ctx: ModelContext, observed: ObservedState, desired: DesiredState, main: int | None) -> None:
    name, problem = f"{ctx.spec.model}:{desired.version}", observed.problem(desired.version)
    # A canary that has all of main's pods leaves none to roll out.
    is_lent = not desired.surge and desired.canary is not None and desired.canary.weight == 100
    if main != desired.version:
        _report_false(ctx, "UpToDate", problem, "Loading", f"{name} takes over when its pods are ready")
    elif not (is_lent or observed.is_rolled_out(main)):
        _report_false(ctx, "UpToDate", problem, "RollingOut", f"Not every pod of {name} is current and ready")
    elif not observed.is_rolled_out(None):
        _report_false(ctx, "UpToDate", observed.problem(None), "RollingOut", "Not every agent pod is current and ready")
    else:
        ctx.set_condition("UpToDate", True, "UpToDate", f"{name} is rolled out")


def _report_false(ctx: ModelContext, type: str, problem: Problem | None, reason: str, message: str) -> None:
    if problem:
        reason, message = problem.reason, f"{message}: {problem.message}"
    ctx.set_condition(type, False, reason, message, warning=problem is not None)
