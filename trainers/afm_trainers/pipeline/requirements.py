"""What a recipe needs and this machine lacks. A run stops at the first of these, and a dry run lists them all."""

from collections.abc import Collection, Iterator
from contextlib import aclosing, contextmanager

from afm.client.policy_resolver import PolicyResolver
from afm.core.errors import InvalidInput, MissingResource, NotFound
from afm.ports.environment import environment_names, no_such_environment
from afm_trainers.core.run import Run
from afm_trainers.pipeline import preflight
from afm_trainers.pipeline.model_backend import check_backend, warn_of_a_slow_sampler


async def find_missing(run: Run, wanted: Collection[str] = (), brings_corpus: bool | None = None) -> list[str]:
    """Makes the checks that can be made without what is missing. Any other error is raised as in a real run.

    `brings_corpus` is the result of `check_recipe`, if that has passed already: its warnings are not repeated.
    """
    spec = run.spec
    missing = preflight.missing_files(spec)
    missing += [
        f"spec.environments.{number}: {no_such_environment(entry.name)}"
        for number, entry in enumerate(spec.environments)
        if entry.name not in environment_names()
    ]

    @contextmanager
    def noting() -> Iterator[None]:
        try:
            yield
        except MissingResource as error:
            missing.append(str(error))

    if brings_corpus is None:
        brings_corpus = bool(spec.tasks.corpus) if missing else preflight.check_recipe(spec)
    with noting():
        await preflight.check_verifier(run)
    missing += await _missing_teachers(run)
    stages = [stage for stage in spec.stages if stage in wanted or not wanted]
    with noting():
        await check_backend(run, stages)
    await warn_of_a_slow_sampler(run, stages)
    if spec.agent.instructions_file and not spec.agent.instructions_file.exists():
        return missing  # The other checks read the agent settings.
    if spec.tasks.production and not preflight.missing_files(spec):
        with noting():
            await preflight.check_production(run)
    if not brings_corpus:
        with noting():
            await preflight.find_corpus(run)
    if spec.model and preflight.needs_student(wanted) and (not spec.model.folder or spec.model.folder.exists()):
        with noting():
            await preflight.check_model(run)
            missing += await _missing_workers(run, stages)
            if "rl" in stages and not preflight.missing_files(spec):
                await preflight.check_teacher(run)
    return missing


async def _missing_workers(run: Run, stages: Collection[str]) -> list[str]:
    """On a cluster, a stage has the workers of its `cluster` section. Here it has only its own."""
    missing = []
    for stage in ("sft", "rl"):
        ranks = getattr(run.recipe.spec.cluster, stage).ranks
        if stage in stages and stage not in run.results and ranks > 1:
            try:
                await preflight.check_memory(run, [stage], ())
            except InvalidInput as error:
                missing.append(f"spec.cluster.{stage}: its {ranks} workers. Without them, {error}")
    return missing


async def _missing_teachers(run: Run) -> list[str]:
    if not (run.spec.distill and (team := run.spec.distill.team)):
        return []
    missing = []
    async with aclosing(PolicyResolver(run.services, run.settings.chat_models)) as policies:
        for name in sorted({team.model, *team.modes.values(), *team.roles.values(), run.spec.distill.prober} - {""}):
            try:
                await policies.find(run.project, name)
            except NotFound as error:
                missing.append(f"spec.distill: {error}")
    return missing
