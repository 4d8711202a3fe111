"""Runs one task's episode in its environment, and gives it its verdict. Every stage that plays a task does it here."""

import json
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AsyncExitStack, nullcontext
from dataclasses import replace

from afm.agent.loop import EpisodeOptions, run_episode
from afm.agent.toolbox import Toolbox
from afm.client.environment import RemoteEnvironment
from afm.client.rollout import Rollout
from afm.core.errors import Outage
from afm.core.records import digest_of
from afm.core.tasks import Task
from afm.core.trajectory import Mode, StopReason, Trajectory
from afm.core.upstream import Upstream
from afm.ports.environment import MAX_CHECKED_TASKS, CheckTasksRequest, Environments, EpisodeTask, GetCodeDigestsRequest
from afm.ports.policy import Policy
from afm_trainers.core.programs.program import Place, Program
from afm_trainers.core.scoring import EpisodeScorer, can_verify

_CHECKED_CHARACTERS = 2**22


async def run_task(
    task: Task,
    policy: Policy,
    tools: Toolbox,
    scorer: EpisodeScorer,
    options: EpisodeOptions,
    *,
    attachments: bool = False,
    on_start: Callable[[RemoteEnvironment], None] | None = None,
    program: Program | None = None,
    on_rollout: Callable[[Rollout], None] | None = None,
    trains: bool = False,
) -> Trajectory:
    """Neither the model's failures nor an outage raise. Ask for `attachments` only if the episode will be stored.

    A `program` plays in place of the agent loop, and `on_rollout` is given the record of its calls. `trains` says
    that RL will use the log-probs of those calls.
    """
    tools = tools.with_notes(task.remembered)

    def unscored(outage: Outage) -> Trajectory:
        return Trajectory(
            question=task.question,
            model=policy.name,
            dialect=(options.habits or policy.habits).dialect,
            forced_mode=options.forced_mode,
            stop_reason=StopReason.OUTAGE,
            stop_detail=str(outage),
            environment=task.environment.name if task.environment else "",
        )

    async def play(asked: Task, place: Place | None, environment: RemoteEnvironment | None) -> Trajectory:
        if not (program and place):
            played = await run_episode((environment or asked).conversation, policy, environment or tools, options)
            return await scorer.with_verdict(asked, played, environment)
        try:
            played, rollout = await program.play(
                place, asked, policy, tools, scorer, options, environment, trains=trains
            )
        except Outage as outage:
            return unscored(outage)
        if on_rollout:
            on_rollout(rollout)
        return played

    async with AsyncExitStack() as stack:
        try:
            # The program's place comes first. An episode that waited with its environment open could outlast its lease.
            async with program.starting if program and task.environment else nullcontext():
                place = await stack.enter_async_context(program.place()) if program else None
                opening = RemoteEnvironment.open(task, tools, attachments=attachments) if task.environment else None
                environment = await stack.enter_async_context(opening) if opening else None
        except Outage as outage:
            return unscored(outage)
        if environment is None:
            return await play(task, place, None)
        if on_start:
            on_start(environment)
        if options.forced_mode is Mode.AGENTIC and not (environment.tool_names or tools.habits.offered):
            options = replace(options, forced_mode=None)  # Only its start shows that an environment has no tool.
        opened = environment.conversation
        as_asked = task.model_copy(update={"question": opened.question, "messages": opened.messages})
        scored = await play(as_asked, place, environment)
    return scored.model_copy(update={"attachments": environment.attachments})


async def check_environments(
    service: Environments,
    project: str,
    tasks: Iterable[Task],
    verifier: str,
    dialect: str = "",
    *,
    solved: bool = False,
    upstream: Upstream | None = None,
    by_program: bool = False,
) -> None:
    """Refuses, before any episode runs, a task that its environment cannot run. Of a task's seeds, one is checked."""

    def distinct() -> Iterator[EpisodeTask]:
        seen: set[str] = set()
        for task in tasks:
            if named := task.environment:
                has_verifier = by_program or can_verify(task, verifier)
                key = digest_of(named.name, named.options, task.question, task.metadata, has_verifier)
                if key not in seen:
                    seen.add(key)
                    yield EpisodeTask.of(task, has_verifier=has_verifier)

    for batch in _batches(distinct()):
        request = CheckTasksRequest(
            project=project, tasks=batch, dialect=dialect, needs_solution=solved, upstream=upstream or Upstream()
        )
        await service.check_tasks(request)


async def environment_code(service: Environments, project: str, tasks: Iterable[Task]) -> dict[str, str]:
    """For each environment in which a team's own code runs, a digest of that code as the service has it."""
    kinds = {
        (named.name, json.dumps(named.options, ensure_ascii=False)): task.id
        for task in tasks
        if (named := task.environment)
    }
    asked = (EpisodeTask(environment=name, options_json=options, id=one) for (name, options), one in kinds.items())
    found: dict[str, set[str]] = defaultdict(set)
    for batch in _batches(asked):
        response = await service.get_code_digests(GetCodeDigestsRequest(project=project, tasks=batch))
        for task, digest in zip(batch, response.digests, strict=True):
            if digest:
                found[task.environment].add(digest)
    return {name: digest_of(sorted(digests)) for name, digests in found.items()}


def code_terms(task: Task, code: Mapping[str, str]) -> list[str]:
    """What `environment_code` adds to the id of a task's stored work. For most tasks, nothing."""
    return [code[task.environment.name]] if task.environment and task.environment.name in code else []


def _batches(tasks: Iterable[EpisodeTask]) -> Iterator[tuple[EpisodeTask, ...]]:
    batch: list[EpisodeTask] = []
    characters = 0
    for task in tasks:
        batch.append(task)
        characters += len(task.model_dump_json())
        if len(batch) == MAX_CHECKED_TASKS or characters > _CHECKED_CHARACTERS:
            yield tuple(batch)
            batch, characters = [], 0
    if batch:
        yield tuple(batch)
