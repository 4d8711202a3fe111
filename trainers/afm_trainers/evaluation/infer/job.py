"""One round of `afm infer` as a batch job, whose items are the questions that still lack an answer or a verdict.

The output file says what is done, because users move, edit and delete it. The job ledger holds a round's results
only until they are in that file.
"""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass
from functools import partial

from pydantic import Field
from tenacity import AsyncRetrying, retry_if_result, stop_after_attempt

from afm.agent.loop import EpisodeOptions, run_episode
from afm.agent.telemetry import EpisodeTelemetry
from afm.agent.toolbox import Toolbox
from afm.core.concurrency import until_first_ends
from afm.core.errors import InvalidInput, Outage
from afm.core.records import Record, digest_of, is_empty
from afm.core.tasks import Task
from afm.core.trajectory import StopReason, Trajectory, Verdict
from afm.ports.reward import TEXT_VERIFIERS
from afm.ports.services import Services
from afm.readers.questions import QuestionRow
from afm.runtime.http.errors import PROVIDER_REFUSED
from afm.runtime.settings import Settings
from afm_trainers.core.run import ProgressReporter
from afm_trainers.core.scoring import EpisodeScorer, was_refused
from afm_trainers.evaluation.infer.output import RoundFile, golden_answer_of, row_of, with_verdict
from afm_trainers.evaluation.model import EvaluatedModel
from afm_trainers.jobs.job import Job
from afm_trainers.jobs.job_type import ItemOutcome, JobType
from afm_trainers.jobs.refusals import RefusalStreak

_MIN_SAVE_SECONDS = 1
_MAX_SHARE_OF_TIME_SAVING = 0.05


class RoundPlan(Record):
    digest: str
    """Of the output file's path and the settings."""


class QuestionItem(Record):
    index: int
    """The question's position in the input."""
    prediction: str = ""
    """An earlier answer, which only needs a verdict."""


class QuestionResult(Record):
    trajectory: Trajectory | None = None
    """There is none if an earlier answer was scored again."""
    attempts: int = 0
    verdict: Verdict = Verdict.UNSCORED
    part_scores: dict[str, float] = Field(default_factory=dict, exclude_if=is_empty)
    outage: str | None = None
    """What kept the question from getting an answer or a verdict."""


RoundJob = Job[RoundPlan, QuestionItem, QuestionResult]


