"""Measures each of the run's checkpoints on the test split, sampling as it will be served."""

from afm.client.batches import put_trajectories
from afm.client.policy import ServedPolicy
from afm.evaluation.comparison import compare
from afm.evaluation.metrics import Evaluation, TaskResult, summarise
from afm.ports.store import Kind
from afm_trainers.episodes import Attempt, first_outage, play_all
from afm_trainers.prepare import load_split
from afm_trainers.run import Run, StageOutput


async def evaluate(run: Run) -> StageOutput:
    artifacts: dict[str, str] = {}
    summaries, results = {}, {}
    for name in run.spec.checkpoints:
        artifacts[name], evaluation = await evaluate_checkpoint(run, "evaluate", name, run.artifact(name, "checkpoint"))
        results[name], summaries[name] = evaluation.results, summarise(evaluation.results)
    steps = zip(run.spec.checkpoints, run.spec.checkpoints[1:], strict=False)
    comparisons = {f"{after}_vs_{before}": compare(results[after], results[before]) for before, after in steps}
    return StageOutput(
        headline=f"{', '.join(summaries)} on {len(evaluation.results):,} test tasks",
        artifacts=artifacts,
        details={
            "evaluations": {name: summary.model_dump(mode="json") for name, summary in summaries.items()},
            "comparisons": {name: found.model_dump(mode="json") for name, found in comparisons.items() if found},
        },
        finished=not any(summary.spoilt_by_outages for summary in summaries.values()),
    )


async def evaluate_checkpoint(run: Run, stage: str, label: str, checkpoint: str) -> tuple[str, Evaluation]:
    """Every checkpoint meets a task with the same seed, which keeps chance out of their differences."""
    spec = run.spec.evaluate
    assert spec is not None
    tasks = await load_split(run, "test", spec.max_tasks)
    policy = await ServedPolicy.load(run.services.model, run.project, checkpoint)
    attempts = [
        Attempt(task, policy, run.seed_for("evaluate", task.id), contender=checkpoint, as_served=True) for task in tasks
    ]
    played = await play_all(
        run, stage, attempts, spec.concurrency, lambda done: run.progress.update(done, len(tasks), label)
    )
    await put_trajectories(run.services.store, run.project, played)
    if outage := first_outage(played):
        run.progress.say(f"Some of {label}'s episodes are unscored. The first: {outage}")

    results = tuple(TaskResult.of(task, episode, spec.prices) for task, episode in zip(tasks, played, strict=True))
    evaluation = Evaluation(checkpoint=checkpoint, results=results)
    parents = [checkpoint, run.artifact("tasks", "tasks"), run.artifact("tasks", "corpus")]
    return await run.artifacts.put_record(evaluation, Kind.EVALUATION, parents=parents), evaluation
