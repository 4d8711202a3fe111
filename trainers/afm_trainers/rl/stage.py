"""The `rl` stage: samples a batch of groups, updates on it, syncs the weights, and validates at intervals."""

from collections.abc import AsyncIterator, Sequence
from contextlib import aclosing, asynccontextmanager
from itertools import zip_longest
from statistics import fmean
from typing import Any, Literal

from pydantic import Field

from afm.client.bulk_upload import put_trajectories
from afm.core.habits import Habits
from afm.core.records import Record, is_empty
from afm.core.tasks import Task
from afm.core.trajectory import Trajectory, Use
from afm.evaluation.divergence import Divergence
from afm.ports.store import Kind
from afm.recipe.rl import RlSpec
from afm_trainers.core.modes import modes_for
from afm_trainers.core.run import Run, StageOutput
from afm_trainers.core.scoring import first_outage
from afm_trainers.data.stage import load_rl_tasks, load_split
from afm_trainers.metrics.log import metrics_log
from afm_trainers.rl.batches import BatchSampler, RolloutBatch
from afm_trainers.rl.checkpoint_selection import ValidatedCheckpoint, add_validation, choose, keep_only
from afm_trainers.rl.first_pass import FirstPass, StartingTasks
from afm_trainers.rl.guards import Guards, GuardTripped, steps_that_taught, why_nothing_varied
from afm_trainers.rl.metrics import MetricValues, Stopwatch, batch_metrics, cost_metrics
from afm_trainers.rl.queries import Queries, StepResults
from afm_trainers.rl.rollouts import RolloutRunner, RunRollouts
from afm_trainers.rl.teacher import Teacher
from afm_trainers.rl.teacher_checkpoint import open_teacher
from afm_trainers.rl.update import update_policy
from afm_trainers.rl.validation import Validator
from afm_trainers.rl.weight_sync import WeightSync, open_weight_sync, staleness
from afm_trainers.training.trainer import Trainer, open_trainer


class RlState(Record):
    """What is saved with the weights. It counts what was trained on, never what was sampled ahead."""

    version: Literal[1] = 1
    steps: list[MetricValues] = Field(default_factory=list)
    validations: list[ValidatedCheckpoint] = Field(default_factory=list)
    results: list[StepResults] = Field(default_factory=list, exclude_if=is_empty)
    """Each step's, if the drawing depends on them."""
    teacher: str = Field(default="", exclude_if=is_empty)
    """Its checkpoint's id, so that a run goes on with the teacher that it began with."""
    teacher_kl_before: Divergence | None = Field(default=None, exclude_if=is_empty)

    @property
    def sampled_tokens(self) -> int:
        """From the rate, which the steps of every release have."""
        return sum(round(step["tokens_per_second/sampling"] * step["seconds/sampling"]) for step in self.steps)

    @property
    def weight_version(self) -> int:
        return sum(step_metrics["trained_rows"] > 0 for step_metrics in self.steps)


async def train_rl(run: Run) -> StageOutput:
    spec = run.spec.rl
    assert spec is not None
    start = run.artifact("sft", "checkpoint") or run.artifact("base", "checkpoint")
    async with open_trainer(run, "rl", spec, start) as trainer:
        progress = trainer.progress(RlState) or RlState()
        try:
            progress, details = await _train(run, spec, start, trainer, progress)
        except GuardTripped as error:
            kept = await run.register(trainer.last_good, "rl")
            raise GuardTripped(
                f"RL stopped at step {trainer.step + 1}, by {error}. The best checkpoint is {kept}.", trainer.last_good
            ) from None
    return await _register_best(run, spec, progress, details)


