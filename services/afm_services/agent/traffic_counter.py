"""Counts this process's routed requests, and reports the totals to the store."""

import time
import uuid
from dataclasses import dataclass, field

from afm.ports.routes import ReportTrafficRequest, Route, Routes, Traffic

_IDLE_SECONDS = 600


@dataclass
class _RunningTotal:
    total: Traffic
    name: str = field(default_factory=lambda: uuid.uuid4().hex)
    reported: int = 0
    reported_at: float = 0.0


class TrafficCounter:
    """An idle total is dropped, and starts again under a new name. The store sums all names, so nothing is lost."""

    def __init__(self, store: Routes) -> None:
        self._store = store
        self._totals: dict[tuple[str, str, str, str, int], _RunningTotal] = {}

    def count(self, route: Route, traffic: Traffic) -> None:
        if not route.window:
            return
        key = (route.project, route.model, route.alias, route.window, traffic.version)
        if key in self._totals:
            self._totals[key].total += traffic
        else:
            self._totals[key] = _RunningTotal(traffic)

    async def report(self) -> None:
        """What a failure leaves unsent goes with the next report."""
        for key, running in list(self._totals.items()):
            (project, model, alias, window, _), total = key, running.total
            if total.requests > running.reported:
                await self._store.report_traffic(
                    ReportTrafficRequest(
                        project=project, model=model, alias=alias, window=window, tally=running.name, traffic=total
                    )
                )
                running.reported, running.reported_at = total.requests, time.monotonic()
            elif time.monotonic() - running.reported_at > _IDLE_SECONDS:
                del self._totals[key]
