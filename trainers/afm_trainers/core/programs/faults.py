"""Decides whether a program's failure, where it cannot be the model's, stops the run or costs only its episode."""

import asyncio
import logging
from collections.abc import Iterator
from contextlib import contextmanager

from afm.core.errors import AfmError, InvalidInput

MAX_FAILED_TASKS = 10
"""In a row, once the program has worked."""

logger = logging.getLogger(__name__)


class ProgramFault(InvalidInput):
    """It failed before the model had replied, or its result cannot be scored."""


class FaultStreak:
    def __init__(self) -> None:
        self._has_worked = self._has_warned = False
        self._tasks: set[str] = set()
        self._running: set[object] = set()
        self._one_ended = asyncio.Event()

    @contextmanager
    def running(self) -> Iterator[None]:
        """Around an episode whose program has started, so that no failure waits for one that waits for its place."""
        self._running.add(episode := object())
        try:
            yield
        finally:
            self._running.remove(episode)
            self._one_ended.set()

    def end(self) -> None:
        """The program has worked."""
        self._has_worked = True
        self._tasks.clear()

    async def add(self, task: str, fault: ProgramFault) -> None:
        """Raises if the run must stop. Failures come back soonest, so it first waits for the episodes that run.

        It does not wait for those that start meanwhile, or every episode in the queue for a place would be tried.
        """
        self._tasks.add(task)
        awaited = set(self._running)
        while len(self._tasks) >= (MAX_FAILED_TASKS if self._has_worked else 1):
            if not awaited.isdisjoint(self._running):
                self._one_ended.clear()
                await self._one_ended.wait()
            elif self._has_worked:
                raise AfmError(
                    f"Stopped, as the agent's program failed on {len(self._tasks):,} tasks in a row. They are "
                    f"unscored, and what was done is kept. {fault}"
                )
            else:
                raise InvalidInput(f"The agent's program has not worked yet, so its set-up is at fault. {fault}")
        if not self._has_warned:
            self._has_warned = True
            logger.warning("The program has worked on other tasks, so episodes like this one are unscored. %s", fault)
