"""The work that a worker does for one task: the teacher's tries at it."""

import random
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import aclosing, asynccontextmanager
from dataclasses import replace
from functools import partial

from afm.client.policies import Policies
from afm.cost import Prices
from afm.habits import Habits
from afm.ports.services import Services
from afm.recipe.distill import Conduct, DistillSpec, Role, TeamSpec
from afm.recorded import RecordedRun
from afm.records import Record, seed_of
from afm.runtime.settings import Settings
from afm.runtime.telemetry.episodes import Watcher
from afm.tasks import Task
from afm.tools import Toolbox
from afm.trajectory import Mode, StopReason, Verdict
from afm.upstream import UpstreamRequest
from afm_trainers.batches.refusals import RefusalStreak
from afm_trainers.batches.work import Done, Work
from afm_trainers.distill.team.team import Team
from afm_trainers.distill.team.voices import ModelVoice, ScriptVoice, Voice
from afm_trainers.marking import Marker
from afm_trainers.plugins import load_teacher

SCRIPTED_CONDUCT = Conduct(reflect_every=0, retries=0, review=False)


class Lesson(UpstreamRequest):
    """What all of a distillation's tasks share."""

    spec: DistillSpec
    habits: Habits
    corpus: str | None
    verifier: str
    models: dict[str, str]
    """The lasting name of each model that the spec names, so that no alias moves under the job."""


class Assignment(Record):
    task: Task
    seed: int
    modes: tuple[Mode, ...] = ()
    """Cheapest first. With none, a script chooses one."""
    tries: int = 1
    prober: str = ""
    """A model that only shows how hard the task is, in place of the team."""
    most_passes: int | None = None
    """More than this would settle the matter."""
    finished: tuple[RecordedRun, ...] = ()
    """The tries that were made before an outage, which ends a task's trying."""


class Tries(Record):
    runs: tuple[RecordedRun, ...]

    @property
    def passes(self) -> int:
        return sum(run.verdict is Verdict.CORRECT for run in self.runs)

    @property
    def outage(self) -> str:
        return next((run.stop_detail for run in self.runs if run.stop_reason is StopReason.OUTAGE), "")


_Teach = Callable[[Assignment], Awaitable[Done[Tries]]]


@asynccontextmanager
async def _open(lesson: Lesson, services: Services, settings: Settings) -> AsyncIterator[_Teach]:
    scope = (lesson.project, lesson.run)
    make_team = partial(
        Team,
        habits=lesson.habits,
        tools=Toolbox(services, lesson.habits.tools, *scope, lesson.corpus, lesson.upstream),
        marker=Marker(services.reward, *scope, lesson.verifier, lesson.upstream),
    )
    if spec := lesson.spec.team:
        async with aclosing(Policies(services, settings.chat_models)) as policies:
            voices: dict[str, Voice] = {
                named: ModelVoice(*await policies.find(lesson.project, lasting), spec, spec.prices_of(named))
                for named, lasting in lesson.models.items()
            }
            team = make_team(name="team", conduct=spec, voice_of=partial(_cast, spec, voices), prices=spec.prices)
            yield _watched(partial(_by_models, team, voices))
    else:
        script = load_teacher(lesson.spec, lesson.habits)
        voice = ScriptVoice(lesson.spec.teacher or "", script)
        team = make_team(name=voice.name, conduct=SCRIPTED_CONDUCT, voice_of=lambda *_: voice, prices=Prices())

        async def by_script(given: Assignment) -> Done[Tries]:
            mode = script.mode_for(given.task, random.Random(seed_of(given.seed, 1)))
            return await _try_modes(team, given.model_copy(update={"modes": (mode,)}))

        yield _watched(by_script)


def _watched(teach: _Teach) -> _Teach:
    streak = RefusalStreak()
    return lambda given: streak.watch(given.task.id, partial(teach, given), lambda done: done.result.outage)


def _cast(spec: TeamSpec, voices: dict[str, Voice], role: Role, mode: Mode) -> Voice:
    return voices[spec.model_of(role, mode)]


async def _by_models(team: Team, voices: dict[str, Voice], given: Assignment) -> Done[Tries]:
    if given.prober:
        unreviewed = team.conduct.model_copy(update={"review": False})
        team = replace(team, conduct=unreviewed, voice_of=lambda *_: voices[given.prober])
    return await _try_modes(team, given)


async def _try_modes(team: Team, given: Assignment) -> Done[Tries]:
    """Stops where more tries could change nothing: a mode that never fails is the best, as ties go to the cheaper."""
    tries, finished = Tries(runs=()), list(given.finished)
    for mode in given.modes:
        passes_before = tries.passes
        for number in range(given.tries):
            if tries.outage or (given.most_passes is not None and tries.passes > given.most_passes):
                break
            run = (
                finished.pop(0) if finished else await _solve(team, given.task, mode, seed_of(given.seed, mode, number))
            )
            tries = Tries(runs=(*tries.runs, run))
        if tries.passes - passes_before == given.tries:
            break
    dollars = sum(run.usage.full_cost for run in tries.runs[len(given.finished) :])
    return Done(tries, dollars, spoilt=bool(tries.outage))


async def _solve(team: Team, task: Task, mode: Mode, seed: int) -> RecordedRun:
    with Watcher("distill", team.marker.project, team.name).episode(task.question) as ended:
        return ended(await team.solve(task, mode, seed))


TEACHING = Work("distill", Lesson, Assignment, Tries, _open)
