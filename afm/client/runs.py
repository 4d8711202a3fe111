"""Reads runs from the store: an attempt by its address, and all that a comparison needs."""

import asyncio
from collections.abc import Sequence
from dataclasses import replace

from afm.client.artifacts import RECORD_FILE
from afm.client.paging import pages_of, read_steps
from afm.core.concurrency import gather_or_cancel
from afm.core.errors import InvalidInput, NotFound
from afm.core.records import digest_of, validated
from afm.core.tasks import Task
from afm.evaluation.metrics import Evaluation
from afm.evaluation.run_comparison import AttemptResults, RunComparison, compare_attempts, split_of
from afm.ports.metrics import ListMetricsRequest
from afm.ports.runs import Attempt, GetAttemptRequest, ListAttemptsRequest, Runs, split_address
from afm.ports.services import Services
from afm.ports.store import DownloadArtifactRequest, GetArtifactRequest, Store

MAX_COMPARED = 20


async def find_attempt(runs: Runs, project: str, address: str) -> Attempt:
    """A run's name alone stands for its latest attempt."""
    run, number = split_address(address)
    return await runs.get_attempt(validated(GetAttemptRequest, {"project": project, "run": run, "number": number}))


async def list_attempts(runs: Runs, project: str, run: str = "") -> list[Attempt]:
    """A run's attempts, or the latest of every run. The newest comes first."""
    pages = pages_of(runs.list_attempts, ListAttemptsRequest(project=project, run=run, page_size=1000))
    return [attempt async for page in pages for attempt in page.attempts]


async def compare_runs(
    services: Services, project: str, addresses: Sequence[str], *, curves: bool = True
) -> RunComparison:
    """The first is the one that the others are measured against."""
    if not 2 <= len(addresses) <= MAX_COMPARED:
        raise InvalidInput(f"A comparison takes 2 to {MAX_COMPARED} runs or attempts, and not {len(addresses):,}")
    attempts = await gather_or_cancel(find_attempt(services.runs, project, address) for address in addresses)
    for index, attempt in enumerate(attempts):
        if attempt.address in (other.address for other in attempts[:index]):
            raise InvalidInput(f"{attempt.address} is named twice. `afm status {attempt.run}` lists the run's attempts")
    share_tasks = len({_made_by(attempt, "tasks").get("tasks") for attempt in attempts}) == 1
    sides = []
    for attempt in attempts:
        side = await _evaluated(services.store, project, attempt, share_tasks)
        request = ListMetricsRequest(project=project, run=attempt.run, attempt=attempt.number)
        sides.append(replace(side, steps=await read_steps(services.metrics, request)) if curves else side)
    return await asyncio.to_thread(compare_attempts, sides)


def _made_by(attempt: Attempt, stage: str) -> dict[str, str]:
    return found.artifacts if (found := attempt.stage(stage)) else {}


async def _evaluated(store: Store, project: str, attempt: Attempt, share_tasks: bool) -> AttemptResults:
    evaluations = _made_by(attempt, "evaluate")
    if not (last := next((name for name in ("rl", "sft", "base") if name in evaluations), "")):
        return AttemptResults(attempt, note="It has no evaluation")
    try:
        stored = await _file(store, project, evaluations[last], RECORD_FILE)
        task_set = _made_by(attempt, "tasks")["tasks"]
        lines = b"" if share_tasks else await _file(store, project, task_set, f"{split_of(attempt)}.jsonl")
    except NotFound:
        return AttemptResults(attempt, note="Its evaluation has been removed from the store")

    def parse() -> AttemptResults:
        results = Evaluation.model_validate_json(stored).results
        tasks = map(Task.model_validate_json, lines.splitlines())
        digests = {task.id: digest_of(task.model_dump(mode="json", exclude={"tags", "source"})) for task in tasks}
        marks = {result.task_id: digests.get(result.task_id, "") for result in results}
        return AttemptResults(attempt, checkpoint=last, results=results, tasks=marks)

    return await asyncio.to_thread(parse)


async def _file(store: Store, project: str, artifact_id: str, name: str) -> bytes:
    """Straight from the store, since a gateway keeps no copies. It is told that the other files are here already."""
    artifact = await store.get_artifact(GetArtifactRequest(project=project, reference=artifact_id))
    others = {file.name: file.size for file in artifact.manifest.files if file.name != name}
    request = DownloadArtifactRequest(project=project, id=artifact.id, offsets=others)
    return b"".join([chunk.data async for chunk in store.download_artifact(request)])
