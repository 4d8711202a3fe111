"""Reopens a stored run for its gate, which has the test tasks, verifier and `promote` section that it last had."""

import re
import shlex

from afm.client.artifacts import ArtifactClient
from afm.core.errors import InvalidInput, NotFound
from afm.ports.access import ListKeysRequest
from afm.ports.services import Services
from afm.recipe.program import ProgramSpec
from afm.recipe.stages import PromoteSpec
from afm.runtime.settings import Settings
from afm.text.control_codes import printable
from afm_trainers.core.run import ProgressReporter, Run
from afm_trainers.pipeline import runner

_PASSWORD = re.compile("(?<=://)[^/?#]*@")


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
    stored = recipe.spec.agent.program
    if program:
        agent = recipe.spec.agent.model_copy(update={"program": _in_place_of(stored, program, progress)})
        run.recipe = recipe.model_copy(update={"spec": recipe.spec.model_copy(update={"agent": agent})})
    elif stored and not settings.programs_in_pods and await _is_shared(run):
        # Whoever can store a run there must not get to run a command here, or to be sent AFM_PROGRAM_KEY.
        raise InvalidInput(
            f"The run {run_name!r} has its own agent, and one from a shared store is not run or called here unasked. "
            f"If you trust it, {printable(_advice_for(stored))}"
        )
    return run, recipe.spec.promote


def _in_place_of(stored: ProgramSpec | None, given: ProgramSpec, progress: ProgressReporter) -> ProgramSpec:
    """It keeps the limits and the pod, and nothing that would change unseen what runs on this machine."""
    if stored is None:
        return given
    limits = stored.limits.model_copy(update=given.limits.model_dump(exclude_unset=True))
    if given.url:
        return given.model_copy(update={"limits": limits})
    if left_out := [name for name in (*stored.env, *stored.pass_env) if name not in (*given.env, *given.pass_env)]:
        progress.say(
            f"Warning: the run's own agent had {', '.join(left_out)}, which this one gets only by --agent-env."
        )
    return given.model_copy(update={"limits": limits, "image": stored.image, "secrets": stored.secrets})


async def _is_shared(run: Run) -> bool:
    """A home's own store is shared too, once it has keys by which others can reach it through `afm up`."""
    settings = run.settings
    is_elsewhere = settings.address or settings.addresses.get("store") or settings.database_url
    if is_elsewhere or settings.service_key or settings.has_api_key:
        return True
    return bool(await run.services.access.list_keys(ListKeysRequest(project=run.project)))


def _advice_for(program: ProgramSpec) -> str:
    if program.url:
        return f"add --agent-url {shlex.quote(_PASSWORD.sub('', program.url, 1))}"
    command = program.command if isinstance(program.command, str) else shlex.join(program.arguments)
    variables = (*(f"{name}={value}" for name, value in program.env.items()), *program.pass_env)
    flags = ["--agent-command", command, *(word for one in variables for word in ("--agent-env", one))]
    return f"go to your copy of its folder ({program.folder or '.'}), and add {shlex.join(flags)}"
