"""One process's counts for one API key: its rate, its running calls, and spending not yet reported to the store."""

import math
import time

from afm.core.errors import Exhausted
from afm.ports.access import ApiKey


class KeyUsage:
    def __init__(self, key: ApiKey) -> None:
        self.key = key
        self.running = 0
        self.unreported_dollars = 0.0
        self._bucket = math.inf
        self._refilled = time.monotonic()

    def count_call(self, *, counted: bool) -> None:
        """A token bucket that holds a minute's calls. A call that is refused takes nothing from it."""
        limits = self.key.limits
        if limits.calls_at_once and self.running >= limits.calls_at_once:
            raise Exhausted(f"This key has {limits.calls_at_once:,} calls running, which is its limit")
        if counted and (rate := limits.calls_per_minute):
            now = time.monotonic()
            self._bucket = min(rate, self._bucket + (now - self._refilled) * rate / 60)
            self._refilled = now
            if self._bucket < 1:
                raise Exhausted(f"This key is past its limit of {rate:,} calls a minute")
            self._bucket -= 1

    def require_budget(self) -> None:
        cap = self.key.limits.monthly_dollars
        if cap is not None and self.key.spent_dollars + self.unreported_dollars >= cap:
            raise Exhausted(f"This key has spent its ${cap:g} for this month")