@dataclass
class RoundRunner:
    questions: Sequence[QuestionRow]
    model: EvaluatedModel
    tools: Toolbox
    options: EpisodeOptions
    scorer: EpisodeScorer
    attempts: int
    concurrency: int
    services: Services
    settings: Settings
    progress: ProgressReporter

    async def run(self, plan: RoundPlan, output: RoundFile) -> list[str]:
        """Returns the cause of each question that an outage left unscored."""
        items, total = self._open_items(output), len(self.questions)
        if done := total - len(items):
            self.progress.say(f"{done:,} of {total:,} questions are already done in {output.path}.")
        work = JobType("infer", RoundPlan, QuestionItem, QuestionResult, self._open, None)
        # No worker could do it: the model's URL, the tool servers and their keys are this command's alone.
        here = self.settings.model_copy(update={"broker_url": None})
        job = Job(work, plan, items, self.scorer.project, self.services, here, say=self.progress.say)
        if not output.path.exists():  # Deleting the file starts afresh, even after a kill.
            await job.forget()
        output.save()
        has_news = asyncio.Event()

        def on_done(count: int) -> None:
            self.progress.update(done + count, total)
            has_news.set()

        try:
            await until_first_ends(job.run(self.concurrency, on_done=on_done), self._keep_saving(job, output, has_news))
        finally:
            outages = await self._save(job, output)
            await job.forget()
        return outages

    def _open_items(self, output: RoundFile) -> dict[str, QuestionItem]:
        """An item's id covers its row, so a result that has reached the file is never taken for a new one."""
        rows, items = [row or {} for row in output.rows], {}
        # Questions that are always refused go last, so that they cannot stop every round before it reaches the rest.
        for index in sorted(range(len(rows)), key=lambda index: _was_refused_before(rows[index])):
            row, question = rows[index], self.questions[index]
            golden_answer = golden_answer_of(question)
            verifier = self._verifier_of(question)
            is_current = (row.get("golden_answer"), row.get("verifier")) == (golden_answer, verifier)
            needs_verdict = question.can_be_scored and (row.get("llm_judge") is None or not is_current)
            if needs_verdict or not row.get("prediction"):
                name = digest_of(index, question.fields["question"], golden_answer, row)
                # A row does not hold the whole episode, so a verifier that reads it needs a new one.
                prediction = row.get("prediction") if verifier in (*TEXT_VERIFIERS, "judge") else None
                items[name] = QuestionItem(index=index, prediction=str(prediction or ""))
        return items

    def _verifier_of(self, question: QuestionRow) -> str:
        return str(question.fields.get("verifier", self.scorer.verifier))

    async def _keep_saving(self, job: RoundJob, output: RoundFile, has_news: asyncio.Event) -> None:
        """Each save rewrites the file, so a larger file is saved less often."""
        seconds = 0.0
        while await has_news.wait():
            has_news.clear()
            await asyncio.sleep(max(_MIN_SAVE_SECONDS, seconds / _MAX_SHARE_OF_TIME_SAVING))
            started = time.monotonic()
            await self._save(job, output)
            seconds = time.monotonic() - started

    async def _save(self, job: RoundJob, output: RoundFile) -> list[str]:
        """Writes the job's results into the file, and returns their outages."""
        outages = []
        async for name, result in job.results():
            index = job.items[name].index
            question = self.questions[index]
            if result.trajectory:
                row = row_of(question, output.ids[index], result.trajectory, result.attempts)
            else:
                row = {**(output.rows[index] or {}), "error": None, "golden_answer": golden_answer_of(question)}
            if row["prediction"] and question.can_be_scored:
                row["verifier"] = self._verifier_of(question)
            if result.part_scores:
                row["part_scores"] = result.part_scores
            if result.outage is not None:
                row["error"] = result.outage
                outages.append(result.outage)
            output.rows[index] = with_verdict(row, result.verdict)
        output.save()
        return outages

    @asynccontextmanager
    async def _open(
        self, *_: object
    ) -> AsyncIterator[Callable[[QuestionItem], Awaitable[ItemOutcome[QuestionResult]]]]:
        streak = RefusalStreak()

        async def run_item(item: QuestionItem) -> ItemOutcome[QuestionResult]:
            question = self.questions[item.index]
            work = partial(self._score, question, item.prediction) if item.prediction else partial(self._ask, question)
            result = await streak.watch(str(item.index), work, _outage_message)
            return ItemOutcome(result, unscored=result.outage is not None)

        yield run_item

    async def _ask(self, question: QuestionRow) -> QuestionResult:
        retrying = AsyncRetrying(
            retry=retry_if_result(_is_worth_retrying),
            stop=stop_after_attempt(self.attempts),
            retry_error_callback=lambda state: state.outcome and state.outcome.result(),
        )
        trajectory: Trajectory = await retrying(self._run_episode, question.task())
        if trajectory.answer:
            result = await self._score(question, trajectory.answer, trajectory)
        elif trajectory.stop_reason is StopReason.OUTAGE:
            result = QuestionResult(outage=trajectory.stop_detail)
        else:
            result = QuestionResult(verdict=Verdict.WRONG if question.can_be_scored else Verdict.UNSCORED)
        if was_refused(trajectory):
            self.progress.say(f"{question.row.place} ({question.fields['question'][:60]!r}): {trajectory.stop_detail}")
        return result.model_copy(update={"trajectory": trajectory, "attempts": retrying.statistics["attempt_number"]})

    async def _run_episode(self, task: Task) -> Trajectory:
        telemetry = EpisodeTelemetry("infer", self.tools.project, self.model.name, self.options.prices)
        with telemetry.episode(task.question) as ended:
            tools = self.tools.with_notes(task.remembered)
            return ended(await run_episode(task.conversation, self.model.policy, tools, self.options))

    async def _score(
        self, question: QuestionRow, prediction: str, trajectory: Trajectory | None = None
    ) -> QuestionResult:
        if not question.can_be_scored:
            return QuestionResult()
        try:
            scored = await self.scorer.score(question.task(), prediction, trajectory)
        except (Outage, InvalidInput) as error:
            return QuestionResult(outage=str(error))
        return QuestionResult(verdict=scored.verdict, part_scores=scored.part_scores)


def _was_refused_before(row: dict[str, object]) -> bool:
    return PROVIDER_REFUSED in str(row.get("error"))


def _outage_message(result: QuestionResult) -> str | None:
    """In the form that `RefusalStreak.watch` takes."""
    return result.outage or (None if result.trajectory and not result.trajectory.answer else "")


def _is_worth_retrying(trajectory: Trajectory) -> bool:
    return not (trajectory.answer or was_refused(trajectory) or trajectory.stop_reason is StopReason.OUTAGE)
