"""Running coroutines side by side, so that one failure leaves none of them running."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Iterable, Sequence
from typing import Any, TypeVar

ItemT = TypeVar("ItemT")
ResultT = TypeVar("ResultT")


async def gather_or_cancel(work: Iterable[Awaitable[ResultT]]) -> list[ResultT]:
    """Like a TaskGroup, but the first failure is raised as itself and not in a group."""
    tasks = [asyncio.ensure_future(item) for item in work]
    try:
        return await asyncio.gather(*tasks)
    except BaseException:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        raise


async def map_bounded(
    function: Callable[[ItemT], Awaitable[ResultT]], items: Sequence[ItemT], concurrency: int
) -> list[ResultT]:
    """Results in the items' order. The next item starts as soon as any other ends."""
    results: dict[int, ResultT] = {}
    pending = enumerate(items)

    async def work() -> None:
        for index, item in pending:
            results[index] = await function(item)

    await gather_or_cancel(work() for _ in range(min(concurrency, len(items))))
    return [results[index] for index in range(len(items))]


async def as_stream(work: Callable[[Callable[[ItemT], None]], Coroutine[Any, Any, ItemT]]) -> AsyncIterator[ItemT]:
    """What the work reports as it goes, and then what it returns. Closing the stream cancels the work."""
    reports: asyncio.Queue[ItemT | None] = asyncio.Queue()
    working = asyncio.create_task(work(reports.put_nowait))
    working.add_done_callback(lambda _: reports.put_nowait(None))
    try:
        while (report := await reports.get()) is not None:
            yield report
        yield await working
    finally:
        working.cancel()
        await asyncio.gather(working, return_exceptions=True)
