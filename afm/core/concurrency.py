"""Helpers that run coroutines and threads side by side, and leave none running after a failure."""

import asyncio
import threading
import time
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Coroutine, Iterable, Iterator, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from contextvars import ContextVar, copy_context
from queue import SimpleQueue
from typing import Any, TypeVar

_ITEMS_AHEAD = 2
_LONG_STEP_SECONDS = 0.1

ItemT = TypeVar("ItemT")
ResultT = TypeVar("ResultT")

_ABANDONED: ContextVar[threading.Event | None] = ContextVar("abandoned", default=None)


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


async def until_first_ends(*work: Awaitable[object]) -> None:
    """Cancels the others, and raises what the first one raised."""
    tasks = [asyncio.ensure_future(part) for part in work]
    try:
        ended, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
    for task in ended:
        task.result()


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


async def as_stream(work: Callable[[Callable[[ItemT], None]], Coroutine[Any, Any, ItemT]]) -> AsyncGenerator[ItemT]:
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


async def in_thread(work: Callable[..., ResultT], *arguments: object, threads: Executor | None = None) -> ResultT:
    """Like `asyncio.to_thread`, but if this is cancelled, the work ends at its next step through `until_cancelled`.

    The event loop runs only between the work's Python instructions, so no single native call in it may take long.
    """
    abandoned, context = threading.Event(), copy_context()
    context.run(_ABANDONED.set, abandoned)
    try:
        return await asyncio.get_running_loop().run_in_executor(threads, lambda: context.run(work, *arguments))
    finally:
        abandoned.set()


def until_cancelled(items: Iterable[ItemT]) -> Iterator[ItemT]:
    """The items. Under `in_thread`, it raises once the caller has been cancelled, and it pauses after a long step.

    The event loop gives way at each system call. Without the pause, it would wait for a whole native call each time.
    """
    if not (abandoned := _ABANDONED.get()):
        yield from items
        return
    for item in items:
        if abandoned.is_set():
            raise asyncio.CancelledError
        started = time.monotonic()
        yield item
        if (seconds := time.monotonic() - started) > _LONG_STEP_SECONDS:
            abandoned.wait(min(seconds / 4, _LONG_STEP_SECONDS))


async def from_thread(items: Iterator[ItemT]) -> AsyncIterator[ItemT]:
    """The items, none of them None, of an iterator that blocks."""
    while (item := await asyncio.to_thread(next, items, None)) is not None:
        yield item


async def feed_thread(work: Callable[[Iterator[ItemT]], ResultT], items: AsyncIterator[ItemT]) -> ResultT:
    """Runs blocking work on a thread of its own, while its next few items, none of them None, arrive.

    If the items fail or this is cancelled, the work's iterator raises.
    """
    loop, room = asyncio.get_running_loop(), asyncio.Semaphore(_ITEMS_AHEAD)
    waiting: SimpleQueue[ItemT | BaseException | None] = SimpleQueue()

    async def gather() -> None:
        try:
            async for item in items:
                await room.acquire()
                waiting.put(item)
            waiting.put(None)
        except Exception as failure:  # noqa: BLE001  It is raised on the thread, and from there here.
            waiting.put(failure)

    def taken() -> Iterator[ItemT]:
        while (item := waiting.get()) is not None:
            if isinstance(item, BaseException):
                raise item
            loop.call_soon_threadsafe(room.release)
            yield item

    # Work that waits for its items must not hold one of the loop's few threads, which those items may need.
    thread, gathering = ThreadPoolExecutor(1), asyncio.create_task(gather())
    try:
        return await loop.run_in_executor(thread, work, taken())
    finally:
        gathering.cancel()
        waiting.put(asyncio.CancelledError())
        thread.shutdown(wait=False)


def is_being_cancelled() -> bool:
    """False where a CancelledError came only from something that this task awaited."""
    task = asyncio.current_task()
    return task is None or task.cancelling() > 0
