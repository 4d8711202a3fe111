"""The RL loop: take a batch of groups, learn from it, publish the weights, and now and then validate them."""

import random
from collections.abc import AsyncIterator, Sequence
from contextlib import aclosing, asynccontextmanager
from itertools import islice
from statistics import fmean
from typing import Literal

from pydantic import Field

from afm.client.bulk_upload import put_trajectories
from afm.core.habits import Habits
from afm.core.records import Record
from afm.core.tasks import Task
from afm.evaluation.metrics import TaskResult, measure
from afm.ports.store import Kind
from afm.recipe.rl import RlSpec
from afm_trainers.core.run import Run, StageOutput
from afm_trainers.core.scoring import first_outage
from afm_trainers.data.stage import load_rl_tasks, load_split
from afm_trainers.metrics.log import metrics_log
from afm_trainers.rl.batches import BatchSampler
from afm_trainers.rl.checkpoint_selection import Validation, choose, shortlist
from afm_trainers.rl.guards import Guards, GuardTripped
from afm_trainers.rl.metrics import Figures, Stopwatch, batch_metrics, cost_metrics
from afm_trainers.rl.queries import draw_queries
from afm_trainers.rl.rollouts import Play, RolloutRequest, RolloutRunner
from afm_trainers.rl.sampler import open_sampler
from afm_trainers.rl.update import learn
from afm_trainers.training.trainer import Trainer, open_trainer


class RlState(Record):
    """What is saved with the weights. It counts what was trained on, never what was sampled ahead."""

    version: Literal[1] = 1
    steps: list[Figures] = Field(default_factory=list)
    validations: list[Validation] = Field(default_factory=list)

    @property
    def queries(self) -> int:
        return round(sum(figures["queries"] for figures in self.steps))

    @property
    def weight_version(self) -> int:
        return sum(figures["trained_rows"] > 0 for figures in self.steps)


async def train_rl(run: Run) -> StageOutput:
    spec = run.spec.rl
    assert spec is not None
    start = run.artifact("sft", "checkpoint") or run.artifact("base", "checkpoint")
    data = [run.artifact("tasks", "tasks"), run.artifact("tasks", "corpus"), run.artifact("distill", "rl_tasks")]
    async with open_trainer(run, "rl", spec, start, data) as state:
        progress = state.progress(RlState) or RlState()
        try:
            await _train(run, spec, start, state, progress)
        except GuardTripped as error:
            kept = await run.register(state.last_good, "rl")
            raise GuardTripped(
                f"RL stopped at step {state.step + 1}, by {error}. The best checkpoint is {kept}."
            ) from None
    return await _conclude(run, spec, progress)


async def _train(run: Run, spec: RlSpec, start: str, state: Trainer, progress: RlState) -> None:
    queries = draw_queries(await load_rl_tasks(run), spec.mix, random.Random(run.seed_for("rl")))
    validation_tasks = await load_split(run, "validation", spec.validation_tasks)
    max_tokens = Habits.load(await run.artifacts.fetch(Kind.CHECKPOINT, start)).limits.output_tokens
    guards = Guards(spec.guards, progress.steps)

    async with (
        metrics_log(run, "rl", spec.steps) as log,
        open_sampler(run, start, spec.lora) as sampler,
        _players(run, spec, sampler.policy) as play,
    ):
        if progress.weight_version:
            await sampler.publish(state, progress.weight_version)
        source = BatchSampler(spec, islice(queries, progress.queries, None), play, run.seed_for, max_tokens)
        async with aclosing(source.stream(range(state.step + 1, spec.steps + 1))) as batches:
            watch = Stopwatch()
            async for batch in batches:
                figures = watch.lap("waiting") | batch_metrics(batch) | cost_metrics(batch, run.prices)
                figures["staleness"] = sampler.staleness(batch.rollouts, at_most=spec.max_staleness)
                figures |= await learn(state, spec, batch.kept, watch)
                if figures["trained_rows"]:
                    await sampler.publish(state, sampler.weight_version + 1)
                    figures |= watch.lap("publishing")
                if batch.step % spec.validate_every == 0 or batch.step == spec.steps:
                    await put_trajectories(run.services.store, run.project, batch.rollouts)
                    progress.validations.append(await _validate(run, state, play, validation_tasks))
                    listed = shortlist(progress.validations, spec.validation_tolerance)
                    state.last_good, *state.runners_up = (entry.checkpoint for entry in listed)
                    figures |= progress.validations[-1].figures | watch.lap("validating")

                progress.steps.append(figures)
                log.add(batch.step, figures)
                run.progress.update(batch.step, spec.steps, _note(spec, progress.steps[-10:]))
                guards.check(figures, first_outage(batch.rollouts))
                await state.end_step(lambda: progress)


@asynccontextmanager
async def _players(run: Run, spec: RlSpec, policy: str) -> AsyncIterator[Play]:
    player = RolloutRunner.of(run, policy, spec.concurrency)
    if not spec.rollout_workers:
        yield await player.open(run.services)
        return
    from afm_trainers.rl.rollout_workers import rollout_workers

    async with rollout_workers(run, player, spec.rollout_workers) as play:
        yield play


async def _validate(run: Run, state: Trainer, play: Play, tasks: Sequence[Task]) -> Validation:
    played = await play([RolloutRequest(task, run.seed_for("validate", task.id)) for task in tasks])
    metrics = measure([TaskResult.of(task, episode, run.prices) for task, episode in zip(tasks, played, strict=True)])
    return Validation(step=state.step + 1, checkpoint=await state.save(state.step + 1), metrics=metrics)


async def _conclude(run: Run, spec: RlSpec, progress: RlState) -> StageOutput:
    chosen = choose(progress.validations, spec.validation_tolerance)
    version = await run.register(chosen.checkpoint, "rl")
    unscored = fmean(figures["unscored_share"] for figures in progress.steps)
    spoilt = chosen.metrics.spoilt_by_outages or unscored > spec.guards.max_unscored_share
    if unscored or spoilt:
        sequel = " Outages spoilt the training or every validation, so this stage runs again next time." * spoilt
        run.progress.say(f"{unscored:.1%} of the rollouts were unscored.{sequel}")
    return StageOutput(
        finished=not spoilt,
        headline=f"{spec.steps:,} steps; step {chosen.step} did best on validation: {version}",
        artifacts={"checkpoint": chosen.checkpoint},
        details={
            "version": version,
            "chosen_step": chosen.step,
            **progress.model_dump(mode="json", exclude={"version"}),
        },
    )


def _note(spec: RlSpec, recent: Sequence[Figures]) -> str:
    shown = {"accuracy": "accuracy"} | ({"instant": "mode_share/instant"} if spec.algorithm == "apo" else {})
    return ", ".join(f"{label} {fmean(step.get(name, 0) for step in recent):.0%}" for label, name in shown.items())
