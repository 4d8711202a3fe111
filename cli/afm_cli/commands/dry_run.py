"""--dry-run: what a recipe would do, what that would take, and what this machine lacks for it."""

from collections.abc import Collection

from afm.core.errors import InvalidInput
from afm.recipe.manifest import Recipe
from afm.runtime.settings import Settings
from afm_cli.host.platform import open_platform
from afm_cli.output.progress import terminal_progress
from afm_cli.output.terminal import show
from afm_trainers.core.run import Run
from afm_trainers.distill.cost_estimate import describe_cost
from afm_trainers.pipeline import runner
from afm_trainers.pipeline.memory_estimate import describe_memory
from afm_trainers.pipeline.preflight import check_recipe
from afm_trainers.pipeline.requirements import find_missing
from afm_trainers.pipeline.stages import stages_of


async def show_dry_run(recipe: Recipe, settings: Settings, only: Collection[str]) -> None:
    async with open_platform(settings, recipe.spec.project, join_running=False) as platform:
        with terminal_progress() as progress:
            run = Run(recipe, platform.services, platform.artifacts, progress, settings, platform.address)
            lines = await _describe(run, only)
    show("\n".join(filter(None, lines)))


async def _describe(run: Run, only: Collection[str]) -> list[str]:
    try:
        stages = await runner.plan(run, check_recipe(run.spec), only)
    except InvalidInput:
        if not (missing := await find_missing(run)):
            raise
        stages = [stage for stage in stages_of(run.spec) if stage.name in only or not only]
        lines = ["The recipe's settings are valid, but it cannot run here yet. Missing:"]
        lines += [f"  {need}" for need in missing]
    else:
        stages = runner.narrow(run, stages, only) if only else stages
        lines = [
            f"The recipe is valid. Already done: {', '.join(run.results) or 'nothing'}.",
            f"Would run: {', '.join(stage.name for stage in stages) or 'nothing'}.",
            await describe_cost(run) if any(stage.name == "distill" for stage in stages) else "",
        ]
    return lines + [await describe_memory(run, stage.name) for stage in stages if stage.trains]
