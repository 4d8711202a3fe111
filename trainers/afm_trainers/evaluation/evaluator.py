"""Plays each task several times, by each model and in each mode, and keeps what the report needs of every episode."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import product

from pydantic import Field

from afm.client.chat.client import CANNOT_FORCE
from afm.client.chat.refusals import was_no_fault_of_the_question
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
from afm.runtime.settings import Settings
from afm_trainers.core.run import ProgressReporter
from afm_trainers.core.scoring import has_judge, was_refused
from afm_trainers.evaluation.cost_estimate import CostEstimate, estimate
from afm_trainers.evaluation.episode_job import (
    EPISODE_JOB,
    EpisodeItem,
    EpisodeJobConfig,
    NamedModel,
    TrialJob,
    store_played,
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


@dataclass(frozen=True)
class SampleResult:
    result: TaskResult
    answer: str
    detail: str
    text: str
    """Its start and its end, if it failed."""


@dataclass
class ModeSamples:
    """One model's tries in one mode, or with the choice left to it, by task."""

    contender: EvaluatedModel
    forced_mode: Mode | None
    tries: list[list[SampleResult]] = field(default_factory=list)
    """There are none if the mode cannot be forced, which is neither the model's failure nor an outage."""
    picks: dict[Selection, list[int | None]] = field(default_factory=dict)


@dataclass
class Evaluator:
    services: Services
    settings: Settings
    conditions: ModelOverrides
    plan: EvaluationPlan
    progress: ProgressReporter

    async def estimate(self, contender: EvaluatedModel, tasks: Sequence[Task]) -> CostEstimate:
        job = await self._job_of(contender, tasks)
        left = await job.to_do() if self.plan.resume else job.items
        return await estimate(contender, job, [job.items[name] for name in left])

    async def assess(self, contenders: Sequence[EvaluatedModel], tasks: Sequence[Task]) -> list[ModeSamples]:
        """Raises Exhausted if the budget ends it early."""
        selections = [Selection.VOTE]
        if self.plan.samples > 1 and await has_judge(self.services.reward):
            selections.append(Selection.JUDGE)
        elif self.plan.samples > 1:
            self.progress.say("Best-of-n is left out, because no judge is set (AFM_JUDGE_URL).")
        jobs = {contender.name: await self._job_of(contender, tasks) for contender in contenders}
        standings = await self._play(jobs)
        tries = {name: await self._tries_of(name, job) for name, job in jobs.items()}
        if left := sum(standing.left for standing in standings):
            raise Exhausted(
                f"The budget is spent (${sum(standing.dollars for standing in standings):,.4f}), with {left:,} "
                "episodes left. To go on, add --resume and raise --max-dollars"
            )

        all_series = [ModeSamples(contender, mode) for contender in contenders for mode in self._modes_of(contender)]
        for series in all_series:
            played = tries[series.contender.name]
            series.tries = [played[series.forced_mode, task.id] for task in tasks]
            if any(CANNOT_FORCE in one.detail for of_task in series.tries for one in of_task):
                series.tries = []
            if self.plan.samples > 1 and series.forced_mode is None:
                for selection in selections:
                    series.picks[selection] = await self._picks(series, tasks, selection)
        for name in dict.fromkeys(series.contender.name for series in all_series if not series.tries):
            self.progress.say(f"{name}: {CANNOT_FORCE}. Those are not measured.")
        return all_series

    def _modes_of(self, contender: EvaluatedModel) -> list[Mode | None]:
        modes = contender.habits.forced_prefixes
        return [None, *(modes if self.plan.forced_modes and len(modes) > 1 else ())]

    async def _job_of(self, contender: EvaluatedModel, tasks: Sequence[Task]) -> TrialJob:
        """Every model meets a task's nth try with the same seed, which keeps chance out of their differences."""
        plan, project = self.plan, self.conditions.project
        model = NamedModel(name=contender.name, conditions=self.conditions, habits_digest=contender.habits_digest)
        sitting = EpisodeJobConfig(
            project=project, run=plan.name, stage=STAGE, model=model, verifier=plan.verifier, prices=plan.prices
        )
        entry = self.settings.chat_models.get(model.name.removeprefix(CHAT))
        changed_fields = [entry.omit, entry.extra] if entry and (entry.omit or entry.extra) else []
        identity = digest_of(plan.name, model.name, model.habits_digest, plan.verifier, *changed_fields)
        trials = {}
        for mode, task, number in product(self._modes_of(contender), tasks, range(plan.samples)):
            trial = EpisodeItem(task=task, seed=seed_of(plan.seed, task.id, number), forced_mode=mode)
            trials[digest_of(identity, mode, task.question, task.answers, trial.seed)[:32]] = trial
        job = Job(EPISODE_JOB, sitting, trials, project, self.services, self.settings, identity, self.progress.say)
        return await _with_misjudged_to_do(job) if plan.resume and model.name.startswith(CHAT) else job

    async def _play(self, jobs: Mapping[str, TrialJob]) -> list[JobProgress]:
        """One model after the other, on one budget."""
        if not self.plan.resume:
            for job in jobs.values():
                await job.forget()
        standings = {name: await job.standing() for name, job in jobs.items()}
        before, total = 0, sum(len(job.items) for job in jobs.values())

        def show(name: str, done: int) -> None:
            self.progress.update(before + done, total, name)

        for name, job in jobs.items():
            others = sum(standing.dollars for other, standing in standings.items() if other != name)
            budget = None if self.plan.max_dollars is None else max(0, self.plan.max_dollars - others)
            standings[name] = await job.run(self.plan.concurrency, budget, partial(show, name))
            before += standings[name].done
        return list(standings.values())

    async def _tries_of(self, name: str, job: TrialJob) -> dict[tuple[Mode | None, str], list[SampleResult]]:
        """By forced mode and task."""
        tries: dict[tuple[Mode | None, str], list[SampleResult]] = defaultdict(list)
        async for played in store_played(job):
            task, mode = job.items[played.id].task, job.items[played.id].forced_mode
            if was_refused(played) and mode is None and not tries[mode, task.id]:
                self.progress.say(f"Task {task.id!r} is refused by {name}. {played.stop_detail}")
            result = TaskResult.of(task, played, self.plan.prices)
            shown = "" if result.correct or mode else excerpt(played.text)
            tries[mode, task.id].append(
                SampleResult(result, played.answer[:_ANSWER_CHARACTERS], played.stop_detail, shown)
            )
        return tries

    async def _picks(self, series: ModeSamples, tasks: Sequence[Task], selection: Selection) -> list[int | None]:
        outages: list[Outage] = []

        async def pick(index: int) -> int | None:
            request = ChooseRequest(
                project=self.conditions.project,
                run=self.plan.name,
                question=tasks[index].question,
                candidates=tuple(played.answer for played in series.tries[index]),
                selection=selection,
                verifier=self.plan.verifier,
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


async def _with_misjudged_to_do(job: TrialJob) -> TrialJob:
    """The ledger keeps a result for good, so a trial that is stored as wrong for a provider's fault gets a new id."""
    misjudged = {
        name
        async for name, played in job.results()
        if played.stop_reason is StopReason.REFUSED and was_no_fault_of_the_question(played.stop_detail)
    }
    return replace(job, items={f"{name}-2" if name in misjudged else name: trial for name, trial in job.items.items()})


def excerpt(text: str, characters: int = _SHOWN_CHARACTERS) -> str:
    half = characters // 2
    return text if len(text) <= characters else f"{text[:half]}\n[…]\n{text[-half:]}"
