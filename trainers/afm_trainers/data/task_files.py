"""The tasks of a recipe's task files. Each file is read, split and limited by itself, and the splits are joined."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import chain

from afm.core.errors import InvalidInput
from afm.core.records import digest_of, validated
from afm.core.tasks import Splits, Task, split_by_source
from afm.documents.corpus import read_documents
from afm.ports.search import Document
from afm.readers import bfcl
from afm.readers.questions import MAX_TASKS, file_rows
from afm.readers.squad import is_squad
from afm.readers.tasks import TaskFile, read_tasks
from afm.readers.workspaces.harbor import harbor_folders
from afm.recipe.manifest import PipelineSpec
from afm.recipe.stages import TasksSpec
from afm.recipe.task_files import TaskFileSpec
from afm_trainers.data.environment_tasks import environment_splits


@dataclass(frozen=True)
class FileTasks:
    splits: Splits
    """With the tasks of the recipe's environments, which may be rows of the files."""
    documents: Iterable[Document] | None
    """The paragraphs of the files that are in SQuAD's layout."""
    verifier: str
    """What the files call for, where the recipe names none. Each task of `tasks.files` also names its own."""
    too_long: int


def read_task_files(spec: PipelineSpec) -> FileTasks:
    entries = spec.tasks.file_entries
    _check_entries(spec)
    verifier, too_long = "", 0
    files: list[dict[Task, Task]] = []  # Each task as it was read, and as the run has it.
    for field, entry in entries.items():
        try:
            read = read_tasks(
                entry.file,
                entry,
                _named_verifier(entry, spec.tasks),
                for_program=spec.has_program,
                need_answers=spec.needs_answers,
            )
        except InvalidInput as error:
            raise InvalidInput(f"spec.{field}.file: {error}") from None
        tasks = short_enough(read.tasks, entry.max_characters)
        too_long += len(read.tasks) - len(tasks)
        if spec.tasks.file:
            verifier = _verifier_of_the_run(read, spec.tasks)
            files.append({task: task for task in tasks})
        else:
            own = _named_verifier(entry, spec.tasks) or _verifier_of_the_layout(read, field)
            files.append({task: _labelled(task, entry.chosen_tag, own) for task in tasks})
        if sum(map(len, files)) > MAX_TASKS:
            raise InvalidInput(f"spec.tasks.files: They have more than {MAX_TASKS:,} tasks together")

    in_environments, left = environment_splits(spec, [task for file in files for task in file.values()])
    plain = {task.id for task in left}
    by_file = [
        _split([task for task in file if file[task].id in plain], entry)
        for file, entry in zip(files, entries.values(), strict=True)
    ]
    joined = Splits([], [], [])
    for splits, file, entry in zip(_with_whole_sources(by_file), files, entries.values(), strict=True):
        for name, tasks in vars(_limited(splits, entry.max_tasks)).items():
            getattr(joined, name).extend(file[task] for task in tasks if name == "test" or entry.weight != 0)
    for name, tasks in vars(in_environments).items():
        getattr(joined, name).extend(tasks)
    if spec.tasks.files and not spec.environments:
        named = {task.verifier for file in files for task in file.values()}
        verifier = named.pop() if len(named) == 1 else ""
    corpora = [read_documents(entry.file) for entry in entries.values() if _has_paragraphs(entry)]
    return FileTasks(joined, chain(*corpora) if corpora else None, verifier, too_long)


def short_enough(tasks: list[Task], max_characters: int | None) -> list[Task]:
    return [task for task in tasks if not max_characters or task.conversation.characters <= max_characters]


def tasks_of(entry: TaskFileSpec, spec: TasksSpec, tasks: Iterable[Task]) -> list[Task]:
    """Those that came from this file."""
    return [task for task in tasks if spec.file or task.tags[-1:] == (entry.chosen_tag,)]


