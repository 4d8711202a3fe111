"""Keeps work on long texts off the event loop."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar, TypeVarTuple

LONG_TEXT_CHARACTERS = 16_000

# Few, since tokenising takes hundreds of bytes for each character, and apart from the threads that the store needs.
_THREADS = ThreadPoolExecutor(max_workers=2, thread_name_prefix="text")

ArgumentsT = TypeVarTuple("ArgumentsT")
ResultT = TypeVar("ResultT")


async def offloaded(characters: int, work: Callable[[*ArgumentsT], ResultT], *arguments: *ArgumentsT) -> ResultT:
    """Work on a short text is done at once. Work that is cancelled while it waits for a thread never starts.

    A thread only helps if the work releases the GIL, or makes no single long call into C.
    """
    if characters < LONG_TEXT_CHARACTERS:
        return work(*arguments)
    return await asyncio.get_running_loop().run_in_executor(_THREADS, work, *arguments)
