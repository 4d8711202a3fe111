"""Tells a service that hangs from one that is busy.

A call may wait its turn for as long as the service answers others of this process. So the length of a queue ends no
call, and silence does.
"""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass
from weakref import WeakValueDictionary

from afm.core.errors import Outage

LONGEST_WAIT_SECONDS = 3600
# Silence is counted in checks, and not read from the clock, so a stalled event loop cannot pass for it.
_SILENT_CHECKS = 10


@dataclass
class _ReplyCount:
    replies: int = 0


_REPLY_COUNTS: WeakValueDictionary[str, _ReplyCount] = WeakValueDictionary()


@asynccontextmanager
async def watchdog(service: str, seconds: float) -> AsyncIterator[Callable[[], None]]:
    """Raises Outage once the service has answered no one for `seconds`.

    Yields a function to call for each part of a streamed reply.
    """
    loop, progress = asyncio.get_running_loop(), _REPLY_COUNTS.setdefault(service, _ReplyCount())
    waited = float(LONGEST_WAIT_SECONDS)
    timer: asyncio.TimerHandle

    def heard() -> None:
        progress.replies += 1

    def check(replies_before: int, silent_checks: int) -> None:
        nonlocal timer, waited
        silent_checks = silent_checks + 1 if progress.replies == replies_before else 0
        if silent_checks < _SILENT_CHECKS:
            timer = loop.call_later(seconds / _SILENT_CHECKS, check, progress.replies, silent_checks)
        elif not deadline.expired():
            waited = seconds
            deadline.reschedule(loop.time())

    timer = loop.call_later(seconds / _SILENT_CHECKS, check, progress.replies, 0)
    try:
        async with asyncio.timeout(LONGEST_WAIT_SECONDS) as deadline:
            yield heard
    except TimeoutError:
        raise Outage(f"{service}: no reply in {waited:g} seconds") from None
    finally:
        timer.cancel()
    heard()
