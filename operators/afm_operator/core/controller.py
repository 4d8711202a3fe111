"""Gives each resource a turn when it or a child changes, when it asked for one, and at every resync.

The turns of one kind follow one another, so a turn may decide among its siblings, as admission does. A resource whose
turn fails waits longer each time, whatever happens to it meanwhile, so no fault can make a hot loop.
"""

import asyncio
import logging
import math
import time
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from afm.core.errors import AfmError, InvalidInput
from afm.ports.services import Services
from afm.telemetry.metrics import RESOURCES, TURNS
from afm_operator.core.api_client import KubernetesApi
from afm_operator.core.context import ReconcileContext
from afm_operator.core.kind import ResourceKind
from afm_operator.core.settings import OperatorSettings
from afm_operator.core.workload_status import conditions_of

_TURN_SECONDS = 60
_LONGEST_BACKOFF_SECONDS = 30

logger = logging.getLogger(__name__)


@dataclass
class _Entry:
    wanted: float = 0.0
    not_before: float = 0.0
    failures: int = 0

    @property
    def due(self) -> float:
        return max(self.wanted, self.not_before)


class Controller:
    def __init__(
        self, kind: ResourceKind[Any, Any], cluster: KubernetesApi, services: Services, settings: OperatorSettings
    ) -> None:
        self._kind, self._cluster, self._services, self._settings = kind, cluster, services, settings
        self._entries: dict[str, _Entry] = {}
        self._resync_at = 0.0
        self._woken = asyncio.Event()

    def wake(self, name: str) -> None:
        entry = self._entries.setdefault(name, _Entry(math.inf))
        entry.wanted = min(entry.wanted, time.monotonic())
        self._woken.set()

    def resync_now(self) -> None:
        self._resync_at = 0.0
        self._woken.set()

    async def run(self) -> None:
        while True:
            if self._resync_at <= time.monotonic():
                await self._resync()
            self._woken.clear()
            due, name = min(((entry.due, name) for name, entry in self._entries.items()), default=(math.inf, ""))
            if due <= time.monotonic():
                await self._serve(name, self._entries[name])
                continue
            with suppress(TimeoutError):
                await asyncio.wait_for(self._woken.wait(), min(due, self._resync_at) - time.monotonic())

    async def take_turn(self, name: str) -> ReconcileContext[Any, Any] | None:
        """A fault of the turn becomes a condition. There is no turn for a resource that is gone or going."""
        resource = await self._cluster.get(self._kind.name, name)
        if resource is None or "deletionTimestamp" in resource["metadata"]:
            return None
        turn = ReconcileContext(self._kind, resource, self._cluster, self._services, self._settings)
        try:
            turn.read_spec()
            async with asyncio.timeout(_TURN_SECONDS):
                await self._kind.reconcile(turn)
        except AfmError as error:
            reason = "InvalidSpec" if isinstance(error, InvalidInput) else type(error).__name__
            turn.condition("Reconciled", False, reason, str(error), warning=True)
        except Exception as error:
            logger.exception("%s %s: the turn failed", self._kind.name, name)
            turn.condition("Reconciled", False, type(error).__name__, "See the operator's log", warning=True)
        else:
            turn.condition("Reconciled", True, "Reconciled")
            turn.confirm_conditions()
        await turn.save()
        return turn

    async def _serve(self, name: str, entry: _Entry) -> None:
        entry.wanted, failed = math.inf, True
        try:
            if (turn := await self.take_turn(name)) is None:
                if entry.wanted == math.inf:
                    del self._entries[name]
                return
            failed = not turn.status.holds("Reconciled")
            if turn.wake_in is not None:
                entry.wanted = min(entry.wanted, time.monotonic() + turn.wake_in)
        except Exception as error:
            logger.warning("%s %s: %s", self._kind.name, name, error, exc_info=not isinstance(error, AfmError))
        TURNS.record(1, self._kind.name, "failed" if failed else "done")
        entry.failures = entry.failures + 1 if failed else 0
        rest = self._kind.rest_seconds * 2 ** min(entry.failures, 16)
        entry.not_before = time.monotonic() + min(rest, _LONGEST_BACKOFF_SECONDS)
        if failed:
            self.wake(name)

    async def _resync(self) -> None:
        self._resync_at = time.monotonic() + self._settings.resync_seconds
        try:
            async with asyncio.timeout(_TURN_SECONDS):
                resources = await self._cluster.list(self._kind.name)
                for resource in resources:
                    self.wake(resource["metadata"]["name"])
                failed = sum("Failed" in conditions_of(resource) for resource in resources)
                RESOURCES.record(failed, self._kind.name, "failed")
                RESOURCES.record(len(resources) - failed, self._kind.name, "other")
                if self._kind.sweep:
                    await self._kind.sweep(self._cluster, self._services)
        except (AfmError, TimeoutError) as error:
            logger.warning("%s: cannot resync: %r", self._kind.name, error)
