"""The `tasks` stage: splits and stores the tasks, and indexes the corpus that the tools search."""

import random
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from typing import Literal

from afm.client.bulk_upload import index_documents
from afm.core.concurrency import in_thread
from afm.core.errors import InvalidInput
from afm.core.records import WEB, digest_of
from afm.core.tasks import Splits, Task, split_by_wording, without_leaks
from afm.documents.corpus import count_parsed_files, read_documents
from afm.ports.search import Document, IndexCorpusRequest
from afm.ports.store import Kind
from afm.recipe.environments import SOLUTION_TEACHER
from afm.recipe.manifest import PipelineSpec
from afm_trainers.core.episodes import check_environments, code_terms, environment_code
from afm_trainers.core.run import Run, StageOutput
from afm_trainers.core.scoring import check_verifiers
from afm_trainers.data.generators import load_generator
from afm_trainers.data.production import digest_of_tasks, production_tasks, without_seen_held_out
from afm_trainers.data.task_files import read_task_files, short_enough, tasks_of
from afm_trainers.data.task_sets import get_task_set, put_task_set

_COUNTS = "{train:,} training, {validation:,} validation and {test:,} test tasks"


@dataclass(frozen=True)
class TaskData:
    splits: Splits
    documents: Iterable[Document] | None
    production: dict[str, int | str] = field(default_factory=dict)
    """What was taken from production, for the stage's result."""
    verifier: str = ""
    """What the file calls for, where the recipe names none."""
    too_long: int = 0
    """How many tasks `maxCharacters` left out."""


def read_task_data(spec: PipelineSpec) -> TaskData:
    """All but the tasks from production, which need the store."""
    read = read_task_files(spec)
    splits, documents, too_long = read.splits, read.documents, read.too_long
    if spec.tasks.generator is not None:
        generator = load_generator(spec.tasks, spec.seed)
        made, documents = vars(generator.splits()), generator.documents()
        short = {name: short_enough(tasks, spec.tasks.max_characters) for name, tasks in made.items()}
        too_long = sum(len(made[name]) - len(short[name]) for name in made)
        splits = Splits(**{name: short[name] + tasks for name, tasks in vars(splits).items()})
    if spec.agent.tools.corpus == WEB:
        return TaskData(splits, None, verifier=read.verifier, too_long=too_long)
    documents = read_documents(spec.tasks.corpus) if spec.tasks.corpus else documents
    return TaskData(splits, documents, verifier=read.verifier, too_long=too_long)


async def check_tasks(run: Run, splits: Splits, verifier: str) -> None:
    """Refuses a task that could not be started, solved by the recipe's script, or scored."""
    spec = run.spec
    by_program = bool(spec.agent.program or (spec.teacher_program and not (spec.rl or spec.evaluate)))
    needs_no_verifier = by_program or not spec.needs_answers
    tasks = chain(*vars(splits).values())
    await check_verifiers(run.services.reward, tasks, verifier, spec.upstream, by_program=needs_no_verifier)
    check = partial(
        check_environments, run.services.environment, run.project, upstream=spec.upstream, by_program=needs_no_verifier
    )
    dialect, teacher = run.habits().dialect, run.spec.distill and run.spec.distill.teacher
    await check(splits.train, verifier, dialect, solved=bool(teacher))
    await check(splits.validation + splits.test, verifier, dialect)
    if teacher == SOLUTION_TEACHER and not any(task.environment for task in splits.train):
        raise InvalidInput(f"spec.distill.teacher: {teacher} teaches tasks in environments, and no training task is")


async def gather_task_data(run: Run) -> TaskData:
    """A question that the recipe's file or generator has too stays theirs, with its answers and its split."""
    task_data, spec = await in_thread(read_task_data, run.spec), run.spec.tasks
    if spec.production is None:
        return task_data
    own, found = vars(task_data.splits), await production_tasks(run)
    asked = {task.wording for tasks in own.values() for task in tasks}
    unasked = [task for task in found if task.wording not in asked]
    new = short_enough(unasked, spec.max_characters)
    dealt = vars(split_by_wording(new, spec.validation_share, spec.test_share))
    joined = Splits(**{name: own[name] + dealt[name] for name in own})
    splits = await without_seen_held_out(run, joined)
    learned = len(joined.validation) + len(joined.test) - len(splits.validation) - len(splits.test)
    counts = {"tasks": len(new), "learned_before": learned}
    too_long = task_data.too_long + len(unasked) - len(new)
    return TaskData(splits, task_data.documents, {**counts, "digest": digest_of_tasks(found)}, too_long=too_long)


async def has_new_feedback(run: Run) -> bool:
    """Since the run's finished tasks stage."""
    taken = run.results["tasks"].details.get("production") if "tasks" in run.results else None
    return taken is not None and taken["digest"] != digest_of_tasks(await production_tasks(run))


