"""Describes what a recipe would do, what that would cost, and what this machine lacks for it."""

from collections.abc import Collection

from afm.core.errors import InvalidInput
from afm_trainers.core.run import Run
from afm_trainers.data.stage import check_tasks, read_task_data
from afm_trainers.distill.cost_estimate import describe_cost
from afm_trainers.pipeline import runner
from afm_trainers.pipeline.memory_estimate import describe_memory, describe_teacher
from afm_trainers.pipeline.preflight import check_recipe
from afm_trainers.pipeline.requirements import find_missing
from afm_trainers.pipeline.stages import stages_of
from afm_trainers.pipeline.transfer_times import ASSUMPTIONS, describe_times


async def describe_run(run: Run, only: Collection[str]) -> list[str]:
    brings_corpus = None
    try:
        brings_corpus = check_recipe(run.spec)
        stages = await runner.plan(run, brings_corpus, only)
    except InvalidInput:
        if not (missing := await find_missing(run, only, brings_corpus)):
            raise
        stages = [stage for stage in stages_of(run.spec) if stage.name in only or not only]
        lines = ["The recipe's settings are valid, but it cannot run here yet. Missing:"]
        lines += [f"  {need}" for need in missing]
    else:
        stages = runner.select_stages(run, stages, only) if only else stages
        if (run.spec.tasks.file_entries or run.spec.environments) and any(stage.name == "tasks" for stage in stages):
            # A real run does this in that stage.
            await check_tasks(run, read_task_data(run.spec).splits, run.spec.tasks.chosen_verifier)
        lines = [
            f"The recipe is valid. Already done: {', '.join(run.results) or 'nothing'}.",
            f"Would run: {', '.join(stage.name for stage in stages) or 'nothing'}.",
            await describe_cost(run) if any(stage.name == "distill" for stage in stages) else "",
        ]
    assumptions = ""
    for stage in (stage.name for stage in stages if stage.trains):
        lines += [await describe_memory(run, stage), await describe_teacher(run) if stage == "rl" else ""]
        lines.append(times := await describe_times(run, stage))
        assumptions = ASSUMPTIONS if times else assumptions
    return [*lines, assumptions]
