"""The work that a worker does for one task: the teacher's tries at it."""

import random
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import aclosing, asynccontextmanager
from dataclasses import replace
from functools import partial

from afm.agent.telemetry import EpisodeTelemetry
from afm.agent.toolbox import Toolbox
from afm.client.policy_resolver import PolicyResolver
from afm.core.cost import Prices
from afm.core.habits import Habits
from afm.core.records import Record, seed_of
from afm.core.tasks import Task
from afm.core.teacher_run import TeacherRun
from afm.core.trajectory import Mode, StopReason, Verdict
from afm.core.upstream import UpstreamRequest
from afm.ports.services import Services
from afm.recipe.distill import DistillSpec, TeamBehaviour, TeamRole, TeamSpec
from afm.runtime.settings import Settings
from afm_trainers.core.scoring import EpisodeScorer
from afm_trainers.distill.team.backends import ModelBackend, RoleBackend, ScriptBackend
from afm_trainers.distill.team.scripted import load_teacher
from afm_trainers.distill.team.team import Team
from afm_trainers.jobs.job_type import ItemOutcome, JobType
from afm_trainers.jobs.refusals import RefusalStreak

SCRIPTED_CONDUCT = TeamBehaviour(reflect_every=0, retries=0, review=False)


class TeacherConfig(UpstreamRequest):
    """What all of a distillation's tasks share."""

    spec: DistillSpec
    habits: Habits
    corpus: str | None
    verifier: str
    models: dict[str, str]
    """The lasting name of each model that the spec names, so that no alias moves under the job."""


class TeacherTask(Record):
    task: Task
    seed: int
    modes: tuple[Mode, ...] = ()
    """Cheapest first. With none, a script chooses one."""
    tries: int = 1
    prober: str = ""
    """A model that only shows how hard the task is, in place of the team."""
    most_passes: int | None = None
    """More than this would settle the matter."""
    finished: tuple[TeacherRun, ...] = ()
    """The tries that were made before an outage, which ends a task's trying."""


class TeacherRuns(Record):
    runs: tuple[TeacherRun, ...]

    @property
    def passes(self) -> int:
        return sum(run.verdict is Verdict.CORRECT for run in self.runs)

    @property
    def outage(self) -> str:
        return next((run.stop_detail for run in self.runs if run.stop_reason is StopReason.OUTAGE), "")


_Teach = Callable[[TeacherTask], Awaitable[ItemOutcome[TeacherRuns]]]


@asynccontextmanager
async def _open(lesson: TeacherConfig, services: Services, settings: Settings) -> AsyncIterator[_Teach]:
    scope = (lesson.project, lesson.run)
    make_team = partial(
        Team,
        habits=lesson.habits,
        tools=Toolbox(services, lesson.habits.tools, *scope, lesson.corpus, lesson.upstream),
        marker=EpisodeScorer(services.reward, *scope, lesson.verifier, lesson.upstream),
    )
    if spec := lesson.spec.team:
        async with aclosing(PolicyResolver(services, settings.chat_models)) as policies:
            voices: dict[str, RoleBackend] = {
                named: ModelBackend(*await policies.find(lesson.project, lasting), spec, spec.prices_of(named))
                for named, lasting in lesson.models.items()
            }
            team = make_team(name="team", conduct=spec, voice_of=partial(_cast, spec, voices), prices=spec.prices)
            yield _watched(partial(_by_models, team, voices))
    else:
        script = load_teacher(lesson.spec, lesson.habits)
        voice = ScriptBackend(lesson.spec.teacher or "", script)
        team = make_team(name=voice.name, conduct=SCRIPTED_CONDUCT, voice_of=lambda *_: voice, prices=Prices())

        async def by_script(given: TeacherTask) -> ItemOutcome[TeacherRuns]:
            mode = script.mode_for(given.task, random.Random(seed_of(given.seed, 1)))
            return await _try_modes(team, given.model_copy(update={"modes": (mode,)}))

        yield _watched(by_script)


def _watched(teach: _Teach) -> _Teach:
    streak = RefusalStreak()
    return lambda given: streak.watch(given.task.id, partial(teach, given), partial(_outage_of, given))


def _outage_of(given: TeacherTask, done: ItemOutcome[TeacherRuns]) -> str | None:
    """None if no new run gave an answer: the verifier was not asked, so nothing shows that its provider is back."""
    answered = any(run.stop_reason is StopReason.ANSWERED for run in done.result.runs[len(given.finished) :])
    return done.result.outage or ("" if answered else None)


def _cast(spec: TeamSpec, voices: dict[str, RoleBackend], role: TeamRole, mode: Mode) -> RoleBackend:
    return voices[spec.model_of(role, mode)]


async def _by_models(team: Team, voices: dict[str, RoleBackend], given: TeacherTask) -> ItemOutcome[TeacherRuns]:
    if given.prober:
        unreviewed = team.conduct.model_copy(update={"review": False})
        team = replace(team, conduct=unreviewed, voice_of=lambda *_: voices[given.prober])
    return await _try_modes(team, given)


async def _try_modes(team: Team, given: TeacherTask) -> ItemOutcome[TeacherRuns]:
    """Stops where more tries could change nothing: a mode that never fails is the best, as ties go to the cheaper."""
    tries, finished = TeacherRuns(runs=()), list(given.finished)
    for mode in given.modes:
        passes_before = tries.passes
        for number in range(given.tries):
            if tries.outage or (given.most_passes is not None and tries.passes > given.most_passes):
                break
            run = (
                finished.pop(0) if finished else await _solve(team, given.task, mode, seed_of(given.seed, mode, number))
            )
            tries = TeacherRuns(runs=(*tries.runs, run))
        if tries.passes - passes_before == given.tries:
            break
    dollars = sum(run.usage.full_cost for run in tries.runs[len(given.finished) :])
    return ItemOutcome(tries, dollars, spoilt=bool(tries.outage))


async def _solve(team: Team, task: Task, mode: Mode, seed: int) -> TeacherRun:
    with EpisodeTelemetry("distill", team.marker.project, team.name).episode(task.question) as ended:
        return ended(await team.solve(task, mode, seed))


TEACHER_JOB = JobType("distill", TeacherConfig, TeacherTask, TeacherRuns, _open)
