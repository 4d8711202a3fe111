"""Retries a write or a transfer, which is safe to repeat, while the store is down."""

import time
from collections.abc import Callable

from tenacity import AsyncRetrying, retry_if_exception

from afm.core.errors import is_transient

RETRY_SECONDS = 30
_LONGEST_PAUSE_SECONDS = 2


def retrying_outages(progress: Callable[[], int] = lambda: 0) -> AsyncRetrying:
    """Gives up a fixed time after the first outage. That time starts again whenever `progress` has changed."""
    first_failures: dict[int, float] = {}

    def seconds_stalled() -> float:
        now = time.monotonic()
        return now - first_failures.setdefault(progress(), now)

    return AsyncRetrying(
        retry=retry_if_exception(is_transient),
        stop=lambda _: seconds_stalled() > RETRY_SECONDS,
        wait=lambda _: min(0.1 + seconds_stalled() / 2, _LONGEST_PAUSE_SECONDS),
        reraise=True,
    )
