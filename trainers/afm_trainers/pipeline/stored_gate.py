"""Reopens a stored run for its gate, which has the test tasks, verifier and `promote` section that it last had."""

import shlex

from afm.client.artifacts import ArtifactClient
from afm.core.errors import InvalidInput, NotFound
from afm.ports.services import Services
from afm.recipe.program import ProgramSpec
from afm.recipe.stages import PromoteSpec
from afm.runtime.settings import Settings
from afm.text.control_codes import printable
from afm_trainers.core.run import ProgressReporter, Run
from afm_trainers.pipeline import runner


async def reopen_gate(
    run_name: str,
    services: Services,
    artifacts: ArtifactClient,
    progress: ProgressReporter,
    settings: Settings,
    program: ProgramSpec | None = None,
) -> tuple[Run, PromoteSpec]:
    """A `program` takes the place of the run's own agent."""
    try:
        recipe = await runner.stored_recipe(run_name, artifacts)
    except NotFound:
        raise InvalidInput(f"There is no run {run_name!r} to take the gate's tasks from: name one with --run") from None
    if recipe.spec.promote is None:
        raise InvalidInput(f"The run {run_name!r} has no spec.promote: name another with --run, or use --override")
    run = Run(recipe, services, artifacts, progress, settings)
    await runner.load_stored_results(run)
    if program:
        agent = recipe.spec.agent.model_copy(update={"program": program})
        run.recipe = recipe.model_copy(update={"spec": recipe.spec.model_copy(update={"agent": agent})})
        run.results.pop("evaluate", None)  # It measured the models inside another agent.
    elif stored := recipe.spec.agent.program:
        _require_trusted(stored, run_name, settings)
    return run, recipe.spec.promote


def _require_trusted(program: ProgramSpec, run_name: str, settings: Settings) -> None:
    """Whoever can store a run in a shared store must not get to run a command on the machine of whoever promotes."""
    is_shared = settings.address or settings.addresses.get("store") or settings.database_url
    if program.command and is_shared and not settings.programs_in_pods:
        command = program.command if isinstance(program.command, str) else shlex.join(program.command)
        raise InvalidInput(
            f"The run {run_name!r} has its own agent, and a command from a shared store is not run here unasked. "
            f"If you trust it, add --agent-command {printable(shlex.quote(command))}"
        )