def _check_entries(spec: PipelineSpec) -> None:
    tags = Counter([*(entry.chosen_tag for entry in spec.tasks.files), *(entry.tag for entry in spec.environments)])
    is_sampled = spec.distill and spec.distill.max_tasks
    for number, entry in enumerate(spec.tasks.files):
        field, tag = f"spec.tasks.files.{number}", entry.chosen_tag
        if tags[tag] > 1:
            raise InvalidInput(f"{field}.tag: Another file or environment is also shown as {tag}. Give each its own")
        if entry.weight and spec.rl and spec.rl.mix and not is_sampled:
            raise InvalidInput(f"{field}.weight: spec.rl.mix sets the weights, so give it the tag {tag} there")


def _named_verifier(entry: TaskFileSpec, spec: TasksSpec) -> str | None:
    return spec.verifier if spec.file else entry.verifier or entry.presets_verifier or spec.verifier


def _verifier_of_the_run(read: TaskFile, spec: TasksSpec) -> str:
    if not (spec.verifier or spec.production) and read.verifiers == {"choice"}:
        return "choice"
    if not spec.verifier and (others := read.verifiers - {spec.chosen_verifier, "choice"}):
        raise InvalidInput(f"spec.tasks.verifier: Must be set, because the file's layout calls for {min(others)}")
    return ""


def _verifier_of_the_layout(read: TaskFile, field: str) -> str:
    if len(read.verifiers) > 1:
        called_for = " and ".join(sorted(read.verifiers))
        raise InvalidInput(f"spec.{field}.verifier: Must be set, because the file's rows call for {called_for}")
    return min(read.verifiers, default="")


def _labelled(task: Task, tag: str, verifier: str) -> Task:
    """The file's tag comes last, which is where `weighted_pools` looks for it."""
    labels = {"id": f"{tag}/{task.id}"[:512], "tags": (*(other for other in task.tags if other != tag), tag)}
    return validated(Task, dict(task) | labels | {"verifier": task.verifier or verifier}, f"Task {task.id!r}")


def _split(tasks: list[Task], entry: TaskFileSpec) -> Splits:
    """Shared functions can chain most tasks into one group. One that would swamp a held-out split is trained on."""
    shares = entry.validation_share or 0, entry.test_share or 0
    most = max(1, min(filter(None, shares), default=1) * len(tasks) / 2) if sum(shares) < 1 else len(tasks)
    sizes = Counter(task.source for task in tasks if task.source.startswith(bfcl.GROUP))
    dealt = [task for task in tasks if sizes[task.source] <= most]
    if len(dealt) == len(tasks) or len(dealt) < sum(shares) * len(tasks):
        return split_by_source(tasks, *shares)
    splits = split_by_source(dealt, *(share * len(tasks) / len(dealt) for share in shares))
    return replace(splits, train=splits.train + [task for task in tasks if sizes[task.source] > most])


def _with_whole_sources(by_file: Sequence[Splits]) -> list[Splits]:
    """A source group that several files share, as translations do, goes to the most held-out split that any gave it."""
    places = {
        task.source: name
        for name in ("train", "validation", "test")
        for splits in by_file
        for task in getattr(splits, name)
        if task.source
    }
    moved = [Splits([], [], []) for _ in by_file]
    for splits, new in zip(by_file, moved, strict=True):
        for name, tasks in vars(splits).items():
            for task in tasks:
                getattr(new, places.get(task.source, name)).append(task)
    return moved


def _limited(splits: Splits, max_tasks: int | None) -> Splits:
    total = sum(map(len, vars(splits).values()))
    if max_tasks is None or max_tasks >= total:
        return splits
    test = round(max_tasks * len(splits.test) / total)
    held_out = round(max_tasks * (total - len(splits.train)) / total)
    counts = {"train": max_tasks - held_out, "validation": held_out - test, "test": test}
    return Splits(
        **{
            name: sorted(tasks, key=lambda task: digest_of("limit", task.wording))[: counts[name]]
            for name, tasks in vars(splits).items()
        }
    )


def _has_paragraphs(entry: TaskFileSpec) -> bool:
    has_rows = not (entry.include or harbor_folders(entry.file, entry))
    return has_rows and is_squad(next(file_rows(entry.file, entry)))
