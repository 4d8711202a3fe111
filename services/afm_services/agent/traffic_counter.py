"""This process's counts of routed requests, on their way to the store."""

import time
import uuid
from dataclasses import dataclass, field

from afm.ports.routes import ReportTrafficRequest, Route, Routes, Traffic

_IDLE_SECONDS = 600


@dataclass
class _Tally:
    total: Traffic
    name: str = field(default_factory=lambda: uuid.uuid4().hex)
    reported: int = 0
    reported_at: float = 0.0


class TrafficCounter:
    """A tally that was forgotten starts again under a new name, so the store's sum loses nothing."""

    def __init__(self, store: Routes) -> None:
        self._store = store
        self._tallies: dict[tuple[str, str, str, str, int], _Tally] = {}

    def count(self, route: Route, traffic: Traffic) -> None:
        if not route.window:
            return
        key = (route.project, route.model, route.alias, route.window, traffic.version)
        if key in self._tallies:
            self._tallies[key].total += traffic
        else:
            self._tallies[key] = _Tally(traffic)

    async def report(self) -> None:
        """What a failure leaves unsent goes with the next report."""
        for key, tally in list(self._tallies.items()):
            (project, model, alias, window, _), total = key, tally.total
            if total.requests > tally.reported:
                await self._store.report_traffic(
                    ReportTrafficRequest(
                        project=project, model=model, alias=alias, window=window, tally=tally.name, traffic=total
                    )
                )
                tally.reported, tally.reported_at = total.requests, time.monotonic()
            elif time.monotonic() - tally.reported_at > _IDLE_SECONDS:
                del self._tallies[key]
