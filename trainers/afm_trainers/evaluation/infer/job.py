"""One round: every question gets one row, and a second run takes up only what has no answer or no verdict."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from afm.agent.loop import EpisodeOptions, run_episode
from afm.agent.telemetry import EpisodeTelemetry
from afm.agent.toolbox import Toolbox
from afm.core.concurrency import map_bounded
from afm.core.errors import InvalidInput, Outage
from afm.core.records import Question, Record, validated
from afm.core.trajectory import StopReason, Trajectory, Verdict
from afm.readers.questions import QuestionRow
from afm.runtime.http.errors import PROVIDER_REFUSED
from afm_trainers.core.run import ProgressReporter
from afm_trainers.core.scoring import EpisodeScorer, was_refused
from afm_trainers.evaluation.infer.output import OutputRow, RoundFile, golden_answer_of, row_of, with_verdict
from afm_trainers.evaluation.model import EvaluatedModel
from afm_trainers.jobs.refusals import RefusalStreak


class _Asked(Record):
    question: Question


def check_entry(entry: QuestionRow) -> QuestionRow:
    """A blank answer is no answer: the question is asked, and not scored."""
    entry.fields["answers"] = [answer for answer in entry.fields["answers"] if answer != ""]
    if entry.fields["answers"]:
        entry.task()
    validated(_Asked, {"question": entry.fields["question"]}, entry.row.place)
    return entry


@dataclass
class Inference:
    contender: EvaluatedModel
    tools: Toolbox
    options: EpisodeOptions
    marker: EpisodeScorer
    attempts: int
    concurrency: int
    progress: ProgressReporter
    outages: list[str]

    async def run_round(self, entries: Sequence[QuestionRow], output: RoundFile) -> None:
        pending = [index for index, row in enumerate(output.rows) if self._is_open(row, entries[index])]
        # Questions that are always refused must not stop each run before it reaches the rest.
        pending.sort(key=lambda index: PROVIDER_REFUSED in _error_in(output.rows[index]))
        done = len(entries) - len(pending)
        if done:
            self.progress.say(f"{done:,} of {len(entries):,} questions are already done in {output.path}.")

        async def settle(index: int) -> OutputRow | None:
            nonlocal done
            entry, earlier = entries[index], output.rows[index]
            if earlier and earlier.get("prediction"):
                renewed = {**earlier, "error": None, "golden_answer": golden_answer_of(entry)}
                output.rows[index] = await self._judged(renewed, entry)
            else:
                output.put(index, await self._answered(entry, output.ids[index]))
            done += 1
            self.progress.update(done, len(entries))
            return output.rows[index]

        streak = RefusalStreak()
        output.set_aside(pending)
        try:
            await map_bounded(
                lambda index: streak.watch(str(index), partial(settle, index), _outage_in), pending, self.concurrency
            )
        finally:
            output.save()

    def _is_open(self, row: OutputRow | None, entry: QuestionRow) -> bool:
        """A verdict lapses when the gold answer or the verifier changes."""
        if not (row and row.get("prediction")):
            return True
        is_current = row.get("golden_answer") == golden_answer_of(entry) and row.get("verifier") == self.marker.verifier
        return bool(entry.fields["answers"]) and (row.get("llm_judge") is None or not is_current)

    async def _answered(self, entry: QuestionRow, question_id: int) -> OutputRow:
        attempts = 1
        while _is_worth_another_try(trajectory := await self._play(entry)) and attempts < self.attempts:
            attempts += 1
        row = row_of(entry, question_id, trajectory, attempts)
        if trajectory.answer:
            return await self._judged(row, entry)
        if was_refused(trajectory):
            self.progress.say(f"{entry.row.place} ({entry.fields['question'][:60]!r}): {trajectory.stop_detail}")
        if trajectory.stop_reason is StopReason.OUTAGE:
            self.outages.append(trajectory.stop_detail)
            return with_verdict(row, Verdict.UNSCORED)
        return with_verdict(row, Verdict.WRONG if entry.fields["answers"] else Verdict.UNSCORED)

    async def _play(self, entry: QuestionRow) -> Trajectory:
        watcher = EpisodeTelemetry("infer", self.tools.project, self.contender.name, self.options.prices)
        with watcher.episode(question := entry.fields["question"]) as ended:
            return ended(await run_episode(question, self.contender.policy, self.tools, self.options))

    async def _judged(self, row: OutputRow, entry: QuestionRow) -> OutputRow:
        if not entry.fields["answers"]:
            return with_verdict(row, Verdict.UNSCORED)
        row = {**row, "verifier": self.marker.verifier}
        try:
            return with_verdict(row, (await self.marker.score(entry.task(), str(row["prediction"]))).verdict)
        except (Outage, InvalidInput) as error:
            self.outages.append(str(error))
            return with_verdict({**row, "error": str(error)}, Verdict.UNSCORED)


def _error_in(row: OutputRow | None) -> str:
    return str(row.get("error") or "") if row else ""


def _outage_in(row: OutputRow | None) -> str | None:
    is_unanswered = row and not row.get("prediction") and row.get("stop_reason") != StopReason.OUTAGE
    return None if is_unanswered else _error_in(row)


def _is_worth_another_try(trajectory: Trajectory) -> bool:
    return not (trajectory.answer or was_refused(trajectory) or trajectory.stop_reason is StopReason.OUTAGE)
