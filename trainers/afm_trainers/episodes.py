"""Plays tasks through the agent loop and has their answers scored."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from afm.agent import EpisodeOptions, run_episode
from afm.concurrency import map_bounded
from afm.ports.policy import Policy
from afm.records import WEB, digest_of
from afm.tasks import Task
from afm.tools import Toolbox
from afm.trajectory import Mode, Sampling, Trajectory, Verdict
from afm_trainers.marking import Marker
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
    as_served: bool = False
    """Whether a long episode may be shortened."""


async def play_all(
    run: Run, stage: str, attempts: Sequence[Attempt], concurrency: int, on_done: Callable[[int], None] | None = None
) -> list[Trajectory]:
    """Ids follow from the attempts, so a stage that is run again replaces its trajectories and doubles none."""
    done = 0
    corpus = run.artifact("tasks", "corpus") or (WEB if run.spec.agent.tools.corpus == WEB else None)
    marker = Marker(
        run.services.reward, run.project, run.recipe.name, run.spec.tasks.chosen_verifier, run.spec.upstream
    )

    async def play(attempt: Attempt) -> Trajectory:
        nonlocal done
        tools = Toolbox(
            run.services, attempt.policy.habits.tools, run.project, run.recipe.name, corpus, run.spec.upstream
        )
        options = EpisodeOptions(attempt.forced_mode, attempt.sampling, attempt.seed, shorten=attempt.as_served)
        trajectory = await run_episode(attempt.task.question, attempt.policy, tools, options)
        place = {"run": run.recipe.name, "stage": stage, "task_id": attempt.task.id}
        identity = digest_of(place, run.fingerprint, attempt.contender, attempt.seed)[:32]
        marked = await marker.mark(attempt.task, trajectory)
        done += 1
        if on_done:
            on_done(done)
        return marked.model_copy(update={"id": identity, **place})

    return await map_bounded(play, attempts, concurrency)


def first_outage(trajectories: Sequence[Trajectory]) -> str:
    return next((trajectory.stop_detail for trajectory in trajectories if trajectory.verdict is Verdict.UNSCORED), "")
