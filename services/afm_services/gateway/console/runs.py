"""The console's routes for runs: their attempts, results and curves, alone or side by side."""

from contextlib import suppress
from typing import Any

from pydantic import Field

from afm.client.runs import compare_runs, list_attempts
from afm.core.concurrency import gather_or_cancel, in_thread, map_bounded
from afm.core.errors import Corrupt, NotFound
from afm.core.records import Digest, Label, Name, validated
from afm.evaluation.cost_plot import CostPlots, cost_plots
from afm.evaluation.metrics import MetricsSummary
from afm.evaluation.modes import ModeTable
from afm.evaluation.run_comparison import settings_of
from afm.ports.metrics import MAX_STEPS, ListMetricsRequest
from afm.ports.runs import Attempt, AttemptNumber, GetAttemptRequest
from afm.ports.store import GetSpendingRequest, Kind, ListVersionsRequest
from afm_services.gateway.console.artifacts import READS_AT_ONCE, ArtifactReader
from afm_services.gateway.endpoints import RequestBody, RouteContext

MAX_RESULTS = 100


class RunsBody(RequestBody):
    run: Label = ""


class RunBody(RequestBody):
    run: Name
    attempt: AttemptNumber = 0
    """0 stands for the latest."""


class CurvesBody(RunBody):
    cursor: int = 0


class ResultsBody(RequestBody):
    results: tuple[Digest, ...] = Field(max_length=MAX_RESULTS)
    """The ids of `evaluate` stages' results."""


class ComparisonBody(RequestBody):
    addresses: tuple[Label, ...]


async def attempt_of(endpoints: RouteContext, run: str, number: int) -> Attempt:
    request = validated(GetAttemptRequest, {"project": endpoints.project, "run": run, "number": number})
    return await endpoints.services.runs.get_attempt(request)


async def list_runs(body: RunsBody, endpoints: RouteContext) -> object:
    """The run's attempts, or with none named the latest of each run. Newest first."""
    versions = await endpoints.services.store.list_versions(ListVersionsRequest(project=endpoints.project))
    by_checkpoint = {(version.run, version.checkpoint): version for version in versions}

    def listed(attempt: Attempt) -> dict[str, Any]:
        trained = (stage for stage in attempt.stages if stage.name != "base")
        made = dict.fromkeys((attempt.run, stage.artifacts.get("checkpoint", "")) for stage in trained)
        return {
            **attempt.model_dump(exclude={"stages", "recipe_json"}),
            "gate": attempt.gate,
            "stages": [stage.model_dump(include={"name", "state", "result"}) for stage in attempt.stages],
            "versions": [by_checkpoint[key] for key in made if key in by_checkpoint],
        }

    return list(map(listed, await list_attempts(endpoints.services.runs, endpoints.project, body.run)))


async def list_results(body: ResultsBody, endpoints: RouteContext) -> object:
    """For each, how its last checkpoint did when sampled as in serving. Null if the result is removed or damaged."""
    reader = ArtifactReader.of(endpoints)

    async def last_of(result: str) -> object:
        try:
            details = (await _record(reader, Kind.STAGE_RESULT, result)).get("details", {})
        except Corrupt:  # The run's own page says so. It must not hide the other runs.
            return None
        evaluations, split = details.get("evaluations", {}), {"split": details.get("split", "test")}
        last = next((evaluations[name] for name in ("rl", "sft", "base") if name in evaluations), None)
        return last and {name: last.get(name) for name in ("accuracy", "accuracy_interval", "cost_of_pass")} | split

    return await map_bounded(last_of, body.results, READS_AT_ONCE)


async def show_run(body: RunBody, endpoints: RouteContext) -> object:
    reader, attempt = ArtifactReader.of(endpoints), await attempt_of(endpoints, body.run, body.attempt)
    records = await gather_or_cancel(_record(reader, Kind.STAGE_RESULT, stage.result) for stage in attempt.stages)
    results = {stage.name: record for stage, record in zip(attempt.stages, records, strict=True)}
    evaluated, gate = (results.get(name, {}).get("details", {}) for name in ("evaluate", "promote"))
    if not gate and (promote := attempt.stage("promote")):  # On a cluster, a Promotion runs the gate.
        gate = await _record(reader, Kind.GATE, promote.artifacts.get("gate", ""))
    return {
        **attempt.model_dump(exclude={"stages", "recipe_json"}),
        "stages": [{**dict(stage), "seconds": results[stage.name].get("seconds")} for stage in attempt.stages],
        "settings": settings_of(attempt),
        "evaluations": evaluated.get("evaluations", {}),
        "comparisons": evaluated.get("comparisons", {}),
        "modes": evaluated.get("modes", {}),
        "plots": await in_thread(_plots_of, evaluated),
        "split": evaluated.get("split", "test"),
        "gate": gate or None,
        "spending": await reader.store.get_spending(GetSpendingRequest(project=reader.project, run=body.run)),
    }


def _plots_of(evaluated: dict[str, Any]) -> CostPlots | None:
    summaries = {name: MetricsSummary.model_validate(one) for name, one in evaluated.get("evaluations", {}).items()}
    return cost_plots(
        summaries, {name: ModeTable.model_validate(one) for name, one in evaluated.get("modes", {}).items()}
    )


async def follow_curves(body: CurvesBody, endpoints: RouteContext) -> object:
    request = validated(ListMetricsRequest, {**dict(body), "project": endpoints.project})
    page = await endpoints.services.metrics.list_metrics(request)
    return {**page.model_dump(mode="json"), "more": len(page.steps) == MAX_STEPS}


async def compare(body: ComparisonBody, endpoints: RouteContext) -> object:
    """Without curves, which the page follows as they grow."""
    comparison = await compare_runs(endpoints.services, endpoints.project, body.addresses, curves=False)
    return [{**side.model_dump(mode="json"), "gate": side.attempt.gate} for side in comparison.attempts]


async def _record(reader: ArtifactReader, kind: Kind, artifact_id: str) -> dict[str, Any]:
    """Empty if there is none, or if retention has removed it."""
    with suppress(NotFound):
        return dict(await reader.record(await reader.find(kind, artifact_id))) if artifact_id else {}
    return {}