async def _train(
    run: Run, spec: RlSpec, start: str, trainer: Trainer, progress: RlState
) -> tuple[RlState, dict[str, Any]]:
    """Returns the final state, and the details of the stage that it does not hold."""
    tasks = await load_rl_tasks(run)
    validation_tasks = await load_split(run, "validation", spec.validation_tasks)
    habits = Habits.load(await run.artifacts.fetch(Kind.CHECKPOINT, start))
    if (program := run.spec.agent.program) and program.limits.output_tokens:  # The length penalty goes by that limit.
        limits = habits.limits.model_copy(update={"output_tokens": program.limits.output_tokens})
        habits = habits.model_copy(update={"limits": limits})
    if spec.algorithm == "apo" and all(len(modes_for(task, habits)) < 2 for task in tasks):
        run.progress.say(
            "Warning: APO has no choice of mode to teach, because the model does not think and no task has a tool. "
            "It trains for accuracy alone, as spec.rl.algorithm: grpo does."
        )
    guards = Guards(spec.guards, progress.steps)
    if teacher := await open_teacher(run, start, progress.teacher):
        trainer.credit_teacher(teacher.checkpoint)

    async with (
        metrics_log(run, "rl", spec.steps) as log,
        open_weight_sync(run, start, spec.lora) as sampler,
        _open_rollouts(run, spec, sampler, teacher) as run_rollouts,
    ):
        validator = Validator(run, spec, habits, run_rollouts, validation_tasks)
        if teacher and not progress.teacher:
            progress = progress.model_copy(
                update={"teacher": teacher.checkpoint, "teacher_kl_before": await validator.starting_kl()}
            )
        first = (
            await FirstPass(run, spec, start, run_rollouts).select(tasks) if spec.selection else StartingTasks(tasks)
        )
        queries = Queries(first.tasks, spec, run.seed_for("rl"), run.spec.task_weights, first.known_to_teach)
        for saved, results in zip_longest(progress.steps, progress.results):
            queries.replay(round(saved["queries"]), results or {})
        sampled_tokens = first.sampled_tokens + progress.sampled_tokens
        if progress.weight_version:
            await sampler.publish(trainer, progress.weight_version)
        source = BatchSampler(spec, queries, run_rollouts, run.seed_for, habits)
        async with aclosing(source.stream(range(trainer.step + 1, spec.steps + 1))) as batches:
            stopwatch = Stopwatch()
            async for batch in batches:
                validates = batch.step % spec.validate_every == 0 or batch.step == spec.steps
                if validates or sampler.route != "memory":  # Samplers in other processes may be stopping too.
                    trainer.expect_slow_end()
                step_metrics = stopwatch.lap("waiting") | batch_metrics(batch) | cost_metrics(batch, run.prices)
                step_metrics["staleness"] = staleness(batch.rollouts, sampler.weight_version, spec.max_staleness)
                sampled_tokens += round(step_metrics["sampled_tokens"])
                step_metrics["sampled_tokens/total"] = sampled_tokens
                async with sampler.training:
                    step_metrics |= await update_policy(trainer, spec, batch.kept, stopwatch)
                    if step_metrics["trained_rows"]:
                        await sampler.publish(trainer, sampler.weight_version + 1)
                        step_metrics |= stopwatch.lap("publishing")
                if validates:
                    await put_trajectories(run.services.store, run.project, _marked(run, batch, tasks))
                    validated = await validator.validate(batch.step)
                    trainer.last_good, *trainer.runners_up = await add_validation(
                        progress.validations, validated, spec.validation_tolerance, trainer.save_candidate
                    )
                    step_metrics |= validated.logged_metrics | stopwatch.lap("validating")

                progress.steps.append(step_metrics)
                progress.results.extend([batch.results] if batch.results else ())
                log.add(batch.step, step_metrics)
                run.progress.update(batch.step, spec.steps, _progress_note(spec, progress.steps[-10:]))
                if batch.step == spec.guards.patience < spec.steps and not steps_that_taught(progress.steps):
                    run.progress.say(f"Warning: RL has learned nothing so far. {why_nothing_varied(progress.steps)}")
                guards.check(step_metrics, first_outage(batch.unscored))
                await trainer.end_step(progress)
    sampling = {"weight_transfer": sampler.route, "samplers": sampler.up_to_date} if sampler.route else {}
    return progress, sampling | ({"selection": first.selection.model_dump()} if first.selection else {})


