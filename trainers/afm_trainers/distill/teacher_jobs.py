"""Builds and runs the batch jobs in which a recipe's teacher solves tasks. They share one budget."""

import asyncio
import pkgutil
from collections.abc import Iterable, Mapping, Sequence
from contextlib import aclosing
from dataclasses import dataclass, replace

from afm.agent.rendering import fitted_habits
from afm.client.policy_resolver import PolicyResolver
from afm.core.errors import Exhausted, InvalidInput, NotFound
from afm.core.habits import NATIVE, Habits
from afm.core.records import CHAT, digest_of
from afm.core.tasks import Task
from afm.core.trajectory import Mode
from afm.ports.store import Kind
from afm.recipe.distill import DistillSpec
from afm_trainers.core.episodes import code_terms
from afm_trainers.core.programs.identity import agent_digest
from afm_trainers.core.run import Run
from afm_trainers.data.environment_tasks import weighted_pools
from afm_trainers.distill.teacher_job_type import TEACHER_JOB, TeacherConfig, TeacherRuns, TeacherTask
from afm_trainers.jobs.job import Job, JobProgress

_SAMPLES_FOR_ROUTING = 4

TeacherJob = Job[TeacherConfig, TeacherTask, TeacherRuns]


@dataclass(frozen=True)
class TeacherJobs:
    run: Run
    config: TeacherConfig
    identity: str
    """Covers only what can change a run, so that other filters, prices or budgets never pay the teacher again."""

    @classmethod
    async def of(cls, run: Run) -> "TeacherJobs":
        spec, habits = run.spec.distill, await _student_habits(run)
        assert spec is not None
        if lacking := set(spec.routing.modes or ()) - set(habits.forced_prefixes):
            speaker = "student's chat template" if habits.dialect == NATIVE else f"{habits.dialect} dialect"
            raise InvalidInput(f"spec.distill.routing.modes: the {speaker} has no {min(lacking)} mode")
        program = run.spec.teacher_program
        folds = bool(program) and run.spec.folds_teacher_program
        if program and not folds and habits.dialect != NATIVE:
            raise InvalidInput("spec.agent.dialect: A program's calls are kept as they were, which needs `native`")
        config = TeacherConfig(
            project=run.project,
            run=run.recipe.name,
            upstream=run.spec.upstream,
            spec=spec,
            habits=habits,
            corpus=run.corpus,
            verifier=run.verifier,
            models=await _pinned_names(run, spec),
            program=program,
            folds=folds,
        )
        teacher = spec.model_dump(mode="json", include={"team", "teacher", "options"}, exclude_defaults=True)
        for free_to_change in ("prices", "model_prices"):
            teacher.get("team", {}).pop(free_to_change, None)
        if program:
            teacher["team"]["program"] = await agent_digest(program), folds, "" if folds else habits.instructions
        student = habits.model_dump(mode="json", include={"dialect": True, "tools": True, "own_tools": True})
        if habits.tools.can_summarise:
            student["context_length"] = habits.limits.context_length
        models = {named: _model_identity(run, config.models[named]) for named in _team_models(spec)}
        terms = (student, habits.limits.steps, config.corpus, config.verifier)
        return cls(run, config, digest_of(config.run, teacher, models, terms))

    @property
    def modes(self) -> tuple[Mode, ...]:
        """Cheapest first. Without tools, there is no agentic mode to tell from reasoning."""
        if self.config.program:
            return (Mode.AGENTIC,)
        habits, chosen = self.config.habits, self.config.spec.routing.modes
        usable = [mode for mode in Mode if mode in (chosen or habits.forced_prefixes)]
        return tuple(usable if chosen or habits.tools.offered else usable[:-1] or usable)

    @property
    def tries(self) -> int:
        has_modes = self.config.habits.dialect in ("a2fm", NATIVE) and not self.config.program
        return self.config.spec.routing.tries or (_SAMPLES_FOR_ROUTING if has_modes else 1)

    def distill_job(self, tasks: Iterable[Task]) -> TeacherJob:
        terms = {"modes": self.modes, "tries": self.tries} if self.config.spec.team else {}
        return self._job(tasks, "distill", terms)

    def probe_job(self, tasks: Iterable[Task]) -> TeacherJob:
        """Samples without tools, which stop as soon as a task has proved too easy."""
        spec, prober = self.config.spec.rl_selection, self.config.spec.prober
        assert spec is not None
        terms = {"modes": [Mode.REASONING], "tries": spec.tries, "prober": prober, "most_passes": spec.most_passes}
        return self._job(tasks, "probe", terms, _model_identity(self.run, self.config.models[prober]))

    async def finish(self, job: TeacherJob, note: str = "") -> JobProgress:
        spec, progress = self.config.spec, self.run.progress
        job = await _with_finished_runs(job)
        job_progress = await job.run(
            spec.concurrency, spec.max_dollars, lambda done: progress.update(done, len(job.items), note)
        )
        if job_progress.left:
            raise Exhausted(
                f"spec.distill.maxDollars is spent: ${job_progress.dollars:,.4f}, with {job_progress.done:,} of "
                f"{job_progress.items:,} tasks done. They are kept: raise it and run again to go on."
            )
        return job_progress

    def _job(self, tasks: Iterable[Task], purpose: str, terms: dict[str, object], *more: str) -> TeacherJob:
        run, tasks = self.run, list(tasks)
        if self.config.folds and (stateful := next((task for task in tasks if task.environment), None)):
            raise InvalidInput(
                f"spec.distill.team.fold: task {stateful.id!r} has an environment, and work in one cannot be folded. "
                "Keep the program's calls, or leave the program out"
            )
        if not self.config.program and (with_tools := next((task for task in tasks if task.tools), None)):
            raise InvalidInput(
                f"spec.distill: task {with_tools.id!r} brings its own tools, which a teacher cannot run. "
                "Import logs of such tasks, or train on them with RL"
            )
        given = (
            TeacherTask.model_validate({"task": task, "seed": run.seed_for(purpose, task.id), **terms})
            for task in tasks
        )
        code = run.environment_code
        items = {
            digest_of(item.model_dump_json(exclude_defaults=True), *more, *code_terms(item.task, code))[:32]: item
            for item in given
        }
        return Job(
            TEACHER_JOB,
            self.config,
            items,
            run.project,
            run.services,
            run.settings,
            identity=self.identity,
            say=run.progress.say,
        )


