"""The `distill` job type. An item is one task, and its result is the teacher's runs on that task."""

import random
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import aclosing, asynccontextmanager
from dataclasses import replace
from functools import partial

from pydantic import Field

from afm.agent.telemetry import EpisodeTelemetry
from afm.agent.toolbox import Toolbox
from afm.client.policy_resolver import PolicyResolver
from afm.core.cost import Prices
from afm.core.habits import Habits
from afm.core.records import Record, is_empty, seed_of
from afm.core.tasks import Task
from afm.core.teacher_run import TeacherRun
from afm.core.trajectory import Mode, StopReason, Verdict
from afm.core.upstream import UpstreamRequest
from afm.ports.services import Services
from afm.recipe.distill import DistillSpec, TeamBehaviour, TeamRole, TeamSpec
from afm.recipe.program import ProgramSpec
from afm.runtime.settings import Settings
from afm_trainers.core.programs.program import open_program
from afm_trainers.core.scoring import EpisodeScorer
from afm_trainers.distill.environment_teacher import EnvironmentTeacher
from afm_trainers.distill.program_teacher import ProgramTeacher
from afm_trainers.distill.team.backends import ModelBackend, RoleBackend, ScriptBackend
from afm_trainers.distill.team.scripted import load_teacher
from afm_trainers.distill.team.team import Team
from afm_trainers.jobs.job_type import ItemOutcome, JobType
from afm_trainers.jobs.refusals import RefusalStreak

SCRIPTED_BEHAVIOUR = TeamBehaviour(reflect_every=0, retries=0, review=False)


class TeacherConfig(UpstreamRequest):
    """What all of a distillation's tasks share."""

    spec: DistillSpec
    habits: Habits
    corpus: str | None
    verifier: str
    models: dict[str, str]
    """The pinned name of each model that the spec names, so that no alias moves under the job."""
    program: ProgramSpec | None = Field(default=None, exclude_if=is_empty)
    """The team's, or else the student's."""
    folds: bool = Field(default=False, exclude_if=is_empty)


class TeacherTask(Record):
    task: Task
    seed: int
    modes: tuple[Mode, ...] = ()
    """Cheapest first. With none, a script chooses one."""
    tries: int = 1
    prober: str = ""
    """A model that only shows how hard the task is, in place of the team."""
    most_passes: int | None = None
    """Sampling stops once more runs than this have passed: the task has proved too easy."""
    finished: tuple[TeacherRun, ...] = ()
    """The runs that were finished before an outage interrupted the task. They are not paid for again."""


class TeacherRuns(Record):
    runs: tuple[TeacherRun, ...]

    @property
    def passes(self) -> int:
        return sum(run.verdict is Verdict.CORRECT for run in self.runs)

    @property
    def outage(self) -> str:
        return next((run.stop_detail for run in self.runs if run.stop_reason is StopReason.OUTAGE), "")


_SolveTask = Callable[[TeacherTask], Awaitable[ItemOutcome[TeacherRuns]]]


