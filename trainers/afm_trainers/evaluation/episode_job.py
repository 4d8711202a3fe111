"""Evaluation as batch work: an item is one episode, played as it would be served, and scored."""

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import aclosing, asynccontextmanager
from functools import partial
from typing import Literal

from afm.agent.loop import EpisodeOptions, run_episode
from afm.agent.telemetry import EpisodeTelemetry
from afm.agent.toolbox import Toolbox
from afm.client.bulk_upload import put_trajectories
from afm.client.policy_resolver import PolicyResolver
from afm.client.served_policy import ServedPolicy
from afm.core.cost import Prices, usage_of
from afm.core.errors import Conflict, InvalidInput
from afm.core.records import Record, Request, Seed
from afm.core.tasks import Task
from afm.core.trajectory import Mode, Trajectory, Verdict
from afm.core.upstream import Upstream
from afm.ports.services import Services
from afm.ports.store import MAX_BATCH
from afm.runtime.settings import Settings
from afm_trainers.core.scoring import EpisodeScorer, first_outage
from afm_trainers.evaluation.model import EvaluatedModel, ModelOverrides
from afm_trainers.jobs.job import Job
from afm_trainers.jobs.job_type import ItemOutcome, JobType
from afm_trainers.jobs.ledger_client import patiently
from afm_trainers.jobs.refusals import RefusalStreak

_HELD_CHARACTERS = 2**23


class NamedModel(Record):
    name: str
    conditions: ModelOverrides
    habits_digest: str


class EpisodeJobConfig(Request):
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


class EpisodeItem(Record):
    task: Task
    seed: Seed
    forced_mode: Mode | None = None


TrialJob = Job[EpisodeJobConfig, EpisodeItem, Trajectory]


@asynccontextmanager
async def _open(
    sitting: EpisodeJobConfig, services: Services, settings: Settings
) -> AsyncIterator[Callable[[EpisodeItem], Awaitable[ItemOutcome[Trajectory]]]]:
    async with aclosing(PolicyResolver(services, settings.chat_models)) as policies:
        contender = await _contender_of(sitting, policies, services)
        tools = Toolbox(
            services, contender.habits.tools, sitting.project, sitting.run, sitting.corpus, sitting.upstream
        )
        marker = EpisodeScorer(services.reward, sitting.project, sitting.run, sitting.verifier, sitting.upstream)
        watcher = EpisodeTelemetry(
            "evaluate",
            sitting.project,
            sitting.run if isinstance(sitting.model, str) else contender.name,
            sitting.prices,
        )

        async def play(trial: EpisodeItem) -> ItemOutcome[Trajectory]:
            options = EpisodeOptions(trial.forced_mode, seed=trial.seed, habits=contender.habits, shorten=True)
            with watcher.episode(question := trial.task.question) as ended:
                played = ended(
                    await marker.mark(trial.task, await run_episode(question, contender.policy, tools, options))
                )
            return ItemOutcome(
                played, usage_of(played, sitting.prices).full_cost, spoilt=played.verdict is Verdict.UNSCORED
            )

        streak = RefusalStreak()
        yield lambda trial: streak.watch(trial.task.id, partial(play, trial), _outage_of)


def _outage_of(done: ItemOutcome[Trajectory]) -> str | None:
    return first_outage([done.result]) or ("" if done.result.answer else None)


async def _contender_of(sitting: EpisodeJobConfig, policies: PolicyResolver, services: Services) -> EvaluatedModel:
    model = sitting.model
    if isinstance(model, str):
        policy = await ServedPolicy.load(services.model, sitting.project, model)
        return EvaluatedModel(model, policy, policy.habits)
    if model.conditions.project != sitting.project:  # A worker's key opens every project.
        raise InvalidInput(f"The job is in the project {sitting.project!r}, and its model in another")
    contender = await EvaluatedModel.find(model.name, model.conditions, policies, services)
    if contender.habits_digest != model.habits_digest:
        raise Conflict(f"{model.name} has other settings or tools here than in the command that evaluates it")
    return contender


# An evaluation reports its unscored episodes, however many they are, unless its provider refuses them all.
EPISODE_JOB = JobType("evaluate", EpisodeJobConfig, EpisodeItem, Trajectory, _open, most_spoilt_in_a_row=None)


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
