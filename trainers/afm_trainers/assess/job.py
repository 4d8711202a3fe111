"""Plays each task several times, by each model and in each mode, and keeps what the report needs of every episode."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from pydantic import Field

from afm.agent import EpisodeOptions, run_episode
from afm.client.batches import put_trajectories
from afm.concurrency import map_bounded
from afm.cost import Prices
from afm.errors import Outage
from afm.evaluation.metrics import TaskResult
from afm.ports.reward import MAX_CANDIDATES, ChooseRequest, Selection
from afm.ports.services import Services
from afm.ports.store import MAX_BATCH, ListTrajectoriesRequest
from afm.records import Name, Record, Seed, digest_of, seed_of
from afm.tasks import Task
from afm.tools import Toolbox
from afm.trajectory import Mode, Trajectory, Verdict
from afm_trainers.contender import Contender
from afm_trainers.marking import Marker, has_judge, was_refused
from afm_trainers.run import Progress

STAGE = "eval"

_STORED_AT_ONCE = 32
_SHOWN_CHARACTERS = 6000
_ANSWER_CHARACTERS = 100_000


class Plan(Record):
    name: Name
    samples: int = Field(ge=1, le=MAX_CANDIDATES)
    forced_modes: bool
    verifier: Name
    resume: bool
    seed: Seed
    concurrency: int = Field(ge=1, le=4096)
    prices: Prices


@dataclass(frozen=True)
class Try:
    result: TaskResult
    answer: str
    detail: str
    text: str
    """Its start and its end, if it failed."""


@dataclass
class Series:
    """One model's tries in one mode, or with the choice left to it, by task."""

    contender: Contender
    forced_mode: Mode | None
    tries: list[list[Try]] = field(default_factory=list)
    picks: dict[Selection, list[int | None]] = field(default_factory=dict)


@dataclass
class Assessor:
    services: Services
    marker: Marker
    plan: Plan
    progress: Progress
    _stored: dict[str, Trajectory] = field(default_factory=dict)
    _unstored: list[Trajectory] = field(default_factory=list)

    async def _resume(self) -> None:
        """Takes up the scored episodes of an earlier evaluation of this name. Only equal settings give equal ids."""
        request = ListTrajectoriesRequest(
            project=self.marker.project, run=self.plan.name, stage=STAGE, page_size=MAX_BATCH
        )
        while True:
            page = await self.services.store.list_trajectories(request)
            self._stored |= {found.id: found for found in page.trajectories if found.verdict is not Verdict.UNSCORED}
            if not page.next_page_token:
                return
            request = request.model_copy(update={"page_token": page.next_page_token})

    async def assess(self, contenders: Sequence[Contender], tasks: Sequence[Task]) -> list[Series]:
        if self.plan.resume:
            await self._resume()
        selections = [Selection.VOTE]
        if self.plan.samples > 1 and await has_judge(self.services.reward):
            selections.append(Selection.JUDGE)
        elif self.plan.samples > 1:
            self.progress.say("Best-of-n is left out, because no judge is set (AFM_JUDGE_URL).")
        all_series = [Series(contender, mode) for contender in contenders for mode in self._modes_of(contender)]
        samples, done = self.plan.samples, 0
        work = [(series, task, number) for series in all_series for task in tasks for number in range(samples)]

        async def play(item: tuple[Series, Task, int]) -> Try:
            nonlocal done
            played = await self._try(*item)
            done += 1
            self.progress.update(done, len(work), item[0].contender.name)
            return played

        try:
            played = iter(await map_bounded(play, work, self.plan.concurrency))
        finally:
            await self._store()
        for series in all_series:
            series.tries = [[next(played) for _ in range(samples)] for _ in tasks]
            if samples > 1 and series.forced_mode is None:
                for selection in selections:
                    series.picks[selection] = await self._picks(series, tasks, selection)
        return all_series

    def _modes_of(self, contender: Contender) -> list[Mode | None]:
        modes = contender.habits.forced_prefixes
        return [None, *(modes if self.plan.forced_modes and len(modes) > 1 else ())]

    async def _try(self, series: Series, task: Task, number: int) -> Try:
        """Every model meets a task's nth try with the same seed, which keeps chance out of their differences."""
        contender, seed = series.contender, seed_of(self.plan.seed, task.id, number)
        settings = (contender.name, contender.habits.model_dump(mode="json"), series.forced_mode, self.marker.verifier)
        identity = digest_of(self.plan.name, settings, task.question, task.answers, seed)[:32]
        trajectory = self._stored.get(identity)
        if trajectory is None:
            tools = Toolbox(self.services, contender.habits.tools, self.marker.project, self.plan.name)
            options = EpisodeOptions(series.forced_mode, seed=seed, habits=contender.habits, shorten=True)
            trajectory = await self.marker.mark(
                task, await run_episode(task.question, contender.policy, tools, options)
            )
            place = {"id": identity, "run": self.plan.name, "stage": STAGE, "task_id": task.id}
            self._unstored.append(trajectory.model_copy(update=place))
            if len(self._unstored) >= _STORED_AT_ONCE:
                await self._store()
        if was_refused(trajectory) and series.forced_mode is None and number == 0:
            self.progress.say(f"Task {task.id!r} is refused by {contender.name}. {trajectory.stop_detail}")
        result = TaskResult.of(task, trajectory, self.plan.prices)
        shown = "" if result.correct or series.forced_mode else excerpt(trajectory.text)
        return Try(result, trajectory.answer[:_ANSWER_CHARACTERS], trajectory.stop_detail, shown)

    async def _store(self) -> None:
        batch, self._unstored = self._unstored, []
        await put_trajectories(self.services.store, self.marker.project, batch)

    async def _picks(self, series: Series, tasks: Sequence[Task], selection: Selection) -> list[int | None]:
        async def pick(index: int) -> int | None:
            request = ChooseRequest(
                project=self.marker.project,
                run=self.plan.name,
                question=tasks[index].question,
                candidates=tuple(played.answer for played in series.tries[index]),
                selection=selection,
                verifier=self.marker.verifier,
            )
            try:
                return (await self.services.reward.choose(request)).index
            except Outage:
                return None

        return await map_bounded(pick, range(len(tasks)), self.plan.concurrency)


def excerpt(text: str, characters: int = _SHOWN_CHARACTERS) -> str:
    half = characters // 2
    return text if len(text) <= characters else f"{text[:half]}\n[…]\n{text[-half:]}"