def stable_sample(tasks: Sequence[Task], count: int | None, weights: Mapping[str, float] | None = None) -> list[Task]:
    """A sample in the tasks' own order. A larger count only adds to it, and more tasks displace as few as can be.

    Environments have their share of it by their `weights`.
    """
    if count is None or count >= len(tasks):
        return list(tasks)
    places = {
        task.id: place / weight
        for pool, weight in weighted_pools(tasks, weights or {})
        for place, task in enumerate(sorted(pool, key=lambda task: digest_of(task.wording)), 1)
    }
    drawn = set(sorted(places, key=places.__getitem__)[:count])
    return [task for task in tasks if task.id in drawn]


async def _student_habits(run: Run) -> Habits:
    """In `native`, a teacher works only in the modes that the student's chat template has."""
    habits, model, spec = run.habits(), run.spec.model, run.spec.distill
    if habits.dialect != NATIVE or model is None or model.scratch or (spec and spec.only_imports):
        return habits
    if model.registered:
        folder = await run.artifacts.fetch(Kind.CHECKPOINT, (await run.resolve(model.registered)).checkpoint)
    else:  # Imported only here, because its module needs torch.
        template_folder = pkgutil.resolve_name("afm_trainers.training.pretrained:template_folder")
        folder = await asyncio.to_thread(template_folder, str(model.folder or model.pretrained))
    try:
        return fitted_habits(habits, folder)
    except InvalidInput as error:
        raise InvalidInput(f"spec.agent.dialect: {error}") from None


def _team_models(spec: DistillSpec) -> Sequence[str]:
    return [spec.team.model, *spec.team.modes.values(), *spec.team.roles.values()] if spec.team else []


async def _pinned_names(run: Run, spec: DistillSpec) -> dict[str, str]:
    named = {*_team_models(spec), spec.prober} - {""}
    if unused := set(spec.team.model_prices if spec.team else ()) - named:
        raise InvalidInput(f"spec.distill.team.modelPrices: the team has no model {min(unused)!r}")
    async with aclosing(PolicyResolver(run.services, run.settings.chat_models)) as policies:
        try:
            return {name: (await policies.find(run.project, name))[0] for name in sorted(named)}
        except NotFound as error:
            raise InvalidInput(f"spec.distill.team: {error}") from None


async def _with_finished_runs(job: TeacherJob) -> TeacherJob:
    """A task that met an outage keeps the runs that it had finished."""
    unfinished = replace(job, items={name: job.items[name] for name in await job.to_do()})
    begun = {
        name: job.items[name].model_copy(update={"finished": sampled.runs[:-1]})
        async for name, sampled in unfinished.results()
    }
    return replace(job, items={**job.items, **begun})


def _model_identity(run: Run, pinned_name: str) -> str:
    """A chat model's entry may be pointed at another model, or ask otherwise of it."""
    if not pinned_name.startswith(CHAT):
        return pinned_name
    entry = run.settings.chat_models[pinned_name.removeprefix(CHAT)]
    return digest_of(entry.model, entry.extra) if entry.extra else entry.model
