"""The evaluator: it samples each task by each model and in each mode, and keeps what the report needs."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import product

from pydantic import Field

from afm.client.chat.client import CANNOT_FORCE
from afm.client.chat.errors import was_no_fault_of_the_question
from afm.core.concurrency import map_bounded
from afm.core.cost import Prices
from afm.core.errors import Exhausted, Outage
from afm.core.records import CHAT, Name, Record, Seed, digest_of, seed_of
from afm.core.tasks import Task
from afm.core.trajectory import Mode, StopReason
from afm.core.upstream import DollarBudget
from afm.evaluation.metrics import TaskResult
from afm.ports.reward import MAX_CANDIDATES, ChooseRequest, Selection
from afm.ports.services import Services
from afm.recipe.program import ProgramSpec
from afm.runtime.settings import Settings
from afm_trainers.core.episodes import code_terms, environment_code
from afm_trainers.core.filing import Filing
from afm_trainers.core.modes import modes_to_force
from afm_trainers.core.programs.identity import agent_digest
from afm_trainers.core.run import ProgressReporter
from afm_trainers.core.scoring import has_judge, scoring_terms, was_refused
from afm_trainers.evaluation.cost_estimate import CostEstimate, estimate
from afm_trainers.evaluation.episode_job import (
    EPISODE_JOB,
    EpisodeItem,
    EpisodeJob,
    EpisodeJobConfig,
    NamedModel,
    store_episodes,
)
from afm_trainers.evaluation.model import EvaluatedModel, ModelOverrides
from afm_trainers.jobs.job import Job, JobProgress

STAGE = "eval"

_SHOWN_CHARACTERS = 6000
_ANSWER_CHARACTERS = 100_000


class EvaluationPlan(Record):
    name: Name
    samples: int = Field(ge=1, le=MAX_CANDIDATES)
    forced_modes: bool
    verifier: Name
    resume: bool
    seed: Seed
    concurrency: int = Field(ge=1, le=4096)
    prices: Prices
    max_dollars: DollarBudget | None
    program: ProgramSpec | None = None


@dataclass(frozen=True)
class SampleResult:
    result: TaskResult
    answer: str
    detail: str
    text: str
    """The start and the end of the episode's text, if the sample failed."""


@dataclass
class ModeSamples:
    """One model's samples of each task, in one forced mode or with the choice of mode left to it."""

    model: EvaluatedModel
    forced_mode: Mode | None
    samples: list[list[SampleResult]] = field(default_factory=list)
    """There are none if the mode cannot be forced, which is neither the model's failure nor an outage."""
    picks: dict[Selection, list[int | None]] = field(default_factory=dict)
    """For the vote and the judge, the index of the sample that it picked for each task."""


