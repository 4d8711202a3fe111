"""The console's routes for runs: their stages, training curves and filter reports."""

from contextlib import suppress
from typing import Any

from pydantic_core import to_jsonable_python

from afm.core.concurrency import gather_or_cancel
from afm.core.errors import NotFound
from afm.core.records import Name, validated
from afm.ports.metrics import MAX_STEPS, ListMetricsRequest
from afm.ports.store import GetSpendingRequest, Kind, ListVersionsRequest
from afm_services.gateway.console.artifacts import ArtifactReader
from afm_services.gateway.endpoints import RequestBody, RouteContext

_STAGES = ("tasks", "distill", "base", "sft", "rl", "evaluate", "promote")
_SECTIONS = {"base": "model"}
_FUNNEL_FILE = "funnel.json"


class RunBody(RequestBody):
    run: Name


class CurvesBody(RunBody):
    cursor: int = 0


async def list_runs(body: RequestBody, endpoints: RouteContext) -> object:
    """The one that last finished a stage comes first."""
    reader = ArtifactReader.of(endpoints)
    runs: dict[str, dict[str, Any]] = {}
    for name, result in (await reader.named(Kind.STAGE_RESULT)).items():
        run, _, stage = name.partition("/")
        runs[run] = {"name": run, "stage": stage, "updated": result.created, "versions": []}
    for version in await reader.store.list_versions(ListVersionsRequest(project=reader.project)):
        if version.run in runs:
            runs[version.run]["versions"].append(version)
    return to_jsonable_python(sorted(runs.values(), key=lambda run: run["updated"], reverse=True))


async def show_run(body: RunBody, endpoints: RouteContext) -> object:
    reader = ArtifactReader.of(endpoints)
    spec = (await reader.record(await reader.find(Kind.RECIPE, body.run)))["spec"]
    planned = [stage for stage in _STAGES if spec.get(_SECTIONS.get(stage, stage))]
    results = await gather_or_cancel(_result_of(reader, body.run, stage) for stage in planned)
    finished: dict[str, Any] = {}
    last = ""
    for stage, result in zip(planned, results, strict=True):
        if not result or result["after"] != last:  # The rest is left over from before the recipe changed.
            break
        finished[stage], last = result, result["id"]
    shown = ("headline", "seconds", "finished", "artifacts")
    return {
        "stages": [
            {"name": name} | {key: finished[name][key] for key in shown if name in finished} for name in planned
        ],
        "evaluations": finished.get("evaluate", {}).get("details", {}).get("evaluations", {}),
        "gate": finished.get("promote", {}).get("details"),
        "spending": dict(await reader.store.get_spending(GetSpendingRequest(project=reader.project, run=body.run))),
    }


async def follow_curves(body: CurvesBody, endpoints: RouteContext) -> object:
    request = validated(ListMetricsRequest, {**dict(body), "project": endpoints.project})
    page = await endpoints.services.metrics.list_metrics(request)
    return {**page.model_dump(mode="json"), "more": len(page.steps) == MAX_STEPS}


async def list_funnels(body: RequestBody, endpoints: RouteContext) -> object:
    """Newest first. A distillation that kept nothing is among them."""
    return list(reversed(await ArtifactReader.of(endpoints).named(Kind.RUNS)))


async def show_funnel(body: RunBody, endpoints: RouteContext) -> object:
    reader = ArtifactReader.of(endpoints)
    return await reader.record(await reader.find(Kind.RUNS, body.run), _FUNNEL_FILE)


async def _result_of(reader: ArtifactReader, run: str, stage: str) -> Any:
    with suppress(NotFound):
        return await reader.record(await reader.find(Kind.STAGE_RESULT, f"{run}/{stage}"))