async def have_environments_changed(run: Run) -> bool:
    """Since the run's finished tasks stage. No file that the recipe names holds their code, or the tasks they list."""
    if not run.environment_code:
        return False
    now = await _environment_details(run, (await in_thread(read_task_data, run.spec)).splits)
    return not now or any(run.results["tasks"].details[name] != value for name, value in now.items())


async def _environment_details(run: Run, splits: Splits) -> dict[str, object]:
    tasks = list(chain(*vars(splits).values()))
    if not (code := await environment_code(run.services.environment, run.project, tasks)):
        return {}
    own = (digest_of(task.model_dump(mode="json", exclude_defaults=True)) for task in tasks if code_terms(task, code))
    return {"environment_code": code, "environment_tasks": await in_thread(lambda: digest_of(sorted(own)))}


async def prepare_tasks(run: Run) -> StageOutput:
    task_data = await gather_task_data(run)
    await check_tasks(run, task_data.splits, run.spec.tasks.chosen_verifier)
    if task_data.too_long:
        run.progress.say(f"Left out {task_data.too_long:,} tasks that are longer than tasks.maxCharacters.")
    offered = set(run.habits().tools.offered)
    unleaked = vars(await in_thread(without_leaks, task_data.splits))
    splits = {name: [task for task in tasks if offered.issuperset(task.needs)] for name, tasks in unleaked.items()}
    read, kept, usable = (sum(map(len, parts.values())) for parts in (vars(task_data.splits), unleaked, splits))
    if kept > usable:
        run.progress.say(f"Left out {kept - usable:,} tasks that need a tool which is not offered or cannot run here.")

    artifacts = {"tasks": await put_task_set(run.artifacts, Kind.TASKS, splits)}
    counts = {name: len(tasks) for name, tasks in splits.items()}
    headline = _COUNTS.format(**counts)
    by_file = {
        entry.chosen_tag: {name: len(tasks_of(entry, run.spec.tasks, tasks)) for name, tasks in splits.items()}
        for entry in run.spec.tasks.files
    }
    for tag, own_counts in by_file.items():
        run.progress.say(f"{tag}: {_COUNTS.format(**own_counts)}")
    if task_data.production:
        headline += f" ({task_data.production['tasks']:,} from production)"
    if learned := task_data.production.get("learned_before"):
        run.progress.say(f"Left out {learned:,} held-out tasks that an earlier version has seen in training.")
    if task_data.documents is not None:
        header = IndexCorpusRequest(project=run.project, corpus=_corpus_name(run), **dict(run.spec.tasks.index))
        indexed = await index_documents(
            run.services.search, header, task_data.documents, lambda done: run.progress.update(done, None, "documents")
        )
        artifacts["corpus"] = indexed.artifact
        headline += f"; {indexed.documents:,} documents"
    elif run.named_corpus:
        artifacts["corpus"] = run.named_corpus
    left_out = {"asked_again_in_held_out": read - kept, "need_a_missing_tool": kept - usable}
    left_out |= {"too_long": task_data.too_long} if task_data.too_long else {}
    details = {**counts, "left_out": left_out, "missing_tools": sorted(run.missing_tools)}
    details |= {"files": by_file} if by_file else {}
    details |= {"production": task_data.production} if task_data.production else {}
    details |= {"verifier": task_data.verifier} if task_data.verifier else {}
    details |= {"parsed_files": files} if (files := count_parsed_files(run.spec.tasks.corpus)) else {}
    details |= await _environment_details(run, task_data.splits)
    return StageOutput(headline=headline, artifacts=artifacts, details=details)


def _corpus_name(run: Run) -> str:
    """A run replaces no corpus that its recipe does not name."""
    tools = run.spec.agent.tools
    return tools.corpus[:63] if "corpus" in tools.model_fields_set else f"run-{run.recipe.name}"[:63].rstrip("._-")


async def load_split(run: Run, split: Literal["train", "validation", "test"], at_most: int | None = None) -> list[Task]:
    """All of a split, or the same sample of it each time."""
    tasks = await get_task_set(run.artifacts, Kind.TASKS, run.artifact("tasks", "tasks"), split, Task)
    if not tasks:
        raise InvalidInput(f"spec.tasks: no {split} task is left")
    return random.Random(split).sample(tasks, at_most) if at_most and at_most < len(tasks) else tasks


async def load_rl_tasks(run: Run) -> list[Task]:
    """Those that distillation set aside or left for RL, or else the whole training split."""
    if not (selection := run.artifact("distill", "rl_tasks")):
        return await load_split(run, "train")
    if not (tasks := await get_task_set(run.artifacts, Kind.TASKS, selection, "train", Task)):
        raise InvalidInput("No task is left of those that distillation chose for RL")
    return tasks
