"""The batch job of an evaluation. Each item is one episode, which is run as it would be served, and then scored."""

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import aclosing, asynccontextmanager
from functools import partial
from typing import Literal

from pydantic import Field

from afm.agent.loop import EpisodeOptions
from afm.agent.telemetry import EpisodeTelemetry
from afm.agent.toolbox import Toolbox
from afm.client.bulk_upload import put_trajectories
from afm.client.policy_resolver import PolicyResolver
from afm.client.retries import retry_outages
from afm.client.served_policy import ServedPolicy
from afm.core.cost import Prices, usage_of
from afm.core.errors import Conflict, InvalidInput
from afm.core.records import Record, Request, Seed, is_empty
from afm.core.tasks import Task
from afm.core.trajectory import Mode, SamplingChanges, Trajectory, Use, Verdict
from afm.core.upstream import Upstream
from afm.ports.services import Services
from afm.ports.store import MAX_BATCH
from afm.recipe.program import ProgramSpec
from afm.runtime.settings import Settings
from afm_trainers.core.episodes import run_task
from afm_trainers.core.filing import Filing
from afm_trainers.core.programs.program import open_program
from afm_trainers.core.scoring import EpisodeScorer, first_outage
from afm_trainers.evaluation.model import EvaluatedModel, ModelOverrides
from afm_trainers.jobs.job import Job
from afm_trainers.jobs.job_type import ItemOutcome, JobType
from afm_trainers.jobs.refusals import RefusalStreak

_BUFFERED_CHARACTERS = 2**23


class NamedModel(Record):
    """A model that a worker finds by name. The digest shows whether it found the same agent settings."""

    name: str
    conditions: ModelOverrides
    habits_digest: str


class EpisodeJobConfig(Request):
    """One model's evaluation in one run."""

    version: Literal[1] = 1
    run: str
    stage: str
    model: NamedModel | str
    """A model by its name, or a checkpoint by its id."""
    verifier: str
    prices: Prices
    corpus: str | None = None
    upstream: Upstream = Upstream()
    program: ProgramSpec | None = Field(default=None, exclude_if=is_empty)


class EpisodeItem(Record):
    task: Task
    seed: Seed
    forced_mode: Mode | None = None
    greedy: bool = Field(default=False, exclude_if=is_empty)


EpisodeJob = Job[EpisodeJobConfig, EpisodeItem, Trajectory]


@asynccontextmanager
async def _open(
    config: EpisodeJobConfig, services: Services, settings: Settings
) -> AsyncIterator[Callable[[EpisodeItem], Awaitable[ItemOutcome[Trajectory]]]]:
    async with (
        aclosing(PolicyResolver(services, settings.chat_models)) as policies,
        open_program(config.program, config.project, services, settings) as program,
    ):
        model = await _model_of(config, policies, services)
        tools = Toolbox(services, model.habits.tools, config.project, config.run, config.corpus, config.upstream)
        scorer = EpisodeScorer(services.reward, config.project, config.run, config.verifier, config.upstream)
        telemetry = EpisodeTelemetry(
            "evaluate",
            config.project,
            config.run if isinstance(config.model, str) else model.name,
            config.prices,
        )

        # What the command asks for replaces what a program does.
        is_asked_for = isinstance(config.model, NamedModel) and config.model.conditions.sampling != SamplingChanges()
        usual = model.habits.sampling if program and is_asked_for else None

        async def run_item(item: EpisodeItem) -> ItemOutcome[Trajectory]:
            sampling = model.habits.sampling.model_copy(update={"temperature": 0.0}) if item.greedy else usual
            options = EpisodeOptions(
                item.forced_mode, sampling, seed=item.seed, habits=model.habits, shorten=True, prices=config.prices
            )
            with telemetry.episode(item.task.question) as ended:
                trajectory = ended(
                    await run_task(item.task, model.policy, tools, scorer, options, attachments=True, program=program)
                )
            return ItemOutcome(
                trajectory,
                usage_of(trajectory, config.prices).full_cost,
                unscored=trajectory.verdict is Verdict.UNSCORED,
            )

        streak = RefusalStreak()
        yield lambda item: streak.watch(item.task.id, partial(run_item, item), _outage_message)


def _outage_message(done: ItemOutcome[Trajectory]) -> str | None:
    return first_outage([done.result]) or ("" if done.result.answer else None)


async def _model_of(config: EpisodeJobConfig, policies: PolicyResolver, services: Services) -> EvaluatedModel:
    named = config.model
    if isinstance(named, str):
        policy = await ServedPolicy.load(services.model, config.project, named)
        return EvaluatedModel(named, policy, policy.habits)
    if named.conditions.project != config.project:  # A worker's key opens every project.
        raise InvalidInput(f"The job is in the project {config.project!r}, and its model in another")
    model = await EvaluatedModel.find(named.name, named.conditions, policies, services)
    if model.habits_digest != named.habits_digest:
        raise Conflict(f"{named.name} has other settings or tools here than in the command that evaluates it")
    return model


# An evaluation reports its unscored episodes, however many they are, unless its provider refuses them all.
EPISODE_JOB = JobType(
    "evaluate",
    EpisodeJobConfig,
    EpisodeItem,
    Trajectory,
    _open,
    max_unscored_in_a_row=None,
    runs_a_program=lambda config: bool(config.program),
)


async def store_episodes(
    job: EpisodeJob, filing: Filing, evaluation: str, forced_evaluation: str = ""
) -> AsyncIterator[Trajectory]:
    """Puts the job's episodes among its run's trajectories, and yields each on the way, under its item's id.

    They are filed under `evaluation`, or under `forced_evaluation` if that is given and their mode was forced.
    """
    put = partial(put_trajectories, job.services.store, job.project)
    buffered: list[Trajectory] = []
    characters = 0

    async def store() -> None:
        await retry_outages(partial(put, buffered), job.settings.job_retry_seconds)
        buffered.clear()

    async for name, trajectory in job.results():
        place = {"id": name, "run": job.plan.run, "stage": job.plan.stage, "task_id": job.items[name].task.id}
        placed = trajectory.model_copy(update=place)
        label = (job.items[name].forced_mode and forced_evaluation) or evaluation
        buffered.append(filing.mark(placed, Use.HELD_OUT, job.items[name].task, evaluation=label))
        yield placed
        characters += sum(len(segment.text) for segment in trajectory.all_segments)
        characters += sum(len(attachment.content) for attachment in trajectory.attachments)
        if len(buffered) == MAX_BATCH or characters >= _BUFFERED_CHARACTERS:
            await store()
            characters = 0
    if buffered:
        await store()
