"""Reopens a stored run for its gate, which has the test tasks, verifier and `promote` section that it last had."""

from afm.client.artifacts import ArtifactClient
from afm.core.errors import InvalidInput, NotFound
from afm.ports.services import Services
from afm.recipe.stages import PromoteSpec
from afm.runtime.settings import Settings
from afm_trainers.core.run import ProgressReporter, Run
from afm_trainers.pipeline import runner


async def reopen_gate(
    run_name: str, services: Services, artifacts: ArtifactClient, progress: ProgressReporter, settings: Settings
) -> tuple[Run, PromoteSpec]:
    try:
        recipe = await runner.stored_recipe(run_name, artifacts)
    except NotFound:
        raise InvalidInput(f"There is no run {run_name!r} to take the gate's tasks from: name one with --run") from None
    if recipe.spec.promote is None:
        raise InvalidInput(f"The run {run_name!r} has no spec.promote: name another with --run, or use --override")
    run = Run(recipe, services, artifacts, progress, settings)
    await runner.load_stored_results(run)
    return run, recipe.spec.promote