@asynccontextmanager
async def _open(config: TeacherConfig, services: Services, settings: Settings) -> AsyncIterator[_SolveTask]:
    scope = (config.project, config.run)
    tools = Toolbox(services, config.habits.tools, *scope, config.corpus, config.upstream)
    scorer = EpisodeScorer(services.reward, *scope, config.verifier, config.upstream)
    make_team = partial(Team, habits=config.habits, tools=tools, scorer=scorer)
    alone = EnvironmentTeacher(config.habits, tools, scorer)
    if spec := config.spec.team:
        async with (
            aclosing(PolicyResolver(services, settings.chat_models)) as policies,
            open_program(config.program, config.project, services, settings) as program,
        ):
            found = {named: await policies.find(config.project, pinned) for named, pinned in config.models.items()}
            backends: dict[str, RoleBackend] = {
                named: ModelBackend(*found[named], spec, spec.prices_of(named)) for named in found
            }
            team = make_team(
                name="team", behaviour=spec, backend_of=partial(_backend_for, spec, backends), prices=spec.prices
            )
            system = program and ProgramTeacher(program, config.folds, spec, config.habits, tools, scorer)

            async def solve_with_models(given: TeacherTask) -> ItemOutcome[TeacherRuns]:
                if not (given.task.environment or system):
                    return await _solve_with_team(team, backends, given)
                named = given.prober or spec.modes.get(Mode.AGENTIC) or spec.model
                if system:
                    solve = partial(system.solve, *found[named], spec.prices_of(named))
                else:
                    solve = partial(alone.by_model, *found[named], spec, spec.prices_of(named))
                return await _sample_in_one_mode(solve, config.project, team.name, given)

            yield _stopping_on_refusals(solve_with_models)
    else:
        script = load_teacher(config.spec, config.habits)
        name = config.spec.teacher or ""

        async def solve_with_script(given: TeacherTask) -> ItemOutcome[TeacherRuns]:
            if given.task.environment or not script:
                return await _sample_in_one_mode(alone.by_solution, config.project, name, given)
            backend = ScriptBackend(name, script)
            team = make_team(name=name, behaviour=SCRIPTED_BEHAVIOUR, backend_of=lambda *_: backend, prices=Prices())
            mode = script.mode_for(given.task, random.Random(seed_of(given.seed, 1)))
            return await _sample_modes(team.solve, config.project, name, given.model_copy(update={"modes": (mode,)}))

        yield _stopping_on_refusals(solve_with_script)


def _stopping_on_refusals(solve: _SolveTask) -> _SolveTask:
    streak = RefusalStreak()
    return lambda given: streak.watch(given.task.id, partial(solve, given), partial(_outage_of, given))


def _outage_of(given: TeacherTask, done: ItemOutcome[TeacherRuns]) -> str | None:
    """None if no new run gave an answer: the verifier was not asked, so nothing shows that its provider is back."""
    answered = any(run.stop_reason is StopReason.ANSWERED for run in done.result.runs[len(given.finished) :])
    return done.result.outage or ("" if answered else None)


def _backend_for(spec: TeamSpec, backends: dict[str, RoleBackend], role: TeamRole, mode: Mode) -> RoleBackend:
    return backends[spec.model_of(role, mode)]


async def _solve_with_team(
    team: Team, backends: dict[str, RoleBackend], given: TeacherTask
) -> ItemOutcome[TeacherRuns]:
    if given.prober:
        unreviewed = team.behaviour.model_copy(update={"review": False})
        team = replace(team, behaviour=unreviewed, backend_of=lambda *_: backends[given.prober])
    return await _sample_modes(team.solve, team.scorer.project, team.name, given)


async def _sample_in_one_mode(
    solve: Callable[[Task, int], Awaitable[TeacherRun]], project: str, teacher: str, given: TeacherTask
) -> ItemOutcome[TeacherRuns]:
    """In an environment or a program, the teacher chooses how to reply, so there is no mode to route by."""
    in_one_mode = given.model_copy(update={"modes": (Mode.AGENTIC,)})
    return await _sample_modes(lambda task, _, seed: solve(task, seed), project, teacher, in_one_mode)


async def _sample_modes(
    solve: Callable[[Task, Mode, int], Awaitable[TeacherRun]], project: str, teacher: str, given: TeacherTask
) -> ItemOutcome[TeacherRuns]:
    """Stops where more samples could change nothing: a mode that never fails is the best, as ties go to the cheaper."""
    sampled, finished = TeacherRuns(runs=()), list(given.finished)
    for mode in given.modes:
        passes_before = sampled.passes
        for number in range(given.tries):
            if sampled.outage or (given.most_passes is not None and sampled.passes > given.most_passes):
                break
            if finished:
                run = finished.pop(0)
            else:
                with EpisodeTelemetry("distill", project, teacher).episode(given.task.question) as ended:
                    run = ended(await solve(given.task, mode, seed_of(given.seed, mode, number)))
            sampled = TeacherRuns(runs=(*sampled.runs, run))
        if sampled.passes - passes_before == given.tries:
            break
    dollars = sum(run.usage.full_cost for run in sampled.runs[len(given.finished) :])
    return ItemOutcome(sampled, dollars, unscored=bool(sampled.outage))


TEACHER_JOB = JobType(
    "distill", TeacherConfig, TeacherTask, TeacherRuns, _open, runs_a_program=lambda config: bool(config.program)
)
