"""Task generators, which a recipe names and an entry point supplies."""

from collections.abc import Iterable
from typing import Protocol

from afm.core.tasks import Splits
from afm.ports.search import Document
from afm.recipe.loading import validate_strictly
from afm.recipe.stages import TasksSpec
from afm_trainers.core.plugins import find_plugin


class TaskGenerator(Protocol):
    """Made with its `Options` and the run's seed."""

    def splits(self) -> Splits: ...

    def documents(self) -> Iterable[Document]: ...


def load_generator(spec: TasksSpec, seed: int) -> TaskGenerator:
    plugin = find_plugin("afm.task_generators", spec.generator or "", "spec.tasks.generator")
    generator: TaskGenerator = plugin(validate_strictly(plugin.Options, spec.options, "spec.tasks.options"), seed)
    return generator
