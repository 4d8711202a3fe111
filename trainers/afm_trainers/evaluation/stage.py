"""The `evaluate` stage: it measures the run's checkpoints on held-out tasks, sampling as in serving.

The job ledger keeps the episodes until enough are scored, so a kill or an outage costs only those that it hit.
"""

from collections import defaultdict
from dataclasses import dataclass
from itertools import pairwise, product
from typing import Literal

from afm.client.served_policy import ServedPolicy
from afm.core.concurrency import in_thread
from afm.core.records import Record, digest_of
from afm.core.trajectory import Mode
from afm.evaluation.comparison import compare
from afm.evaluation.metrics import Evaluation, TaskResult, measure, summarise
from afm.evaluation.modes import mode_table
from afm.ports.store import Kind
from afm_trainers.core.episodes import code_terms, environment_code
from afm_trainers.core.modes import modes_to_force
from afm_trainers.core.programs.identity import agent_digest
from afm_trainers.core.run import Run, StageOutput
from afm_trainers.core.scoring import first_outage
from afm_trainers.data.stage import load_split
from afm_trainers.evaluation.episode_job import EPISODE_JOB, EpisodeItem, EpisodeJob, EpisodeJobConfig, store_episodes
from afm_trainers.jobs.job import Job

_GREEDY = "_greedy"
_FORCED = "_forced"


@dataclass(frozen=True)
class _Pass:
    """One checkpoint's episodes, at one temperature."""

    checkpoint: str
    split: Literal["test", "validation"] = "test"
    greedy: bool = False
    forces_modes: bool = False


@dataclass(frozen=True)
class _Measured:
    artifact: str
    evaluation: Evaluation
    forced: dict[Mode, list[TaskResult]]

    @property
    def spoilt_by_outages(self) -> bool:
        return any(measure(results).spoilt_by_outages for results in (self.evaluation.results, *self.forced.values()))


async def evaluate(run: Run) -> StageOutput:
    spec, stages = run.spec.evaluate, run.spec.evaluated_checkpoints
    assert spec is not None
    program = await agent_digest(run.spec.agent.program)
    measured, jobs = {}, []
    suffixes = ["", _GREEDY] if spec.greedy else [""]
    # A checkpoint's two passes are neighbours, so it is loaded once and the second finds its prompts in the cache.
    for stage, suffix in product(stages, suffixes):
        wanted = _Pass(run.artifact(stage, "checkpoint"), spec.split, bool(suffix), spec.forced_modes and not suffix)
        jobs.append(await _job_of(run, "evaluate", wanted))
        measured[stage + suffix] = await _measure(run, jobs[-1], stage + suffix, wanted)
    results = {name: one.evaluation.results for name, one in measured.items()}
    steps = (step for suffix in suffixes for step in pairwise(stage + suffix for stage in stages))
    found: dict[str, dict[str, Record | None]] = {
        "evaluations": {name: summarise(own) for name, own in results.items()},
        "comparisons": {f"{after}_vs_{before}": compare(results[after], results[before]) for before, after in steps},
        "modes": {name: await in_thread(mode_table, results[name], one.forced) for name, one in measured.items()},
    }
    details = {
        kind: {name: one.model_dump(mode="json") for name, one in own.items() if one} for kind, own in found.items()
    }
    if finished := not any(one.spoilt_by_outages for one in measured.values()):
        for job in jobs:
            await job.forget()
    return StageOutput(
        headline=f"{', '.join(measured)} on {len(results[stages[0]]):,} {spec.split} tasks",
        artifacts={name: one.artifact for name, one in measured.items()},
        details={**details, "split": spec.split, **({"program": program} if program else {})},
        finished=finished,
    )


async def evaluate_checkpoint(run: Run, stage: str, label: str, checkpoint: str) -> tuple[str, Evaluation]:
    """On the test tasks, with the choice of mode left to the model."""
    job = await _job_of(run, stage, _Pass(checkpoint))
    measured = await _measure(run, job, label, _Pass(checkpoint))
    if not measured.spoilt_by_outages:
        await job.forget()
    return measured.artifact, measured.evaluation


async def _job_of(run: Run, stage: str, wanted: _Pass) -> EpisodeJob:
    """Every checkpoint and mode gets the same seed for a task, which keeps chance out of their differences."""
    spec = run.spec.evaluate
    assert spec is not None
    config = EpisodeJobConfig(
        project=run.project,
        run=run.recipe.name,
        stage=stage,
        model=wanted.checkpoint,
        verifier=run.verifier,
        prices=spec.prices,
        corpus=run.corpus,
        upstream=run.spec.upstream,
        program=run.spec.agent.program,
    )
    identity = digest_of(
        config.model_dump(exclude={"upstream", "program"}), run.artifact("tasks", "tasks"), run.fingerprint
    )
    identity = digest_of(identity, await agent_digest(config.program)) if config.program else identity
    identity = digest_of(identity, _GREEDY) if wanted.greedy else identity
    tasks = await load_split(run, wanted.split, spec.max_tasks)
    modes: list[Mode] = []
    if wanted.forces_modes:
        policy = await ServedPolicy.load(run.services.model, run.project, wanted.checkpoint)
        if not (modes := modes_to_force(policy.habits, tasks)):
            run.progress.say("No mode is forced, because the model has no two modes that fit all of the tasks.")
    items, code = {}, await environment_code(run.services.environment, run.project, tasks)
    # A task's episodes are neighbours, so that its prompt is computed once for all of them.
    for task, mode in product(tasks, [None, *modes]):
        item = EpisodeItem(task=task, seed=run.seed_for("evaluate", task.id), forced_mode=mode, greedy=wanted.greedy)
        items[digest_of(identity, item.seed, *code_terms(task, code), *([mode] if mode else []))[:32]] = item
    return Job(EPISODE_JOB, config, items, run.project, run.services, run.settings, identity, run.progress.say)


async def _measure(run: Run, job: EpisodeJob, label: str, wanted: _Pass) -> _Measured:
    assert run.spec.evaluate is not None
    await job.run(run.spec.evaluate.concurrency, on_done=lambda done: run.progress.update(done, len(job.items), label))
    results: dict[Mode | None, list[TaskResult]] = defaultdict(list)
    outage = ""
    async for trajectory in store_episodes(job, run.filing, label, label + _FORCED):
        item = job.items[trajectory.id]
        results[item.forced_mode].append(TaskResult.of(item.task, trajectory, job.plan.prices))
        outage = outage or first_outage([trajectory])
    if outage:
        run.progress.say(f"Some of {label}'s episodes are unscored. The first: {outage}")

    evaluation = Evaluation(checkpoint=wanted.checkpoint, results=tuple(results[None]))
    parents = [wanted.checkpoint, run.artifact("tasks", "tasks"), run.artifact("tasks", "corpus")]
    labels = {"sampling": "greedy"} if wanted.greedy else {}
    labels |= {"split": wanted.split} if wanted.split != "test" else {}
    artifact = await run.artifacts.put_record(evaluation, Kind.EVALUATION, parents=parents, labels=labels)
    return _Measured(artifact, evaluation, {mode: own for mode, own in results.items() if mode})
