"""Tells a client's retry from a call that is made twice on purpose, and an outage that mattered from one that did not.

A call replaces an equal one that failed. It replaces one that was answered unless its client says that it is a first
try, as OpenAI's and Anthropic's do. It replaces one that still runs only if its client says that it is a retry.
"""

import asyncio
from collections import defaultdict
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from enum import Enum, auto
from itertools import count

from afm.core.errors import Outage
from afm.core.trajectory import StopReason

_GIVEN_UP = "The program's wait for the model ended with no reply: its client timed out, or a connection broke."


class _State(Enum):
    RUNNING = auto()
    ANSWERED = auto()
    FAILED = auto()


@dataclass(eq=False)
class Attempt:
    repetition: int
    """Tells it from the equal calls that run or were answered."""
    replies_before: int
    repeats: "Attempt | None"
    state: _State = _State.RUNNING
    outage: str = ""
    is_repeated: bool = False
    is_replaced: bool = False
    """Whether a repeat of it was answered."""


class Attempts:
    def __init__(self) -> None:
        self.outages = 0
        self._equal: defaultdict[Hashable, list[Attempt]] = defaultdict(list)
        self._replies = 0

    @contextmanager
    def attempt(self, asked: Hashable, retries: int | None) -> Iterator[Attempt]:
        """`retries` is how often the client says that it has tried before."""
        equal = self._equal[asked]
        states = [_State.FAILED, *[_State.RUNNING] * bool(retries), *[_State.ANSWERED] * (retries != 0)]
        latest = (one for state in states for one in reversed(equal) if one.state is state and not one.is_repeated)
        if repeated := next(latest, None):
            repeated.is_repeated = True
        taken = {one.repetition for one in equal if one.state is not _State.FAILED}
        attempt = Attempt(next(number for number in count() if number not in taken), self._replies, repeated)
        equal.append(attempt)
        try:
            yield attempt
        except BaseException as error:
            attempt.state = _State.FAILED
            if isinstance(error, Outage):
                attempt.outage = str(error)
            elif isinstance(error, asyncio.CancelledError):
                attempt.outage = self._blame_for_waiting(attempt)
            self.outages += bool(attempt.outage)
            raise
        attempt.state, self._replies = _State.ANSWERED, self._replies + 1
        while repeated:
            repeated.is_replaced, repeated = True, repeated.repeats

    def outage(self, ending: StopReason) -> str:
        """The first failure of ours that no repeat has made good. A call that a limit cuts short is none."""
        program_has_ended = ending in (StopReason.ANSWERED, StopReason.CRASHED)
        for attempt in (one for equal in self._equal.values() for one in equal if not one.is_replaced):
            was_awaited = attempt.state is _State.RUNNING and program_has_ended
            if outage := self._blame_for_waiting(attempt) if was_awaited else attempt.outage:
                return outage
        return ""

    def _blame_for_waiting(self, attempt: Attempt) -> str:
        """A program that has had another reply meanwhile gave up because of that, as when a sub-agent fails on it.

        To leave such a rollout unscored would let a model escape its penalty by crashing the program.
        """
        return _GIVEN_UP if attempt.replies_before == self._replies else ""
