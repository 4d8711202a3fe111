"""The tasks of a recipe's environments: from a file or the environment's own list, split by seed or by source."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import islice

from pydantic.alias_generators import to_camel

from afm.core.errors import InvalidInput
from afm.core.records import validated
from afm.core.tasks import Splits, Task, TaskEnvironment, split_by_source
from afm.environments.plugins import new_environment
from afm.readers.questions import MAX_TASKS, ReadOptions
from afm.readers.tasks import read_tasks
from afm.recipe.environments import MAX_SEEDS, EnvironmentSpec, SeedsSpec
from afm.recipe.manifest import PipelineSpec

# Each split has a range of its own, so more seeds for one leave the others as they are.
_FIRST_SEEDS = {"test": 0, "validation": MAX_SEEDS, "train": 2 * MAX_SEEDS}


def environment_splits(spec: PipelineSpec, rows: Sequence[Task]) -> tuple[Splits, list[Task]]:
    """The tasks of `spec.environments`, and those of the rows of the task files that are left to the usual split."""
    _check_entries(spec)
    splits, others = Splits([], [], []), list(rows)
    for number, entry in enumerate(spec.environments):
        named = [] if entry.file else [task for task in rows if _is_in(task, entry)]
        _check_files_of(named, entry, spec)
        others = [task for task in others if not _is_in(task, entry)] if named else others
        is_shared = sum(other.name == entry.name and not other.file for other in spec.environments) > 1
        prefix = f"{entry.tag}/" if is_shared or not named else ""
        try:
            own = _split(entry, named or _own_tasks(entry, spec), prefix, spec)
        except InvalidInput as error:
            raise InvalidInput(f"spec.environments.{number}: {error}") from None
        for name, tasks in vars(own).items():
            getattr(splits, name).extend(tasks if name == "test" or entry.weight != 0 else ())
    ids = Counter(task.id for tasks in (others, *vars(splits).values()) for task in tasks)
    if spec.environments and (repeated := [name for name, count in ids.items() if count > 1]):
        raise InvalidInput(f"spec.environments: Two tasks have the id {repeated[0]!r}")
    return splits, others


def weighted_pools(tasks: Sequence[Task], weights: Mapping[str, float]) -> list[tuple[list[Task], float]]:
    """The tasks of each environment and listed file with its weight, and all the others with a weight of 1."""
    pools: dict[str, list[Task]] = {}
    for task in tasks:
        tag = task.tags[-1] if task.tags and weights.get(task.tags[-1]) else ""
        pools.setdefault(tag, []).append(task)
    return [(pools[tag], weights.get(tag, 1.0)) for tag in sorted(pools)]


def _check_entries(spec: PipelineSpec) -> None:
    tags = Counter(entry.tag for entry in spec.environments)
    for number, entry in enumerate(spec.environments):
        place = f"spec.environments.{number}"
        if tags[entry.tag] > 1:
            raise InvalidInput(f"{place}.slice: Another environment is also shown as {entry.tag}. Give each its own")
        if entry.weight and spec.rl and spec.rl.mix:
            raise InvalidInput(f"{place}.weight: spec.rl.mix sets the weights, so give it the tag {entry.tag} there")
        if not entry.file and entry.model_fields_set & ReadOptions.model_fields.keys():
            raise InvalidInput(f"{place}.file: Is not set, and other fields say how to read it")


def _check_files_of(rows: Sequence[Task], entry: EnvironmentSpec, spec: PipelineSpec) -> None:
    """The environment splits and weighs its rows, and would train on those that their file meant to hold out."""
    tags = {tag for task in rows for tag in task.tags[-1:]}
    for number, file in enumerate(spec.tasks.files):
        for name in ("weight", "max_tasks", "validation_share", "test_share"):
            if file.chosen_tag in tags and getattr(file, name) is not None:
                raise InvalidInput(
                    f"spec.tasks.files.{number}.{to_camel(name)}: Cannot apply to the file's rows for {entry.name}, "
                    "which spec.environments splits and weighs. Remove it, or name the file there instead"
                )


def _is_in(task: Task, entry: EnvironmentSpec) -> bool:
    return task.environment is not None and task.environment.name == entry.name


def _own_tasks(entry: EnvironmentSpec, spec: PipelineSpec) -> list[Task]:
    tasks = read_tasks(entry.file, entry, spec.tasks.verifier).tasks if entry.file else list(_listed(entry))
    if stranger := next((task for task in tasks if not _is_in(task, entry)), None):
        raise InvalidInput(f"file: Task {stranger.id!r} is not for the environment {entry.name}")
    return tasks


def _listed(entry: EnvironmentSpec) -> Iterator[Task]:
    named = TaskEnvironment(name=entry.name, options=entry.options)
    environment = new_environment(named)
    try:
        rows = [dict(row) for row in islice(environment.tasks(), MAX_TASKS + 1)]
    except InvalidInput:
        raise
    except Exception as error:  # noqa: BLE001  A team's code can raise anything.
        raise InvalidInput(f"The environment {entry.name} cannot list its tasks: {error!r}") from None
    wordings: set[str] = set()
    for number, row in enumerate(rows, 1):
        place = f"Task {number} of the environment {entry.name}"
        task = validated(Task, row | {"id": str(row.get("id", number)), "environment": named}, place)
        if task.wording in wordings:
            raise InvalidInput(f"{place} has the question and the metadata of an earlier one")
        wordings.add(task.wording)
        yield task


def _split(entry: EnvironmentSpec, listed: list[Task], prefix: str, spec: PipelineSpec) -> Splits:
    """Ids get the prefix after the split, so entries that share their tasks hold out the same ones, under any slice."""

    def renamed(tasks: Iterable[Task]) -> list[Task]:
        return [task.model_copy(update={"id": f"{prefix * bool(listed)}{task.id}"[:512]}) for task in tasks]

    seeds = entry.seeds or (None if listed else SeedsSpec())
    only = Task(id=entry.tag, question="", environment=TaskEnvironment(name=entry.name))
    tasks = [_configured(task, entry) for task in listed or [only]]
    if len(tasks) * (seeds.train + seeds.validation + seeds.test if seeds else 1) > MAX_TASKS:
        raise InvalidInput(f"It has more than {MAX_TASKS:,} tasks, counting each seed")
    if seeds is None:
        splits = split_by_source(tasks, spec.tasks.validation_share, spec.tasks.test_share)
        return Splits(**{name: renamed(split) for name, split in vars(splits).items()})
    if seeded := next((task for task in tasks if task.environment and task.environment.seed), None):
        raise InvalidInput(f"seeds: Task {seeded.id!r} has a seed of its own")
    ranges = {name: range(first, first + getattr(seeds, name)) for name, first in _FIRST_SEEDS.items()}
    return Splits(**{name: list(_from_seeds(renamed(tasks), numbers)) for name, numbers in ranges.items()})


def _configured(task: Task, entry: EnvironmentSpec) -> Task:
    """The entry's tag comes last, which is where `weighted_pools` looks for it."""
    assert task.environment is not None
    environment = task.environment.model_copy(update={"options": entry.options | task.environment.options})
    tags = (*(tag for tag in task.tags if tag not in (entry.name, entry.tag)), entry.tag)
    return validated(Task, dict(task) | {"environment": environment, "tags": tags}, f"Task {task.id!r}")


def _from_seeds(tasks: Sequence[Task], seeds: Iterable[int]) -> Iterator[Task]:
    for seed in seeds:
        for task in tasks:
            assert task.environment is not None
            started = task.environment.model_copy(update={"seed": seed})
            yield task.model_copy(update={"id": f"{task.id[:500]}/{seed}", "environment": started})
