"""Finds what is wrong with a recipe before any of its work starts."""

import pkgutil

from afm.errors import Exhausted, InvalidInput, NotFound, Outage
from afm.habits import ToolName
from afm.ports.sandbox import ExecuteRequest
from afm.ports.store import Kind
from afm.recipe.manifest import PipelineSpec
from afm.runtime.extras import require_extra
from afm.tasks import Splits, without_leaks
from afm_trainers.plugins import load_teacher
from afm_trainers.prepare import read_material
from afm_trainers.run import Run

_SPLITS_NEEDED = {"distill": ("train",), "rl": ("train", "validation"), "evaluate": ("test",)}


def check_recipe(spec: PipelineSpec) -> bool:
    """The checks that need no service. Returns whether the recipe brings its own corpus."""
    paths = {
        "tasks.file": spec.tasks.file,
        "tasks.corpus": spec.tasks.corpus,
        "model.pretrained": spec.model and spec.model.folder,
    }
    for field, path in paths.items():
        if path and not path.exists():
            raise InvalidInput(f"spec.{field}: {path} does not exist; name another with --set {field}=PATH")
    if spec.distill:
        load_teacher(spec.distill, spec.agent.habits())
    material = read_material(spec)
    _check_splits(spec, without_leaks(material.splits))
    if spec.tasks.corpus and material.documents is not None:
        try:
            documents = sum(1 for _ in material.documents)
        except InvalidInput as error:
            raise InvalidInput(f"spec.tasks.corpus: {error}") from None
        if not documents:
            raise InvalidInput(f"spec.tasks.corpus: {spec.tasks.corpus} has no documents")
    if spec.model:
        require_extra("torch")
    return material.documents is not None


async def check_corpus(run: Run) -> None:
    """For a recipe that brings none."""
    tools = run.spec.agent.tools
    if {ToolName.SEARCH, ToolName.CRAWL} & set(tools.offered):
        try:
            await run.artifacts.describe(Kind.CORPUS, tools.corpus)
        except NotFound as error:
            raise InvalidInput(f"spec.agent.tools.corpus: {error}, or set spec.tasks.corpus") from None


async def check_model(run: Run) -> None:
    try:
        await pkgutil.resolve_name("afm_trainers.base.stage:check_base")(run)
    except NotFound as error:
        raise InvalidInput(f"spec.model.registered: {error}") from None


async def find_missing_tools(run: Run) -> frozenset[ToolName]:
    if ToolName.CODE not in run.spec.agent.tools.offered:
        return frozenset()
    try:
        await run.services.sandbox.execute(ExecuteRequest(project=run.project, run=run.recipe.name, code="pass"))
    except Exhausted:
        raise  # A full disk or queue passes, and is no reason to train another kind of model.
    except Outage as outage:
        run.progress.say(f"{outage}\nThis run goes on without code and the tasks that need it. `afm doctor` says more.")
        return frozenset({ToolName.CODE})
    return frozenset()


def _check_splits(spec: PipelineSpec, splits: Splits) -> None:
    for stage, needed in _SPLITS_NEEDED.items():
        for split in needed:
            if getattr(spec, stage) and not getattr(splits, split):
                raise InvalidInput(
                    f"spec.tasks: spec.{stage} needs {split} tasks, and there are none. Sources are kept whole, "
                    "so add sources, or change validationShare and testShare"
                )
    tags = {tag for task in splits.train for tag in task.tags}
    for tag in spec.rl.mix if spec.rl else ():
        if tag not in tags:
            raise InvalidInput(
                f"spec.rl.mix.{tag}: no training task has this tag; there are: {', '.join(sorted(tags)[:20])}"
            )
