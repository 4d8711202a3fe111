"""The `evaluate` stage: it measures each of the run's checkpoints on the test split, sampling as in serving.

The job ledger keeps the episodes until enough are scored, so a kill or an outage costs only those that it hit.
"""

from itertools import pairwise, product

from afm.core.records import digest_of
from afm.evaluation.comparison import compare
from afm.evaluation.metrics import Evaluation, TaskResult, summarise
from afm.ports.store import Kind
from afm_trainers.core.episodes import code_terms, environment_code
from afm_trainers.core.programs.identity import program_digest
from afm_trainers.core.run import Run, StageOutput
from afm_trainers.core.scoring import first_outage
from afm_trainers.data.stage import load_split
from afm_trainers.evaluation.episode_job import EPISODE_JOB, EpisodeItem, EpisodeJob, EpisodeJobConfig, store_episodes
from afm_trainers.jobs.job import Job

_GREEDY = "_greedy"


async def evaluate(run: Run) -> StageOutput:
    artifacts: dict[str, str] = {}
    summaries, results, jobs = {}, {}, []
    suffixes = ["", _GREEDY] if run.spec.evaluate and run.spec.evaluate.greedy else [""]
    # A checkpoint's two passes are neighbours, so it is loaded once and the second finds its prompts in the cache.
    for stage, suffix in product(run.spec.checkpoints, suffixes):
        name, checkpoint = stage + suffix, run.artifact(stage, "checkpoint")
        jobs.append(await _job_of(run, "evaluate", checkpoint, greedy=bool(suffix)))
        artifacts[name], evaluation = await _measure(run, jobs[-1], name, checkpoint)
        results[name], summaries[name] = evaluation.results, summarise(evaluation.results)
    if finished := not any(summary.spoilt_by_outages for summary in summaries.values()):
        for job in jobs:
            await job.forget()
    steps = (step for suffix in suffixes for step in pairwise(stage + suffix for stage in run.spec.checkpoints))
    comparisons = {f"{after}_vs_{before}": compare(results[after], results[before]) for before, after in steps}
    return StageOutput(
        headline=f"{', '.join(summaries)} on {len(evaluation.results):,} test tasks",
        artifacts=artifacts,
        details={
            "evaluations": {name: summary.model_dump(mode="json") for name, summary in summaries.items()},
            "comparisons": {name: found.model_dump(mode="json") for name, found in comparisons.items() if found},
        },
        finished=finished,
    )


async def evaluate_checkpoint(run: Run, stage: str, label: str, checkpoint: str) -> tuple[str, Evaluation]:
    job = await _job_of(run, stage, checkpoint)
    artifact, evaluation = await _measure(run, job, label, checkpoint)
    if not summarise(evaluation.results).spoilt_by_outages:
        await job.forget()
    return artifact, evaluation


async def _job_of(run: Run, stage: str, checkpoint: str, *, greedy: bool = False) -> EpisodeJob:
    """Every checkpoint gets the same seed for a task, which keeps chance out of their differences."""
    spec = run.spec.evaluate
    assert spec is not None
    config = EpisodeJobConfig(
        project=run.project,
        run=run.recipe.name,
        stage=stage,
        model=checkpoint,
        verifier=run.verifier,
        prices=spec.prices,
        corpus=run.corpus,
        upstream=run.spec.upstream,
        program=run.spec.agent.program,
    )
    identity = digest_of(
        config.model_dump(exclude={"upstream", "program"}), run.artifact("tasks", "tasks"), run.fingerprint
    )
    identity = digest_of(identity, program_digest(config.program)) if config.program else identity
    identity = digest_of(identity, _GREEDY) if greedy else identity
    tasks = await load_split(run, "test", spec.max_tasks)
    episodes = (EpisodeItem(task=task, seed=run.seed_for("evaluate", task.id), greedy=greedy) for task in tasks)
    code = await environment_code(run.services.environment, run.project, tasks)
    items = {digest_of(identity, item.seed, *code_terms(item.task, code))[:32]: item for item in episodes}
    return Job(EPISODE_JOB, config, items, run.project, run.services, run.settings, identity, run.progress.say)


async def _measure(run: Run, job: EpisodeJob, label: str, checkpoint: str) -> tuple[str, Evaluation]:
    assert run.spec.evaluate is not None
    await job.run(run.spec.evaluate.concurrency, on_done=lambda done: run.progress.update(done, len(job.items), label))
    results, outage = [], ""
    async for trajectory in store_episodes(job, run.filing, label):
        results.append(TaskResult.of(job.items[trajectory.id].task, trajectory, job.plan.prices))
        outage = outage or first_outage([trajectory])
    if outage:
        run.progress.say(f"Some of {label}'s episodes are unscored. The first: {outage}")

    evaluation = Evaluation(checkpoint=checkpoint, results=tuple(results))
    parents = [checkpoint, run.artifact("tasks", "tasks"), run.artifact("tasks", "corpus")]
    labels = {"sampling": "greedy"} if any(item.greedy for item in job.items.values()) else {}
    return await run.artifacts.put_record(evaluation, Kind.EVALUATION, parents=parents, labels=labels), evaluation
