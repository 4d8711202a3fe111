"""Plays tasks through the agent loop and has their answers scored."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from afm.agent import EpisodeOptions, run_episode
from afm.concurrency import map_bounded
from afm.errors import InvalidInput, Outage
from afm.ports.policy import Policy
from afm.ports.reward import ScoreRequest
from afm.records import WEB, digest_of
from afm.tasks import Task
from afm.tools import Toolbox
from afm.trajectory import Mode, Sampling, StopReason, Trajectory, Verdict
from afm_trainers.run import Run


@dataclass(frozen=True)
class Attempt:
    task: Task
    policy: Policy
    seed: int
    """With the stage and the task, this tells an attempt from all others of the same contender."""
    forced_mode: Mode | None = None
    sampling: Sampling | None = None
    contender: str = ""
    """Where several models meet a task with one seed."""


async def play_all(
    run: Run, stage: str, attempts: Sequence[Attempt], concurrency: int, on_done: Callable[[int], None] | None = None
) -> list[Trajectory]:
    """Ids follow from the attempts, so a stage that is run again replaces its trajectories and doubles none."""
    done = 0
    corpus = run.artifact("tasks", "corpus") or (WEB if run.spec.agent.tools.corpus == WEB else "")

    async def play(attempt: Attempt) -> Trajectory:
        nonlocal done
        tools = Toolbox(
            run.services, attempt.policy.habits.tools, run.project, run.recipe.name, corpus, run.spec.upstream
        )
        options = EpisodeOptions(attempt.forced_mode, attempt.sampling, attempt.seed)
        trajectory = await run_episode(attempt.task.question, attempt.policy, tools, options)
        place = {"run": run.recipe.name, "stage": stage, "task_id": attempt.task.id}
        identity = digest_of(place, run.fingerprint, attempt.contender, attempt.seed)[:32]
        judgement = await _judge(run, attempt.task, trajectory)
        done += 1
        if on_done:
            on_done(done)
        return trajectory.model_copy(update={"id": identity, **place, **judgement})

    return await map_bounded(play, attempts, concurrency)


async def _judge(run: Run, task: Task, trajectory: Trajectory) -> dict[str, object]:
    if trajectory.stop_reason is StopReason.OUTAGE:
        return {"verdict": Verdict.UNSCORED}
    if trajectory.stop_reason is not StopReason.ANSWERED:
        return {"verdict": Verdict.WRONG}
    request = ScoreRequest(
        project=run.project,
        run=run.recipe.name,
        verifier=run.spec.tasks.verifier,
        question=task.question,
        prediction=trajectory.answer,
        answers=task.answers,
        upstream=run.spec.upstream,
    )
    try:
        return (await run.services.reward.score(request)).model_dump(include={"verdict", "score"})
    except InvalidInput as error:
        raise InvalidInput(f"Task {task.id!r}: {error}") from None
    except Outage as outage:
        return {"verdict": Verdict.UNSCORED, "stop_detail": str(outage)}


def first_outage(trajectories: Sequence[Trajectory]) -> str:
    return next((trajectory.stop_detail for trajectory in trajectories if trajectory.verdict is Verdict.UNSCORED), "")
