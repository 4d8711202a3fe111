"""The job ledger: the store's record of a batch job's items, the workers' leases on them, and their results."""

from collections.abc import Callable, Iterable
from typing import Annotated, Protocol, TypeVar

from pydantic import Field, StringConstraints

from afm.core.records import Digest, Name, Record, Request
from afm.core.upstream import DollarBudget

MAX_BATCH = 1000
MAX_BODY_BYTES = 32 * 2**20
MAX_CONCURRENCY = 10_000
MAX_DEATHS = 4
MAX_FAILURE_CHARACTERS = 4000
BATCH_BYTES = 4 * 2**20

ItemId = Annotated[str, StringConstraints(pattern=r"^[A-Za-z0-9._:/-]{1,64}$")]
_Body = Annotated[bytes, Field(max_length=MAX_BODY_BYTES)]

PartT = TypeVar("PartT")


def first_batch(parts: Iterable[PartT], size_of: Callable[[PartT], int]) -> list[PartT]:
    """As many as one message should carry. An iterator is left just after them."""
    batch, size = [], 0
    for part in parts:
        batch.append(part)
        size += size_of(part)
        if size >= BATCH_BYTES or len(batch) == MAX_BATCH:
            break
    return batch


class JobRequest(Request):
    job: Digest


class StartJobRequest(JobRequest):
    work: Name
    plan: _Body
    concurrency: int = Field(ge=1, le=MAX_CONCURRENCY)
    max_dollars: DollarBudget | None = None
    lease_seconds: float = Field(gt=0, le=3600)


class StartJobResponse(Record):
    round: int
    dollars: float = 0.0


class GetJobResponse(Record):
    work: str
    plan: bytes
    round: int
    dollars: float = 0.0
    lease_seconds: float
    open: bool = False


class JobItem(Record):
    id: ItemId
    body: _Body


class QueueItemsRequest(JobRequest):
    items: tuple[JobItem, ...] = Field(min_length=1, max_length=MAX_BATCH)


class WatchJobRequest(JobRequest):
    round: int


class JobFailure(Record):
    message: str = Field(min_length=1, max_length=MAX_FAILURE_CHARACTERS)
    of_input: bool = False


class WatchJobResponse(Record):
    queued: int = 0
    held: int = 0
    given_up: tuple[str, ...] = ()
    workers: int = 0
    open: bool = False
    failure: JobFailure | None = None
    spoilt_in_a_row: int = 0


class StopJobRequest(JobRequest):
    round: int
    failure: JobFailure | None = None


class ClaimItemsRequest(JobRequest):
    shift: ItemId
    round: int
    holding: tuple[ItemId, ...] = Field(default=(), max_length=MAX_CONCURRENCY)
    capacity: int = Field(default=0, ge=0, le=MAX_CONCURRENCY)


class ClaimItemsResponse(Record):
    items: tuple[JobItem, ...] = ()
    open: bool = False
    more: bool = False


class ItemResult(Record):
    id: ItemId
    body: _Body = b""
    dollars: DollarBudget = 0.0
    spoilt: bool = False


class PutResultsRequest(JobRequest):
    results: tuple[ItemResult, ...] = Field(min_length=1, max_length=MAX_BATCH)


class GetResultsRequest(JobRequest):
    ids: tuple[ItemId, ...] = Field(min_length=1, max_length=MAX_BATCH)
    with_bodies: bool = False


class GetResultsResponse(Record):
    results: tuple[ItemResult, ...] = ()
    more: bool = False


class Ledger(Protocol):
    async def start_job(self, request: StartJobRequest) -> StartJobResponse: ...

    async def get_job(self, request: JobRequest) -> GetJobResponse: ...

    async def queue_items(self, request: QueueItemsRequest) -> None: ...

    async def watch_job(self, request: WatchJobRequest) -> WatchJobResponse: ...

    async def stop_job(self, request: StopJobRequest) -> None: ...

    async def delete_job(self, request: JobRequest) -> None: ...

    async def claim_items(self, request: ClaimItemsRequest) -> ClaimItemsResponse: ...

    async def put_results(self, request: PutResultsRequest) -> None: ...

    async def get_results(self, request: GetResultsRequest) -> GetResultsResponse: ...