@dataclass
class Evaluator:
    services: Services
    settings: Settings
    overrides: ModelOverrides
    plan: EvaluationPlan
    progress: ProgressReporter

    async def estimate(self, model: EvaluatedModel, tasks: Sequence[Task]) -> CostEstimate:
        job = await self._job_of(model, tasks)
        left = await job.to_do() if self.plan.resume else job.items
        return await estimate(model, job, [job.items[name] for name in left])

    async def evaluate(self, models: Sequence[EvaluatedModel], tasks: Sequence[Task]) -> list[ModeSamples]:
        """Raises Exhausted if the budget ends it early."""
        jobs = {model.name: await self._job_of(model, tasks) for model in models}
        states = await self._run_jobs(jobs)
        samples = {name: await self._samples_of(name, job) for name, job in jobs.items()}
        if left := sum(state.left for state in states):
            raise Exhausted(
                f"The budget is spent (${sum(state.dollars for state in states):,.4f}), with {left:,} "
                "episodes left. To go on, add --resume and raise --max-dollars"
            )

        every = [sample for by_task in samples.values() for of_task in by_task.values() for sample in of_task]
        selections = await self._selections(tasks, every) if self.plan.samples > 1 else []
        all_series = [ModeSamples(model, mode) for model in models for mode in self._modes_of(model, tasks)]
        for series in all_series:
            by_task = samples[series.model.name]
            series.samples = [by_task[series.forced_mode, task.id] for task in tasks]
            if any(CANNOT_FORCE in sample.detail for of_task in series.samples for sample in of_task):
                series.samples = []
            if series.forced_mode is None:
                for selection in selections:
                    series.picks[selection] = await self._picks(series, tasks, selection)
        for name in dict.fromkeys(series.model.name for series in all_series if not series.samples):
            self.progress.say(f"{name}: {CANNOT_FORCE}. Those are not measured.")
        return all_series

    async def forget(self, models: Sequence[EvaluatedModel], tasks: Sequence[Task]) -> None:
        """Drops what a resumed evaluation would reuse. The stored trajectories stay."""
        for model in models:
            await (await self._job_of(model, tasks)).forget()

    async def _selections(self, tasks: Sequence[Task], samples: Sequence[SampleResult]) -> list[Selection]:
        """The ways to pick one of a task's samples, all of which see only the answers."""
        left_out = "The vote and best-of-n are left out, because"
        if any(task.environment for task in tasks):
            self.progress.say(f"{left_out} an environment's episode is more than its answer.")
            return []
        unanswered = [sample for sample in samples if not sample.answer]
        if self.plan.program and (len(unanswered) == len(samples) or any(one.result.correct for one in unanswered)):
            self.progress.say(f"{left_out} the program gives no answers to pick from.")
            return []
        if await has_judge(self.services.reward):
            return [Selection.VOTE, Selection.JUDGE]
        self.progress.say("Best-of-n is left out, because no judge is set (AFM_JUDGE_URL).")
        return [Selection.VOTE]

    def _modes_of(self, model: EvaluatedModel, tasks: Sequence[Task]) -> list[Mode | None]:
        is_forced = self.plan.forced_modes and not self.plan.program
        return [None, *(modes_to_force(model.habits, tasks) if is_forced else ())]

    async def _job_of(self, model: EvaluatedModel, tasks: Sequence[Task]) -> EpisodeJob:
        """Every model gets the same seed for a task's nth sample, which keeps chance out of their differences."""
        plan, project = self.plan, self.overrides.project
        named = NamedModel(name=model.name, conditions=self.overrides, habits_digest=model.habits_digest)
        config = EpisodeJobConfig(
            project=project,
            run=plan.name,
            stage=STAGE,
            model=named,
            verifier=plan.verifier,
            prices=plan.prices,
            program=plan.program,
        )
        entry = self.settings.chat_models.get(named.name.removeprefix(CHAT))
        changed_fields = [entry.omit, entry.extra] if entry and (entry.omit or entry.extra) else []
        identity = digest_of(plan.name, named.name, named.habits_digest, plan.verifier, *changed_fields)
        identity = digest_of(identity, await agent_digest(plan.program)) if plan.program else identity
        items, code = {}, await environment_code(self.services.environment, project, tasks)
        # A task's episodes are neighbours, so that its prompt is computed once for all of them.
        for task, mode, number in product(tasks, self._modes_of(model, tasks), range(plan.samples)):
            item = EpisodeItem(task=task, seed=seed_of(plan.seed, task.id, number), forced_mode=mode)
            terms = task.question, task.answers, item.seed, *scoring_terms(task, plan.verifier), *code_terms(task, code)
            terms += (task.metadata,) if plan.program else ()
            items[digest_of(identity, mode, *terms)[:32]] = item
        job = Job(EPISODE_JOB, config, items, project, self.services, self.settings, identity, self.progress.say)
        return await _retrying_misjudged(job) if plan.resume and named.name.startswith(CHAT) else job

    async def _run_jobs(self, jobs: Mapping[str, EpisodeJob]) -> list[JobProgress]:
        """Runs one model after the other, on one budget."""
        if not self.plan.resume:
            for job in jobs.values():
                await job.forget()
        states = {name: await job.progress() for name, job in jobs.items()}
        before, total = 0, sum(len(job.items) for job in jobs.values())

        def show(name: str, done: int) -> None:
            self.progress.update(before + done, total, name)

        for name, job in jobs.items():
            others = sum(state.dollars for other, state in states.items() if other != name)
            budget = None if self.plan.max_dollars is None else max(0, self.plan.max_dollars - others)
            states[name] = await job.run(self.plan.concurrency, budget, partial(show, name))
            before += states[name].done
        return list(states.values())

    async def _samples_of(self, name: str, job: EpisodeJob) -> dict[tuple[Mode | None, str], list[SampleResult]]:
        """Stores the job's episodes, and returns their results by forced mode and task id."""
        samples: dict[tuple[Mode | None, str], list[SampleResult]] = defaultdict(list)
        evaluation = f"{name[:400]}, {len(job.items):,} episodes, {digest_of(sorted(job.items))[:6]}"
        async for trajectory in store_episodes(job, Filing(), evaluation):
            task, mode = job.items[trajectory.id].task, job.items[trajectory.id].forced_mode
            if was_refused(trajectory) and mode is None and not samples[mode, task.id]:
                self.progress.say(f"Task {task.id!r} is refused by {name}. {trajectory.stop_detail}")
            result = TaskResult.of(task, trajectory, self.plan.prices)
            shown = "" if result.correct or mode else excerpt(trajectory.text)
            samples[mode, task.id].append(
                SampleResult(result, trajectory.answer[:_ANSWER_CHARACTERS], trajectory.stop_detail, shown)
            )
        return samples

    async def _picks(self, series: ModeSamples, tasks: Sequence[Task], selection: Selection) -> list[int | None]:
        outages: list[Outage] = []

        async def pick(index: int) -> int | None:
            request = ChooseRequest(
                project=self.overrides.project,
                run=self.plan.name,
                question=tasks[index].question,
                candidates=tuple(sample.answer for sample in series.samples[index]),
                selection=selection,
                verifier=tasks[index].verifier or self.plan.verifier,
            )
            try:
                return (await self.services.reward.choose(request)).index
            except Outage as outage:
                outages.append(outage)
                return None

        picks = await map_bounded(pick, range(len(tasks)), self.plan.concurrency)
        if outages:
            self.progress.say(f"The {selection} picked no answer for {len(outages):,} tasks. The first: {outages[0]}")
        return picks


async def _retrying_misjudged(job: EpisodeJob) -> EpisodeJob:
    """A scored item is never redone, so one that was stored as wrong for a provider's error gets a new id."""
    misjudged = {
        name
        async for name, trajectory in job.results()
        if trajectory.stop_reason is StopReason.REFUSED and was_no_fault_of_the_question(trajectory.stop_detail)
    }
    return replace(job, items={f"{name}-2" if name in misjudged else name: item for name, item in job.items.items()})


def excerpt(text: str, characters: int = _SHOWN_CHARACTERS) -> str:
    half = characters // 2
    return text if len(text) <= characters else f"{text[:half]}\n[…]\n{text[-half:]}"
