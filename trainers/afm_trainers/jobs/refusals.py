"""Stops a job whose provider refuses task after task in the same words, as it does when its credit is spent."""

import asyncio
import re
from collections.abc import Awaitable, Callable
from typing import TypeVar

from afm.core.errors import AfmError
from afm.runtime.http.errors import PROVIDER_REFUSED

MAX_SAME_REFUSALS = 10

_ID_OR_COUNT = re.compile(r"[\w-]*\d[\w-]*")

ResultT = TypeVar("ResultT")


class RefusalStreak:
    def __init__(self) -> None:
        self._refusal = ""
        self._tasks: set[str] = set()
        self._running = 0
        self._one_ended = asyncio.Event()

    async def watch(
        self, task: str, work: Callable[[], Awaitable[ResultT]], outage_of: Callable[[ResultT], str | None]
    ) -> ResultT:
        """Refusals come back sooner than answers, so a streak stands only once the running tasks have joined it.

        `outage_of` gives None for a task that ended with no answer. The judge was not asked, so it breaks no streak.
        """
        while len(self._tasks) >= MAX_SAME_REFUSALS:
            if not self._running:
                raise AfmError(
                    f"Stopped, as {len(self._tasks):,} tasks in a row met the same refusal: {self._refusal}. "
                    "They are unscored, and what was done is kept."
                )
            self._one_ended.clear()
            await self._one_ended.wait()
        self._running += 1
        try:
            result = await work()
            if (outage := outage_of(result)) is not None:
                self._record(task, outage)
            return result
        finally:
            self._running -= 1
            self._one_ended.set()

    def _record(self, task: str, outage: str) -> None:
        if _ID_OR_COUNT.sub("", outage) != _ID_OR_COUNT.sub("", self._refusal):
            self._tasks.clear()
        if PROVIDER_REFUSED in outage:
            self._refusal = outage
            self._tasks.add(task)