def _marked(run: Run, batch: RolloutBatch, tasks: Sequence[Task]) -> list[Trajectory]:
    by_id, trained = {task.id: task for task in tasks}, {one.id for group in batch.kept for one in group.rollouts}
    return [
        run.filing.mark(one, Use.TRAINED if one.id in trained else Use.DROPPED, by_id[one.task_id], step=batch.step)
        for one in batch.rollouts
    ]


@asynccontextmanager
async def _open_rollouts(
    run: Run, spec: RlSpec, sampler: WeightSync, teacher: Teacher | None
) -> AsyncIterator[RunRollouts]:
    runner = RolloutRunner.of(run, sampler.policy, spec.concurrency, teacher)
    if spec.rollout_workers:
        from afm_trainers.rl.rollout_workers import rollout_workers

        opening = rollout_workers(run, runner, spec.rollout_workers)
    else:
        opening = runner.open(run.services, run.settings)
    async with opening as run_rollouts:
        yield lambda requests: sampler.while_in_order(run_rollouts(requests, sampler.weight_version))


async def _register_best(run: Run, spec: RlSpec, progress: RlState, details: dict[str, Any]) -> StageOutput:
    chosen = choose(progress.validations, spec.validation_tolerance)
    keep_only(progress.validations, [chosen])
    version = await run.register(chosen.checkpoint, "rl")
    unscored = fmean(step_metrics["unscored_share"] for step_metrics in progress.steps)
    unreliable = chosen.spoilt_by_outages or unscored > spec.guards.max_unscored_share
    if unscored or unreliable:
        consequence = (
            " Outages disrupted the training or every validation, so this stage runs again next time." * unreliable
        )
        run.progress.say(f"{unscored:.1%} of the rollouts were unscored.{consequence}")
    outcome, until_chosen = f"step {chosen.step} did best on validation: {version}", progress.steps[: chosen.step]
    if not steps_that_taught(until_chosen):
        # A KL term trains on groups without spread too, which moves the weights by rounding and decay alone.
        effect = "learned nothing" if any(step["trained_rows"] for step in until_chosen) else "changed no weight"
        until = f" up to step {chosen.step}, which did best on validation" * (steps_that_taught(progress.steps) > 0)
        run.progress.say(f"Warning: RL {effect}{until}. {why_nothing_varied(until_chosen)}")
        outcome = f"RL {effect}{until}, because no group's rewards varied: {version}"
    if chosen.teacher_kl and progress.teacher_kl_before:
        outcome += f"; KL from the teacher {progress.teacher_kl_before} before, {chosen.teacher_kl} after"
        details = details | {"teacher_kl_after": chosen.teacher_kl.model_dump(mode="json")}
        if not (spec.has_reward or chosen.teacher_kl.is_below(progress.teacher_kl_before)):
            run.progress.say(
                "Warning: the student came no nearer to the teacher on the validation tasks. "
                "Try another rl.learningRate, or more steps."
            )
    return StageOutput(
        finished=not unreliable,
        headline=f"{spec.steps:,} steps; {outcome}",
        artifacts={"checkpoint": chosen.checkpoint},
        details={
            "version": version,
            "chosen_step": chosen.step,
            **({} if spec.teacher else {"steps_with_varied_rewards": steps_that_taught(progress.steps)}),
            "weights_changed": any(step["trained_rows"] for step in until_chosen),
            **details,
            **progress.model_dump(mode="json", exclude={"version", "results"}),
        },
    )


def _progress_note(spec: RlSpec, recent: Sequence[MetricValues]) -> str:
    shown = {"accuracy": "accuracy {:.0%}"} if spec.has_reward else {}
    shown |= {"mode_share/instant": "instant {:.0%}"} if spec.algorithm == "apo" else {}
    shown |= {"teacher_kl": "KL from the teacher {:.3f}"} if spec.teacher else {}
    return ", ".join(note.format(fmean(step.get(name, 0) for step in recent)) for name, note in shown.items())
