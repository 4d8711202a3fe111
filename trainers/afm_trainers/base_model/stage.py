"""The `base` stage: makes the starting checkpoint, and saves the recipe's agent settings in it."""

from pathlib import Path

from afm.agent.rendering import Renderer, check_template, format_for, save_fitted
from afm.core.errors import InvalidInput
from afm.core.habits import HABITS_FILE, NATIVE, Habits
from afm.core.tasks import Task
from afm.core.trajectory import Trajectory
from afm.ports.store import Kind
from afm.recipe.stages import ModelSpec
from afm_trainers.base_model.from_scratch import write_scratch_model
from afm_trainers.core.run import Run, StageOutput
from afm_trainers.data.datasets import DataSet
from afm_trainers.data.stage import load_split
from afm_trainers.training.devices import dtype_for
from afm_trainers.training.feasibility import check_device
from afm_trainers.training.pretrained import check_pretrained, template_folder, write_pretrained_model
from afm_trainers.training.rank_worker import in_compute_thread


async def check_base(run: Run) -> None:
    """Refuses a model that cannot be had, before the stages that come earlier have cost anything."""
    spec = run.spec.model
    assert spec is not None
    check_device(run)
    if spec.pretrained:
        await in_compute_thread(lambda: check_pretrained(spec.pretrained or "", run.habits().limits.context_length))
    elif spec.registered:
        await run.resolve(spec.registered)
    if run.habits().dialect == NATIVE and not spec.scratch:
        await _check_template(run, spec)


async def _check_template(run: Run, spec: ModelSpec) -> None:
    if spec.registered:
        folder = await run.artifacts.fetch(Kind.CHECKPOINT, (await run.resolve(spec.registered)).checkpoint)
    else:
        folder = await in_compute_thread(lambda: template_folder(str(spec.folder or spec.pretrained)))
    try:
        notes = check_template(run.habits(), folder)
    except InvalidInput as error:
        raise InvalidInput(f"spec.agent.dialect: {error}") from None
    for note in notes:
        run.progress.say(note)


async def make_base(run: Run) -> StageOutput:
    spec = run.spec.model
    assert spec is not None
    with run.artifacts.scratch.folder() as folder:
        parent = await (_from_scratch if spec.scratch else _from_existing)(run, spec, folder)
        origin = (
            "scratch" if spec.scratch else spec.folder.name if spec.folder else spec.pretrained or spec.registered or ""
        )
        checkpoint = await run.artifacts.put(folder, Kind.CHECKPOINT, parents=[parent], labels={"origin": origin})
    return StageOutput(headline=f"from {origin}", artifacts={"checkpoint": checkpoint})


async def _from_scratch(run: Run, spec: ModelSpec, folder: Path) -> str:
    """The tokenizer sees training text only. Returns the artifact that it was learned from."""
    habits, scratch = run.habits(), spec.scratch
    assert scratch is not None
    if source := run.artifact("distill", "dataset"):
        trajectories = (await DataSet.fetch(run.artifacts, source)).trajectories()
        texts = (text for trajectory in trajectories for text in _texts_of(trajectory, habits))
    else:
        source = run.artifact("tasks", "tasks")
        texts = (_prompt_of(task, habits) for task in await load_split(run, "train"))
    precision = dtype_for(spec.precision, run.settings.device)
    await in_compute_thread(
        lambda: write_scratch_model(folder, scratch, habits, list(texts), precision, run.seed_for("base"))
    )
    save_fitted(habits, folder)
    return source


def _texts_of(trajectory: Trajectory, habits: Habits) -> list[str]:
    branches = trajectory.branches if trajectory.segments else Renderer(habits).branches(trajectory.conversation)
    return [segment.text for branch in branches for segment in branch.segments]


def _prompt_of(task: Task, habits: Habits) -> str:
    return format_for(habits, None, str, task.tools).prompt(task.conversation.messages)


async def _from_existing(run: Run, spec: ModelSpec, folder: Path) -> str:
    """A checkpoint of ours keeps its chat template wrapper."""
    parent = (await run.resolve(spec.registered)).checkpoint if spec.registered else ""
    local = await run.artifacts.fetch(Kind.CHECKPOINT, parent) if parent else spec.folder
    source = str(local or spec.pretrained)
    framing = await in_compute_thread(
        lambda: write_pretrained_model(folder, source, dtype_for(spec.precision, run.settings.device))
    )
    carried = Habits.load(local) if local and (local / HABITS_FILE).exists() else None
    save_fitted(run.habits().model_copy(update={"framing": carried.framing if carried else framing}), folder)
    return parent
