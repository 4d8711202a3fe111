"""Keeps an AgentModel's pods and its route on the versions that the alias and the canary name.

The route is written before any pod is taken away, and pods that it has left stay for a drain.
"""

from collections.abc import Iterable, Mapping
from datetime import timedelta

from afm.ports.routes import ListRoutesRequest, PutRouteRequest, Route, Target
from afm.ports.store import ListVersionsRequest, ModelVersion
from afm_operator.agent_model import status as report
from afm_operator.agent_model.alias_ownership import claims
from afm_operator.agent_model.children import KINDS, ChildManifests
from afm_operator.agent_model.observed import ObservedState, version_of
from afm_operator.agent_model.plan import DesiredState, RolloutPlan, TrafficSplit, plan
from afm_operator.agent_model.resource import VersionStatus
from afm_operator.agent_model.status import ModelTurn
from afm_operator.core.context import now
from afm_operator.core.resources import Manifest


async def reconcile(turn: ModelTurn) -> None:
    spec, seen = turn.spec, await ObservedState.by(turn)
    key = (spec.project, spec.model, spec.alias)
    if (owner := (await claims(turn.cluster)).get(key, turn.name)) != turn.name:
        await _keep_only(turn, seen, [])
        report.refused(turn, owner)
        return

    children = ChildManifests(turn.name, spec, turn.settings, turn.labels())
    manifests = children.agents(spec.agents.within_bounds(seen.fleet(None).replicas))
    listed = await turn.services.store.list_versions(ListVersionsRequest(project=spec.project, model=spec.model))
    versions = {one.version: one for one in listed}
    turn.set(address=children.address)
    if not (holder := next((one.version for one in listed if spec.alias in one.aliases), None)):
        await _keep_only(turn, seen, manifests)
        report.waiting(turn)
        return

    routes = await turn.services.routes.list_routes(ListRoutesRequest())
    last = next((route for route in routes if (route.project, route.model, route.alias) == key), None)
    wishes = _wishes(turn, seen, holder, versions, last)
    planned = plan(wishes, _split_of(last) if last else None, seen.fleets)
    route = _route_of(planned.split, planned, children, seen, versions) if planned.split else None
    if route and route != last:
        await turn.services.routes.put_route(PutRouteRequest(route=route))

    # An autoscaler would fill the room that main has made for another version.
    is_alone = len({*planned.replicas, *seen.fleets}) == 1
    for version, replicas in planned.replicas.items():
        autoscaled = route is not None and version == route.main.version and (wishes.surge or is_alone)
        manifests += children.model(version, replicas, surge=wishes.surge, autoscaled=autoscaled)
    draining = _draining(turn, seen, planned)
    await _keep_only(turn, seen, manifests, [one.version for one in draining])
    report.serving(turn, await ObservedState.by(turn), wishes, planned, route, draining)


def _wishes(
    turn: ModelTurn, seen: ObservedState, holder: int, versions: Mapping[int, ModelVersion], last: Route | None
) -> DesiredState:
    spec, status = turn.spec, turn.status
    main = last.main.version if last else holder
    is_autoscaled = seen.child("HorizontalPodAutoscaler", main) and seen.child("Deployment", main)
    replicas = spec.within_bounds(seen.fleet(main).replicas if is_autoscaled else status.replicas or 0)
    canary = spec.canary if spec.canary and spec.canary.version in versions else None
    lending = not canary.surge if canary else status.lending and {main, *seen.fleets} != {holder}
    turn.set(replicas=replicas, lending=lending)
    return DesiredState(holder, replicas, spec.surge and not lending, canary)


def _split_of(route: Route) -> TrafficSplit:
    return TrafficSplit(route.main.version, route.canary.version if route.canary else None, route.weight, route.window)


def _route_of(
    split: TrafficSplit,
    planned: RolloutPlan,
    children: ChildManifests,
    seen: ObservedState,
    versions: Mapping[int, ModelVersion],
) -> Route:
    def target(version: int) -> Target:
        has_pods = planned.replicas.get(version) and seen.fleet(version).ready
        address = children.address_of(version) if has_pods else ""
        return Target(version=version, checkpoint=versions[version].checkpoint, address=address)

    return Route(
        project=children.spec.project,
        model=children.spec.model,
        alias=children.spec.alias,
        main=target(split.main),
        canary=target(split.challenger) if split.challenger else None,
        weight=split.weight,
        window=split.window,
    )


def _draining(turn: ModelTurn, seen: ObservedState, planned: RolloutPlan) -> list[VersionStatus]:
    """Those whose pods stay a while longer. One with no ready pod has no episode to finish."""
    began = {one.version: one.draining_since for one in turn.status.versions}
    draining = []
    for version, fleet in seen.fleets.items():
        since = began.get(version) or now()
        left = since + timedelta(seconds=turn.spec.drain_seconds) - now()
        if version not in planned.replicas and fleet.ready and left > timedelta():
            turn.again_in(left.total_seconds())
            draining.append(
                VersionStatus(
                    version=version,
                    role="draining",
                    replicas=fleet.replicas,
                    ready_replicas=fleet.ready,
                    draining_since=since,
                )
            )
    return draining


async def _keep_only(
    turn: ModelTurn, seen: ObservedState, manifests: list[Manifest], draining: Iterable[int] = ()
) -> None:
    wanted, spared = {(one["kind"], one["metadata"]["name"]) for one in manifests}, set(draining)
    for kind in KINDS:
        for child in seen.children[kind]:
            is_spared = version_of(child) in spared and kind != "HorizontalPodAutoscaler"
            if (kind, child["metadata"]["name"]) not in wanted and not is_spared:
                await turn.cluster.delete(kind, child["metadata"]["name"])
    for manifest in manifests:
        await turn.own(manifest)
