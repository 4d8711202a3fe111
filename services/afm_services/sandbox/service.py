"""Queues snippets, and runs each in a free jail. There is no path on which code runs outside one."""

import asyncio

from afm.core.errors import Exhausted, Outage
from afm.ports.sandbox import QUEUE_IS_FULL, ExecuteRequest, ExecuteResponse
from afm.runtime.files.scratch import Scratch
from afm.runtime.settings import Settings
from afm.telemetry.metrics import SNIPPETS
from afm_services.sandbox.fresh import FreshJail
from afm_services.sandbox.jail import Nsjail
from afm_services.sandbox.warm import WarmJail


class SandboxService:
    def __init__(self, settings: Settings, scratch: Scratch) -> None:
        jail_type = WarmJail if settings.sandbox_mode == "warm" else FreshJail
        nsjail = Nsjail(settings)
        self._jails = [jail_type(nsjail, settings, scratch) for _ in range(settings.sandbox_workers)]
        self._idle = list(self._jails)  # The last used is taken first, so a quiet service warms only one.
        self._workers = asyncio.Semaphore(settings.sandbox_workers)
        self._room = settings.sandbox_workers + settings.sandbox_queue
        self._admitted = 0
        self._has_worked = False

    async def execute(self, request: ExecuteRequest) -> ExecuteResponse:
        if self._admitted >= self._room:
            raise Exhausted(f"{QUEUE_IS_FULL}: {self._admitted:,} snippets are running or waiting")
        self._admitted += 1
        try:
            async with self._workers:
                jail = self._idle.pop()
                try:
                    if not self._has_worked:  # Or a jail in which Python cannot start would pass for failing code.
                        await self._self_test(jail)
                    result = await jail.run(request)
                    SNIPPETS.record(1, result.status)
                    return result
                finally:
                    self._idle.append(jail)
        finally:
            self._admitted -= 1

    async def check(self) -> None:
        """Runs a real snippet, and raises Outage with the cause unless it works."""
        await self.execute(ExecuteRequest())

    async def aclose(self) -> None:
        for jail in self._jails:
            await jail.aclose()

    async def _self_test(self, jail: WarmJail | FreshJail) -> None:
        result = await jail.run(ExecuteRequest(code="print(6 * 7)", output_bytes=10_000))
        if result.stdout != "42\n":
            raise Outage(f"nsjail cannot start Python (exit code {result.exit_code}): {result.stderr[-600:]}")
        self._has_worked = True
