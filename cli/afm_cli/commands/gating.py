"""Runs a gate in this process, by the test tasks, verifier and `promote` section that a run last had."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from afm.core.errors import InvalidInput, NotFound
from afm.recipe.stages import PromoteSpec
from afm_cli.host.platform import Platform
from afm_cli.output.progress import terminal_progress
from afm_trainers.core.run import Run
from afm_trainers.pipeline import runner


@asynccontextmanager
async def gate_of(platform: Platform, run_name: str, **changes: object) -> AsyncIterator[tuple[Run, PromoteSpec]]:
    try:
        recipe = await runner.stored_recipe(run_name, platform.artifacts)
    except NotFound:
        raise InvalidInput(f"There is no run {run_name!r} to take the gate's tasks from: name one with --run") from None
    gate = recipe.spec.promote
    if gate is None:
        raise InvalidInput(f"The run {run_name!r} has no spec.promote: name another with --run, or use --override")
    with terminal_progress() as progress:
        run = Run(recipe, platform.services, platform.artifacts, progress, platform.settings)
        await runner.reopen(run)
        progress.start("promote")
        yield run, gate.model_copy(update=changes)
