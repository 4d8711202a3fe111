"""The rollouts that a team has recorded through the SDK, as teacher runs."""

from collections.abc import AsyncIterator

from afm.agent.recording.recorder import RecordedCall
from afm.client.paging import pages_of
from afm.core.cost import Usage
from afm.core.errors import InvalidInput
from afm.core.habits import NATIVE
from afm.core.messages import Role
from afm.core.records import digest_of
from afm.core.teacher_run import MAX_STEPS, TeacherRun
from afm.core.trajectory import Mode, StopReason, Trajectory, Verdict
from afm.ports.rollouts import ROLLOUT_STAGE
from afm.ports.store import CountTrajectoriesRequest, ListTrajectoriesRequest
from afm.recipe.distill import ImportSpec
from afm_trainers.core.run import Run
from afm_trainers.distill.decontamination import Decontaminator
from afm_trainers.distill.filters import DropReason
from afm_trainers.distill.folding import folded_steps


async def count_rollouts(run: Run) -> dict[str, int]:
    """For each name that the recipe imports. Raises InvalidInput if one cannot be trained on."""
    counts = {}
    for index, source in enumerate(run.spec.distill.imports if run.spec.distill else ()):
        if name := source.rollouts:
            if run.habits().dialect != NATIVE:
                raise InvalidInput(f"spec.distill.imports.{index}.rollouts: Needs spec.agent.dialect to be native")
            found = await run.services.store.count_trajectories(CountTrajectoriesRequest(project=run.project, run=name))
            counts[name] = sum(one.count for one in found if one.stage == ROLLOUT_STAGE)
            if not counts[name]:
                raise InvalidInput(
                    f"spec.distill.imports.{index}.rollouts: The project {run.project!r} has no rollouts named {name!r}"
                )
    return counts


async def has_new_rollouts(run: Run) -> bool:
    """Whether they are others than the finished stage imported."""
    imported = run.results["distill"].details.get("rollouts") if "distill" in run.results else None
    return imported is not None and imported != await count_rollouts(run)


async def stored_runs(
    run: Run, source: ImportSpec, decontaminator: Decontaminator
) -> AsyncIterator[tuple[TeacherRun, DropReason | None]]:
    """Each run, and why it goes no further if it does not. Its score is the reward that the team reported."""
    wanted = ListTrajectoriesRequest(project=run.project, run=source.rollouts or "", stage=ROLLOUT_STAGE)
    async for page in pages_of(run.services.store.list_trajectories, wanted):
        for rollout in page.trajectories:
            recorded = _as_run(rollout)
            if source.trusted and rollout.verdict is Verdict.UNSCORED and rollout.stop_reason is StopReason.ANSWERED:
                recorded = recorded.model_copy(update={"verdict": Verdict.CORRECT, "score": 1.0})
            yield recorded, decontaminator.reason_to_drop([recorded.question], imported=True)


def _as_run(rollout: Trajectory) -> TeacherRun:
    conversations = [branch.model_copy(update={"segments": ()}) for branch in rollout.branches if branch.messages]
    calls = [
        RecordedCall(
            branch.conversation.model_copy(update={"messages": branch.messages[:index]}), reply, Usage(), place
        )
        for place, branch in enumerate(conversations)
        for index, reply in enumerate(branch.messages)
        if index >= branch.given_messages and reply.role is Role.ASSISTANT
    ]
    steps = [step.model_copy(update={"model": rollout.model}) for step in folded_steps(calls, rollout.answer, ())]
    is_empty = rollout.stop_reason is StopReason.ANSWERED and not conversations
    return TeacherRun(
        id=rollout.id[:16],
        origin=f"{rollout.run}: {rollout.model}",
        task_id=rollout.task_id or digest_of(rollout.question)[:16],
        question=rollout.question,
        mode=Mode.AGENTIC,
        steps=tuple(steps[-MAX_STEPS:]),
        stop_reason=StopReason.NO_ANSWER if is_empty else rollout.stop_reason,
        stop_detail="The program never called the model." if is_empty else rollout.stop_detail,
        verdict=rollout.verdict,
        score=rollout.score,
        seconds=rollout.seconds,
        conversations=tuple(conversations),
    )
