"""The console's routes for trajectories: pages of summaries, and one trajectory in full."""

from contextlib import suppress
from typing import Any

from pydantic import Field
from pydantic_core import from_json

from afm.agent.dialects import ALL_TAGS
from afm.core.concurrency import in_thread
from afm.core.cost import Prices, usage_of
from afm.core.errors import Conflict, Corrupt, InvalidInput, NotFound
from afm.core.records import Label, validated
from afm.core.teacher_run import TeacherRun
from afm.core.trajectory import MAX_EXPECTED_ANSWERS, Trajectory
from afm.ports.store import CountTrajectoriesRequest, Kind, ListTrajectoriesRequest, ListVersionsRequest
from afm_services.gateway.console.artifacts import ArtifactReader
from afm_services.gateway.console.runs import RunsBody, attempt_of
from afm_services.gateway.console.tokens import token_texts
from afm_services.gateway.endpoints import RequestBody, RouteContext

SUMMARY_CHARACTERS = 2000

_SPLITS = {"distill": "train", "rl": "train", "evaluate": "test", "promote": "test"}


class PageBody(RequestBody):
    filters: dict[str, str | int | bool] = Field(default_factory=dict)
    """Fields of ListTrajectoriesRequest."""


class TrajectoryBody(RequestBody):
    id: Label


async def list_labels(body: RunsBody, endpoints: RouteContext) -> object:
    """What the filters offer: the groups of a run's trajectories, or of the project's, and the versions' names."""
    store, project = endpoints.services.store, endpoints.project
    versions = await store.list_versions(ListVersionsRequest(project=project))
    return {
        "groups": await store.count_trajectories(CountTrajectoriesRequest(project=project, run=body.run)),
        "versions": {version.checkpoint: version.reference for version in versions},
    }


async def list_trajectories(body: PageBody, endpoints: RouteContext) -> object:
    reader = ArtifactReader.of(endpoints)
    request = validated(ListTrajectoriesRequest, {**body.filters, "project": reader.project})
    page = await reader.store.list_trajectories(request)
    summaries = await in_thread(lambda: [_summary(one, endpoints.settings.prices) for one in page.trajectories])
    return {"trajectories": summaries, "next_page_token": page.next_page_token, "total": page.total}


async def show_trajectory(body: TrajectoryBody, endpoints: RouteContext) -> object:
    reader = ArtifactReader.of(endpoints)
    page = await reader.store.list_trajectories(
        ListTrajectoriesRequest(project=reader.project, id=body.id, page_size=1)
    )
    if not (body.id and page.trajectories):
        raise NotFound(f"Project {reader.project!r} has no trajectory {body.id!r}")
    trajectory = page.trajectories[0]
    made = await _made_by_its_attempt(endpoints, trajectory)
    if not trajectory.expected_answers and trajectory.stage in _SPLITS and "tasks" in made:
        answers = await answers_in(reader, made["tasks"].get("tasks", ""), _SPLITS[trajectory.stage], trajectory)
        trajectory = trajectory.model_copy(update={"expected_answers": answers})
    texts = await token_texts(reader, trajectory, made.get("base", {}).get("checkpoint", ""))
    return await in_thread(_in_full, trajectory, texts, endpoints.settings.prices)


async def _made_by_its_attempt(endpoints: RouteContext, trajectory: Trajectory) -> dict[str, dict[str, str]]:
    """The artifacts of each stage, by role."""
    if trajectory.attempt:
        with suppress(NotFound, InvalidInput):
            attempt = await attempt_of(endpoints, trajectory.run, trajectory.attempt)
            return {stage.name: stage.artifacts for stage in attempt.stages}
    return {}


async def answers_in(
    reader: ArtifactReader, task_set: str, split: str, work: Trajectory | TeacherRun
) -> tuple[str, ...]:
    """For work that was stored without its task's answers. There are none if the task cannot be read."""

    def find(lines: bytes) -> tuple[str, ...]:
        wanted = (work.task_id, work.question)
        tasks = (task for task in map(from_json, lines.splitlines()) if (task["id"], task["question"]) == wanted)
        return next((tuple(task["answers"][:MAX_EXPECTED_ANSWERS]) for task in tasks), ())

    with suppress(NotFound, Conflict, Corrupt):
        return await in_thread(find, await reader.file(await reader.find(Kind.TASKS, task_set), f"{split}.jsonl"))
    return ()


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
        "earlier_branches": [
            branch.model_dump(mode="json", exclude={"segments"}) | {"segments": segments}
            for branch, segments in zip(trajectory.earlier_branches, earlier, strict=True)
        ],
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
        **{name: getattr(trajectory, name) or None for name in ("attempt", "evaluation", "step", "use")},
        "expected_answers": " | ".join(trajectory.expected_answers)[:SUMMARY_CHARACTERS],
    }
