"""Keeps an AgentModel's pods and its route on the versions that the alias and the canary name.

The route is written before any pod is taken away, and pods that it has left stay for a drain.
"""

from collections.abc import Iterable, Mapping
from datetime import timedelta

from afm.ports.routes import ListRoutesRequest, PutRouteRequest, Route, Target
from afm.ports.store import ListVersionsRequest, ModelVersion
from afm_operator.agent_model.alias_ownership import alias_owners
from afm_operator.agent_model.children import KINDS, ChildManifests
from afm_operator.agent_model.observed import ObservedState, version_of
from afm_operator.agent_model.plan import DesiredState, RolloutPlan, TrafficSplit, plan
from afm_operator.agent_model.resource import VersionStatus
from afm_operator.agent_model.status import ModelContext, mark_refused, mark_serving, mark_waiting
from afm_operator.core.context import now
from afm_operator.core.resources import Manifest


async def reconcile(ctx: ModelContext) -> None:
    spec, observed = ctx.spec, await ObservedState.read(ctx)
    key = (spec.project, spec.model, spec.alias)
    if (owner := (await alias_owners(ctx.cluster)).get(key, ctx.name)) != ctx.name:
        await _keep_only(ctx, observed, [])
        mark_refused(ctx, owner)
        return

    children = ChildManifests(ctx.name, spec, ctx.settings, ctx.labels())
    manifests = children.agents(spec.agents.within_bounds(observed.counts(None).replicas))
    listed = await ctx.services.store.list_versions(ListVersionsRequest(project=spec.project, model=spec.model))
    versions = {one.version: one for one in listed}
    ctx.set_status(address=children.address)
    if not (alias_version := next((one.version for one in listed if spec.alias in one.aliases), None)):
        await _keep_only(ctx, observed, manifests)
        mark_waiting(ctx)
        return

    routes = await ctx.services.routes.list_routes(ListRoutesRequest())
    last = next((route for route in routes if (route.project, route.model, route.alias) == key), None)
    desired = _desired_state(ctx, observed, alias_version, versions, last)
    planned = plan(desired, _split_of(last) if last else None, observed.pod_counts)
    route = _route_of(planned.split, planned, children, observed, versions) if planned.split else None
    if route and route != last:
        await ctx.services.routes.put_route(PutRouteRequest(route=route))

    # An autoscaler would fill the room that main has made for another version.
    is_alone = len({*planned.replicas, *observed.pod_counts}) == 1
    for version, replicas in planned.replicas.items():
        autoscaled = route is not None and version == route.main.version and (desired.surge or is_alone)
        manifests += children.model(version, replicas, surge=desired.surge, autoscaled=autoscaled)
    draining = _draining(ctx, observed, planned)
    await _keep_only(ctx, observed, manifests, [one.version for one in draining])
    mark_serving(ctx, await ObservedState.read(ctx), desired, planned, route, draining)


def _desired_state(
    ctx: ModelContext,
    observed: ObservedState,
    alias_version: int,
    versions: Mapping[int, ModelVersion],
    last: Route | None,
) -> DesiredState:
    spec, status = ctx.spec, ctx.status
    main = last.main.version if last else alias_version
    is_autoscaled = observed.child("HorizontalPodAutoscaler", main) and observed.child("Deployment", main)
    replicas = spec.within_bounds(observed.counts(main).replicas if is_autoscaled else status.replicas or 0)
    canary = spec.canary if spec.canary and spec.canary.version in versions else None
    lending = not canary.surge if canary else status.lending and {main, *observed.pod_counts} != {alias_version}
    ctx.set_status(replicas=replicas, lending=lending)
    return DesiredState(alias_version, replicas, spec.surge and not lending, canary)


def _split_of(route: Route) -> TrafficSplit:
    return TrafficSplit(route.main.version, route.canary.version if route.canary else None, route.weight, route.window)


def _route_of(
    split: TrafficSplit,
    planned: RolloutPlan,
    children: ChildManifests,
    observed: ObservedState,
    versions: Mapping[int, ModelVersion],
) -> Route:
    def target(version: int) -> Target:
        has_pods = planned.replicas.get(version) and observed.counts(version).ready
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


def _draining(ctx: ModelContext, observed: ObservedState, planned: RolloutPlan) -> list[VersionStatus]:
    """Those whose pods stay a while longer. One with no ready pod has no episode to finish."""
    began = {one.version: one.draining_since for one in ctx.status.versions}
    draining = []
    for version, counts in observed.pod_counts.items():
        since = began.get(version) or now()
        left = since + timedelta(seconds=ctx.spec.drain_seconds) - now()
        if version not in planned.replicas and counts.ready and left > timedelta():
            ctx.requeue_after(left.total_seconds())
            draining.append(
                VersionStatus(
                    version=version,
                    role="draining",
                    replicas=counts.replicas,
                    ready_replicas=counts.ready,
                    draining_since=since,
                )
            )
    return draining


async def _keep_only(
    ctx: ModelContext, observed: ObservedState, manifests: list[Manifest], draining: Iterable[int] = ()
) -> None:
    wanted, spared = {(one["kind"], one["metadata"]["name"]) for one in manifests}, set(draining)
    for kind in KINDS:
        for child in observed.children[kind]:
            is_spared = version_of(child) in spared and kind != "HorizontalPodAutoscaler"
            if (kind, child["metadata"]["name"]) not in wanted and not is_spared:
                await ctx.cluster.delete(kind, child["metadata"]["name"])
    for manifest in manifests:
        await ctx.apply_child(manifest)
