"""Keeps work that grows with the input off the event loop.

A thread would not: one long call into native code, such as a regular expression's, holds every other thread too.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar, cast

from afm.runtime.processes.pool import ProcessPool

_QUICK_CHARACTERS = 10_000

_Result = TypeVar("_Result")


@dataclass(frozen=True)
class Offload:
    workers: ProcessPool
    cpu_seconds: float

    async def __call__(self, function: Callable[..., _Result], *arguments: object, characters: int) -> _Result:
        """Short input is handled here, which is cheaper than sending it. Long input may raise ResourceLimitExceeded."""
        if characters < _QUICK_CHARACTERS:
            return function(*arguments)
        name = f"{function.__module__}:{function.__name__}"
        return cast("_Result", await self.workers.run(name, *arguments, cpu_seconds=self.cpu_seconds))
