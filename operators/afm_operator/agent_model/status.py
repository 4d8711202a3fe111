"""Puts what a turn found and did into the AgentModel's status."""

from typing import Literal

from afm.ports.routes import Route
from afm_operator.agent_model.observed import ObservedState
from afm_operator.agent_model.plan import DesiredState, RolloutPlan
from afm_operator.agent_model.resource import AgentModelSpec, AgentModelStatus, CanaryStatus, VersionStatus
from afm_operator.core.context import ReconcileContext
from afm_operator.core.workload_status import Problem

ModelTurn = ReconcileContext[AgentModelSpec, AgentModelStatus]


def refused(turn: ModelTurn, owner: str) -> None:
    turn.status = AgentModelStatus(phase="Refused", conditions=turn.status.conditions)
    message = f"The AgentModel {owner} already serves {turn.spec.model}@{turn.spec.alias}"
    turn.condition("Ready", False, "AliasTaken", message, warning=True)
    turn.condition("UpToDate", False, "AliasTaken")


def waiting(turn: ModelTurn) -> None:
    spec = turn.spec
    turn.set(phase="Waiting")
    message = f"In the project {spec.project}, no version of {spec.model} has the alias {spec.alias} yet"
    turn.condition("Ready", False, "NoAlias", message)
    turn.condition("UpToDate", False, "NoAlias")


def serving(
    turn: ModelTurn,
    seen: ObservedState,
    wishes: DesiredState,
    planned: RolloutPlan,
    route: Route | None,
    draining: list[VersionStatus],
) -> None:
    main = route.main.version if route else None
    versions = [
        VersionStatus(
            version=version,
            role=_role_of(version, main, wishes),
            replicas=replicas,
            ready_replicas=seen.fleet(version).ready,
        )
        for version, replicas in planned.replicas.items()
    ]
    turn.set(
        version=main,
        alias_version=wishes.version,
        ready_replicas=seen.fleet(main).ready if main else 0,
        canary=_canary(turn, seen, wishes, route),
        versions=sorted([*versions, *draining], key=lambda one: one.version),
    )
    _report_ready(turn, seen, wishes, route)
    _report_up_to_date(turn, seen, wishes, main)
    if main is None:
        phase = "Starting"
    elif main != wishes.version:
        phase = "Updating"
    elif not turn.status.holds("Ready"):
        phase = "Starting" if turn.status.phase in ("", "Waiting", "Starting") else "Degraded"
    else:
        phase = "Canary" if turn.status.canary else "Ready"
    turn.set(phase=phase)


def _role_of(version: int, main: int | None, wishes: DesiredState) -> Literal["main", "next", "canary"]:
    return "main" if version == main else "next" if version == wishes.version else "canary"


def _canary(turn: ModelTurn, seen: ObservedState, wishes: DesiredState, route: Route | None) -> CanaryStatus | None:
    asked = turn.spec.canary
    if asked is None or (route and route.main.version == asked.version):
        return None
    if wishes.canary is None:
        return CanaryStatus(version=asked.version, trouble=f"The registry has no {turn.spec.model}:{asked.version}")
    if route is None or wishes.version not in (route.main.version, asked.version):
        return CanaryStatus(version=asked.version, trouble=f"{turn.spec.model}:{wishes.version} is not served yet")
    weight = route.weight if route.canary and route.canary.version == asked.version else 0
    trouble = seen.trouble(asked.version)
    return CanaryStatus(
        version=asked.version,
        weight=weight,
        window=route.window,
        ready=(weight, route.window) == (asked.weight, asked.window),
        trouble=": ".join(trouble) if trouble else "",
    )


def _report_ready(turn: ModelTurn, seen: ObservedState, wishes: DesiredState, route: Route | None) -> None:
    name = f"{turn.spec.model}:{route.main.version if route else wishes.version}"
    busiest = route and (route.canary if route.canary and route.weight == 100 else route.main)
    if not busiest:
        _report_lack(turn, "Ready", seen.trouble(wishes.version), "Starting", f"No pod of {name} is ready yet")
    elif not busiest.address:
        message = f"{name} has no ready pod, so the shared model service answers for it"
        _report_lack(turn, "Ready", seen.trouble(busiest.version), "NoModelPods", message)
    elif not seen.fleet(None).ready:
        _report_lack(turn, "Ready", seen.trouble(None), "NoAgentPods", "No agent pod is ready")
    else:
        turn.condition("Ready", True, "Serving", f"Answering with {name}")


def _report_up_to_date(turn: ModelTurn, seen: ObservedState, wishes: DesiredState, main: int | None) -> None:
    name, trouble = f"{turn.spec.model}:{wishes.version}", seen.trouble(wishes.version)
    # A canary that has all of main's pods leaves none to roll out.
    is_lent = not wishes.surge and wishes.canary is not None and wishes.canary.weight == 100
    if main != wishes.version:
        _report_lack(turn, "UpToDate", trouble, "Loading", f"{name} takes over when its pods are ready")
    elif not (is_lent or seen.is_rolled_out(main)):
        _report_lack(turn, "UpToDate", trouble, "RollingOut", f"Not every pod of {name} is current and ready")
    elif not seen.is_rolled_out(None):
        _report_lack(turn, "UpToDate", seen.trouble(None), "RollingOut", "Not every agent pod is current and ready")
    else:
        turn.condition("UpToDate", True, "UpToDate", f"{name} is rolled out")


def _report_lack(turn: ModelTurn, type: str, trouble: Problem | None, reason: str, message: str) -> None:
    if trouble:
        reason, message = trouble.reason, f"{message}: {trouble.message}"
    turn.condition(type, False, reason, message, warning=trouble is not None)
