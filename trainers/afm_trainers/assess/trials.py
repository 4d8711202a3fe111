"""Evaluation as batch work: an item is one episode, played as it would be served, and scored."""

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import aclosing, asynccontextmanager
from functools import partial
from typing import Literal

from afm.agent import EpisodeOptions, run_episode
from afm.client.batches import put_trajectories
from afm.client.policies import Policies
from afm.client.policy import ServedPolicy
from afm.cost import Prices, usage_of
from afm.errors import Conflict, InvalidInput
from afm.ports.services import Services
from afm.ports.store import MAX_BATCH
from afm.records import Record, Request, Seed
from afm.runtime.settings import Settings
from afm.runtime.telemetry.episodes import Watcher
from afm.tasks import Task
from afm.tools import Toolbox
from afm.trajectory import Mode, Trajectory, Verdict
from afm.upstream import Upstream
from afm_trainers.batches.account import patiently
from afm_trainers.batches.job import Job
from afm_trainers.batches.refusals import RefusalStreak
from afm_trainers.batches.work import Done, Work
from afm_trainers.contender import Conditions, Contender
from afm_trainers.marking import Marker, first_outage

_HELD_CHARACTERS = 2**23


class NamedModel(Record):
    name: str
    conditions: Conditions
    habits_digest: str


class Sitting(Request):
    """One model's evaluation in one run."""

    version: Literal[1] = 1
    run: str
    stage: str
    model: NamedModel | str
    """Or a checkpoint's id."""
    verifier: str
    prices: Prices
    corpus: str | None = None
    upstream: Upstream = Upstream()


class Trial(Record):
    task: Task
    seed: Seed
    forced_mode: Mode | None = None


TrialJob = Job[Sitting, Trial, Trajectory]


@asynccontextmanager
async def _open(
    sitting: Sitting, services: Services, settings: Settings
) -> AsyncIterator[Callable[[Trial], Awaitable[Done[Trajectory]]]]:
    async with aclosing(Policies(services, settings.chat_models)) as policies:
        contender = await _contender_of(sitting, policies, services)
        tools = Toolbox(
            services, contender.habits.tools, sitting.project, sitting.run, sitting.corpus, sitting.upstream
        )
        marker = Marker(services.reward, sitting.project, sitting.run, sitting.verifier, sitting.upstream)
        watcher = Watcher(
            "evaluate",
            sitting.project,
            sitting.run if isinstance(sitting.model, str) else contender.name,
            sitting.prices,
        )

        async def play(trial: Trial) -> Done[Trajectory]:
            options = EpisodeOptions(trial.forced_mode, seed=trial.seed, habits=contender.habits, shorten=True)
            with watcher.episode(question := trial.task.question) as ended:
                played = ended(
                    await marker.mark(trial.task, await run_episode(question, contender.policy, tools, options))
                )
            return Done(played, usage_of(played, sitting.prices).full_cost, spoilt=played.verdict is Verdict.UNSCORED)

        streak = RefusalStreak()
        yield lambda trial: streak.watch(trial.task.id, partial(play, trial), _outage_of)


def _outage_of(done: Done[Trajectory]) -> str | None:
    return first_outage([done.result]) or ("" if done.result.answer else None)


async def _contender_of(sitting: Sitting, policies: Policies, services: Services) -> Contender:
    model = sitting.model
    if isinstance(model, str):
        policy = await ServedPolicy.load(services.model, sitting.project, model)
        return Contender(model, policy, policy.habits)
    if model.conditions.project != sitting.project:  # A worker's key opens every project.
        raise InvalidInput(f"The job is in the project {sitting.project!r}, and its model in another")
    contender = await Contender.find(model.name, model.conditions, policies, services)
    if contender.habits_digest != model.habits_digest:
        raise Conflict(f"{model.name} has other settings or tools here than in the command that evaluates it")
    return contender


# An evaluation reports its unscored episodes, however many they are, unless its provider refuses them all.
TRIALS = Work("evaluate", Sitting, Trial, Trajectory, _open, most_spoilt_in_a_row=None)


async def store_played(job: TrialJob) -> AsyncIterator[Trajectory]:
    """Puts the job's episodes among its run's trajectories, under their items' ids, and yields each on the way."""
    put = partial(put_trajectories, job.services.store, job.project)
    held: list[Trajectory] = []
    characters = 0

    async def store() -> None:
        await patiently(partial(put, held), job.settings.job_patience_seconds)
        held.clear()

    async for name, played in job.results():
        place = {"id": name, "run": job.plan.run, "stage": job.plan.stage, "task_id": job.items[name].task.id}
        held.append(played.model_copy(update=place))
        yield held[-1]
        characters += sum(len(segment.text) for segment in played.segments)
        if len(held) == MAX_BATCH or characters >= _HELD_CHARACTERS:
            await store()
            characters = 0
    if held:
        await store()
