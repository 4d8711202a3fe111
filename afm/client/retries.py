"""How long a write or a transfer, which is safe to repeat, waits for the store to come back."""

import asyncio
import time

from afm.core.errors import Exhausted, Outage

PATIENCE_SECONDS = 30


class Patience:
    def __init__(self) -> None:
        self._failing_since: float | None = None

    def renew(self) -> None:
        """The work has advanced."""
        self._failing_since = None

    async def bear(self, outage: Outage) -> None:
        """Pauses before another try, or raises the outage if there is to be none."""
        self._failing_since = self._failing_since or time.monotonic()
        waited = time.monotonic() - self._failing_since
        if isinstance(outage, Exhausted) or waited > PATIENCE_SECONDS:
            raise outage
        await asyncio.sleep(min(0.1 + waited / 2, 2))
