"""What a type of job must define, so that any process can process its items from the job's plan alone."""

from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from typing import Generic, TypeVar

from afm.core.records import Record
from afm.ports.services import Services
from afm.runtime.settings import Settings

PlanT = TypeVar("PlanT", bound=Record)
ItemT = TypeVar("ItemT", bound=Record)
ResultT = TypeVar("ResultT", bound=Record)


@dataclass(frozen=True)
class ItemOutcome(Generic[ResultT]):
    result: ResultT
    dollars: float = 0.0
    """Counts against the job's budget."""
    unscored: bool = False
    """Whether an outage left it unscored. Such an item is processed again when the job is next run."""


@dataclass(frozen=True)
class JobType(Generic[PlanT, ItemT, ResultT]):
    name: str
    """Its entry point in the group afm.work, by which a worker finds it."""
    plan_type: type[PlanT]
    """What all of a job's items share. It holds no secret: those come from each process's own settings."""
    item_type: type[ItemT]
    result_type: type[ResultT]
    open: Callable[
        [PlanT, Services, Settings], AbstractAsyncContextManager[Callable[[ItemT], Awaitable[ItemOutcome[ResultT]]]]
    ]
    max_unscored_in_a_row: int | None = 100
    """The job stops after this many unscored items beyond its concurrency, so that an outage spares its budget."""
    runs_a_program: Callable[[PlanT], bool] = lambda plan: False
    """Such a job stays in the command that began it. A worker has every project's key, so it runs no plan's program."""
