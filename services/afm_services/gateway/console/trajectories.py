"""The console's routes for trajectories: pages of summaries, and one trajectory in full."""

from typing import Any

from pydantic import Field

from afm.agent.dialects import ALL_TAGS
from afm.core.concurrency import in_thread
from afm.core.cost import Prices, usage_of
from afm.core.errors import NotFound
from afm.core.records import Label, validated
from afm.core.trajectory import Trajectory
from afm.ports.store import Kind, ListTrajectoriesRequest, ListVersionsRequest
from afm_services.gateway.console.artifacts import ArtifactReader
from afm_services.gateway.console.tokens import token_texts
from afm_services.gateway.endpoints import RequestBody, RouteContext

SUMMARY_CHARACTERS = 2000


class PageBody(RequestBody):
    filters: dict[str, str | int] = Field(default_factory=dict)
    """Fields of ListTrajectoriesRequest."""


class TrajectoryBody(RequestBody):
    id: Label


async def list_labels(body: RequestBody, endpoints: RouteContext) -> object:
    """What the filters offer: the runs, and a name for each checkpoint that has one."""
    reader = ArtifactReader.of(endpoints)
    results = await reader.named(Kind.STAGE_RESULT)
    bases = {name: result.manifest.parents for name, result in results.items() if name.endswith("/base")}
    models = {checkpoint: name for name, made in bases.items() for checkpoint in made}
    versions = await reader.store.list_versions(ListVersionsRequest(project=reader.project))
    return {
        "runs": sorted({name.partition("/")[0] for name in results}),
        "models": models | {version.checkpoint: version.reference for version in versions},
    }


async def list_trajectories(body: PageBody, endpoints: RouteContext) -> object:
    reader = ArtifactReader.of(endpoints)
    request = validated(ListTrajectoriesRequest, {**body.filters, "project": reader.project})
    page = await reader.store.list_trajectories(request)
    summaries = await in_thread(lambda: [_summary(one, endpoints.settings.prices) for one in page.trajectories])
    return {"trajectories": summaries, "next_page_token": page.next_page_token}


async def show_trajectory(body: TrajectoryBody, endpoints: RouteContext) -> object:
    reader = ArtifactReader.of(endpoints)
    page = await reader.store.list_trajectories(
        ListTrajectoriesRequest(project=reader.project, id=body.id, page_size=1)
    )
    if not (body.id and page.trajectories):
        raise NotFound(f"Project {reader.project!r} has no trajectory {body.id!r}")
    trajectory = page.trajectories[0]
    texts = await token_texts(reader, trajectory)
    return await in_thread(_in_full, trajectory, texts, endpoints.settings.prices)


def _in_full(trajectory: Trajectory, texts: list[list[str]], prices: Prices) -> dict[str, Any]:
    tokens = iter(texts)
    *earlier, last = (
        [
            {"author": one.author, "text": one.text, "size": one.size, "tokens": next(tokens), "logprobs": one.logprobs}
            for one in branch.segments
        ]
        for branch in trajectory.branches
    )
    return {
        "summary": _summary(trajectory, prices),
        **trajectory.model_dump(mode="json", exclude={"segments", "earlier_branches"}),
        "segments": last,
        "earlier_branches": earlier,
        "tags": ALL_TAGS,
    }


def _summary(trajectory: Trajectory, prices: Prices) -> dict[str, Any]:
    """Also a row of the CSV export."""
    outcome = {"forced_mode", "mode", "stop_reason", "well_formed", "verdict", "score", "seconds"}
    return {
        **trajectory.model_dump(include={"id", "run", "stage", "task_id", "model"}),
        "question": trajectory.question[:SUMMARY_CHARACTERS],
        "answer": trajectory.answer[:SUMMARY_CHARACTERS],
        **trajectory.model_dump(mode="json", include=outcome),
        **dict(usage_of(trajectory, prices)),
    }
